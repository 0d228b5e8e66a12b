---
security:
  - |
    The snapshot of an encrypted root left a decrypted copy on the host. During
    a live snapshot, any user of the host could read it. It stayed in
    ``[libvirt] snapshots_directory`` if nova-compute was killed, and in the
    image cache for a day or more after an unshelve, a cross-cell resize or a
    build from the snapshot. These copies are now files with no name. They
    disappear when their operation or nova-compute ends.

    After the upgrade, delete what is left in ``snapshots_directory`` while no
    snapshot runs. Nova removes the old copies in its image cache by itself,
    unless ``[image_cache] remove_unused_base_images`` is off.
upgrade:
  - |
    Hard reboot, or stop and start, each server that has an encrypted disk or a
    disk in a directory. A guest that is running keeps its old disk settings,
    even through a live migration.
  - |
    Discards are now ignored for disks in a directory, whatever ``[libvirt]
    hw_disk_discard`` says.
  - |
    A group on btrfs takes no new volumes until its old files are copied or
    gone. It refuses plain disks on SCSI or USB, and by live migration. A group
    on ZFS needs a ``recordsize`` of 128K or more.
fixes:
  - |
    A guest could make its encrypted disk outgrow its volume, by writing zeros
    on QEMU 7.2. It was then paused, or took its neighbours' room in a
    directory. The next start of the server repairs such a disk.
  - |
    A guest's discards and zeros no longer undo the preallocation of its file,
    and its overwrites take no more room on btrfs.
  - |
    A server whose root begins with a qcow2 or LUKS header can be unshelved.
  - |
    Deleting a lost encrypted volume in an LVM group destroys its key at once,
    if that is on a drive which is still there.
  - |
    A plain volume whose name only begins like that of an encrypted one is
    erased at its delete.
  - |
    ``doctor`` no longer advises ``volume recreate`` for the volumes of a
    directory that exists but cannot be used.
