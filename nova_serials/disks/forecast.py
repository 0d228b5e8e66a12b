"""What the driver would give an instance at its next hard reboot. No I/O.

This feeds rows of the database to the rules that the driver feeds with Nova's
objects.
"""

from collections.abc import Collection
from collections.abc import Mapping
import contextlib
import dataclasses
from typing import Any
from typing import Literal

from nova_serials.db import instances
from nova_serials.identity import domain as domains
from nova_serials.identity import names
from nova_serials.identity import record as records
from nova_serials.identity import rules
from nova_serials.identity import serial as serials
from nova_serials.identity import size_record
from nova_serials.identity import tags
from nova_serials.identity import usb

State = Literal[
    'recorded', 'unrecorded', 'held', 'absent', 'damaged', 'volume'
]

_MIB = 1 << 20
_GIB = 1 << 30
_BUS_BY_PREFIX = {'vd': 'virtio', 'sd': 'scsi', 'hd': 'ide'}


@dataclasses.dataclass(frozen=True)
class Disk:
    # Nova's name for a local disk, or the device name of a volume.
    name: str
    state: State
    # None while the mapping, whose uuid it will be, has no uuid.
    serial: str | None
    bus: str | None = None
    tag: str | None = None
    # udev names a CD-ROM or a passed-through LUN in other ways.
    is_hard_disk: bool = True
    # It is on USB, and is given only the first 20 characters.
    is_short: bool = False
    # In bytes, if the database knows it.
    size: int | None = None

    @property
    def given_serial(self) -> str | None:
        """The serial as the domain and the device metadata have it."""
        if self.serial and self.is_short:
            return serials.short(self.serial)
        return self.serial

    @property
    def by_id_path(self) -> str | None:
        if not (self.given_serial and self.bus and self.is_hard_disk):
            return None
        if self.state in ('held', 'absent'):
            return None
        return serials.by_id_path(self.given_serial, self.bus)


@dataclasses.dataclass(frozen=True)
class Forecast:
    record: records.Record
    # One for each entry of the record, so also those that are not plugged in.
    local_disks: dict[str, Disk]


def make(
    instance: instances.Instance,
    stored: records.Record,
    domain: domains.Domain | None,
    existing_instances: str,
    qemu_version: int = 0,
) -> Forecast:
    """:raises exceptions.Error: where the driver would fail the reboot."""
    known = rules.recover(stored, domain)
    bound = rules.bind(local_bdms(instance), known, domain)
    present = dict.fromkeys(_names_without_bdms(instance, bound)) | bound
    by_id = {row.id: row for row in instance.mappings}
    rows = {name: by_id[bdm.id] for name, bdm in bound.items()}
    buses = _buses(
        instance, {name: rows.get(name) for name in present}, domain
    )
    held = rules.held_back(buses, known, domain, existing_instances)
    record = rules.complete(
        instance.uuid,
        present,
        known,
        [disk.serial for disk in volumes(instance) if disk.serial],
        held if instance.launched else (),
    )
    on_usb = {name for name in buses if buses[name] == 'usb'} - {names.RESCUE}
    if not usb.refuses_whole_serials(qemu_version):
        on_usb = usb.never_shown_whole(on_usb, known, domain)
    record = usb.shorten(usb.undo_forced(record, domain), on_usb)
    tagged = tags.resolve(
        {
            name: (rows[name].tag if name in rows else None)
            or record[name].tag
            for name in present
        },
        (row.tag for row in instance.mappings),
        instance.system_metadata,
    )

    grown = size_record.load(instance.system_metadata)

    def describe(name: str) -> Disk:
        entry, row = record[name], rows.get(name)
        if name not in buses:
            return Disk(name, 'absent', entry.serial, tag=entry.tag)
        state: State = 'recorded' if name in stored else 'unrecorded'
        undecided = name not in known and row is not None and not row.uuid
        return Disk(
            name,
            'held' if entry.held else state,
            None if undecided else entry.serial,
            buses[name],
            tagged.get(name),
            _is_hard_disk(row),
            buses[name] == 'usb'
            and (entry.short_on_usb or name == names.RESCUE),
            max(_local_size(instance, name, row) or 0, grown.get(name, 0))
            or None,
        )

    return Forecast(record, {name: describe(name) for name in sorted(record)})


