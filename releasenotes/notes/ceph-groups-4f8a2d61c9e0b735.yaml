---
features:
  - |
    A group with ``policy: RBD`` keeps its disks on Ceph, with one pool for
    each number of copies, and a write quorum. An evacuation keeps their data
    and fences the old host; a migration copies nothing. ``replica add`` and
    ``replica remove`` change the copies under a running guest. Placement
    counts the room once for the whole cloud. See "Disk groups on Ceph" in the
    manual.
  - |
    ``flavor specs`` takes ``--shared GROUP=N``. Without it, it looks the
    groups up in Nova's databases or in the host's groups file, if the
    configuration names them.
upgrade:
  - |
    Before you add a group on Ceph, upgrade the schedulers, and each host
    whose groups file gets the entry: the previous release refuses such a
    file. Hosts at that release get no server with such a disk. Load the new
    alert rules.
