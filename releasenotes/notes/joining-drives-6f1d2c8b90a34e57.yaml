---
upgrade:
  - |
    nova-compute now claims a disk only if samples from all over it are zeros,
    and adopts no volume group. A used drive waits until you run
    ``nova-serials group apply``. ``doctor`` and the log name each such drive.
  - |
    The udev rule has changed. Rebuild the initramfs after
    ``nova-serials host install``.
  - |
    While a released drive is kept out of the groups, ``drives.json`` has
    version 3. The previous release refuses that version, so the host cannot
    return to it during that time.
security:
  - |
    A label in the form of the first release was trusted on any local disk of a
    new host, and for a group with no drive. It now follows the same rules as
    any other label.
  - |
    The partitions that a guest made inside a mirrored disk got links in the
    host's ``/dev/disk/by-partuuid``. They no longer do.
fixes:
  - |
    nova-compute claimed and zeroed an idle disk that held data with no
    signature, such as plain dm-crypt, if it matched a group's patterns.
  - |
    A drive that is cordoned when it is released now stays out of every group
    until ``nova-serials group adopt``.
  - |
    Two replicas of a volume are no longer placed on two namespaces of one NVMe
    drive. ``doctor`` names existing volumes that have this; move one replica.
  - |
    Host-managed zoned drives, and drives with sectors over 4 KiB, are no longer
    claimed. ``group plan`` says why.
  - |
    LVM groups now work with the allocation policy ``contiguous``, with capitals
    in the volume group's name, and after the host's system ID has changed.
