"""Applying the serial rules to one instance, and keeping its record."""

from collections.abc import Iterable
from collections.abc import Iterator
from collections.abc import Mapping
import contextlib
from typing import Any
from typing import NamedTuple

from nova import block_device
from nova import objects
import nova.conf
from nova.virt import block_device as driver_block_device
from nova.virt import driver
from oslo_log import log as logging

from nova_serials.identity import domain as domains
from nova_serials.identity import domain_xml
from nova_serials.identity import names
from nova_serials.identity import record as records
from nova_serials.identity import rules
from nova_serials.identity import serial
from nova_serials.identity import tags
from nova_serials.identity import usb
from nova_serials.virt import block_device as devices
from nova_serials.virt import compat
from nova_serials.virt import errors
from nova_serials.virt.serials import device_metadata
from nova_serials.virt.serials import swap
from nova_serials.virt.serials import usb_disks

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)

_KINDS: dict[type, rules.Kind] = {
    driver_block_device.DriverImageBlockDevice: 'root',
    driver_block_device.DriverEphemeralBlockDevice: 'ephemeral',
    driver_block_device.DriverSwapBlockDevice: 'swap',
}


class Unmapped(NamedTuple):
    """Stands in for the device of a disk for which Nova passes none."""

    serial: str | None


@errors.as_fault()
def restore(instance: Any, domain: domains.Domain | None) -> records.Record:
    """Return the record, after saving whatever the domain adds to it."""
    stored = records.load(instance.system_metadata)
    record = rules.recover(stored, domain)
    if record != stored:
        LOG.warning(
            'Recovered the record of disk serials from the domain.',
            instance=instance,
        )
        _save(instance, record)
    return record


@errors.as_fault()
def prepare(
    instance: Any,
    info: devices.BlockDeviceInfo,
    domain: domains.Domain | None,
    qemu_version: usb_disks.QemuVersion | None = None,
) -> records.Record:
    """Decide every serial before Nova lays out the guest's disks.

    The record is completed and saved, and the ephemerals in ``info`` take
    their recorded order.

    :param qemu_version: given if the guest is to start on this host.
    """
    record = restore(instance, domain)
    bound = _put_in_order(info, record, domain)
    disks = dict.fromkeys(_names_without_bdms(instance, info)) | bound
    completed = rules.complete(
        instance.uuid,
        disks,
        record,
        [volume.volume_id for volume in _volumes(info) if volume.volume_id],
        _held_back(instance, info, disks, record, domain),
    )
    on_usb = usb_disks.local_names(instance, info)
    completed = usb_disks.shorten_new(
        instance, on_usb, completed, record, domain
    )
    if qemu_version is not None:
        # The record may have missed a revert, or a move that failed.
        completed = usb.undo_forced(completed, domain)
        completed = usb_disks.fit_qemu(
            instance, on_usb, completed, qemu_version
        )
    if completed != record:
        _save(instance, completed)
    if domain is not None:
        _warn_of_changes(instance, completed, domain)

    if names.SWAP in bound:
        swap.repair(instance, info, completed[names.SWAP])
    return completed


def secure(instance: Any, domain: domains.Domain | None) -> records.Record:
    """Make sure that the record is whole before the domain is lost."""
    return restore(instance, domain) or prepare(
        instance, load_block_device_info(instance), domain
    )


@errors.as_fault()
def revert(instance: Any, domain: domains.Domain | None) -> None:
    """Undo what the QEMU of a resize's destination did to USB serials."""
    record = restore(instance, domain)
    if (reverted := usb.undo_forced(record, domain)) != record:
        _save(instance, reverted)


@errors.as_fault()
def update_saved_xml(
    instance: Any,
    path: str,
    domain: domains.Domain | None,
    qemu_version: usb_disks.QemuVersion,
) -> None:
    """Bring the XML that a rescue put aside up to date with the record."""
    record = restore(instance, domain)
    with open(path) as file:
        saved = domains.parse(file.read()).local_disks
    on_usb = [name for name in saved if saved[name].bus == 'usb']
    fitted = usb_disks.fit_qemu(instance, on_usb, record, qemu_version)
    if fitted != record:
        _save(instance, fitted)
    # An older instance keeps the serials that it gained in the rescue.
    domain_xml.update_serials_in_file(path, fitted)


