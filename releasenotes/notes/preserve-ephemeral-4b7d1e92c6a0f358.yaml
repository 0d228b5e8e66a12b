---
features:
  - |
    ``openstack server rebuild --preserve-ephemeral`` keeps ephemeral disks that
    are on a group, with their data and serials. If it cannot, the rebuild is
    refused, and the server no longer goes to ``ERROR``.
