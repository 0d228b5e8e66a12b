---
features:
  - |
    The flavor extra specs ``disk_group:root``, ``disk_group:ephemeral`` and
    ``disk_group:swap`` put a server's local disks on disk groups.
    ``disk_group:exclusive`` asks for whole drives, and ``disk_group:replicas``
    for mirrors. ``nova-serials flavor specs`` prints all the specs that such a
    flavor needs. Cold migration, resize and live block migration carry the
    data.
  - |
    Each group is an inventory in placement. ``DiskGroupFilter`` keeps a server
    off hosts where its disks do not fit on the drives, and
    ``DiskGroupWeigher`` spreads or packs servers.
  - |
    ``nova-serials volume orphans`` lists the volumes that servers have left on
    a host, and erases those that you name.
upgrade:
  - |
    When you set ``[disk_groups] groups_file``, nova-compute claims the blank
    drives that the file matches. Read ``nova-serials group plan`` before you
    restart it.
issues:
  - |
    An evacuation recreates grouped disks, so their data is lost, even where
    the default storage is shared. Grouped disks do not migrate live between
    hosts that share the instances directory.
