"""Cordoning drives, and moving idle volumes off them."""

import itertools
import json
import os
import re
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest

from nova_serials.groups import errors
from nova_serials.groups import spec
from nova_serials.groups.pools import journal
from nova_serials.host import retry
from nova_serials.moves import transfer
from tests.rigs.drives import kills
from tests.rigs.drives import library
from tests.rigs.drives import loop_devices
from tests.rigs.drives.loop_devices import MIB

SECRET = b'the data of a tenant'
NOVA_SERIALS = os.path.join(os.path.dirname(sys.executable), 'nova-serials')


def contents(name, mib):
    """Data, then a chunk of zeros if there is room, then data."""
    head = SECRET + name.encode()
    return head.ljust(mib * MIB - len(head), b'\0') + head


def make(host, disk, **sizes):
    """Make filled volumes on one drive."""
    others = [
        d.id
        for d in host.door.overview().group('fast').drives
        if d.disk != disk
    ]
    for name, mib in sizes.items():
        volume = library.place(
            host.door, spec.VolumeSpec(name, 'fast', mib * MIB), avoid=others
        )
        loop_devices.write(volume.device, contents(name, mib))


def places(host):
    """Return each volume's disk, once its data is found whole."""
    found = {}
    for volume in host.door.overview().volumes:
        if volume.state != 'erasing':
            assert volume.state == 'ready' and volume.name not in found
            device = host.door.device_of(volume.name)
            data = contents(volume.name, volume.size // MIB)
            assert loop_devices.read(device) == data
            found[volume.name] = ','.join(volume.disks)
    return found


def record(host):
    return json.loads((host.directory / 'state/drives.json').read_text())


def drain(host, *argv):
    code, out, err = host.cli('group', 'drain', *argv, '-f', 'json')
    return (
        code,
        {r['name']: (r['result'], r['to']) for r in json.loads(out)},
        err,
    )


def start(host, *argv):
    """Start a slow move, and wait until it copies."""
    command = subprocess.Popen(
        [
            NOVA_SERIALS,
            *argv,
            '--rate=1M',
            f'--config-file={host.config_file}',
        ],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )
    door = host.door
    assert retry.until(
        lambda: [m for m in door.moves() if m.state == 'copying'], 60
    )
    return command


@pytest.mark.parametrize('policy', ['RAW', 'LVM'])
def test_a_cordon_is_on_the_drive_and_hides_its_room(host, policy):
    a, b = host.add_disk(64), host.add_disk(32)
    host.write_groups(fast=(policy, [a, b]))
    assert not host.groups.apply().failures
    if policy == 'LVM':
        host.call_clean('fast')
    before = host.door.overview().group('fast')
    free = dict(host.rows('group', 'show', columns='disk free'))

    for _ in range(2):
        assert host.cli('group', 'cordon', a)[:2] == (0, '')
    host.reinstall()

    shown = host.rows('group', 'show', columns='disk cordoned')
    assert dict(shown) == {a: True, b: False}
    assert host.rows('group', 'list', columns='free') == [(free[b],)]
    host.add_volume('v', 'fast', 20)
    assert library.volume(host.door, 'v').disks == (b,)
    with pytest.raises(errors.NoSpace):
        host.add_volume('w', 'fast', 20)
    assert host.cli('group', 'uncordon', a)[:2] == (0, '')
    after = {d.disk: d for d in host.door.overview().group('fast').drives}
    assert after[a] == {d.disk: d for d in before.drives}[a]


def test_a_volume_moves_and_its_old_place_is_erased_later(host, raw):
    a, b, c = raw(64, 64, 64)
    make(host, a, v=13)

    with mock.patch.object(os, 'pwritev', wraps=os.pwritev) as write:
        code, out, _ = host.cli(
            'volume', 'move', 'v', '--drive', c, '-f', 'json'
        )

    assert (code, json.loads(out)['disk']) == (0, c)
    assert [call.args[2] // MIB for call in write.call_args_list] == [0, 12]
    assert places(host) == {'v': c}
    assert sorted(host.states()) == [('v', 'erasing'), ('v', 'ready')]
    assert record(host)['version'] == 1 and 'moves' not in record(host)
    host.reinstall()
    assert host.cli('group', 'apply')[0] == 0
    assert places(host) == {'v': c}
    assert not loop_devices.holds(a, SECRET) and not loop_devices.holds(
        b, SECRET
    )


@pytest.mark.parametrize('erased', [False, True])
def test_a_service_finds_a_volume_that_a_command_has_moved(host, raw, erased):
    make(host, raw(64, 64)[0], v=8)
    using, deleting = host.service(), host.service()
    assert using.device_of('v') == deleting.device_of('v')

    assert host.cli('volume', 'move', 'v')[0] == 0
    if erased:
        host.groups.apply()

    assert loop_devices.read(using.device_of('v')) == contents('v', 8)
    deleting.retire(['v'])
    assert {state for _, state in host.states()} == {'erasing'}


def test_what_cannot_move_gets_one_line_and_stays(host):
    a, small, closed = (host.add_disk(mib) for mib in (64, 16, 64))
    large_sectors, other = host.add_disk(64, 4096), host.add_disk(64)
    fast = [a, small, closed, large_sectors]
    host.write_groups(fast=('RAW', fast), slow=('RAW', [other]))
    host.groups.apply()
    host.groups.cordon(closed)
    make(host, a, v=20)
    for argv, cause in (
        ('v', 'has only 14 MiB free'),
        (f'v --drive={closed}', 'cordoned'),
        (f'v --drive={large_sectors}', 'another sector size'),
        (f'v --drive={other}', 'only inside its group'),
        (f'v --from={small}', f'is not on {small}'),
        ('v --drive=nothing', 'is in no disk group'),
        ('v --rate=0', 'The rate must be'),
        ('v --rate=fast', 'Invalid size'),
        ('w', 'There is no volume w'),
        ('../w', 'Invalid volume name'),
    ):
        code, out, err = host.cli('volume', 'move', *argv.split())
        assert (code, out, err.count('\n')) == (1, '', 1), argv
        assert cause in err
    host.groups.cordon(closed, False)
    with open(library.volume(host.door, 'v').device, 'rb'):
        assert 'stop using it first' in host.cli('volume', 'move', 'v')[2]
        assert drain(host, a, '--dry-run')[:2] == (1, {'v': ('stays', None)})
    assert host.cli('volume', 'move', 'v', '--drive', a)[0] == 0
    assert host.states() == [('v', 'ready')] and places(host) == {'v': a}


def test_a_write_during_the_copy_keeps_the_volume_where_it_is(host, raw):
    a, _ = raw(64, 64)
    make(host, a, v=8)
    device, verify = (
        library.volume(host.door, 'v').device,
        transfer.Stream.verify,
    )

    def write_first(*args):
        with open(device, 'r+b') as file:
            file.write(b'late')
        verify(*args)

    with mock.patch.object(transfer.Stream, 'verify', write_first):
        code, _, err = host.cli('volume', 'move', 'v')

    assert code == 1 and 'was used during its move' in err
    assert (
        loop_devices.read(library.volume(host.door, 'v').device, 0, 4)
        == b'late'
    )


def test_a_copy_that_differs_is_not_used(host, raw):
    a, _ = raw(64, 64)
    make(host, a, v=8)
    with mock.patch.object(os, 'pwritev', lambda _, data, at: len(data[0])):
        code, _, err = host.cli('volume', 'move', 'v')
    assert code == 1 and 'differs from the original' in err
    assert places(host) == {'v': a}


@pytest.mark.parametrize('number', [signal.SIGINT, signal.SIGTERM])
def test_a_signal_cancels_and_the_move_keeps_others_away(host, raw, number):
    a, b = raw(64, 64)
    make(host, a, v=60)
    with start(host, 'volume', 'move', 'v') as command:
        assert sorted(state for _, state in host.states()) == ['copy', 'ready']
        assert record(host)['version'] == 2
        assert (
            'is being moved'
            in host.cli('volume', 'extend', 'v', '--size=61M')[2]
        )
        assert host.cli('group', 'apply')[0] == 0 and command.poll() is None
        command.send_signal(number)
        assert command.wait(30) == 130 and 'Cancel' in command.stderr.read()
    assert places(host) == {'v': a}
    host.groups.apply()
    assert not loop_devices.holds(b, SECRET)


def test_a_delete_cancels_the_move(host, raw):
    disks = raw(64, 64)
    make(host, disks[0], v=60)
    with start(host, 'volume', 'move', 'v') as command:
        said = 'nova-serials: Deleted volume v\n'
        assert host.cli('volume', 'delete', 'v') == (0, '', said)
        assert command.wait(30) == 1 and 'cancelled' in command.stderr.read()
    host.groups.apply()
    assert host.states() == []
    assert not any(loop_devices.holds(disk, SECRET) for disk in disks)


def test_the_rate_is_kept(host, raw):
    make(host, raw(64, 64)[0], v=16)
    began = time.monotonic()
    assert host.cli('volume', 'move', 'v', '--rate=16M/s')[0] == 0
    # Four chunks are copied and then read back, with three waits each.
    assert time.monotonic() - began > 2 * 3 / 4


@pytest.mark.parametrize(
    'reboot', [pytest.param(False, marks=pytest.mark.periodic), True]
)
def test_a_kill_at_any_step_leaves_one_whole_volume(host, raw, reboot):
    disks = raw(16, 16)
    make(host, disks[0], v=5)
    seen = set()
    for steps in itertools.count(1):
        before = places(host)
        killed = kills.killed_after(
            steps, lambda: host.cli('volume', 'move', 'v')
        )
        if reboot:
            host.reboot()
        # Even before anything has ended the move.
        device = host.door.device_of('v')
        assert loop_devices.read(device) == contents('v', 5)
        assert host.cli('group', 'apply')[0] == 0
        assert (
            host.states() == [('v', 'ready')] and record(host)['version'] == 1
        )
        (left,) = set(disks) - set(places(host).values())
        assert not loop_devices.holds(left, SECRET)
        seen.add((killed, places(host) != before))
        if not killed:
            break
    assert seen == {(True, False), (True, True), (False, True)}


def test_a_target_that_dies_leaves_the_source(host):
    a, b = host.add_disk(64), host.add_mortal_disk(64)
    host.write_groups(fast=('RAW', [a, b]))
    host.groups.apply()
    make(host, a, v=12)
    with start(host, 'volume', 'move', 'v') as command:
        host.kill(b)
        assert command.wait(60) == 1
    assert places(host) == {'v': a} and record(host)['version'] == 1
    host.unplug(b)
    b = host.replug(b)
    host.write_groups(fast=('RAW', [a, b]))
    assert host.cli('group', 'apply')[0] == 0
    assert host.states() == [('v', 'ready')]


def test_a_volume_that_cannot_grow_in_place_moves(host, raw):
    (a,) = raw(64)
    make(host, a, v=8, w=8)
    extend = ('volume', 'extend', 'v', '--size=20M')
    assert 'pass --move' in host.cli(*extend)[2]
    assert (
        'has only'
        in host.cli('volume', 'extend', 'v', '--size=1G', '--move')[2]
    )

    assert host.cli(*extend, '--move')[0] == 0

    data = loop_devices.read(library.volume(host.door, 'v').device)
    assert data == contents('v', 8) + bytes(12 * MIB)


def test_a_drain_plans_first_resumes_and_ends_in_a_release(host, raw):
    a, b, c = raw(128, 32, 22)
    make(host, a, huge=40, large=28, small=10, tiny=8)
    plan = {'large': b, 'small': c, 'tiny': c}

    code, rows, _ = drain(host, a, '--dry-run')
    assert (code, rows.pop('huge')) == (1, ('stays', None))
    assert rows == {name: ('planned', disk) for name, disk in plan.items()}
    assert not any(
        d.cordoned for d in host.door.overview().group('fast').drives
    )

    with start(host, 'group', 'drain', a) as command:
        command.kill()
        said = command.stderr.read()
    assert re.search('huge will stay: .* add a drive.*\n.*Moving large', said)
    assert drain(host, a)[0] == 1
    assert places(host) == plan | {'huge': a}
    assert 'drain the drive' in host.cli('group', 'release', a)[2]

    d = host.add_disk(64)
    host.write_groups(fast=('RAW', [b, c, d]))
    host.groups.apply()
    assert drain(host, a)[:2] == (0, {'huge': ('moved', d)})
    host.groups.apply()
    said = f'nova-serials: Released {a}\n'
    assert host.cli('group', 'release', a) == (0, '', said)
    assert places(host) == plan | {'huge': d}
    assert not loop_devices.holds(a, SECRET)


def test_a_drain_goes_past_a_volume_that_cannot_be_read(host, raw):
    a, b = raw(64, 64)
    make(host, a, bad=12, good=8)
    bad, read = (
        os.stat(library.volume(host.door, 'bad').device).st_rdev,
        os.preadv,
    )

    def fail(descriptor, buffers, offset):
        if os.fstat(descriptor).st_rdev == bad and offset:
            raise OSError(5, 'Input/output error')
        return read(descriptor, buffers, offset)

    with mock.patch.object(os, 'preadv', fail):
        code, rows, err = drain(host, a)

    assert (code, rows) == (1, {'bad': ('stays', None), 'good': ('moved', b)})
    assert 'Cannot read bad: Input/output error' in err
    assert places(host) == {'bad': a, 'good': b}


def test_a_source_that_dies_after_it_was_read_is_replaced(host):
    a, b = host.add_mortal_disk(64), host.add_disk(64)
    host.write_groups(fast=('RAW', [a, b]))
    host.groups.apply()
    make(host, a, v=8)
    verify = transfer.Stream.verify

    def die_first(*args):
        host.kill(a)
        verify(*args)

    with mock.patch.object(transfer.Stream, 'verify', die_first):
        code, _, err = host.cli('volume', 'move', 'v')

    assert code == 0, err
    assert places(host) == {'v': b}


@pytest.mark.parametrize('step', ['rename', 'switch'])
def test_the_last_copy_is_kept_until_its_volume_is_deleted(host, raw, step):
    a, b = raw(64, 64)
    make(host, a, v=8)
    kills.dies_after(journal, step, lambda: host.cli('volume', 'move', 'v'))
    lost, left = (b, a) if step == 'switch' else (a, b)
    host.unplug(lost)

    assert 'is kept as a stale copy' in host.cli('group', 'apply')[2]

    assert sorted(host.states()) == [('v', 'lost'), ('v', 'stale')]
    assert loop_devices.holds(left, SECRET)
    assert host.cli('volume', 'delete', 'v')[0] == 0
    host.groups.apply()
    assert not loop_devices.holds(left, SECRET)
