---
features:
  - |
    Deleting, rebuilding or shelving a server, confirming or reverting a move,
    and starting nova-compute no longer wait for grouped disks to be zeroed.
    nova-compute erases them in the background, at low I/O priority, and goes on
    after a restart. ``group show`` gives the bytes left, the rate and the time
    left. ``volume delete --no-wait`` leaves the erase to nova-compute.
  - |
    Drives that promise zeros after an unmap are unmapped, not written. A thin
    or solid-state drive gets its blocks back.
upgrade:
  - |
    nova-compute zeroes the free space of drives that was never used. To keep it
    from doing so, set ``[disk_groups] erase_ahead = false``.
  - |
    Upgrade nova-scheduler too. An older one works, but does not prefer the
    hosts on which a build would not wait for an erase.
  - |
    ``replica list``, ``replica show``, ``replica events``, ``volume list`` and
    ``doctor`` are read-only. They no longer finish an interrupted change.
    ``replica watch`` does that, and so does ``replica start``.
  - |
    If ``[nova_serials_privsep] helper_command`` is set, nova-compute adds its
    ``--config-file`` and ``--config-dir`` arguments at the end of the command.
    Make sure that sudo allows them.
security:
  - |
    The privsep helper trusted its caller's paths. A process with the rights of
    nova-compute could take over any block device, and make files and links as
    root. The helper now reads the configuration itself, and acts only on the
    volumes of nova-serials.
fixes:
  - |
    A drive that hangs blocked the other groups for ever. They now wait once,
    for 30 seconds to two minutes. Processes get the host's lock in the order
    in which they asked.
  - |
    With udev, the device node of an idle RAW volume could vanish while another
    volume changed. An image was then copied to a regular file in ``/dev``.
