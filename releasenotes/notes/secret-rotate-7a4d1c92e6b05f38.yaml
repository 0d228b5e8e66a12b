---
features:
  - |
    ``nova-serials secret rotate`` gives a host a new secret for its encrypted
    disks, under running guests and with no data copied. Back up the new secret
    afterwards.
  - |
    Each erase and each destroyed key leaves a line of JSON in ``audit.log`` in
    ``[replicas] state_path``, with the volume, its server, the drive's serial,
    the method and the time.
  - |
    ``volume list --long`` has the column ``encrypted``.
upgrade:
  - |
    Install ``cryptsetup`` on compute hosts that encrypt. New encrypted disks
    are then created much faster, in the same format. ``secret rotate`` needs
    it. Restart nova-compute after the upgrade, before the first rotation.
  - |
    nova-compute no longer logs ``Erased volume``. It logs each line of the
    audit log, after ``Audit:``.
