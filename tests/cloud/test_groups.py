"""A real guest on RAW groups keeps its data and serials through each move.

The tests share a guest, and take it on whichever host it is. Its root and
ephemeral disks are grouped, and its swap is one of Nova's qcow2 files. A test
that changes its flavor for good deletes it.
"""

import json

from keystoneauth1 import exceptions
from oslo_utils import units
import pytest

from tests.cloud import grouped_guest
from tests.cloud import keeper as keepers
from tests.rigs.cloud import kolla
from tests.rigs.cloud import node
from tests.rigs.drives import encrypted
from tests.rigs.drives import loop_devices
from tests.rigs.guests import stepping

BOTH = ['fast', 'fast']
LIVE = grouped_guest.LIVE


@pytest.fixture(scope='module')
def keeper(cloud, shared_state):
    def make():
        shared_state.delete_servers()
        return grouped_guest.Guest(cloud)

    keeper = keepers.Keeper(make)
    yield keeper
    keeper.discard()


@pytest.fixture
def guest(cloud, drives, keeper):
    guest = keeper.get()
    guest.here = guest.host
    (guest.there,) = cloud.hosts.keys() - {guest.here}
    return guest


@pytest.fixture
def boot(cloud, drives, no_servers):
    """Boot a guest of another kind, as the cloud's only one."""

    def boot(*groups, root_gib=1, **options):
        guest = grouped_guest.Guest(
            cloud, *groups, root_gib=root_gib, **options
        )
        guest.first_boot(root_gib)
        return guest

    return boot


def test_placement_is_charged_once(guest):
    reply = guest.cloud.client.placement.get(f'/allocations/{guest.id}')
    [allocation] = reply.json()['allocations'].values()
    assert allocation['resources']['CUSTOM_DISK_GROUP_FAST'] == 2
    assert allocation['resources']['DISK_GB'] == 1
    guest.wait_for_volumes(here=BOTH, there=[])


@pytest.mark.periodic
def test_an_aborted_live_migration_leaves_the_guest_on_its_source(guest):
    source = guest.cloud.hosts[guest.here]
    # In MiB a second, so that the copy is still under way at the abort.
    source.restart(
        'nova-compute', {'libvirt': {'live_migration_bandwidth': 1}}
    )
    try:
        migration = guest.begin_live_migration()
        guest.wait_for_volumes(here=BOTH, there=BOTH)
        guest.abort(migration)
        guest.wait('ACTIVE')
        guest.wait_for_volumes(here=BOTH, there=[])
        assert 'running' in source.libvirtd.virsh('domstate', guest.id)
    finally:
        source.restart('nova-compute')
    guest.act('reboot', {'type': 'HARD'})
    guest.check(guest.here)


def test_a_move_outlasts_nova_compute_and_keeps_a_migration_away(guest):
    host = guest.cloud.hosts[guest.here]
    listing = ('nova-serials', 'volume', 'list', '-f', 'json')

    def drives():
        volumes = json.loads(host.run(*listing).stdout)
        return {v['name']: v['disk'] for v in volumes if v['state'] == 'ready'}

    before = drives()
    root = min(before)
    with stepping.Command(['volume', 'move', root], host.command()) as command:
        command.run_to('start_copy')
        with pytest.raises((exceptions.HttpError, node.CloudError)):
            guest.act('os-migrateLive', LIVE)
        guest.wait('ACTIVE')
        command.run_to('pivot')
        host.stop('nova-compute')
    state = host.libvirtd.virsh('domstate', guest.id)

    host.restart('nova-compute')

    assert 'paused' in state
    guest.wait_for_volumes(here=BOTH, there=[])
    assert 'running' in host.libvirtd.virsh('domstate', guest.id)
    assert drives()[root] != before[root]
    node.wait_until(
        lambda: guest.show()['OS-EXT-STS:power_state'] == 1, 'Nova to see it'
    )


def test_a_failed_action_raises_at_once_with_novas_reason(guest):
    cloud = guest.cloud
    cloud.client.force_down(guest.there, True)
    try:
        with pytest.raises(node.CloudError, match='No valid host'):
            guest.act('migrate', status='VERIFY_RESIZE')
    finally:
        cloud.client.force_down(guest.there, False)
    guest.wait()


