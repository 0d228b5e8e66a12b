"""Which of an instance's disks are on USB, and what its QEMU can start."""

from collections.abc import Callable
from collections.abc import Collection
from collections.abc import Iterable
import contextlib
from typing import Any

from nova import exception
import nova.conf
from nova.virt import driver
from nova.virt.libvirt import blockinfo
from oslo_log import log as logging

from nova_serials.identity import domain as domains
from nova_serials.identity import names
from nova_serials.identity import record as records
from nova_serials.identity import serial
from nova_serials.identity import usb
from nova_serials.virt import block_device as devices
from nova_serials.virt import errors
from nova_serials.virt.serials import device_metadata

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)

# Asks libvirt, so it is called only for a disk that depends on the answer.
QemuVersion = Callable[[], int]

# The root disk of an ISO image is a CD-ROM.
_IMAGE_BUSES = ('image_hw_disk_bus', 'image_hw_cdrom_bus')


def layout(instance: Any, info: devices.BlockDeviceInfo) -> Any:
    """Ask Nova where it would put the disks."""
    # A copy, since Nova writes a device name into a swap device with none.
    return blockinfo.get_disk_info(
        CONF.libvirt.virt_type,
        instance,
        instance.image_meta,
        info | {'swap': info.get('swap') and dict(info['swap'])},
    )


def local_names(instance: Any, info: devices.BlockDeviceInfo) -> set[str]:
    """Name the local disks on USB. Most instances need no layout for that."""
    asked_for = [
        *map(instance.system_metadata.get, _IMAGE_BUSES),
        *(device.get('disk_bus') for device in devices.local_devices(info)),
    ]
    if 'usb' not in asked_for:
        return set()
    return {
        name
        for name, place in layout(instance, info)['mapping'].items()
        if names.takes_serial(name) and place['bus'] == 'usb'
    }


def shorten_new(
    instance: Any,
    on_usb: Collection[str],
    record: records.Record,
    known: records.Record,
    domain: domains.Domain | None,
) -> records.Record:
    """Shorten each serial that the guest has never seen whole on USB.

    :param known: the record, before it was completed.
    """
    whole = _whole(record, on_usb)
    if not whole:
        return record
    short = usb.never_shown_whole(whole, known, domain)
    if domain is None and instance.launched_at is not None:
        # The device metadata remembers the domain that is gone.
        listed = device_metadata.listed_serials(instance)
        if not known and any(record[n].serial in listed for n in whole):
            short = {name for name in whole if record[name].held}
        short |= {n for n in whole if serial.short(record[n].serial) in listed}
    return usb.shorten(record, short)


def fit_qemu(
    instance: Any,
    on_usb: Collection[str],
    record: records.Record,
    qemu_version: QemuVersion,
) -> records.Record:
    """Shorten the other serials too, if this host's QEMU refuses them."""
    whole = _whole(record, on_usb)
    if not whole or not usb.refuses_whole_serials(qemu_version()):
        return record
    LOG.warning(
        'The USB serials of %s change from 36 characters to their first 20, '
        'because QEMU 9.1 and later accept no more.',
        ', '.join(sorted(whole)),
        instance=instance,
    )
    return usb.force_short(record, whole)


def check_saved_memory(
    domain: domains.Domain | None, qemu_version: QemuVersion
) -> None:
    """Refuse to save or restore a guest that this QEMU cannot restore.

    libvirt lets no serial change under a guest's saved memory.
    """
    whole = list(filter(usb.is_whole, domain.disks if domain else ()))
    if whole and usb.refuses_whole_serials(qemu_version()):
        raise errors.Refused(
            reason=_refusal(
                [disk.name for disk in whole if disk.name],
                [disk.target for disk in whole if not disk.name],
                "this host's QEMU could not resume the guest",
                'Hard-reboot the server',
            )
        )


def check_live_arrival(instance: Any, info: devices.BlockDeviceInfo) -> None:
    """Refuse a running guest that this host's strict QEMU cannot take.

    Only the source has the domain, and it may run any release or none of
    ours. So this goes by the record, and by the device metadata, which was
    built from the domain.
    """
    record: records.Record = {}
    # A live migration needs no record, so a bad one does not stop it.
    with contextlib.suppress(records.RecordError):
        record = records.load(instance.system_metadata)
    entries = {n: record[n] for n in local_names(instance, info) & {*record}}
    listed = device_metadata.listed_serials(instance) if entries else set()
    local = [
        name
        for name, entry in entries.items()
        if entry.serial in listed
        or (
            entry.shown_on('usb') == entry.serial
            and serial.short(entry.serial) not in listed
        )
    ]
    volumes = [
        volume.volume_id
        for volume in driver.block_device_info_get_mapping(info)
        if volume['disk_bus'] == 'usb'
    ]
    if local or volumes:
        reason = _refusal(
            local,
            volumes,
            'the destination cannot take the running guest',
            'Choose a host with an older QEMU, or migrate the server cold',
        )
        # The conductor logs a host that it passes over at debug level only.
        LOG.warning('%s', reason, instance=instance)
        raise exception.MigrationPreCheckError(reason=reason)


def _whole(record: records.Record, on_usb: Iterable[str]) -> set[str]:
    return {n for n in on_usb if n in record and not record[n].short_on_usb}


def _refusal(
    local: list[str], volumes: list[str], effect: str, remedy: str
) -> str:
    # Nova keeps the first 255 characters of a fault, so the disks come last.
    fix = (
        'Detach the USB volumes first'
        if volumes
        else f'{remedy}, which shortens the serials'
    )
    return (
        f'QEMU 9.1 and later refuse a USB serial of over 20 characters, so '
        f'{effect}. {fix}. Disks: {", ".join(sorted(local) + volumes)}.'
    )
