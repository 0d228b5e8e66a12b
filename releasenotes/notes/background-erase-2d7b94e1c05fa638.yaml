---
features:
  - |
    nova-compute erases deleted volumes in the background, at low I/O priority,
    and continues after a restart. Deleting, rebuilding or shelving a server,
    confirming or reverting a move, and starting nova-compute do not wait for
    it. ``group show`` gives the bytes left, the rate and the time left.
    ``volume delete --no-wait`` leaves the erase to nova-compute.
  - |
    Drives that promise zeros after an unmap are unmapped, not written. A thin
    or solid-state drive gets its blocks back.
  - |
    nova-scheduler prefers the hosts on which a build need not wait for an
    erase.
upgrade:
  - |
    From the first release: nova-compute starts to erase the free space of
    drives that was never used. To prevent that, set
    ``[disk_groups] erase_ahead = false``.
  - |
    From the first release: listings and ``doctor`` are read-only. To finish an
    interrupted change of a mirror, run ``replica watch`` or ``replica start``.
  - |
    From the first release: if ``[nova_serials_privsep] helper_command`` is
    set, nova-compute adds its ``--config-file`` and ``--config-dir`` arguments
    at the end of the command. Make sure that sudo allows them.
security:
  - |
    The privsep helper trusted its caller's paths. A process with the rights of
    nova-compute could take over any block device, and make files and links as
    root. The helper now reads the configuration itself, and acts only on the
    volumes of nova-serials.
fixes:
  - |
    An unresponsive drive blocked the other groups for ever. They now wait
    once, for 30 seconds to two minutes. Processes get the host's lock in the
    order in which they asked.
  - |
    With udev, the device node of an idle RAW volume could vanish while another
    volume changed. An image was then copied to a regular file in ``/dev``.
