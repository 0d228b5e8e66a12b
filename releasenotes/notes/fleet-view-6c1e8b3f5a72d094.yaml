---
features:
  - |
    ``nova-serials group list --all-hosts`` lists the room and the health of
    every host's groups, from the cell databases. ``--fits SIZE`` keeps those
    that can take a volume of that size. A read-only account will do.
  - |
    ``nova-serials flavor check`` names each flavor whose disk specs are wrong,
    or name a group that no host has, and prints the command that fixes it.
  - |
    ``disk list`` and ``disk find`` show the server's name, project, state and
    host, and the disk's size and group. ``volume list`` and ``group show`` name
    the server behind each volume.
  - |
    In a table, ``--sort-column`` sorts sizes by their value.
upgrade:
  - |
    From the first release: a host with disk groups adds the item
    ``disk_group_health:NAME`` to its compute node's ``stats``. Nova therefore
    writes that row in every periodic resource update.
