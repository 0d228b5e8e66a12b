---
upgrade:
  - |
    ``guest user-data --mount`` and ``nova-serials-guest mount`` refuse a path
    where a disk would hide files that the system needs, such as ``/etc``,
    ``/var`` or ``/home``. Mounts that are in a guest's fstab stay.
  - |
    If tenants use a saved output of ``guest user-data`` as one part of their
    user data, run the command again and give them the new file.
security:
  - |
    ``-f shell`` escapes ``$``, backquotes and backslashes. Before, a script
    that evaluated the output ran a command that was in a directory's path.
  - |
    Clients that send nothing, or send slowly, no longer block
    ``metrics --listen``. Restart that service after the upgrade.
fixes:
  - |
    As a later part of a server's user data, the output of ``guest user-data``
    no longer replaces the tenant's ``write_files``, ``runcmd`` and ``mounts``.
  - |
    ``flavor specs`` checks the whole of each size, and not only its first
    11 digits.
  - |
    A damaged file of the last metrics, of an erase's progress, or of a
    mirror's last check or clean stop counts as absent. It no longer stops a
    command or a mirror. For a check, a warning asks you to run it again.
  - |
    If ``metrics --output`` cannot start, it sets
    ``nova_serials_reading_fresh`` to 0 in the old file.
