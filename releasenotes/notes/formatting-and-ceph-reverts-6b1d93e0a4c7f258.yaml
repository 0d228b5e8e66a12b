---
upgrade:
  - |
    Existing grouped ephemeral disks keep their file systems, which have no
    label. If a guest needs one, set it in the guest, as with
    ``e2label /dev/vdb ephemeral0``.
  - |
    ``mkfs`` and ``mkswap`` now run as nova-compute's user for grouped disks, as
    they do for Nova's files. They must be on its ``PATH``.
  - |
    ``[workarounds] never_download_image_if_on_rbd`` now also applies to a root
    on a group. Where it is set, such a root needs a raw image that is in Ceph.
fixes:
  - |
    A grouped ephemeral disk now has the label ``ephemeral0``, ``ephemeral1``
    and so on, and ``virt_mkfs`` no longer fails the build.
  - |
    Making NTFS for an encrypted disk, or for a disk in a directory, no longer
    writes a file of the disk's full size to the instances directory.
  - |
    If nova-compute is killed while it formats a recreated disk, it formats the
    disk again at the server's next start.
  - |
    A group that is also Nova's ``[libvirt] images_volume_group`` no longer
    offers the same room to placement twice.
  - |
    On Ceph, a revert, or a restart of nova-compute during a resize, could roll
    a root back to the ``nova-resize`` snapshot of an earlier, failed resize.
    Such a snapshot is now never used, and the next resize removes it.
  - |
    On a Ceph host, a grouped root is now copied straight from Ceph if Glance
    keeps its image there. An unshelve no longer fills the instances directory.
