"""All that a guest can see of a disk, whatever holds it."""

import copy
import hashlib
import os
import subprocess
import tempfile

from lxml import etree

from nova_serials.groups import naming
from nova_serials.servers import disk_lists
from tests.rigs.drives import encrypted
from tests.rigs.drives import loop_devices

_HEAD = 4 << 20
# Each mkfs draws new ones.
_RANDOM = ('DEVNAME', 'UUID')


def of(element, door, directory):
    """Describe the ``<disk>`` of a server that has this directory."""
    source = element.find('source')
    path = source.get('dev') or source.get('file')
    name = os.path.basename(path)
    volume = disk_lists.load(str(directory)).get(name)
    if volume and naming.is_encrypted(volume.name):
        (active,) = door.activate([volume.name])
        size, head = active.size, encrypted.read(door, active, 0, _HEAD)
    else:
        with open(path, 'rb') as file:
            head, size = file.read(_HEAD), file.seek(0, os.SEEK_END)
    seen = {'xml': _without_storage(element)} | _probe(head, size)
    if name != 'disk.config':
        seen['size'] = size
    if name == 'disk':
        seen['contents'] = hashlib.sha256(head).hexdigest()
    return name, seen


def labelled(path):
    """Return the type and the label of a device's file system."""
    found = _probe(loop_devices.read(path, 0, _HEAD), 1 << 30)
    return found.get('TYPE'), found.get('LABEL')


def _probe(head, size):
    with tempfile.NamedTemporaryFile() as file:
        file.write(head)
        file.truncate(size)
        file.flush()
        argv = ['blkid', '--probe', '--output=export', file.name]
        said = subprocess.run(argv, capture_output=True, text=True).stdout
    pairs = (line.split('=', 1) for line in said.splitlines())
    return {key: value for key, value in pairs if key not in _RANDOM}


def _without_storage(element):
    """Keep the bus, the sector sizes, the flags, the limits and the cache."""
    element = copy.deepcopy(element)
    del element.attrib['type']
    etree.strip_elements(element, 'source', 'encryption')
    # The last two make a volume keep its room.
    for name in ('type', 'io', 'discard', 'copy_on_read'):
        element.find('driver').attrib.pop(name, None)
    for serial in element.iter('serial'):
        serial.text = str(len(serial.text))
    return etree.canonicalize(element, strip_text=True)
