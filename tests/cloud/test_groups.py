"""A real guest on RAW groups keeps its data and serials through each move.

The tests run in order on one guest, so that it goes there and back. Its root
and ephemeral disks are grouped, and its swap is one of Nova's qcow2 files.
"""

import contextlib
import json

from keystoneauth1 import exceptions
from oslo_utils import units
from oslo_utils import uuidutils
import pytest

from tests.cloud import groups
from tests.cloud import guest as guests
from tests.rigs.cloud import kolla
from tests.rigs.cloud import node
from tests.rigs.cloud import server
from tests.rigs.drives import encrypted
from tests.rigs.drives import loop_devices
from tests.rigs.guests import stepping
from tests.rigs.guests import tiny_guest


class Guest(server.Server):
    def __init__(
        self, cloud, root_group='fast', data_group='fast', encrypted=False
    ):
        self.cloud = cloud
        self._encrypted = encrypted
        self._data_group = data_group
        image = cloud.facts['image']
        disks = [
            server.root_disk('root', image),
            server.local_disk('data', 1),
            server.local_disk('swap', 8, guest_format='swap'),
        ]
        flavor = self.flavor(root_group, 1)
        super().__init__(
            cloud.client, 'grouped', image, flavor, disks, host='host1'
        )
        self.serials = {}
        self.markers = {}

    def plain_flavor(self):
        return self.cloud.client.create_flavor(
            uuidutils.generate_uuid(),
            tiny_guest.MEMORY_MB,
            1,
            ephemeral=1,
            swap=8,
        )

    def flavor(self, root_group, root_gib):
        printed = self.cloud.control.run(
            *('nova-serials', 'flavor', 'specs', '-f', 'json'),
            *('--disk', str(root_gib), '--ephemeral', '1', '--swap', '8'),
            *(('--root-group', root_group) if root_group else ()),
            *('--ephemeral-group', self._data_group),
            *['--encrypted'] * self._encrypted,
        )
        return self.cloud.client.create_flavor(
            uuidutils.generate_uuid(),
            tiny_guest.MEMORY_MB,
            root_gib,
            ephemeral=1,
            swap=8,
            specs=json.loads(printed.stdout),
        )

    def first_boot(self):
        self.wait()
        rows = self.cloud.control.query(
            'nova_cell1',
            'SELECT tag, uuid FROM block_device_mapping '
            f"WHERE instance_uuid = '{self.id}'",
        )
        self.serials = dict(rows)
        self.markers = self.look()

    def look(self, root_gib=1):
        """Check the next boot's serials and sizes; return the markers."""
        report = self.next_report()
        by_serial = {disk.serial: disk for disk in report.disks}
        disks = {t: by_serial.pop(s[:20]) for t, s in self.serials.items()}
        assert not by_serial
        served = self.cloud.client.metadata(self.id)
        assert guests.serials_by_tag(served) == self.serials
        assert {tag: disk.size for tag, disk in disks.items()} == {
            'root': root_gib * units.Gi,
            'data': units.Gi,
            'swap': 8 * units.Mi,
        }
        return {tag: disks[tag].marker for tag in ('root', 'data')}

    def check(self, host, root_gib=1):
        assert self.look(root_gib) == self.markers
        assert self.host == host

    def begin_live_migration(self):
        """Return the migration's path, once QEMU is copying."""
        compute = self.cloud.client.compute
        path = f'/servers/{self.id}/migrations'

        def copying():
            migrations = compute.get(path).json()['migrations']
            return [m['id'] for m in migrations if m['disk_processed_bytes']]

        self._post('os-migrateLive', {'host': None, 'block_migration': 'auto'})
        found = node.wait_until(copying, 'the copy to begin', interval=1)
        return f'{path}/{found[0]}'

    def abort(self, migration):
        self.cloud.client.compute.delete(migration)

    def faults(self):
        return self.cloud.control.query(
            'nova_cell1',
            'SELECT message FROM instance_faults '
            f"WHERE instance_uuid = '{self.id}'",
        )

    def wait_for_charges(self, **expected):
        """Wait until each host has charged so much for files and groups."""
        placement = self.cloud.client.placement

        def charged(host):
            path = f'/resource_providers?name={host}'
            [provider] = placement.get(path).json()['resource_providers']
            path = f'/resource_providers/{provider["uuid"]}/usages'
            used = placement.get(path).json()['usages']
            ours = (n for name, n in used.items() if 'DISK_GROUP' in name)
            return used['DISK_GB'], sum(ours)

        node.wait_until(
            lambda: all(charged(h) == n for h, n in expected.items()),
            f'the charges to be {expected}',
        )

    def wait_for_volumes(self, **expected):
        groups.wait_for_volumes(self.cloud, expected)


