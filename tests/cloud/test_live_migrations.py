"""Live migrations that Nova alone would end with a blank or a stale disk.

The guests here boot nothing. Their disks are read on the hosts.
"""

import json
import os
import subprocess

from oslo_utils import uuidutils
import pytest

from tests.cloud import groups
from tests.rigs.cloud import node
from tests.rigs.cloud import server
from tests.rigs.kernel import kernel_package

LIVE = {'host': None, 'block_migration': 'auto'}


class Guest(server.Server):
    def __init__(self, cloud, image, *options):
        self.cloud = cloud
        specs = {}
        if options:
            printed = cloud.control.run(
                *('nova-serials', 'flavor', 'specs', '-f', 'json'),
                *('--disk', '1', *options),
            )
            specs = json.loads(printed.stdout)
        name = uuidutils.generate_uuid()
        flavor = cloud.client.create_flavor(name, 64, specs=specs)
        super().__init__(cloud.client, 'live', image, flavor, host='host1')

    def disks(self, host):
        """Return the domain's paths, by the name of the disk."""
        listed = self.cloud.hosts[host].libvirtd.virsh('domblklist', self.id)
        paths = (line.split()[-1] for line in listed.strip().splitlines()[2:])
        return {os.path.basename(path): path for path in paths}

    def sums(self, host):
        run = self.cloud.hosts[host].run
        return {
            name: run('sh', '-c', 'head -c 8M "$0" | cksum', path).stdout
            for name, path in self.disks(host).items()
        }

    def is_running_on(self, host):
        listed = self.cloud.hosts[host].libvirtd.virsh(
            'list', '--uuid', '--state-running'
        )
        return self.id in listed

    def begin(self):
        """Return the source, once QEMU is copying. That takes seconds."""
        source = self.cloud.hosts['host1']
        self._post('os-migrateLive', LIVE)
        node.wait_until(
            lambda: 'File' in source.libvirtd.virsh('domjobinfo', self.id),
            'the copy to begin',
            interval=0.1,
        )
        return source


@pytest.fixture
def hosts(cloud, drives, no_servers):
    return cloud.hosts


@pytest.fixture(scope='module')
def images(cloud, tmp_path_factory):
    directory = tmp_path_factory.mktemp('images')
    data, iso = directory / 'data', directory / 'iso'
    data.write_bytes(os.urandom(5 << 20))
    program = kernel_package.which('genisoimage')
    subprocess.run([program, '-quiet', '-o', iso, data], check=True)
    return {
        'iso': cloud.client.create_image('iso', iso, disk_format='iso'),
        'raw': cloud.client.create_image('data', data),
    }


@pytest.fixture
def boot(cloud, state, hosts, images):
    def boot(image, *options):
        guest = Guest(cloud, images[image], *options)
        guest.wait()
        return guest

    yield boot
    state.delete_servers()


def test_an_iso_root_and_the_config_drive_arrive(boot):
    guest = boot('iso', '--root-group', 'fast')
    before = guest.sums('host1')

    guest.act('os-migrateLive', LIVE)

    assert set(before) == {'disk', 'disk.config'}
    assert guest.sums('host2') == before
    groups.wait_for_volumes(guest.cloud, {'host1': [], 'host2': ['fast']})


@pytest.mark.periodic
def test_an_iso_root_in_a_raw_file_arrives(boot, hosts):
    try:
        for host in hosts.values():
            host.restart('nova-compute', {'libvirt': {'images_type': 'flat'}})
        guest = boot('iso')
        before = guest.sums('host1')

        guest.act('os-migrateLive', LIVE)

        assert guest.sums('host2') == before
    finally:
        for host in hosts.values():
            host.restart('nova-compute')


@pytest.mark.periodic
def test_an_encrypted_iso_root_arrives(boot, images):
    guest = boot('iso', '--root-group', 'roomy', '--encrypted')

    guest.act('os-migrateLive', LIVE)

    def download(image):
        return guest.cloud.client.image.get(f'/v2/images/{image}/file').content

    reply = guest.act('createImage', {'name': 'iso'})
    piece = download(images['iso'])[1 << 20 :][:4096]
    assert piece in download(reply.json()['image_id'])


@pytest.mark.periodic
def test_a_disk_that_cannot_be_sent_keeps_the_guest_where_it_is(boot, hosts):
    guest = boot('iso', '--root-group', 'fast')
    before = guest.sums('host1')
    broken = {'grouped_disks': {'receive_command': 'false'}}
    hosts['host1'].restart('nova-compute', broken)
    try:
        guest._post('os-migrateLive', LIVE)
        guest.wait('ACTIVE')
    finally:
        hosts['host1'].restart('nova-compute')

    assert (guest.host, guest.sums('host1')) == ('host1', before)
    groups.wait_for_volumes(guest.cloud, {'host1': ['fast'], 'host2': []})


@pytest.mark.periodic
def test_a_volume_that_has_grown_under_its_guest_arrives(boot, hosts):
    guest = boot('raw', '--root-group', 'fast')
    before = guest.sums('host1')
    volume = ('nova-serials', 'volume')
    name = hosts['host1'].run(*volume, 'list', '-f', 'value', '-c', 'name')
    hosts['host1'].run(*volume, 'extend', name.stdout.strip(), '--size=1040M')

    guest.act('os-migrateLive', LIVE)

    assert guest.sums('host2') == before
    info = hosts['host2'].libvirtd.virsh('domblkinfo', guest.id, 'vda')
    assert info.split()[:2] == ['Capacity:', str(1040 << 20)]


def test_a_guest_that_stops_during_the_copy_keeps_its_disks(boot):
    guest = boot('raw', '--root-group', 'fast')
    before = guest.sums('host1')
    source = guest.begin()

    source.libvirtd.virsh('destroy', guest.id)

    groups.wait_for_volumes(guest.cloud, {'host1': ['fast'], 'host2': []})
    guest.wait('ACTIVE')
    assert guest.is_running_on('host1')
    assert (guest.host, guest.sums('host1')) == ('host1', before)


@pytest.mark.periodic
def test_a_migration_that_libvirt_finishes_alone(boot):
    guest = boot('raw', '--root-group', 'fast')
    before = guest.sums('host1')
    source = guest.begin()

    source.stop('nova-compute')
    try:
        node.wait_until(lambda: guest.is_running_on('host2'), 'the move', 90)
    finally:
        source.restart('nova-compute')

    groups.wait_for_volumes(guest.cloud, {'host1': [], 'host2': ['fast']})
    guest.wait('ACTIVE')
    assert (guest.host, guest.sums('host2')) == ('host2', before)
    assert not guest.is_running_on('host1')