def test_live_migration(guest):
    guest.act('os-migrateLive', LIVE)
    guest.act('reboot', {'type': 'SOFT'})
    guest.check(guest.there)
    guest.wait_for_volumes(here=[], there=BOTH)


def test_cold_migration(guest):
    guest.act('migrate', status='VERIFY_RESIZE')
    guest.check(guest.there)
    log = guest.cloud.hosts[guest.here].log('nova-compute').read_text()
    assert f'The copy of server {guest.id} is pivoting' in log
    guest.wait_for_volumes(here=BOTH, there=BOTH)
    guest.act('confirmResize')
    guest.wait_for_volumes(here=[], there=BOTH)


def test_resize_into_another_group_and_revert(guest):
    flavor = guest.flavor('roomy', 2)
    guest.act('resize', {'flavorRef': flavor}, status='VERIFY_RESIZE')
    guest.check(guest.there, root_gib=2)
    guest.wait_for_volumes(here=BOTH, there=['fast', 'roomy'])
    guest.act('revertResize')
    guest.check(guest.here)
    guest.wait_for_volumes(here=BOTH, there=[])


def test_nothing_runs_as_root_and_ssh_sees_no_drive(guest):
    host = guest.cloud.hosts[guest.here]
    listed = host.run('ps', '-eo', 'user,comm').stdout.splitlines()
    users = {name: user for user, name in (p.split(None, 1) for p in listed)}
    assert users['qemu-system-x86'] == 'nova'
    assert users.get('nova-compute', users.get('nova-serials-co')) == 'nova'
    assert users['privsep-helper'] == 'root'
    script = 'ls /dev /etc/nova; sudo -n true || echo refused'
    seen = host.run(*kolla.AS_NOVA, 'ssh', guest.there, script).stdout.split()
    assert seen == ['/dev:', 'null', 'urandom', '/etc/nova:', 'refused']


@pytest.mark.periodic
def test_the_records_outlive_the_container(guest):
    host = guest.cloud.hosts[guest.here]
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
    host.run('rm', f'{new}/replicas/v.stopped')


@pytest.mark.periodic
def test_host_reboot(guest):
    host = guest.cloud.hosts[guest.here]
    host.power_off()
    host.power_on()
    guest.check(guest.here)


def test_snapshot_of_the_running_guest(guest):
    reply = guest.act('createImage', {'name': 'grouped'})
    image = f'/v2/images/{reply.json()["image_id"]}'
    content = guest.cloud.client.image.get(f'{image}/file').content
    assert guest.markers['root'].encode() in content
    assert guest.markers['data'].encode() not in content


@pytest.mark.periodic
def test_shelve_keeps_the_root_and_blanks_the_ephemeral(guest):
    guest.act('shelve', status='SHELVED_OFFLOADED')
    guest.wait_for_volumes(here=[], there=[])
    guest.act('unshelve', {'host': guest.there})
    markers = guest.look()
    assert markers['root'] == guest.markers['root']
    assert markers['data'] != guest.markers['data']
    guest.markers = markers


@pytest.mark.periodic
def test_a_resize_off_the_groups_and_its_revert(guest):
    guest.act(
        'resize', {'flavorRef': guest.plain_flavor()}, status='VERIFY_RESIZE'
    )
    guest.check(guest.there)
    guest.wait_for_charges(here=(1, 2), there=(3, 0))
    guest.act('revertResize')
    guest.check(guest.here)
    guest.wait_for_charges(here=(1, 2), there=(0, 0))
    home = guest.cloud.hosts[guest.there].path('/var/lib/nova/instances')
    assert not list(home.glob(f'{guest.id}*'))