BOTH = ['fast', 'fast']


@pytest.fixture(scope='module')
def guest(cloud):
    drives = {}
    with contextlib.ExitStack() as stack:
        for name, host in cloud.hosts.items():
            drives[name] = stack.enter_context(groups.with_groups(host))
        stack.callback(cloud.control.restart, 'nova-scheduler')
        cloud.control.restart('nova-scheduler', groups.SCHEDULER)
        guest = Guest(cloud)
        guest.drives = drives
        stack.callback(
            lambda: (
                cloud.client.exists(f'/servers/{guest.id}') and guest.delete()
            )
        )
        guest.first_boot()
        yield guest


def test_placement_is_charged_once(guest):
    reply = guest.cloud.client.placement.get(f'/allocations/{guest.id}')
    [allocation] = reply.json()['allocations'].values()
    assert allocation['resources']['CUSTOM_DISK_GROUP_FAST'] == 2
    assert allocation['resources']['DISK_GB'] == 1
    guest.wait_for_volumes(host1=BOTH, host2=[])


def test_a_copy_that_breaks_off_leaves_the_guest_on_its_source(guest):
    source = guest.cloud.hosts['host1']
    # The stream ends in the middle of the root disk.
    command = (
        "sh -c 'dd bs=1 count=9000 status=none | nova-serials volume receive'"
    )
    source.restart(
        'nova-compute', {'grouped_disks': {'receive_command': command}}
    )
    try:
        guest._post('migrate', None)
        node.wait_until(guest.faults, 'the move to fail')
        guest.wait('ACTIVE')
    finally:
        source.restart('nova-compute')
    [(fault,)] = guest.faults()
    assert 'Cannot copy disks' in fault
    guest.check('host1')
    guest.wait_for_volumes(host1=BOTH, host2=[])


def test_an_aborted_live_migration_leaves_the_guest_on_its_source(guest):
    source = guest.cloud.hosts['host1']
    # In MiB a second, so that the copy is still under way at the abort.
    source.restart(
        'nova-compute', {'libvirt': {'live_migration_bandwidth': 1}}
    )
    try:
        migration = guest.begin_live_migration()
        guest.wait_for_volumes(host1=BOTH, host2=BOTH)
        guest.abort(migration)
        # Stock Nova 34 rolls an abort back, and then reports it as an error.
        guest.wait('ERROR')
        guest.wait_for_volumes(host1=BOTH, host2=[])
        assert 'running' in source.libvirtd.virsh('domstate', guest.id)
    finally:
        source.restart('nova-compute')
    guest.act('reboot', {'type': 'HARD'})
    guest.check('host1')


def test_a_move_outlasts_nova_compute_and_keeps_a_migration_away(guest):
    host = guest.cloud.hosts['host1']
    listing = ('nova-serials', 'volume', 'list', '-f', 'json')

    def drives():
        volumes = json.loads(host.run(*listing).stdout)
        return {v['name']: v['disk'] for v in volumes if v['state'] == 'ready'}

    before = drives()
    root = min(before)
    with stepping.Command(['volume', 'move', root], host.command()) as command:
        command.run_to('start_copy')
        with pytest.raises((exceptions.HttpError, node.CloudError)):
            guest.act(
                'os-migrateLive', {'host': None, 'block_migration': 'auto'}
            )
        guest.wait('ACTIVE')
        command.run_to('pivot')
        host.stop('nova-compute')
    state = host.libvirtd.virsh('domstate', guest.id)

    host.restart('nova-compute')

    assert 'paused' in state
    guest.wait_for_volumes(host1=BOTH, host2=[])
    assert 'running' in host.libvirtd.virsh('domstate', guest.id)
    assert drives()[root] != before[root]
    node.wait_until(
        lambda: guest.show()['OS-EXT-STS:power_state'] == 1, 'Nova to see it'
    )


def test_live_migration(guest):
    guest.act('os-migrateLive', {'host': None, 'block_migration': 'auto'})
    guest.act('reboot', {'type': 'SOFT'})
    guest.check('host2')
    guest.wait_for_volumes(host1=[], host2=BOTH)


