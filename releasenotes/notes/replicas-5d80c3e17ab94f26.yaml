---
features:
  - |
    ``nova-serials volume create --replicas N`` mirrors a volume on up to five
    drives of its group, with Linux md RAID1. ``nova-serials replica`` shows,
    adds and removes replicas while the volume is in use. Hosts with mirrored
    volumes need mdadm, and should run ``nova-serials-replica-watch.service``.
issues:
  - |
    md has no per-write quorum. ``[replicas] on_quorum_loss = pause`` holds
    writes only once ``replica watch`` has noticed a failure.
  - |
    A mirrored volume that loses a drive while it is stopped needs
    ``nova-serials replica start NAME --force``, since the missing replica
    cannot be shown to be no newer than the others.
