---
features:
  - |
    The extra spec ``disk_group:backup=6h`` has nova-compute back up a server's
    grouped root and ephemeral disks at that interval. restic 0.14 or later
    stores them in the place that ``[backups] repository`` names. A deleted
    server's backups are removed after ``keep_deleted_days``.
  - |
    An evacuation and ``volume recreate`` fill a server's disks from its newest
    backup. A shelve takes a backup, and the unshelve restores the ephemerals.
    ``openstack server event list`` says from when the data is.
  - |
    ``nova-serials backup list``, ``create``, ``restore`` and ``delete`` take a
    server's name or id. ``backup list --all-hosts``, the metrics ``nova_serials_backup_*``
    and the alert ``NovaSerialsBackupOverdue`` show each server's age of backup.
    ``doctor`` tries the repository.
