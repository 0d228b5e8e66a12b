"""Edits to a finished domain XML document."""

from collections.abc import Collection
from collections.abc import Iterator
from collections.abc import Mapping
import contextlib
import os

from lxml import etree
from oslo_utils import fileutils

from nova_serials.identity import domain
from nova_serials.identity import names
from nova_serials.identity import record as records
from nova_serials.identity import serial


def with_copy(
    xml: str, values: Mapping[str, str], short_on_usb: Collection[str] = ()
) -> str:
    """Return the XML with a copy of the record in its ``<metadata>``."""
    if not values:
        return xml
    root = etree.fromstring(xml)
    metadata = root.find('metadata')
    if metadata is None:
        metadata = etree.SubElement(root, 'metadata')
    for outdated in metadata.findall(domain.COPY_TAG):
        metadata.remove(outdated)
    copied = etree.SubElement(
        metadata, domain.COPY_TAG, nsmap={'serials': domain.COPY_NAMESPACE}
    )
    for name, value in sorted(values.items()):
        attributes = domain.copy_attributes(name, value)
        if name in short_on_usb:
            attributes[domain.COPY_USB_ATTRIBUTE] = str(serial.SHORT_LENGTH)
        etree.SubElement(copied, domain.COPY_ENTRY_TAG, attributes)
    return etree.tostring(root, encoding='unicode')


def update_serials_in_file(path: str, record: records.Record) -> None:
    """Give saved XML the serials that it lacks, and shorten those on USB."""
    with open(path) as saved:
        root = etree.fromstring(saved.read())
    before = etree.tostring(root)
    for name, disk in _local_disks(root):
        bus = str(disk.xpath('string(target/@bus)'))
        shown = record[name].shown_on(bus) if name in record else None
        if not shown or bus not in serial.BUSES:
            continue
        element = disk.find('serial')
        if element is None:
            etree.SubElement(disk, 'serial').text = shown
        elif element.text == record[name].serial:
            element.text = shown
    after = etree.tostring(root)
    if after != before:
        # The file is the only way back from a rescue: never leave it cut off.
        os.replace(
            fileutils.write_to_tempfile(after, os.path.dirname(path)), path
        )


@contextlib.contextmanager
def local_serials_hidden(root: etree._Element) -> Iterator[None]:
    elements = [
        element
        for _, disk in _local_disks(root)
        for element in disk.iterfind('serial')
    ]
    for element in elements:
        element.tag = 'hidden-serial'
    try:
        yield
    finally:
        for element in elements:
            element.tag = 'serial'


def _local_disks(root: etree._Element) -> Iterator[tuple[str, etree._Element]]:
    instance_uuid = root.findtext('uuid') or ''
    for disk in root.iterfind('devices/disk'):
        for source in disk.iterfind('source'):
            place = (
                source.get('file') or source.get('dev') or source.get('name')
            )
            name = names.from_source(instance_uuid, place)
            if name is not None:
                yield name, disk
