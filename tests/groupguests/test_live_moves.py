"""A root disk moves to another drive while its guest writes to it."""

import json
import signal
from xml.etree import ElementTree

import pytest

from nova_serials.groups import spec
from tests.groupguests import rig
from tests.groupguests import writing
from tests.rigs.drives import library
from tests.rigs.drives import loop_devices

LIMITS = {'quota:disk_write_iops_sec': '500'}


@pytest.fixture
def server(host):
    return writing.Server(host, host.flavor({'disk_group:root': 'pair'}))


def identity(server, *options):
    disk = server.disks(*options)['vda']
    parts = ('serial', 'address', 'iotune', 'target', 'driver')
    return [ElementTree.tostring(disk.find(part)).strip() for part in parts]


@pytest.mark.main_path
def test_there_and_back_with_its_serial_address_and_limits(host):
    flavor = host.flavor({'disk_group:root': 'pair'})
    host.api.post_extra_spec(flavor, {'extra_specs': LIMITS})
    server = writing.Server(host, flavor)
    before, first = identity(server), server.drive
    (second,) = set(host.drives.pair) - {first}

    for drive in (second, first, second):
        with server.command('volume', 'move', server.id, 'disk') as command:
            assert command.finish() == (0, '')
        assert server.drive == drive
        server.has_lost_nothing()
        assert identity(server) == identity(server, '--inactive') == before

    assert server.console().count('^') == 1
    query = json.dumps({'execute': 'query-block'})
    answer = host.daemon.virsh('qemu-monitor-command', server.id, query)
    assert json.loads(answer)['return'][0]['inserted']['iops_wr'] == 500
    host.wait_for_volumes(1)
    assert not loop_devices.holds(first, b'the image ')
    server.starts_with_everything()
    assert identity(server) == before


def test_a_snapshot_and_a_suspend_follow_a_move(host, server, tmp_path):
    with server.move() as command:
        assert command.finish() == (0, '')

    host.download(server.snapshot(), tmp_path / 'disk')
    server.act('suspend')
    with server.move() as command:
        assert command.finish() == (0, '')
        assert 'start_copy' not in command.steps
    server.act('resume')

    size = len(writing.IMAGE)
    assert loop_devices.read(tmp_path / 'disk', 0, size) == writing.IMAGE
    server.has_lost_nothing()


def test_a_paused_server_stays_paused(server):
    server.act('pause')
    with server.move() as command:
        assert command.finish() == (0, '')
    assert server.state() == 'paused'
    server.act('unpause')
    server.has_lost_nothing()


def test_a_stopped_server_starts_on_the_copy(server):
    first = server.drive
    server.act('os-stop')
    with server.move() as command:
        assert command.finish() == (0, '')
    assert server.drive != first
    server.starts_with_everything('os-start')
    server.has_lost_nothing()


def test_a_disk_that_cannot_grow_in_place_moves_under_its_guest(host, server):
    door = host.drives.door
    others = [d.id for d in door.overview().group('pair').drives]
    others.remove(door.drive(server.drive).id)
    library.place(
        door, spec.VolumeSpec('behind', 'pair', 1100 << 20), avoid=others
    )
    extend = ('volume', 'extend', server.volume, '--size=1200M', '--move')
    try:
        with server.command(*extend) as command:
            assert command.finish() == (0, '')
    finally:
        door.delete('behind')

    server.has_lost_nothing()
    server.starts_with_everything()
    assert f'{1200 << 20}' in host.daemon.virsh('domblkinfo', server.id, 'vda')


def test_ctrl_c_leaves_the_guest_on_its_source(host, server):
    first = server.drive
    with server.move('--rate=1M') as command:
        command.run_to('start_copy')
        command.process.send_signal(signal.SIGINT)
        assert command.finish()[0] == 130
    assert server.drive == first
    assert server.disks()['vda'].find('mirror') is None
    server.has_lost_nothing()
    host.wait_for_volumes(1)


def test_a_full_group_changes_nothing(host):
    server = writing.Server(host, host.grouped)
    with server.move() as command:
        code, said = command.finish()
    assert code == 1 and 'Group fast has only' in said
    assert command.steps == []
    server.has_lost_nothing()


@pytest.fixture
def frail(host):
    """Yield a server, and a move of its disk to a drive that is to die."""
    good, *others = host.drives.frail
    with host.cordoned(*others):
        flavor = host.flavor({'disk_group:root': 'frail'})
        server = writing.Server(host, flavor)
    target = host.drives.door.drive(host.drives.frail.pop())

    try:
        with server.move('--drive', target.disk) as command:
            yield server, command, lambda: host.drives.kill(target.disk)

        assert server.drive == good
        server.has_lost_nothing()
        assert server.settle() == 'ACTIVE'
    finally:
        host.drives.door.release(target.id, force=True)
    host.wait_for_volumes(1)


@pytest.mark.parametrize(
    'step', ['start_copy', pytest.param('pause', marks=pytest.mark.periodic)]
)
def test_a_target_that_dies_leaves_the_guest_on_its_source(frail, step):
    server, command, kill_the_target = frail
    command.run_to(step)
    kill_the_target()
    assert command.finish()[0] == 1
    assert server.state() == 'running'


@pytest.mark.parametrize(
    'killed', [False, pytest.param(True, marks=pytest.mark.periodic)]
)
def test_a_target_that_dies_in_the_pivot_costs_a_reboot(frail, killed):
    server, command, kill_the_target = frail
    command.run_to('pivot')
    kill_the_target()
    if killed:
        command.kill()
    else:
        assert f'hard reboot server {server.id}' in command.finish()[1]

    def is_reported():
        with server.command('group', 'apply') as apply:
            return 'lost during the switch' in apply.finish()[1]

    rig.wait_for('the advice', is_reported)
    assert server.state() == 'paused'
    server.starts_with_everything()


def test_a_drain_empties_a_drive_under_a_server(host):
    specs = {'disk_group:root': 'pair', 'disk_group:swap': 'pair'}
    leaving, other = host.drives.pair
    with host.cordoned(other):
        server = writing.Server(host, host.flavor(specs, swap=16))
    try:
        with server.command('group', 'drain', leaving) as command:
            assert command.finish()[0] == 0
        assert command.steps.count('pivot') == 2
        host.wait_for_volumes(2)
        assert host.drives.rows('volume', 'list', columns='disk') == [
            (other,),
            (other,),
        ]
    finally:
        host.drives.groups.cordon(leaving, False)
    server.has_lost_nothing()
