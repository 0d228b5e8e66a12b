---
features:
  - |
    A Tempest plugin checks that local disks have serials, and that the
    metadata of tagged disks matches what the guest sees. Run it with
    ``tempest run --regex '^nova_serials'``.
