---
features:
  - |
    A resize to a flavor with more ephemeral space grows a grouped ephemeral
    disk that took its size from the flavor, with its data and serial. Sizes
    that a tenant chose stay.
  - |
    ``volume extend`` on a server's disk reaches the running guest at once, and
    works on encrypted disks. ``disk list`` shows the new size, and the disk
    keeps it when the server is moved, rebuilt, evacuated or shelved.
upgrade:
  - |
    If an earlier resize charged for ephemeral space that it did not give, the
    disk grows at the server's next resize or cold migration.
  - |
    Placement now reserves the room of grouped disks that no allocation pays
    for: orphans, and what ``volume extend`` has added. Upgrade the scheduler
    too, so that its filter knows of extended disks.
  - |
    ``volume extend`` refuses the disk of a server that is being moved, and a
    volume that a server has left behind.
