---
features:
  - |
    ``nova-serials guest user-data`` prints cloud-init user data that installs
    the guest tool. ``--mount TAG:PATH`` mounts a disk by its tag, as does the
    new ``nova-serials-guest mount``. A disk is formatted only if it holds
    nothing but zeros. The manual has a page for tenants.
  - |
    ``nova-serials guest user-data --windows`` prints a script for
    cloudbase-init, with a PowerShell tool that lists, resolves and mounts
    tags. It is tested in PowerShell 7 on Linux. Windows itself was not run.
  - |
    The work of ``nova-serials-guest`` is now linear in the number of disks.
upgrade:
  - |
    ``make-user-data`` now needs ``python3``, and does the same as
    ``nova-serials guest user-data --mount scratch:/scratch``. So a disk tagged
    ``scratch`` that holds nothing but zeros is now formatted. A copy of the
    script that you have edited works as before.