def test_cold_migration_back(guest):
    guest.act('migrate', status='VERIFY_RESIZE')
    guest.check('host1')
    guest.wait_for_volumes(host1=BOTH, host2=BOTH)
    guest.act('confirmResize')
    guest.wait_for_volumes(host1=BOTH, host2=[])


def test_resize_into_another_group_and_revert(guest):
    flavor = guest.flavor('roomy', 2)
    guest.act('resize', {'flavorRef': flavor}, status='VERIFY_RESIZE')
    guest.check('host2', root_gib=2)
    guest.wait_for_volumes(host1=BOTH, host2=['fast', 'roomy'])
    guest.act('revertResize')
    guest.check('host1')
    guest.wait_for_volumes(host1=BOTH, host2=[])


def test_nothing_runs_as_root_and_ssh_sees_no_drive(guest):
    host = guest.cloud.hosts['host1']
    listed = host.run('ps', '-eo', 'user,comm').stdout.splitlines()
    users = {name: user for user, name in (p.split(None, 1) for p in listed)}
    assert users['qemu-system-x86'] == 'nova'
    assert users.get('nova-compute', users.get('nova-serials-co')) == 'nova'
    assert users['privsep-helper'] == 'root'
    script = 'ls /dev /etc/nova; sudo -n true || echo refused'
    seen = host.run(*kolla.AS_NOVA, 'ssh', 'host2', script).stdout.split()
    assert seen == ['/dev:', 'null', 'urandom', '/etc/nova:', 'refused']


def test_the_records_outlive_the_container(guest):
    host = guest.cloud.hosts['host1']
    old, new = '/var/lib/nova-serials', '/var/lib/libvirt/nova-serials'
    host.stop('nova-compute')
    # As an earlier version has left them, with a note that no drive has.
    host.run('mv', new, old)
    host.write(f'{old}/replicas/v.stopped', 'a note')
    host.restart('nova-compute')
    assert 'v.stopped' in host.run('ls', f'{old}.old/replicas').stdout

    host.replace_the_container()

    assert host.path(f'{new}/replicas/v.stopped').read_text() == 'a note'
    assert guest.id in host.path(f'{new}/drives.json').read_text()
    doctor = host.run('nova-serials', 'doctor', '-f', 'json').stdout
    assert 'records' not in [row['check'] for row in json.loads(doctor)]


def test_host_reboot(guest):
    host = guest.cloud.hosts['host1']
    host.power_off()
    host.power_on()
    guest.check('host1')


def test_snapshot_of_the_running_guest(guest):
    reply = guest.act('createImage', {'name': 'grouped'})
    image = f'/v2/images/{reply.json()["image_id"]}'
    content = guest.cloud.client.image.get(f'{image}/file').content
    assert guest.markers['root'].encode() in content
    assert guest.markers['data'].encode() not in content


def test_shelve_keeps_the_root_and_blanks_the_ephemeral(guest):
    guest.act('shelve', status='SHELVED_OFFLOADED')
    guest.wait_for_volumes(host1=[], host2=[])
    guest.act('unshelve', {'host': 'host2'})
    markers = guest.look()
    assert markers['root'] == guest.markers['root']
    assert markers['data'] != guest.markers['data']
    guest.markers = markers


def test_a_resize_off_the_groups_and_its_revert(guest):
    guest.act(
        'resize', {'flavorRef': guest.plain_flavor()}, status='VERIFY_RESIZE'
    )
    guest.check('host1')
    guest.wait_for_charges(host1=(3, 0), host2=(1, 2))
    guest.act('revertResize')
    guest.check('host2')
    guest.wait_for_charges(host1=(0, 0), host2=(1, 2))
    home = guest.cloud.hosts['host1'].path('/var/lib/nova/instances')
    assert not list(home.glob(f'{guest.id}*'))


def test_the_removal_procedure_loses_no_server(guest):
    stock = {'DEFAULT': {'compute_driver': 'libvirt.LibvirtDriver'}}
    old, new = (guest.cloud.hosts[name] for name in ('host2', 'host1'))
    # The manual explains this failure.
    old.restart('nova-compute', stock, until=b'PlacementPciException')
    old.restart('nova-compute')

    guest.act(
        'resize', {'flavorRef': guest.plain_flavor()}, status='VERIFY_RESIZE'
    )
    guest.check('host1')
    guest.act('confirmResize')
    guest.wait_for_volumes(host1=[], host2=[])
    guest.wait_for_charges(host1=(3, 0), host2=(0, 0))
    try:
        for host in (old, new):
            host.restart('nova-compute', stock)
        guest.act('reboot', {'type': 'HARD'})
        seen = {disk.marker for disk in guest.next_report().disks}
        assert seen > set(guest.markers.values())
    finally:
        for host in (old, new):
            host.restart('nova-compute')


