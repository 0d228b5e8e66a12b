---
features:
  - |
    A server with its root on Ceph and other disks on groups can migrate live.
    A resize takes a disk from Ceph to a group, and back.
  - |
    Cold moves work where SSH ends in a container without drives, as under
    Kolla. The manual covers Kolla-Ansible and OpenStack-Ansible, and there is
    a DevStack plug-in.
  - |
    Commands that root runs use the libvirt password of the user ``nova``.
upgrade:
  - |
    From the first release: ``volume receive`` passes the disks to
    nova-compute, and no longer needs sudo. Restart nova-compute after the
    install, or cold moves of grouped disks to that host are refused.
  - |
    From the first release: in a container, the host's records go to
    ``/var/lib/libvirt/nova-serials``. Copy ``/var/lib/nova-serials`` there
    before you replace the old container.
security:
  - |
    ``volume receive`` makes volumes only for a move that Nova has under way to
    that host.
