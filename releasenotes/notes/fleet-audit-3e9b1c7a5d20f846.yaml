---
features:
  - |
    ``nova-serials volume list --all-hosts`` names each lost, degraded or
    failing disk with its host, server and project, from Nova's databases.
  - |
    ``nova-serials disk audit --all-hosts`` holds servers, volumes and
    placement's allocations against each other. It names a volume that nobody
    pays for, an allocation with no volume, and a move that has not ended, each
    with its fix. It needs ``[placement_database] connection``.
  - |
    ``group list --all-hosts`` shows the hosts that are down or disabled,
    cordoned drives, and a missing secret. ``--fits`` leaves out the hosts that
    are down or disabled.
upgrade:
  - |
    Grant a read-only account ``SELECT`` on each cell's ``services``. Without
    that, ``group list --all-hosts`` warns, and cannot tell which hosts are down.
  - |
    A host with disk groups adds the items ``disk_group_faults`` and
    ``disk_group_audit`` to its compute node's ``stats``. Older schedulers and
    commands ignore them. Until a host is upgraded, the new commands cannot name
    its volumes, and say so.
