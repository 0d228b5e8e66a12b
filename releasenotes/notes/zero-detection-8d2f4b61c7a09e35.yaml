---
features:
  - |
    A live migration no longer sends the zeros of a disk on drives, if both
    hosts have libvirt 10.9 or later.
security:
  - |
    A live migration sent an encrypted disk's data in plain text, unless
    ``[libvirt] live_migration_with_native_tls`` was set. The source host now
    refuses such a migration.
upgrade:
  - |
    To migrate servers with encrypted disks live, set
    ``[libvirt] live_migration_with_native_tls``. If the network of live
    migrations is already encrypted, set
    ``[grouped_disks] migration_network_is_encrypted`` instead. Cold
    migrations need neither.
