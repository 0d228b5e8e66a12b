"""What a libvirt domain's XML says of its disks and of the record."""

from collections.abc import Mapping
import dataclasses
import urllib.parse
from xml.etree import ElementTree

from nova_serials.identity import names

COPY_NAMESPACE = 'urn:nova-serials:record'
COPY_TAG = f'{{{COPY_NAMESPACE}}}record'
COPY_ENTRY_TAG = f'{{{COPY_NAMESPACE}}}disk'
# On the entry of a disk that is short on USB. Older releases ignore it.
COPY_USB_ATTRIBUTE = 'usb-length'


@dataclasses.dataclass(frozen=True)
class Disk:
    # Nova's name for a local disk; None for a volume.
    name: str | None
    target: str
    bus: str
    serial: str | None
    source: str | None


@dataclasses.dataclass(frozen=True)
class Domain:
    uuid: str
    disks: tuple[Disk, ...]
    # Each disk's text in the copy of the record, unchecked.
    copied: Mapping[str, str]
    # The disks that the copy says are short on USB.
    short_on_usb: frozenset[str] = frozenset()

    @property
    def is_rescue(self) -> bool:
        return any(disk.name == names.RESCUE for disk in self.disks)

    @property
    def local_disks(self) -> dict[str, Disk]:
        """The local disks by name, without config drives."""
        return {
            disk.name: disk
            for disk in self.disks
            if disk.name and names.takes_serial(disk.name)
        }


def parse(xml: str) -> Domain:
    root = ElementTree.fromstring(xml)
    uuid = root.findtext('uuid', '')
    entries = root.findall(f'metadata/{COPY_TAG}/{COPY_ENTRY_TAG}')
    return Domain(
        uuid,
        tuple(_disk(uuid, disk) for disk in root.iterfind('devices/disk')),
        {
            entry.get('name', ''): urllib.parse.unquote(entry.get('entry', ''))
            for entry in entries
        },
        frozenset(
            entry.get('name', '')
            for entry in entries
            if entry.get(COPY_USB_ATTRIBUTE)
        ),
    )


def copy_attributes(name: str, value: str) -> dict[str, str]:
    # A tag may hold characters that XML has no way to write.
    return {'name': name, 'entry': urllib.parse.quote(value, safe='=;')}


def _disk(instance_uuid: str, element: ElementTree.Element) -> Disk:
    source = _attributes(element, 'source')
    target = _attributes(element, 'target')
    place = source.get('file') or source.get('dev') or source.get('name')
    return Disk(
        name=names.from_source(instance_uuid, place),
        target=target.get('dev', ''),
        bus=target.get('bus', ''),
        serial=element.findtext('serial') or None,
        source=place,
    )


def _attributes(parent: ElementTree.Element, tag: str) -> dict[str, str]:
    child = parent.find(tag)
    return {} if child is None else child.attrib
