---
security:
  - |
    The data of a deleted plain volume could become free space before it was
    erased. This happened if a create was killed while it took a part of that
    space, if an LVM group's metadata was full, or if the volume had a part on
    a missing LVM drive. No server could read that data. But it stayed on the
    drive if ``erase_ahead`` was off, or if an encrypted volume took the room.
    Such data is now always erased.

    After the upgrade, run ``nova-serials group apply --erase`` once if
    ``erase_ahead`` is off. That cannot reach old data inside an existing
    encrypted volume. If a drive has had encrypted volumes, run the same
    command after you have drained it, with the drive uncordoned, or destroy
    the drive when it leaves the host.
