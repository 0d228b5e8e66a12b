"""The rules that decide each local disk's serial.

They apply in this order: ``recover``, ``bind``, ``held_back``, ``complete``.
Those for USB disks, in ``usb``, come last.
"""

from collections.abc import Collection
from collections.abc import Iterable
from collections.abc import Iterator
from collections.abc import Mapping
import dataclasses
import itertools
from typing import Literal
from typing import NamedTuple

from nova_serials import exceptions
from nova_serials.identity import domain as domains
from nova_serials.identity import names
from nova_serials.identity import record as records
from nova_serials.identity import serial
from nova_serials.identity import usb

Kind = Literal['root', 'ephemeral', 'swap']


class Bdm(NamedTuple):
    """The block device mapping of a local disk."""

    id: int
    kind: Kind
    # In canonical form.
    uuid: str | None
    device_name: str | None = None
    tag: str | None = None


class SerialCollision(exceptions.Error):
    def __init__(self, volume_id: str, other: str) -> None:
        super().__init__(
            f'The id of volume {volume_id} starts with the same '
            f'{serial.SHORT_LENGTH} characters as the serial of {other}, so '
            'the guest could not tell them apart. Use a copy of the volume '
            'instead.'
        )


def recover(
    record: records.Record, domain: domains.Domain | None
) -> records.Record:
    """Put back what a stale save took from the record, from the domain."""
    if domain is None:
        return record
    recovered = record | records.parse(
        {
            name: value
            for name, value in domain.copied.items()
            if name not in record
        }
    )
    short = set(domain.short_on_usb)
    for name, disk in domain.local_disks.items():
        if disk.serial and usb.is_short(disk):
            whole = serial.lengthen(disk.serial, domain.uuid, name)
            # A rescue also shortens disks that are on USB only meanwhile.
            if not domain.is_rescue:
                short.add(name)
        elif disk.serial and disk.serial == serial.canonical(disk.serial):
            whole = disk.serial
        else:
            continue
        entry = recovered.setdefault(name, records.Entry(whole))
        if entry.held and entry.serial.startswith(disk.serial):
            recovered[name] = dataclasses.replace(entry, held=False)
    records.check_distinct(recovered)
    return usb.shorten(recovered, short) if short else recovered


def bind(
    bdms: Iterable[Bdm],
    record: records.Record,
    domain: domains.Domain | None,
) -> dict[str, Bdm]:
    """Say which backing disk each mapping describes.

    Nova numbers ephemerals in whatever order the database returns them. Here
    the record decides, then the device names in the domain, then id order.
    """
    bound = {}
    free = []
    for bdm in sorted(bdms, key=lambda bdm: bdm.id):
        if bdm.kind == 'ephemeral':
            free.append(bdm)
        else:
            bound[names.ROOT if bdm.kind == 'root' else names.SWAP] = bdm
    ephemerals = [names.ephemeral(index) for index in range(len(free))]

    def claim(field: str, wanted: Mapping[str, str | None]) -> None:
        for name in ephemerals:
            if name in bound or not wanted.get(name):
                continue
            for index, bdm in enumerate(free):
                if getattr(bdm, field) == wanted[name]:
                    bound[name] = free.pop(index)
                    break

    claim('uuid', {name: entry.bdm_uuid for name, entry in record.items()})
    if free and domain is not None:
        disks = domain.local_disks
        claim('device_name', {n: f'/dev/{disks[n].target}' for n in disks})
    unbound = [name for name in ephemerals if name not in bound]
    return bound | dict(zip(unbound, free, strict=True))


def held_back(
    buses: Mapping[str, str],
    record: records.Record,
    domain: domains.Domain | None,
    existing_instances: str,
) -> set[str]:
    """Choose the unrecorded disks of a launched instance that must wait.

    :param buses: each disk's bus, by name.
    """
    seen = domain.local_disks if domain else {}
    return {
        name
        for name, bus in buses.items()
        if name not in record
        # A disk that is added to a recorded instance had no identity before.
        and (name in seen or not record)
        and name != names.RESCUE
        and existing_instances != 'all'
        and (existing_instances == 'none' or bus != 'virtio')
    }


def complete(
    instance_uuid: str,
    disks: Mapping[str, Bdm | None],
    record: records.Record,
    volume_ids: Collection[str] = (),
    held: Collection[str] = (),
) -> records.Record:
    """Return the record with an entry for every disk.

    No recorded serial changes, and the entry of a disk that is gone stays, as
    a reverted resize brings the disk back. The rescue disk always has an
    entry: that reserves its serial, and marks an instance with no local disk
    as recorded.

    :raises SerialCollision: if a volume clashes with a recorded serial.
    """
    owners = serial_owners(record)
    for volume_id in dict.fromkeys(volume_ids):
        check_volume(volume_id, owners)
        owners[serial.short(volume_id)] = f'volume {volume_id}'

    completed = dict(record)
    every_disk = {**disks, names.RESCUE: None}
    for name in sorted(every_disk):
        bdm = every_disk[name]
        entry = record.get(name)
        if entry is None:
            chosen = next(
                candidate
                for candidate in _candidates(instance_uuid, name, bdm)
                if serial.short(candidate) not in owners
            )
            owners[serial.short(chosen)] = name
            entry = records.Entry(chosen, held=name in held)
        completed[name] = _following(entry, bdm) if bdm else entry
    return completed


def serial_owners(record: records.Record) -> dict[str, str]:
    """Map the short form of each recorded serial to its disk."""
    return {serial.short(entry.serial): name for name, entry in record.items()}


def check_volume(volume_id: str, owners: Mapping[str, str]) -> None:
    other = owners.get(serial.short(volume_id))
    if other is not None:
        raise SerialCollision(volume_id, other)


def _candidates(
    instance_uuid: str, name: str, bdm: Bdm | None
) -> Iterator[str]:
    if bdm and bdm.uuid:
        yield bdm.uuid
    for attempt in itertools.count():
        yield serial.derived(instance_uuid, name, attempt)


def _following(entry: records.Entry, bdm: Bdm) -> records.Entry:
    """Point an entry at its disk's mapping, which Nova may have replaced."""
    tag = entry.tag
    if bdm.kind == 'swap' and 0 < len(bdm.tag or '') <= records.MAX_TAG_LENGTH:
        tag = bdm.tag
    if (entry.bdm_uuid, entry.tag) == (bdm.uuid, tag):
        return entry
    return dataclasses.replace(entry, bdm_uuid=bdm.uuid, tag=tag)
