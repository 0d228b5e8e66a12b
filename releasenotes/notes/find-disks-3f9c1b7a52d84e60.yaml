---
features:
  - |
    ``nova-serials-guest`` finds disks by device tag inside a guest, and keeps
    ``/dev/disk/by-tag`` so that fstab can name a tag. It is one file for
    Python 3.6 and later.
  - |
    ``nova-serials disk list`` shows an instance's disks with their serials and
    by-id paths, and ``disk find`` names the instance that a serial belongs to.
  - |
    ``nova-serials disk audit`` compares a host's domains with the database,
    with exit codes for monitoring. ``disk adopt`` gives their serials to the
    disks that still wait for one, and ``disk repair`` rewrites a damaged
    record.
upgrade:
  - |
    Run ``nova-serials disk audit`` on a host before you enable the driver. The
    disks that it reports as ``pending`` are those whose identity will change.
