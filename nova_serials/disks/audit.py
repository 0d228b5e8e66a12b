"""Comparing what guests see with what the database would give them."""

from collections.abc import Iterable
from collections.abc import Iterator
import dataclasses
import logging
from typing import Literal

from nova_serials import exceptions
from nova_serials.db import instances
from nova_serials.disks import directory
from nova_serials.disks import forecast
from nova_serials.disks import hypervisor
from nova_serials.identity import domain as domains
from nova_serials.identity import names
from nova_serials.identity import record as records
from nova_serials.identity import serial as serials
from nova_serials.identity import usb

LOG = logging.getLogger(__name__)

Status = Literal['ok', 'pending', 'held', 'mismatched', 'lost']

_REPAIR = '"nova-serials disk repair" keeps what the guest has.'
_WHOLE_ON_USB = (
    'Warning: on QEMU 9.1 or later, this USB disk starts with only the first '
    '20 characters of its serial. The guest cannot live-migrate to such a '
    'QEMU, or resume on it.'
)
_VOLUME_ON_USB = (
    'Warning: QEMU 9.1 and later do not start a guest with a volume on USB. '
    'Move the volume to another bus.'
)


@dataclasses.dataclass(frozen=True)
class Verdict:
    status: Status
    # What the guest will see after its next hard reboot.
    next_serial: str | None = None
    detail: str | None = None


@dataclasses.dataclass(frozen=True)
class Finding:
    instance: str
    disk: domains.Disk
    verdict: Verdict


def run(
    lookup: directory.Directory,
    guests: Iterable[hypervisor.Guest],
    existing_instances: str,
) -> list[Finding]:
    by_uuid = {guest.domain.uuid: guest for guest in guests}
    located = lookup.locate(list(by_uuid))
    findings: list[Finding] = []
    for uuid, guest in sorted(by_uuid.items()):
        if uuid not in located:
            findings += _orphan(guest.domain)
        elif guest.is_left_behind(located[uuid].instance):
            LOG.info('Instance %s has moved away: skipping its domain.', uuid)
        else:
            instance = located[uuid].instance
            findings += compare(instance, guest, existing_instances)
    if at_risk := {f.instance for f in findings if _is_at_risk(f)}:
        LOG.warning(
            'QEMU 9.1 and later refuse the USB serials of these instances; '
            'see "detail": %s',
            ', '.join(sorted(at_risk)),
        )
    return [_warned(f) if _is_at_risk(f) else f for f in findings]


def _is_at_risk(finding: Finding) -> bool:
    """Tell a USB disk that has, or is due to get, a serial of 36."""
    serial = finding.disk.serial or finding.verdict.next_serial
    disk = dataclasses.replace(finding.disk, serial=serial)
    return disk.name != names.RESCUE and usb.is_whole(disk)


def _warned(finding: Finding) -> Finding:
    """Add to the detail only: programs act on the status."""
    verdict = finding.verdict
    warning = _WHOLE_ON_USB if finding.disk.name else _VOLUME_ON_USB
    detail = f'{verdict.detail} {warning}' if verdict.detail else warning
    return dataclasses.replace(
        finding, verdict=dataclasses.replace(verdict, detail=detail)
    )


def compare(
    instance: instances.Instance,
    guest: hypervisor.Guest,
    existing_instances: str,
) -> list[Finding]:
    domain = guest.domain
    attached = forecast.volumes(instance)
    findings = [
        Finding(instance.uuid, disk, _judge_volume(disk, attached))
        for disk in _volumes(domain)
    ]
    try:
        local = list(_local(instance, guest, existing_instances))
    except exceptions.Error as error:
        # The driver would refuse to reboot it, local disks or none.
        broken = Verdict('mismatched', detail=str(error))
        disks = [*domain.local_disks.values(), *_volumes(domain)]
        return [Finding(instance.uuid, disk, broken) for disk in disks]
    return local + findings


def _volumes(domain: domains.Domain) -> list[domains.Disk]:
    return [
        disk
        for disk in domain.disks
        if disk.name is None and (disk.source or disk.serial)
    ]


def _orphan(domain: domains.Domain) -> list[Finding]:
    """Report the disks that Nova made; other people's domains have none."""
    verdict = Verdict(
        'mismatched',
        detail='No cell has this instance. Check the database, or remove the '
        'domain if the instance was deleted.',
    )
    disks = domain.local_disks.values()
    return [Finding(domain.uuid, disk, verdict) for disk in disks]


def _local(
    instance: instances.Instance,
    guest: hypervisor.Guest,
    existing_instances: str,
) -> Iterator[Finding]:
    domain = guest.domain
    stored = records.load(instance.system_metadata)
    outlook = forecast.make(
        instance, stored, domain, existing_instances, guest.qemu_version
    )
    for name, disk in domain.local_disks.items():
        verdict = _judge_local(disk, outlook.local_disks.get(name))
        lost = name not in stored or (
            usb.is_short(disk)
            and not (stored[name].short_on_usb or domain.is_rescue)
        )
        if disk.serial and verdict.status == 'ok' and lost:
            # An evacuation has no domain to recover the record from.
            blind = forecast.make(instance, stored, None, existing_instances)
            verdict = _judge_lost(disk, blind.local_disks.get(name))
        yield Finding(instance.uuid, disk, verdict)


def _judge_local(disk: domains.Disk, next_: forecast.Disk | None) -> Verdict:
    if next_ is None:
        return Verdict('mismatched', detail='The database has no such disk.')
    serial = None if next_.state == 'held' else next_.given_serial
    if disk.serial:
        if disk.serial == serial:
            return Verdict('ok', serial)
        whole = next_.serial if serial else None
        if whole and disk.serial in (whole, serials.short(whole)):
            if usb.is_whole(disk) and disk.name != names.RESCUE:
                return Verdict('pending', serial, 'Its serial is shortened.')
            # A rescue has moved it to or from USB, or it is the rescue's own.
            return Verdict('ok', serial)
        if not usb.is_short(disk) and (
            disk.serial != serials.canonical(disk.serial)
        ):
            detail = 'Its serial is not from nova-serials, and will be lost.'
        else:
            detail = f'The record has another serial. {_REPAIR}'
        return Verdict('mismatched', serial, detail)
    if disk.bus not in serials.BUSES or disk.name == names.RESCUE:
        return Verdict('ok', detail='It needs no serial.')
    if next_.state == 'held':
        return Verdict(
            'held', detail='It waits for "nova-serials disk adopt".'
        )
    if disk.bus == 'virtio':
        return Verdict('pending', serial, 'It gains a serial.')
    return Verdict('pending', serial, "A serial replaces QEMU's made-up one.")


def _judge_lost(disk: domains.Disk, derived: forecast.Disk | None) -> Verdict:
    if (
        derived
        and derived.given_serial == disk.serial
        and derived.state != 'held'
    ):
        return Verdict('ok', disk.serial, 'The record is yet to be restored.')
    detail = f'The record is lost: only the domain has this serial. {_REPAIR}'
    return Verdict('mismatched', disk.serial, detail)


def _judge_volume(
    disk: domains.Disk, attached: list[forecast.Disk]
) -> Verdict:
    if disk.serial and any(disk.serial == other.serial for other in attached):
        return Verdict('ok', disk.serial)
    for volume in attached:
        if volume.name == f'/dev/{disk.target}':
            if not disk.serial and not volume.is_hard_disk:
                return Verdict('ok', detail='It needs no serial.')
            detail = "It takes its volume's id, as after a volume swap."
            return Verdict('pending', volume.serial, detail)
    return Verdict('mismatched', detail='The database has no such volume.')
