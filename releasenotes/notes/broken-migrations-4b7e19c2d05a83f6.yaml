---
features:
  - |
    nova-compute erases a volume that is not in use if its server is deleted,
    or has left the host by a completed migration or evacuation. Other orphans
    wait for ``nova-serials volume orphans``.
upgrade:
  - |
    To recover a move of a server with Cinder volumes, nova-compute needs
    credentials in the ``[cinder]`` section of ``nova.conf``.
  - |
    A live block migration of a server with an ISO config drive or an ISO root
    now needs Nova's SSH between the two hosts, as a cold migration does. This
    is also true with no disk groups. Without it, the migration is rolled back.
  - |
    A host that is not upgraded loses a grouped ISO root in a live migration,
    so an upgraded destination refuses such a server. Migrate it cold, or
    upgrade the source first.
  - |
    At its first start, nova-compute erases the volumes that deleted and moved
    servers have left. To keep one, copy it before you upgrade.
fixes:
  - |
    After a live migration that broke off, the source could start the server
    from old disks while the guest ran on the destination. Now the two hosts
    agree on the current copy, and finish or undo the migration by themselves,
    with its ports, Cinder volumes and allocation. Do not use the recovery
    steps of an older manual: they could erase the current disks.
  - |
    A live block migration that fails, and any that is aborted, leaves the
    server ``ACTIVE`` on Nova 34 too, and not in ``ERROR``.
  - |
    A live migration no longer loses disks. An ISO root and an ISO config drive
    arrive whole. The source keeps its disks if the guest stops during the
    copy. After a failure in post-copy, the guest restarts on the destination.
    ``live_migration_tunnelled``, with which Nova copies no disk, is refused.
  - |
    A live migration works after ``volume extend``.
  - |
    A restart of nova-compute early in a resize or cold migration leaves the
    running guest alone. It could lose its ports and volumes, or have its disk
    damaged. A guest that the move had already shut down now starts again.
  - |
    If nova-compute was killed during a rebuild or an unshelve, a hard reboot
    started the server from half-written disks. It now asks for a rebuild.