def test_a_resize_onto_the_groups(guest):
    flavor = guest.flavor('roomy', 2)
    guest.act('resize', {'flavorRef': flavor}, status='VERIFY_RESIZE')
    guest.check('host2', root_gib=2)
    guest.wait_for_charges(host1=(3, 0), host2=(1, 3))
    guest.act('confirmResize')
    guest.wait_for_charges(host1=(0, 0), host2=(1, 3))


def test_a_delete_and_a_killed_service_do_not_wait_for_the_erase(guest):
    host = guest.cloud.hosts[guest.host]
    (slow,) = guest.drives[guest.host].slow.values()

    def to_erase():
        shown = host.run(
            'nova-serials', 'group', 'show', 'roomy', '-f', 'json'
        )
        return json.loads(shown.stdout)[0]['to_erase']

    slow.throttle(4 * units.Mi)
    guest.delete()
    node.wait_until(lambda: to_erase() < 2000 * units.Mi, 'the erase to begin')
    host.restart('nova-compute')

    left = to_erase()
    assert 0 < left < 2 * units.Gi
    node.wait_until(lambda: to_erase() < left, 'the erase to go on')
    slow.throttle(0)
    guest.wait_for_volumes(host1=[], host2=[])


def test_an_encrypted_guest_on_a_drive_and_in_a_directory(guest):
    cloud, both = guest.cloud, ['files', 'roomy']
    secret = '/var/lib/libvirt/nova-serials/secret'
    live = {'host': None, 'block_migration': 'auto'}
    if cloud.client.exists(f'/servers/{guest.id}'):
        guest.delete()

    def directory(name):
        return guest.drives[name].directory / 'files'

    def offer_files(name, policy, place):
        drives, host = guest.drives[name], cloud.hosts[name]
        file = json.loads(drives.groups_file.read_text())
        files = {'name': 'files', 'policy': policy, 're': [str(place)]}
        file['diskSelector'][2:] = [files]
        drives.groups_file.write_text(json.dumps(file))
        host.run('nova-serials', 'group', 'apply')
        host.restart('nova-compute')

    def found(texts, hosts=cloud.hosts):
        return {
            text
            for name in hosts
            for path in (
                *guest.drives[name].images.values(),
                *directory(name).iterdir(),
            )
            for text in loop_devices.find(path, texts)
        }

    def check(host):
        others = cloud.hosts.keys() - {host}
        hidden.wait_for_volumes(**{host: both}, **{h: [] for h in others})
        assert found([m.encode() for m in hidden.markers.values()]) == set()
        assert found([encrypted.HEADER], others) == set()

    for name in cloud.hosts:
        directory(name).mkdir()
        offer_files(name, 'HOST', directory(name))
    hidden = Guest(cloud, 'roomy', 'files', encrypted=True)
    try:
        hidden.first_boot()
        hidden.wait_for_charges(host1=(1, 4), host2=(0, 0))
        hidden.act('os-migrateLive', live)
        cloud.hosts['host2'].power_off()
        cloud.hosts['host2'].power_on()
        hidden.check('host2')
        check('host2')

        hidden.act('migrate', status='VERIFY_RESIZE')
        hidden.act('confirmResize')
        hidden.check('host1')
        check('host1')
        assert (
            len({h.path(secret).read_text() for h in cloud.hosts.values()})
            == 2
        )

        source = cloud.hosts['host1']
        source.power_off()
        cloud.client.force_down('host1', True)
        try:
            hidden.act('evacuate', {}, status='SHUTOFF')
            hidden.act('os-start')
            hidden.markers = hidden.look()
        finally:
            source.power_on()
            cloud.client.force_down('host1', False)
        check('host2')

        source.run('nova-serials', 'group', 'release', str(directory('host1')))
        offer_files('host1', 'RAW', guest.drives['host1'].spare)
        with pytest.raises(node.CloudError, match='migrate it cold'):
            hidden.act('os-migrateLive', live)
        assert hidden.host == 'host2'
        check('host2')
    finally:
        hidden.delete()
    assert found([encrypted.HEADER]) == set()
