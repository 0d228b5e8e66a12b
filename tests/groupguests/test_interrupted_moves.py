"""Each party to a live move is killed after each of its steps."""

import shutil

import pytest

from tests.groupguests import rig
from tests.groupguests import writing

#: From ``pivot`` on, the copy is the volume.
BEFORE = (
    'planned',
    'reserved',
    'start_copy',
    'verified',
    'renaming',
    'hold',
    'pause',
)
AFTER = ('pivot', 'switched', 'resume', 'ended')


@pytest.fixture
def server(host):
    return writing.Server(host, host.flavor({'disk_group:root': 'pair'}))


def kill_the_command(host, server, command):
    command.kill()
    # nova-compute notices, and lets a paused guest continue.
    rig.wait_for('the move to end', lambda: not door(host).moves())


def kill_libvirtd(host, server, command):
    host.daemon.crash()
    command.finish()
    rig.wait_for('the move to end', lambda: not door(host).moves())


def kill_qemu(host, server, command):
    host.daemon.crash_guest(server.id)
    command.finish()
    server.starts_with_everything()


def cut_the_power(host, server, command):
    host.daemon.stop()
    shutil.rmtree(host.directory / 'links')
    with host.without_sweeper():
        command.kill()
        host.drives.reboot()
        host.daemon.start()
        host.reconnect()
        server.starts_with_everything()


def door(host):
    return host.drives.door


def test_these_are_all_the_steps(server):
    with server.move() as command:
        assert command.finish() == (0, '')
    steps = [s for s in dict.fromkeys(command.steps) if s != 'point']
    # The journal says "copying" just before the copy starts.
    steps.remove('copying')
    assert steps == [*BEFORE, *AFTER]


@pytest.mark.parametrize(
    'fault',
    [
        kill_the_command,
        pytest.param(kill_libvirtd, marks=pytest.mark.periodic),
        pytest.param(kill_qemu, marks=pytest.mark.periodic),
        pytest.param(cut_the_power, marks=pytest.mark.periodic),
    ],
)
def test_one_copy_has_every_write(host, server, fault):
    for step in (*BEFORE, *AFTER):
        print(f'{fault.__name__} after {step}')
        source = server.drive
        with server.move() as command:
            command.run_to(step)
            fault(host, server, command)

        server.has_lost_nothing()
        if step in AFTER:
            assert server.drive != source
        elif fault in (kill_the_command, cut_the_power):
            assert server.drive == source
        assert server.settle() == 'ACTIVE'
        host.wait_for_volumes(1)


@pytest.mark.parametrize(
    'then',
    [
        'a hard reboot',
        pytest.param('a kill of QEMU', marks=pytest.mark.periodic),
    ],
)
def test_qemu_has_pivoted_and_libvirt_has_missed_it(host, server, then):
    source, before = server.drive, server.disks()['vda'].find('source').attrib
    with server.move() as command:
        command.run_to('pause')
        host.daemon.pivot_unseen(server.id)
        with host.without_sweeper():
            command.kill()
            for xml in (server.disks(), server.disks('--inactive')):
                assert xml['vda'].find('source').get('dev') == before['dev']
            with server.command('group', 'apply') as apply:
                code, said = apply.finish()

    assert code == 1 and f'hard reboot server {server.id}' in said
    assert server.drive != source
    server.has_lost_nothing()
    # The source is kept, since libvirt may still touch it.
    assert sorted(s for _, s in host.drives.states()) == ['ready', 'stale']
    if then == 'a kill of QEMU':
        host.daemon.crash_guest(server.id)
    server.starts_with_everything()
    server.has_lost_nothing()
    host.wait_for_volumes(1)
