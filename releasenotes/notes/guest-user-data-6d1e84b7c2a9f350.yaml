---
features:
  - |
    ``nova-serials guest user-data`` prints cloud-init user data that installs
    the guest tool. ``--mount TAG:PATH`` mounts a disk by its tag, as does
    ``nova-serials-guest mount``. A disk is formatted only if it holds nothing
    but zeros.
  - |
    ``nova-serials guest user-data --windows`` prints a script for
    cloudbase-init, with a PowerShell tool that lists, resolves and mounts
    tags. It is tested in PowerShell 7 on Linux, and not on Windows.
