---
upgrade:
  - |
    From the first release: upgrade and restart nova-scheduler.
    ``schedulerStrategy`` then decides where a server with grouped disks goes,
    ahead of free RAM and CPU. With the default, ``spreadout``, that is the
    host with the most free space in the group. To leave the choice to Nova's
    weighers, set ``[grouped_disks] weight_multiplier`` to 0. If you raised
    that option to make a strategy work, you can remove it.
fixes:
  - |
    ``binpack`` now packs and ``spreadout`` now spreads beside Nova's default
    weighers, which used to outweigh both. This also holds within one request
    for many servers. Failed builds, cells and a server group's soft policy
    still come first. Flavors with no group are placed as before.
  - |
    A server that was deleted near the end of a resize or a cold migration left
    the copy of its grouped disks on the destination. The copy is now erased
    with the server. ``nova-serials volume orphans`` lists any that remain.
other:
  - |
    Nova's unified limits can cap a project's gigabytes on a group. By default
    a group has no limit.