def volumes(instance: instances.Instance) -> list[Disk]:
    return [
        Disk(
            _device_name(row) or 'volume',
            'volume',
            row.volume_id,
            _bus(instance, row),
            row.tag,
            _is_hard_disk(row),
            size=(row.volume_size or 0) * _GIB or None,
        )
        for row in instance.mappings
        if _is_volume(row)
    ]


def local_bdms(instance: instances.Instance) -> list[rules.Bdm]:
    return [
        rules.Bdm(
            row.id,
            kind,
            serials.canonical(row.uuid),
            _device_name(row),
            row.tag,
        )
        for row in instance.mappings
        if (kind := _kind(row))
    ]


def sound_entries(
    values: Mapping[str, str], short_on_usb: Collection[str]
) -> records.Record:
    """Read what can be read of a record. Two entries may share a serial.

    :raises records.NewerRecord: since that is no damage.
    """
    sound: records.Record = {}
    for name, value in values.items():
        with contextlib.suppress(records.DamagedRecord):
            sound |= records.parse({name: value})
    return usb.shorten(sound, short_on_usb)


def _local_size(
    instance: instances.Instance, name: str, row: Any
) -> int | None:
    """A rescue disk, and a root of size 0, are as large as their images."""
    mapped = (row and row.volume_size) or 0
    if name == names.ROOT:
        return instance.root_gb * _GIB or None
    if name == names.SWAP:
        return (mapped or instance.swap_mb) * _MIB or None
    if name == names.UNMAPPED_EPHEMERAL:
        return instance.ephemeral_gb * _GIB
    return mapped * _GIB or None


def _kind(row: Any) -> rules.Kind | None:
    if row.no_device or row.destination_type != 'local':
        return None
    if row.source_type == 'blank':
        return 'swap' if row.guest_format == 'swap' else 'ephemeral'
    return 'root' if row.source_type == 'image' else None


def _is_volume(row: Any) -> bool:
    return row.destination_type == 'volume' and not row.no_device


def _is_hard_disk(row: Any) -> bool:
    return row is None or row.device_type in (None, 'disk')


def _device_name(row: Any) -> str | None:
    name = row.device_name
    return f'/dev/{name.removeprefix("/dev/")}' if name else None


def _names_without_bdms(
    instance: instances.Instance, bound: Mapping[str, rules.Bdm]
) -> list[str]:
    made = {
        names.ROOT: not any(
            _is_volume(row) and row.boot_index == 0
            for row in instance.mappings
        ),
        names.UNMAPPED_EPHEMERAL: (
            instance.ephemeral_gb and names.ephemeral(0) not in bound
        ),
        names.SWAP: instance.swap_mb,
        names.RESCUE: instance.vm_state == 'rescued',
    }
    return [name for name in made if made[name]]


def _buses(
    instance: instances.Instance,
    rows: Mapping[str, Any],
    domain: domains.Domain | None,
) -> dict[str, str]:
    seen = domain.local_disks if domain else {}
    if names.RESCUE in seen:
        # A legacy rescue moves the root disk to the rescue image's bus.
        seen = {names.RESCUE: seen[names.RESCUE]}
    return {
        name: seen[name].bus if name in seen else _bus(instance, row)
        for name, row in rows.items()
    }


def _bus(instance: instances.Instance, row: Any) -> str:
    """Nova saves the bus in a mapping when it first lays the disks out."""
    device = (row and row.device_name) or instance.root_device_name or ''
    return (
        (row and row.disk_bus)
        or instance.image_bus
        or _BUS_BY_PREFIX.get(device.removeprefix('/dev/')[:2], 'virtio')
    )
