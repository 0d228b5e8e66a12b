"""The entries of local disks in an instance's device metadata.

They come from the domain and not from the record, so that a guest is never
told of a serial that it will have only after its next hard reboot.
"""

from collections.abc import Callable
from collections.abc import Iterable
from collections.abc import Mapping
from typing import Any

from nova import block_device
from nova import objects
from nova.virt import block_device as driver_block_device

from nova_serials.identity import names


def local_disk_name(disk: Any, tagged_bdms: Mapping[str, Any]) -> str | None:
    """Name a disk of the domain, if it is local and any disk has a tag."""
    for bdm in tagged_bdms.values():
        return _name(bdm.instance_uuid, disk)
    return None


def local_disk_entry(
    name: str, disk: Any, bus: Any, tagged_bdms: Mapping[str, Any]
) -> Any:
    """Return the entry of a local disk, or None if it has no tag."""
    for device_name, bdm in tagged_bdms.items():
        if _describes(bdm, name, device_name == disk.target_dev):
            return _entry(disk, bus, bdm.tag)
    return None


def with_tags(
    metadata: Any,
    instance_uuid: str,
    tags: Mapping[str, str],
    disks: Iterable[Any],
    bus_of: Callable[[Any], Any],
) -> Any:
    """Add an entry for each disk of the domain that ``tags`` names.

    As in Nova, metadata with no entry is None.
    """
    entries = [
        _entry(disk, bus_of(disk), tags[name])
        for disk in disks
        if (name := _name(instance_uuid, disk)) and name in tags
    ]
    if not entries:
        return metadata
    return objects.InstanceDeviceMetadata(
        devices=[*entries, *(metadata.devices if metadata else ())]
    )


def listed_serials(instance: Any) -> set[str]:
    """Return the serials that the guest was last told of."""
    metadata = instance.device_metadata
    return {
        device.serial
        for device in (metadata.devices if metadata else [])
        if isinstance(device, objects.DiskMetadata)
        and 'serial' in device
        and device.serial
    }


def _name(instance_uuid: str, disk: Any) -> str | None:
    return names.from_source(
        instance_uuid, disk.source_path or disk.source_name
    )


def _entry(disk: Any, bus: Any, tag: str) -> Any:
    entry = objects.DiskMetadata(tags=[tag], serial=disk.serial)
    if bus:
        entry.bus = bus
    return entry


def _describes(bdm: Any, name: str, same_device_name: bool) -> bool:
    # A device name does not identify the root, which a legacy rescue moves,
    # or swap, whose mapping may have none.
    if name == names.ROOT:
        return bool(driver_block_device.is_local_image(bdm))
    if name == names.SWAP:
        return bool(block_device.new_format_is_swap(bdm))
    return bool(
        names.is_ephemeral(name)
        and same_device_name
        and block_device.new_format_is_ephemeral(bdm)
    )
