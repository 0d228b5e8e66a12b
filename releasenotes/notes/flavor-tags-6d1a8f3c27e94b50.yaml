---
features:
  - |
    The extra specs ``disk_tag:root``, ``disk_tag:ephemeral`` and
    ``disk_tag:swap`` tag a flavor's own disks. A plain ``server create`` then
    gives their entries in the device metadata, and the guest tool links them in
    ``/dev/disk/by-tag``. A tenant's own tags win, and a disk keeps its tag
    through a resize.
upgrade:
  - |
    From the first release: upgrade every compute host before you set
    ``disk_tag:`` extra specs. Restart nova-api after its upgrade, so that it
    validates them.
