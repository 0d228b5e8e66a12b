---
features:
  - |
    With ``compute_driver = serials.LibvirtDriver``, on Nova 31 to 34, every
    local root, ephemeral and swap disk has a serial that stays the same for
    the instance's life, and the device metadata gives it for tagged disks.
    ``nova-serials doctor`` checks a host.
upgrade:
  - |
    When you enable the driver, the virtio disks of existing instances gain a
    serial at their next hard reboot. Disks on other buses wait for
    ``nova-serials disk adopt`` or a rebuild. To choose otherwise, set
    ``[serials] existing_instances`` first.
