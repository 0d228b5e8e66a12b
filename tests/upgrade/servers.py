"""What writing the servers' sample and opening it have in common."""

import hashlib
import os

from lxml import etree

from tests.rigs import grouped_cloud
from tests.rigs import loop_devices

#: What a mapping holds that Nova or the driver chooses.
MAPPING_FIELDS = ('uuid', 'device_name', 'tag')

_END = 8 << 20


def boot(cloud, request):
    image = cloud.image(**request['image'])
    bdms = [
        bdm | {'uuid': image} if bdm['source_type'] == 'image' else bdm
        for bdm in request['bdms']
    ]
    flavor = cloud.flavor(**request['flavor'])
    return grouped_cloud.Server.boot(
        cloud, bdms=bdms, imageRef=image, flavorRef=flavor
    )


def mappings(server):
    return sorted(server.bdms, key=lambda bdm: bdm.id)


def guest_view(server):
    """Return what a guest could tell of its disks, in JSON's types."""
    disks = {}
    for disk in etree.fromstring(server.domain.XMLDesc(0)).iter('disk'):
        source, target = disk.find('source'), disk.find('target')
        device = source.get('dev')
        disks[os.path.basename(device or source.get('file'))] = {
            'target': target.get('dev'),
            'bus': target.get('bus'),
            'serial': disk.findtext('serial'),
            'data': device and _data(device),
        }
    return {'disks': disks, 'tagged': list(map(list, server.tagged))}


def _data(device):
    """The sample's data lies at the two ends of each disk."""
    size = int(loop_devices.run('blockdev', '--getsize64', device))
    ends = (loop_devices.read(device, at, _END) for at in (0, size - _END))
    return {'size': size, 'sha256': hashlib.sha256(b''.join(ends)).hexdigest()}
