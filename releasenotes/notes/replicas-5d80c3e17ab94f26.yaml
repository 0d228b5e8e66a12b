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
    After a crash, a mirrored volume with a missing replica does not start by
    default, because that replica may be the newest. Bring its drive back, or
    run ``nova-serials replica start NAME --force``.
