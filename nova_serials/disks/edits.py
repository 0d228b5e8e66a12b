"""Adopting and repairing: the two ways that an operator changes a record."""

from collections.abc import Callable
import dataclasses
from typing import Literal

import sqlalchemy as sa

from nova_serials import exceptions
from nova_serials.db import instances
from nova_serials.disks import directory
from nova_serials.disks import forecast
from nova_serials.identity import domain as domains
from nova_serials.identity import record as records
from nova_serials.identity import serial as serials
from nova_serials.identity import usb
from nova_serials.objects import disk_mapping

# Gives the record to store, or None to leave the instance alone.
Planner = Callable[[instances.Instance], forecast.Forecast | None]


@dataclasses.dataclass(frozen=True)
class Change:
    disk: str
    action: Literal['adopt', 'hold', 'record', 'remove']
    serial: str | None = None


def plan_adoption(
    instance: instances.Instance,
    domain: domains.Domain | None,
    rows_keep_order: bool,
) -> forecast.Forecast | None:
    """Plan a record in which no disk is held back.

    :param rows_keep_order: the database returns rows as they were inserted.
    """
    stored = records.load(instance.system_metadata)
    if not stored and not instance.launched:
        return None
    if not stored and domain is None:
        _check_order(instance, rows_keep_order)
    # The disks keep their state, which tells ``changes`` what was held.
    outlook = forecast.make(instance, stored, domain, 'none')
    return dataclasses.replace(outlook, record=records.adopt(outlook.record))


def _check_order(instance: instances.Instance, rows_keep_order: bool) -> None:
    """Recording the wrong order would swap disks under the guest."""
    devices = [
        (len(bdm.device_name or ''), bdm.device_name or '')
        for bdm in forecast.local_bdms(instance)
        if bdm.kind == 'ephemeral'
    ]
    if len(devices) > 1 and not (
        rows_keep_order and devices == sorted(devices)
    ):
        raise exceptions.Error(
            'It has no record yet, and only its domain tells which ephemeral '
            f'disk is which. Give --libvirt-uri for its host, {instance.host}.'
        )


def plan_repair(
    instance: instances.Instance,
    domain: domains.Domain,
    existing_instances: str,
) -> forecast.Forecast | None:
    """Plan a record that agrees with the domain, keeping all that is sound."""
    values = records.stored_values(instance.system_metadata)
    salvaged = _salvage(instance, domain)
    if not values and not salvaged:
        # The driver has never seen it, and has yet to choose.
        return None
    short = records.short_on_usb(instance.system_metadata)
    short |= domain.short_on_usb
    bare = dataclasses.replace(domain, copied={}, short_on_usb=frozenset())
    remade = forecast.make(instance, salvaged, bare, existing_instances).record
    # A disk whose entry was damaged is not new, and keeps its length on USB.
    damaged = values.keys() - salvaged
    remade = records.changed(remade, damaged, short_on_usb=False)
    remade = usb.as_in_domain(usb.shorten(remade, short), domain)
    return forecast.make(instance, remade, bare, existing_instances)


def _stored(instance: instances.Instance) -> records.Record:
    return forecast.sound_entries(
        records.stored_values(instance.system_metadata),
        records.short_on_usb(instance.system_metadata),
    )


def _seen(domain: domains.Domain, known: list[str]) -> records.Record:
    """Read the guest's serials. A short one is completed from ``known``."""
    seen = {}
    for name, disk in domain.local_disks.items():
        if disk.serial and usb.is_short(disk):
            fitting = (s for s in known if serials.short(s) == disk.serial)
            made_up = serials.lengthen(disk.serial, domain.uuid, name)
            seen[name] = records.Entry(next(fitting, made_up))
        elif disk.serial and disk.serial == serials.canonical(disk.serial):
            seen[name] = records.Entry(disk.serial)
    records.check_distinct(seen)
    return seen


def _salvage(
    instance: instances.Instance, domain: domains.Domain
) -> records.Record:
    """Trust what the guest sees, then the domain's copy, then the database."""
    stored = _stored(instance)
    copied = forecast.sound_entries(domain.copied, domain.short_on_usb)
    known = [entry.serial for entry in (*copied.values(), *stored.values())]
    known += [bdm.uuid for bdm in forecast.local_bdms(instance) if bdm.uuid]
    seen = _seen(domain, known)
    salvaged: records.Record = {}
    taken = set()
    for name, entry in (*seen.items(), *copied.items(), *stored.items()):
        if name in salvaged or serials.short(entry.serial) in taken:
            continue
        taken.add(serials.short(entry.serial))
        # Of the copies that agree, the database's knows of an adoption.
        for copy in copied.get(name), stored.get(name):
            if copy is not None and copy.serial == entry.serial:
                entry = copy
        held = entry.held and name not in seen
        salvaged[name] = dataclasses.replace(entry, held=held)
    return salvaged


def changes(
    instance: instances.Instance, outlook: forecast.Forecast | None
) -> list[Change]:
    if outlook is None:
        return []
    values = records.stored_values(instance.system_metadata)
    before = _stored(instance)
    found = [
        Change(name, 'remove')
        for name in sorted(values.keys() - outlook.record)
    ]
    for name, disk in outlook.local_disks.items():
        entry = outlook.record[name]
        if entry == before.get(name):
            continue
        if entry.held:
            found.append(Change(name, 'hold', disk.given_serial))
        elif disk.state == 'held':
            found.append(Change(name, 'adopt', disk.given_serial))
        else:
            found.append(Change(name, 'record', disk.given_serial))
    return found


def apply(
    located: directory.Located, planner: Planner, dry_run: bool
) -> list[Change]:
    """Store a plan, unless it changes nothing or a task is under way."""
    cell, uuid = located.cell, located.instance.uuid
    planned = changes(located.instance, planner(_idle(located.instance)))
    if dry_run or not planned:
        return planned

    def store(connection: sa.Connection) -> list[Change]:
        instances.lock(connection, uuid)
        # A mapping gets the uuid that is about to be its disk's serial.
        disk_mapping.DiskMappingList.get_by_instance_uuid(cell, uuid)
        instance = directory.load(connection, [uuid]).get(uuid)
        if instance is None:
            raise directory.not_found(uuid)
        outlook = planner(_idle(instance))
        if outlook is not None:
            items = records.dump(outlook.record)
            for prefix in records.KEY_PREFIXES:
                instances.replace_metadata(connection, uuid, prefix, items)
        return changes(instance, outlook)

    return cell.write(store)


def _idle(instance: instances.Instance) -> instances.Instance:
    # The task holds a copy of the metadata, and would save it over ours.
    if instance.task_state:
        raise exceptions.Error(
            f'A task is under way ({instance.task_state}). Try again when it '
            'has ended.'
        )
    return instance