@contextlib.contextmanager
def rebuilding(
    instance: Any, domain: domains.Domain | None, *, evacuate: bool
) -> Iterator[None]:
    """Check the record, and show held disks if the rebuild goes ahead."""
    record = (restore if evacuate else secure)(instance, domain)
    try:
        yield
    except NotImplementedError:
        # That tells Nova to do the rebuild itself.
        if not evacuate:
            # The new image may move disks to USB, which only the old domain
            # can tell.
            info = load_block_device_info(instance)
            on_usb = usb_disks.local_names(instance, info)
            adopted = records.adopt(
                usb_disks.shorten_new(instance, on_usb, record, record, domain)
            )
            if adopted != record:
                _save(instance, adopted)
        raise


@errors.as_fault()
def for_guest(
    instance: Any,
    info: devices.BlockDeviceInfo | None,
    mapping: Mapping[str, Any],
    qemu_version: usb_disks.QemuVersion,
) -> dict[str, devices.Device | Unmapped]:
    """Return what holds the ``serial`` of each disk in Nova's disk mapping.

    That is the disk's device in ``info``, if it has one. The devices get the
    field here, not earlier: Nova first formats and masks all of them for its
    debug log, which is slow.
    """
    record = records.load(instance.system_metadata)
    unrecorded = list(filter(names.takes_serial, mapping.keys() - record))
    if unrecorded:
        # Nova has come by a way that does not lead through prepare().
        whole = dict(info) if info else load_block_device_info(instance)
        record = prepare(instance, whole, None, qemu_version)
        record = rules.complete(
            instance.uuid, dict.fromkeys(unrecorded), record
        )
        _save(instance, record)

    local = {name: mapping[name]['bus'] for name in record if name in mapping}
    if on_usb := {name for name in local if local[name] == 'usb'}:
        record = usb.shorten(record, _only_for_rescue(instance, info, local))
        record = usb_disks.fit_qemu(instance, on_usb, record, qemu_version)

    named = dict(_named(devices.add_serials(info))) if info else {}
    holders: dict[str, devices.Device | Unmapped] = {}
    for name, bus in local.items():
        shown = record[name].shown_on(bus)
        if name in named:
            named[name].update(serial=shown)
            holders[name] = named[name]
        else:
            holders[name] = Unmapped(shown)
    for volume in _volumes(info) if info else ():
        # Nova finds a volume's disk again by the serial of its connection.
        if connected := (volume['connection_info'] or {}).get('serial'):
            volume.update(serial=connected)
        holders[block_device.prepend_dev(volume['mount_device'])] = volume
    return holders


@errors.as_fault()
def check_volume(
    instance: Any,
    domain: domains.Domain | None,
    connection_info: Mapping[str, Any],
    mountpoint: str,
) -> None:
    """Refuse a volume that the guest could take for another of its disks.

    Nova's live migration would also rewrite a local disk into a volume that
    has the same serial.
    """
    owners = rules.serial_owners(restore(instance, domain))
    for disk in domain.disks if domain else ():
        # The disk at the mount point, if any, is being swapped out.
        if disk.serial and disk.target != block_device.strip_dev(mountpoint):
            owners.setdefault(serial.short(disk.serial), disk.target)
    if connection_info.get('serial'):
        rules.check_volume(connection_info['serial'], owners)


def load_block_device_info(instance: Any) -> devices.BlockDeviceInfo:
    """Read what Nova would have passed, where it passes nothing."""
    bdms = objects.BlockDeviceMappingList.get_by_instance_uuid(
        instance.obj_context, instance.uuid
    )
    info: devices.BlockDeviceInfo = driver.get_block_device_info(
        instance, bdms
    )
    info['block_device_mapping'] = [
        volume for volume in _volumes(info) if volume['connection_info']
    ]
    return info


def load_in_order(instance: Any) -> devices.BlockDeviceInfo:
    """The same, with the ephemerals in their recorded order."""
    info = load_block_device_info(instance)
    _put_in_order(info, records.load(instance.system_metadata), None)
    return info


def guest_format(instance: Any, disk: str) -> str | None:
    """Return the file system that was asked for on an ephemeral, if any."""
    device = dict(_named(load_in_order(instance))).get(disk)
    return device.get('guest_format') if device else None


def own_tags(
    instance: Any, bdms: Iterable[Any], domain: domains.Domain | None
) -> tags.OwnTags:
    """Name the local disks, each with the tag of its mapping or None."""
    info = driver.get_block_device_info(instance, list(bdms))
    # Without the record: a damaged one must not fail an interface's attach.
    bound = rules.bind(map(_bdm, devices.local_devices(info)), {}, domain)
    return dict.fromkeys(_names_without_bdms(instance, info)) | {
        name: bdm.tag for name, bdm in bound.items()
    }


