---
features:
  - |
    ``openstack server event list`` tells the tenant when a disk on a local
    group is lost, degraded, recreated or healthy again.
upgrade:
  - |
    A disk that is already lost or degraded gets its entry in the event list
    when the new nova-compute starts.
