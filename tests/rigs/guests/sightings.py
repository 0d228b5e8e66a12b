"""Compare what Nova knows of a server's disks with what its guest saw."""

import dataclasses

# For each bus: how much of the serial the guest reads, and its by-id link.
_BUSES = {
    'virtio': (20, 'virtio-{}'),
    'scsi': (36, 'scsi-0QEMU_QEMU_HARDDISK_{}'),
    'sata': (20, 'ata-QEMU_HARDDISK_{}'),
    'ide': (20, 'ata-QEMU_HARDDISK_{}'),
    'usb': (20, 'usb-QEMU_QEMU_HARDDISK_{}-0:0'),
}


@dataclasses.dataclass(frozen=True)
class LocalDisk:
    """A disk to ask Nova for.

    No two disks of a server may have the same size: the size tells which
    disk a serial is on without trusting the serial.
    """

    #: ``root``, ``ephemeral`` or ``swap``.
    kind: str
    size_mb: int
    tag: str | None = None


@dataclasses.dataclass(frozen=True)
class Sighting:
    """One disk at one boot. What nobody reported is None."""

    disk: str
    tag: str | None
    bus: str
    bdm_uuid: str
    metadata_serial: str | None
    guest_device: str | None
    guest_serial: str | None
    by_id_links: tuple[str, ...]
    data_marker: str | None


def collect(bdm_uuids, bus, report):
    """Join a mapping of LocalDisk to BDM uuid with a guest's report."""
    by_size = {disk.size: disk for disk in report.disks}
    by_tag = {
        tag: device.get('serial')
        for device in (report.metadata or {}).get('devices', ())
        for tag in device['tags']
    }
    sightings = []
    for disk, bdm_uuid in bdm_uuids.items():
        seen = by_size.get(disk.size_mb << 20)
        sightings.append(
            Sighting(
                disk=disk.kind,
                tag=disk.tag,
                bus=bus,
                bdm_uuid=bdm_uuid,
                metadata_serial=by_tag.get(disk.tag),
                guest_device=seen and seen.name,
                guest_serial=seen and seen.serial,
                by_id_links=seen.links if seen else (),
                data_marker=seen and seen.marker,
            )
        )
    return sightings


def mismatches(sightings):
    """Say, a line for each, where a serial is not the BDM uuid."""
    return [
        f'{_name(sighting)}: {problem}'
        for sighting in sightings
        for problem in _problems(sighting)
    ]


def _name(sighting):
    return ' '.join(filter(None, [sighting.disk, sighting.tag]))


def _problems(seen):
    length, link_form = _BUSES[seen.bus]
    serial = seen.bdm_uuid[:length]
    link = link_form.format(serial)
    # On USB the driver cuts the serial; on other buses QEMU does.
    listed = serial if seen.bus == 'usb' else seen.bdm_uuid
    if seen.tag and seen.metadata_serial != listed:
        yield f'the metadata has {seen.metadata_serial}, not {listed}'
    if not seen.guest_device:
        yield 'the guest has no such disk'
        return
    if seen.guest_serial != serial:
        yield f'the guest reads {seen.guest_serial}, not {serial}'
    if link not in seen.by_id_links:
        yield f'the guest has no link {link}'


def changes(before, after):
    """Say, a line for each, what differs between two boots.

    The kernel's names are free to change.
    """
    return [
        f'{_name(old)}: {field} was {was} and is {now}'
        for old, new in zip(before, after, strict=True)
        for field, was in vars(old).items()
        if field != 'guest_device' and (now := getattr(new, field)) != was
    ]
