"""Repairing the swap mapping that a resize recreates."""

from typing import Any

from nova import block_device
import nova.conf
from nova.virt.libvirt import blockinfo

from nova_serials.identity import record as records
from nova_serials.virt import block_device as devices
from nova_serials.virt import compat

CONF = nova.conf.CONF


def repair(
    instance: Any, info: devices.BlockDeviceInfo, entry: records.Entry
) -> None:
    """Give the mapping its tag back, and a device name that is free."""
    swap = info['swap']
    bdm = compat.bdm_of(swap)
    if entry.tag and not bdm.tag:
        bdm.tag = entry.tag
        bdm.save()
    if not swap['device_name']:
        _keep_clear_of_volumes(instance, info)


def _keep_clear_of_volumes(
    instance: Any, info: devices.BlockDeviceInfo
) -> None:
    mapping = blockinfo.get_disk_info(
        CONF.libvirt.virt_type, instance, instance.image_meta, info
    )['mapping']
    chosen = mapping.get('disk.swap')
    # Nova's choice is left unsaved where it works: a saved name could take
    # the place that a later resize needs for the flavor's ephemeral disk.
    if chosen and block_device.prepend_dev(chosen['dev']) in mapping:
        free = blockinfo.find_disk_dev_for_disk_bus(mapping, chosen['bus'])
        info['swap']['device_name'] = block_device.prepend_dev(free)
        info['swap'].save()
