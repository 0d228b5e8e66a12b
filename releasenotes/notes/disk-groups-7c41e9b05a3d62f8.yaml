---
features:
  - |
    A groups file in Carina's format sorts a host's blank drives into named LVM
    and RAW groups. ``nova-serials group`` plans, claims and shows them, and
    ``nova-serials volume`` creates, extends and deletes volumes, which always
    start as zeros. No drive is touched until ``[disk_groups] groups_file`` or
    ``--groups-file`` names a file.
  - |
    ``group apply`` adopts an existing LVM volume group that has a group's
    name, if one of its disks matches the group's patterns. It gets a tag and
    an extent size of 1 MiB. Its logical volumes are left as they are.
