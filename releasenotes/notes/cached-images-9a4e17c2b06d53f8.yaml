---
security:
  - |
    A tenant could read files of the compute host through a server whose root
    disk is on a disk group. Nova caches kernel and ramdisk images without
    checking them. A VMDK descriptor that was cached in this way, and then used
    as a root image, made the driver copy the file that it names into the
    guest's disk, as root. The driver now runs Nova's safety check on the
    cached file before each copy, and never lets ``qemu-img`` guess a format.

    Upgrade every host that has disk groups and runs the first release. Hosts
    without groups are not affected. To look for an attempt, run
    ``grep -l createType`` on the files in ``$instances_path/_base``, and look
    for the same in Glance's ``aki`` and ``ari`` images. If you find a
    descriptor that names a file of the host, change the secrets in that file.
  - |
    A live snapshot of a grouped root wrote the volume's full size to
    ``[libvirt] snapshots_directory``, so one tenant could fill that file
    system. A snapshot now takes only the room of the data, and stops before
    less than ``[grouped_disks] snapshot_floor_mb`` is free.
upgrade:
  - |
    From the first release: a snapshot of a grouped root is now qcow2, unless
    the host has ``images_type = rbd``. To keep raw images, set
    ``[libvirt] snapshot_image_format = raw``.
  - |
    From the first release: snapshots of grouped roots need ``qemu-nbd``,
    ``setpriv`` and ``prlimit`` where nova-compute runs. They fail on a host
    that has less than 2 GiB free in ``snapshots_directory``, unless you lower
    ``[grouped_disks] snapshot_floor_mb``.
fixes:
  - |
    A server with a grouped root and a hybrid MBR could be shelved, and then
    not unshelved, because Nova refuses such a disk as a raw image. Its
    snapshots are now qcow2, whatever ``snapshot_image_format`` says.
  - |
    A guest could write a signature in its volume that the host took for the
    whole RAW drive's. If a power cut then tore one copy of the partition
    table, the drive was left out of its group. Such signatures are now ignored.
