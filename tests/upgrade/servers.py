"""What writing the servers' sample and opening it have in common."""

import hashlib
import json
import os
import pathlib
import tempfile
from unittest import mock

from lxml import etree
from nova.db.main import api as db

from nova_serials.db import cells
from tests.rigs.drives import loop_devices
from tests.rigs.nova import grouped_cloud
from tests.unit.surface import command_line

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
            'data': device and _data_of(server, disk),
        }
    return {'disks': disks, 'tagged': list(map(list, server.tagged))}


def other_keys(server):
    """Return our keys of the instance that are outside the record."""
    return {
        key: value
        for key, value in server.instance.system_metadata.items()
        if key.startswith('nova_serials_')
    }


def fleet_list(cloud, server):
    """Return the list of every host's groups, without its ages."""
    cell = cells.from_url('sqlite://')
    cell.engine = db.get_engine(context=cloud.cell_context(server.id))
    with (
        mock.patch('nova_serials.cmd.cells.find', return_value=[cell]),
        # The database is in the memory of this one connection.
        mock.patch.object(cell, 'close'),
    ):
        code, out, err = command_line.run(
            'nova-serials', 'group', 'list', '--all-hosts', '-f', 'json'
        )
    assert code == 0, err
    return [row | {'age': None} for row in json.loads(out)]


def _data_of(server, disk):
    """Open the disk as its domain tells QEMU to."""
    device = disk.find('source').get('dev')
    secret = disk.xpath('string(.//encryption/secret/@uuid)')
    if not secret:
        return _data(device)
    # libvirt shows a private secret only to QEMU.
    secrets = server.cloud.connection(server.host).listAllSecrets(0)
    (passphrase,) = (s._value for s in secrets if s.UUIDString() == secret)
    with tempfile.TemporaryDirectory() as scratch:
        key, plain = pathlib.Path(scratch, 'key'), f'{scratch}/plain'
        key.write_bytes(passphrase)
        loop_devices.run(
            *('qemu-img', 'convert', f'--object=secret,id=key,file={key}'),
            '--image-opts',
            f'driver={disk.find("driver").get("type")},file.driver=host_device,'
            f'file.filename={device},encrypt.key-secret=key',
            plain,
        )
        return _data(plain)


def _data(device):
    """The sample's data lies at the two ends of each disk."""
    with open(device, 'rb') as file:
        size = file.seek(0, os.SEEK_END)
    ends = (loop_devices.read(device, at, _END) for at in (0, size - _END))
    return {'size': size, 'sha256': hashlib.sha256(b''.join(ends)).hexdigest()}
