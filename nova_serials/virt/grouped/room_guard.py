"""Keeping a guest from freeing its disk's room, or taking more.

A discard, or a request to write zeros, can free part of a file or of an
encrypted image. Other data may then take the hole in a file, and an image
grows past its gaps: on Ceph without end, since QEMU enlarges what holds it.
On btrfs, even zeros that free nothing take new room.
"""

from collections.abc import Mapping
import contextlib
import copy
from typing import Any

from lxml import etree
from nova.virt.libvirt import blockinfo

from nova_serials import exceptions
from nova_serials.flavors import flavor_specs
from nova_serials.groups import errors
from nova_serials.host import mounts
from nova_serials.host.qemu.access import RAW
from nova_serials.host.qemu.access import Access
from nova_serials.servers.access import disk_xml
from nova_serials.virt.serials import guest_disks
from nova_serials.volumes import api

#: With discard='ignore', it lets no request for zeros free anything.
FIRM_QEMU = (10, 0, 0)
LIBVIRT_WITH_OVERRIDES = (8, 2, 0)
_QEMU = 'http://libvirt.org/schemas/domain/qemu/1.0'
# The device would serve a request that it has not offered, up to its limit.
_NO_ZEROING = {'write-zeroes': False, 'max-write-zeroes-sectors': 0}
_BUSES_WITHOUT_ZEROING = ('ide', 'sata')
# libvirt's VIR_MIGRATE_NON_SHARED_SYNCHRONOUS_WRITES.
_SYNCHRONOUS_WRITES = 1 << 18


class Unguarded(errors.Unavailable):
    """This host could not keep a disk inside its room."""


def guarded(xml: str, firm_qemu: bool, grouped: Mapping[str, Access]) -> str:
    """Return a domain's XML. ``grouped`` has its disks by their links."""
    domain: Any = etree.fromstring(xml)
    shared = {a.place: a for a in grouped.values() if a.shared}
    for disk in domain.xpath('devices/disk[@device="disk"][not(readonly)]'):
        path = disk.xpath('string(source/@file | source/@dev)')
        driver = disk.find('driver')
        place = disk_xml.shared_place(disk.find('source'))
        access = shared.get(place) if place else grouped.get(path)
        # A plain image on Ceph is thin, and its room is counted in full.
        if not access or access.is_bare or (place and not access.secret):
            continue
        driver.set('discard', 'ignore')
        if not firm_qemu:
            # It applies "ignore" to zeros only between two nodes of a disk,
            # and this is the one node that libvirt can put on top.
            driver.set('copy_on_read', 'on')
        target = disk.find('target')
        if (
            access.format == RAW
            and target.get('bus') == 'virtio'
            and mounts.file_system_of(access.place) == 'btrfs'
        ):
            override(disk, _NO_ZEROING)
    return str(etree.tostring(domain, encoding='unicode'))


def override(disk: Any, properties: Mapping[str, bool | int]) -> None:
    """Set properties of a disk's device, unless they are set already."""
    alias = f'ua-grouped-{disk.find("target").get("dev")}'
    _child(disk, 'alias', name=alias)
    frontend = _child(
        _child(
            _child(disk.getroottree().getroot(), f'{{{_QEMU}}}override'),
            f'{{{_QEMU}}}device',
            alias=alias,
        ),
        f'{{{_QEMU}}}frontend',
    )
    for name, value in properties.items():
        element = _child(frontend, f'{{{_QEMU}}}property', name=name)
        if 'value' not in element.attrib:
            element.set('type', 'bool' if type(value) is bool else 'unsigned')
            element.set('value', str(value).lower())


def _child(parent: Any, tag: str, **attributes: str) -> Any:
    """Find an element, or else add it."""
    for child in parent.iterfind(tag):
        if attributes.items() <= dict(child.attrib).items():
            return child
    names = {'qemu': _QEMU} if _QEMU in tag else None
    return etree.SubElement(parent, tag, attributes, names)


def migrating(driver: Any, instance: Any, guest: Any) -> Any:
    """Return a guest whose live migration leaves no gaps in its images."""

    def migrate(*args: Any, flags: int, **kwargs: Any) -> None:
        disks = driver._grouped.disk_list(instance).values()
        if (
            # libvirt refuses the flag if it has no disk to copy.
            kwargs['migrate_disks']
            and any(disk.encrypted for disk in disks)
            and not driver._host.has_min_version(hv_ver=FIRM_QEMU)
        ):
            # A copy in the background would free each range that the guest
            # zeroes.
            flags |= _SYNCHRONOUS_WRITES
        guest.migrate(*args, flags=flags, **kwargs)

    ours = copy.copy(guest)
    ours.migrate = migrate
    return ours


def check(
    driver: Any,
    instance: Any,
    asked: flavor_specs.FlavorDisks,
    image_meta: Any,
    live: bool,
) -> None:
    """Refuse new plain disks on btrfs, if QEMU could be made to zero them."""
    on_btrfs = _plain_on_btrfs(driver._grouped.volumes, asked)
    if not on_btrfs:
        return
    buses = _buses(instance, image_meta) - {*_BUSES_WITHOUT_ZEROING}
    if live:
        cause, fix = 'that arrives by live migration', 'migrate it cold'
    elif others := buses - {'virtio'}:
        cause, fix = f'on the bus {min(others)}', 'use virtio'
    elif buses and not driver._host.has_min_version(LIBVIRT_WITH_OVERRIDES):
        cause, fix = 'with this libvirt', 'install libvirt 8.2 or later'
    else:
        return
    raise Unguarded(
        f'Disk group {on_btrfs[0]} is on btrfs, where a plain disk {cause} '
        f"can take its neighbours' room; {fix}, or use an encrypted flavor "
        'or another file system'
    )


def _plain_on_btrfs(
    volumes: api.Volumes, asked: flavor_specs.FlavorDisks
) -> list[str]:
    # A wrong groups file is refused where the volumes are made.
    with contextlib.suppress(exceptions.Error):
        if not asked.encrypted:
            wanted = {asked.groups[r] for r in asked.groups if asked.sizes[r]}
            return [
                group.name
                for group in volumes.groups.settings().groups
                if group.name.lower() in wanted
                and 'btrfs' in map(mounts.file_system_of, group.places)
            ]
    return []


def _buses(instance: Any, image_meta: Any) -> set[str]:
    info = guest_disks.load_block_device_info(instance)
    disks = blockinfo.get_disk_info('kvm', instance, image_meta, info)
    # These names are those of local disks. A volume goes by its device.
    return {
        disk['bus']
        for name, disk in disks['mapping'].items()
        if name.startswith('disk') and name != 'disk.config'
        if disk['type'] == 'disk'
    }