def _put_in_order(
    info: devices.BlockDeviceInfo,
    record: records.Record,
    domain: domains.Domain | None,
) -> dict[str, rules.Bdm]:
    """Sort the ephemerals by their disks, and return each disk's mapping."""
    local = {_bdm(device): device for device in devices.local_devices(info)}
    bound = rules.bind(local, record, domain)
    info['ephemerals'] = [
        local[bound[names.ephemeral(index)]]
        for index in range(len(info.get('ephemerals') or ()))
    ]
    return bound


def _volumes(info: devices.BlockDeviceInfo) -> list[devices.Device]:
    return list(driver.block_device_info_get_mapping(info))


def _named(
    info: devices.BlockDeviceInfo,
) -> Iterator[tuple[str, devices.Device]]:
    for device in driver.block_device_info_get_image(info)[:1]:
        yield names.ROOT, device
    for index, device in enumerate(info.get('ephemerals') or ()):
        yield names.ephemeral(index), device
    if info.get('swap'):
        yield names.SWAP, info['swap']


def _only_for_rescue(
    instance: Any,
    info: devices.BlockDeviceInfo | None,
    buses: Mapping[str, str],
) -> set[str]:
    """Name the disks that are not on USB outside a rescue."""
    if names.RESCUE in buses and buses.get(names.ROOT) == 'usb':
        # A legacy rescue moves the root disk to the rescue image's bus.
        usual = info or load_block_device_info(instance)
        if names.ROOT not in usb_disks.local_names(instance, usual):
            return {names.RESCUE, names.ROOT}
    return {names.RESCUE}


def _bdm(device: devices.Device) -> rules.Bdm:
    bdm = compat.bdm_of(device)
    return rules.Bdm(
        id=bdm.id,
        kind=_KINDS[type(device)],
        uuid=serial.canonical(bdm.uuid),
        device_name=block_device.prepend_dev(bdm.device_name),
        tag=bdm.tag,
    )


def _names_without_bdms(
    instance: Any, info: devices.BlockDeviceInfo
) -> list[str]:
    """Name the disks that Nova makes from the flavor alone."""
    made = {
        names.ROOT: not block_device.get_root_bdm(_volumes(info)),
        names.UNMAPPED_EPHEMERAL: (
            instance.ephemeral_gb and not info['ephemerals']
        ),
        names.SWAP: instance.flavor.swap,
    }
    return [name for name in made if made[name]]


def _held_back(
    instance: Any,
    info: devices.BlockDeviceInfo,
    disks: Mapping[str, rules.Bdm | None],
    record: records.Record,
    domain: domains.Domain | None,
) -> set[str]:
    if record.keys() >= disks.keys() or instance.launched_at is None:
        return set()
    layout = usb_disks.layout(instance, info)
    buses = {
        name: layout['mapping'].get(name, {}).get('bus', layout['disk_bus'])
        for name in disks
    }
    if not record and domain is None:
        LOG.warning(
            'There is no record of disk serials and no domain to recover one '
            'from. Deriving it from the block device mappings in id order.',
            instance=instance,
        )
        # If the record was lost, the device metadata may still prove that
        # the disks of a bus were not held back.
        listed = {*map(serial.short, device_metadata.listed_serials(instance))}
        shown = {
            buses[name]
            for name, bdm in disks.items()
            if bdm and bdm.uuid and serial.short(bdm.uuid) in listed
        }
        buses = {n: bus for n, bus in buses.items() if bus not in shown}
    held = rules.held_back(
        buses, record, domain, CONF.serials.existing_instances
    )
    if held:
        LOG.info(
            'Holding back the serials of %s until "nova-serials disk adopt" '
            'or a rebuild.',
            ', '.join(sorted(held)),
            instance=instance,
        )
    return held


def _warn_of_changes(
    instance: Any, record: records.Record, domain: domains.Domain
) -> None:
    for name, disk in domain.local_disks.items():
        recorded = record[name].shown_on(disk.bus) if name in record else None
        if disk.serial and not (recorded or '').startswith(disk.serial):
            LOG.warning(
                'The serial of %s changes from %s in the domain to %s in the '
                'record.',
                name,
                disk.serial,
                recorded or 'none',
                instance=instance,
            )


def _save(instance: Any, record: records.Record) -> None:
    for name in record:
        instance.system_metadata.pop(records.USB_KEY_PREFIX + name, None)
    instance.system_metadata.update(records.dump(record))
    instance.save()
