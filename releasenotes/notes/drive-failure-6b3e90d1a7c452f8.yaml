---
features:
  - |
    When a drive fails, its volumes are listed as ``lost``, with their servers.
    ``doctor`` and ``disk audit`` fail on them. ``group show`` gives each
    drive's state, model, serial, WWN, by-path name and SMART verdict.
    ``volume recreate`` replaces a lost volume with a blank one.
  - |
    ``replica check`` compares a mirror's replicas, and ``replica watch`` does so
    every 30 days (``[replicas] check_interval_days``). ``replica zero`` repairs
    sectors that no replica can read.
  - |
    A mirror that was stopped cleanly starts with a replica missing. ``[replicas]
    on_missing_replica = start`` allows that after a crash too.
upgrade:
  - |
    From the first release: every host with disk groups keeps a record of its
    drives in ``[replicas] state_path``. That directory must be writable for
    root, must outlive a container, and must not be shared. The first
    ``group apply``, or nova-compute's start, records the drives that are
    present. Have all of them attached then, and check in ``group show`` that
    they are your own.
  - |
    From the first release: ``replica watch`` checks every mirror that is older
    than 30 days soon after the upgrade, one on each drive at a time, at idle
    priority.
security:
  - |
    Any local disk that had the label of a disk group was used for new volumes.
    A tenant could write such a label on a StorPool or PowerPath volume. A
    label is now trusted only if the host has recorded the drive, the drive
    matches its group's patterns, or another drive of the group lists it.

    For any other drive, run ``group adopt``. That includes an LVM volume group
    that is not adopted yet and matches no pattern, as with ``re: []``.
  - |
    Only drives on a transport that is known to be local are claimed. Add others
    to ``[disk_groups] extra_local_transports``.
fixes:
  - |
    Damaged LVM metadata on another disk, or a ``log/prefix`` in ``lvm.conf``, no
    longer breaks LVM groups. ``group apply`` uses an LVM drive that has come
    back or has grown. A full metadata area no longer stops deletes, new drives
    get a larger one, and only ten archives are kept for each group.
  - |
    ``replica add`` works on a mirror with bad blocks on Linux 6.12.
  - |
    Drives that share a false WWN are no longer taken for multipath members.
  - |
    On a drive with sectors of 4096 bytes, an ephemeral disk is formatted for the
    512 bytes that the guest sees.
