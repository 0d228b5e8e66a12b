---
features:
  - |
    The extra spec ``disk_group:encrypted=true`` encrypts a flavor's grouped
    disks, each with a key of its own. A delete destroys the key at once. Use
    ``nova-serials flavor specs --encrypted``, and back up each host's secret
    file. Hosts with disk groups report the trait
    ``CUSTOM_DISK_GROUP_ENCRYPTION``.
upgrade:
  - |
    From the first release: upgrade the API and scheduler hosts before you use
    ``disk_group:encrypted``.
