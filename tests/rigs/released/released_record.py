"""What every release reads of serials, and what the first one has stored.

Never update this. It restates the released parser, so that no test needs the
repository's history to show that an older host reads what today's code stores.
"""

import re
import urllib.parse

from lxml import etree

_PREFIX = 'nova_serials:'
_UUID = '[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}'
_NAME = r'disk(?:\.(?:swap|rescue|local|eph(?:0|[1-9][0-9]*)))?'
_VALUE = (
    rf'(?s)v=1;serial=({_UUID});bdm=(?:{_UUID}|-);state=(?:shown|held)'
    r'(?:;tag=.+)?'
)
_COPY = '{urn:nova-serials:record}record/{urn:nova-serials:record}disk'


def _parse(values):
    serials = {}
    for name, value in values.items():
        match = re.fullmatch(_VALUE, value)
        assert match and re.fullmatch(_NAME, name), (name, value)
        serials[name] = match[1]
    assert len({serial[:20] for serial in serials.values()}) == len(serials)
    return serials


def read(system_metadata):
    """Return each disk's serial, or fail where the release would."""
    return _parse(
        {
            key.removeprefix(_PREFIX): value
            for key, value in system_metadata.items()
            if key.startswith(_PREFIX)
        }
    )


def read_copy(xml):
    """The same, for the copy in a domain."""
    return _parse(
        {
            entry.get('name'): urllib.parse.unquote(entry.get('entry'))
            for entry in etree.fromstring(xml).iterfind(f'metadata/{_COPY}')
        }
    )


def domain(xml):
    """Return a domain as the release would have made it: no serial is cut."""
    whole = {serial[:20]: serial for serial in read_copy(xml).values()}
    root = etree.fromstring(xml)
    for serial in root.iterfind('devices/disk/serial'):
        serial.text = whole.get(serial.text, serial.text)
    for entry in root.iterfind(f'metadata/{_COPY}'):
        for attribute in set(entry.attrib) - {'name', 'entry'}:
            del entry.attrib[attribute]
    return etree.tostring(root, encoding='unicode')


def forget_later_keys(instance):
    """Leave of our keys in an instance only those that the release writes."""
    for key in list(instance.system_metadata):
        if key.startswith('nova_serials') and not key.startswith(_PREFIX):
            del instance.system_metadata[key]
    instance.save()