@pytest.mark.periodic
def test_the_removal_procedure_loses_no_server(guest):
    stock = {'DEFAULT': {'compute_driver': 'libvirt.LibvirtDriver'}}
    old, new = (guest.cloud.hosts[name] for name in (guest.here, guest.there))
    # The manual explains this failure.
    old.restart('nova-compute', stock, until=b'PlacementPciException')
    old.restart('nova-compute')

    guest.act(
        'resize', {'flavorRef': guest.plain_flavor()}, status='VERIFY_RESIZE'
    )
    guest.check(guest.there)
    guest.act('confirmResize')
    guest.wait_for_volumes(here=[], there=[])
    guest.wait_for_charges(here=(0, 0), there=(3, 0))
    try:
        for host in (old, new):
            host.restart('nova-compute', stock)
        guest.act('reboot', {'type': 'HARD'})
        seen = {disk.marker for disk in guest.next_report().disks}
        assert seen > set(guest.markers.values())
    finally:
        for host in (old, new):
            host.restart('nova-compute')
    guest.delete()


@pytest.mark.periodic
def test_a_resize_onto_the_groups(boot):
    guest = boot(None, None)
    flavor = guest.flavor('roomy', 2)
    guest.act('resize', {'flavorRef': flavor}, status='VERIFY_RESIZE')
    guest.check(guest.there, root_gib=2)
    guest.wait_for_charges(here=(3, 0), there=(1, 3))
    guest.act('confirmResize')
    guest.wait_for_charges(here=(0, 0), there=(1, 3))


@pytest.mark.periodic
def test_a_delete_and_a_killed_service_do_not_wait_for_the_erase(boot, drives):
    guest = boot('roomy', root_gib=2)
    host = guest.cloud.hosts[guest.host]
    (slow,) = drives[guest.host].slow.values()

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
    node.wait_until(lambda: to_erase() < left, 'the erase to continue')
    slow.throttle(0)
    guest.wait_for_volumes(here=[], there=[])


def found(drives, texts, hosts=('host1', 'host2')):
    """Return the texts that are on any drive or in any file of the hosts."""
    return {
        text
        for name in hosts
        for path in (
            *drives[name].images.values(),
            *drives[name].files.iterdir(),
        )
        for text in loop_devices.find(path, texts)
    }


def is_hidden_on(host, guest, drives):
    (other,) = drives.keys() - {host}
    guest.wait_for_volumes(**{host: ['files', 'roomy'], other: []})
    assert found(drives, [m.encode() for m in guest.markers.values()]) == set()
    assert found(drives, [encrypted.HEADER], [other]) == set()


def test_an_encrypted_guest_on_a_drive_and_in_a_directory(cloud, boot, drives):
    secret = '/var/lib/libvirt/nova-serials/secret'
    guest = boot('roomy', 'files', encrypted=True)
    guest.wait_for_charges(host1=(1, 4), host2=(0, 0))

    guest.act('os-migrateLive', LIVE)
    cloud.hosts['host2'].power_off()
    cloud.hosts['host2'].power_on()
    guest.check('host2')
    is_hidden_on('host2', guest, drives)

    guest.act('migrate', status='VERIFY_RESIZE')
    guest.act('confirmResize')
    guest.check('host1')
    is_hidden_on('host1', guest, drives)
    assert len({h.path(secret).read_text() for h in cloud.hosts.values()}) == 2

    guest.delete()
    assert found(drives, [encrypted.HEADER]) == set()


@pytest.mark.periodic
def test_an_encrypted_guest_is_evacuated_and_needs_a_directory_to_go_back(
    cloud, state, boot, drives
):
    guest = boot('roomy', 'files', encrypted=True)
    source, its = cloud.hosts['host1'], drives['host1']
    cloud.lose('host1')
    guest.act('evacuate', {}, status='SHUTOFF')
    guest.act('os-start')
    guest.markers = guest.look()
    source.power_on()
    cloud.client.force_down('host1', False)
    is_hidden_on('host2', guest, drives)

    source.run('nova-serials', 'group', 'release', str(its.files))
    file = json.loads(its.groups_file.read_text())
    file['diskSelector'][-1] |= {'policy': 'RAW', 're': [its.spare]}
    its.groups_file.write_text(json.dumps(file))
    source.run('nova-serials', 'group', 'apply')
    source.restart('nova-compute')
    with pytest.raises(node.CloudError, match='migrate it cold'):
        guest.act('os-migrateLive', LIVE)
    guest.wait()
    assert guest.host == 'host2'
    is_hidden_on('host2', guest, drives)

    guest.delete()
    assert found(drives, [encrypted.HEADER]) == set()
    state.remove_groups()
