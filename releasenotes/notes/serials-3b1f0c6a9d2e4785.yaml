---
features:
  - |
    With ``compute_driver = serials.LibvirtDriver``, on Nova 31 to 34, every
    local root, ephemeral and swap disk has a serial that holds for the
    instance's life, and the device metadata gives it for tagged disks.
    ``nova-serials doctor`` checks a host.
upgrade:
  - |
    The virtio disks of existing instances gain a serial at their next hard
    reboot. Disks on other buses wait for ``nova-serials disk adopt`` or a
    rebuild. Set ``[serials] existing_instances`` before you enable the driver
    to choose otherwise.
