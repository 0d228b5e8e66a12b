"""Serials on Nova's driver block devices, for any virt driver.

Nothing here patches Nova or knows of libvirt: the devices that Nova's own
conversion returns gain a field, and ``block_device_info`` gains an entry.
"""

from collections.abc import Iterable
from typing import Any
from typing import TypeAlias

from nova import block_device
from nova.virt import block_device as driver_block_device
from nova.virt import driver

from nova_serials.identity import serial

BlockDeviceInfo = dict[str, Any]
Device: TypeAlias = driver_block_device.DriverBlockDevice

_SERIAL_FIELD = frozenset(['serial'])


def get_block_device_info(
    instance: Any, bdms: Iterable[Any]
) -> BlockDeviceInfo:
    """Convert mappings as Nova does, then apply :func:`add_serials`."""
    return add_serials(driver.get_block_device_info(instance, list(bdms)))


def add_serials(block_device_info: BlockDeviceInfo) -> BlockDeviceInfo:
    """Give every device a ``serial`` field, and add ``root_disk``.

    The serial of a volume is its id, which is None until Nova has created the
    volume. That of a local disk is the uuid of its mapping, in canonical form.
    ``root_disk`` is the very device that ``image`` or ``block_device_mapping``
    holds, or None if the root disk has no mapping.

    The argument is changed in place, since Nova and its drivers share the
    devices, and is also returned.
    """
    volumes = driver.block_device_info_get_mapping(block_device_info)
    for volume in volumes:
        _set_serial(volume, volume.volume_id)
    for device in local_devices(block_device_info):
        _set_serial(device, serial.canonical(device['uuid']))
    images = driver.block_device_info_get_image(block_device_info)
    block_device_info['root_disk'] = (
        images[0] if images else block_device.get_root_bdm(volumes)
    )
    return block_device_info


def get_root_disk(block_device_info: BlockDeviceInfo | None) -> Device | None:
    return (block_device_info or {}).get('root_disk')


def local_devices(block_device_info: BlockDeviceInfo) -> list[Device]:
    """Return the local root, ephemeral and swap devices."""
    swap = block_device_info.get('swap')
    return [
        *driver.block_device_info_get_image(block_device_info)[:1],
        *driver.block_device_info_get_ephemerals(block_device_info),
        *([swap] if swap else []),
    ]


def _set_serial(device: Device, value: str | None) -> None:
    # Being in _fields makes it an attribute too. The class's set is not ours
    # to change, so the device gets one of its own.
    vars(device)['_fields'] = device._fields | _SERIAL_FIELD
    device.update(serial=value)
