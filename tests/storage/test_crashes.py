"""Kills at every step, torn tables, and eight processes at once."""

import contextlib
import itertools
import os
import random
import signal

import pytest

from nova_serials.groups import errors
from nova_serials.groups import spec
from nova_serials.host import process
from nova_serials.host import sysfs
from nova_serials.host.devices import blockio
from nova_serials.host.locking import locks
from tests.rigs.drives import kills
from tests.rigs.drives import library
from tests.rigs.drives import loop_devices
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.drives.loop_devices import run


def delete_if_there(door):
    with contextlib.suppress(errors.NotFound):
        door.delete('old')


OPERATIONS = {
    'create': lambda door: door.ensure(
        spec.VolumeSpec('new', 'fast', 3 * MIB)
    ),
    'extend': lambda door: door.extend('old', 5 * MIB),
    'delete': delete_if_there,
}
BEFORE = {'other': 1, 'old': 2}
AFTER = {
    'create': {**BEFORE, 'new': 3},
    'extend': {**BEFORE, 'old': 5},
    'delete': {'other': 1},
}


def sizes_if_intact(door, disk):
    """Check that each volume has its own bytes, and that nothing leaked."""
    volumes = library.volumes(door)
    assert {volume.state for volume in volumes} == {'ready'}
    assert len(sysfs.partitions(os.path.basename(disk))) == len(volumes)
    for volume in volumes:
        own = volume.name[-1].encode() * BEFORE.get(volume.name, 0) * MIB
        assert loop_devices.read(volume.device) == own.ljust(
            volume.size, b'\0'
        )
    rest = 8 * MIB - sum(volume.size for volume in volumes)
    assert not any(
        loop_devices.read(
            door.ensure(spec.VolumeSpec('rest', 'fast', rest)).device
        )
    )
    return {volume.name: volume.size // MIB for volume in volumes}


@pytest.mark.parametrize(
    'recovery', ['rescan', pytest.param('retry', marks=pytest.mark.periodic)]
)
@pytest.mark.parametrize('name', OPERATIONS)
def test_a_kill_at_any_step(host, raw, name, recovery):
    (disk,) = raw(10, fill=b'x')
    door = host.door
    # Part of the free space is clean and part is not.
    for volume, mib in (*BEFORE.items(), ('gone', 1)):
        device = door.ensure(spec.VolumeSpec(volume, 'fast', mib * MIB)).device
        loop_devices.write(device, volume[-1].encode() * mib * MIB)
    door.delete('gone')
    start = loop_devices.read(disk)

    for step in itertools.count(1):
        host.reboot()
        loop_devices.write(disk, start)
        door.groups.apply()
        if not kills.killed_after(step, lambda: OPERATIONS[name](door)):
            break
        if recovery == 'rescan':
            assert not door.groups.apply().failures
            assert sizes_if_intact(door, disk) in (BEFORE, AFTER[name])
        else:
            OPERATIONS[name](door)
            assert sizes_if_intact(door, disk) == AFTER[name]
    assert step > 7


def test_a_create_reclaims_a_killed_delete_when_it_needs_the_space(host, raw):
    raw(10)
    door = host.door
    loop_devices.write(
        door.ensure(spec.VolumeSpec('a', 'fast', 8 * MIB)).device, b'secret'
    )
    assert kills.killed_after(2, lambda: door.delete('a'))
    assert [volume.state for volume in library.volumes(door)] == ['erasing']
    assert not any(
        loop_devices.read(
            door.ensure(spec.VolumeSpec('b', 'fast', MIB)).device
        )
    )


@pytest.mark.parametrize(
    'policy', ['RAW', pytest.param('LVM', marks=pytest.mark.periodic)]
)
def test_a_kill_at_any_step_of_a_claim_and_a_release(host, policy):
    a, b = host.add_disk(16), host.add_disk(16)
    host.write_groups(fast=(policy, [a, b]))
    door = host.door

    def claim_and_release():
        door.groups.apply()
        door.groups.release(a)
        door.groups.release(b)

    for step in itertools.count(1):
        if not kills.killed_after(step, claim_and_release):
            break
        assert not door.groups.apply().failures
        group = door.overview().group('fast')
        assert (group.state, group.capacity.empty_disks) == ('ok', 2)
        for disk in (a, b):
            loop_devices.write(disk, bytes(16 * MIB))
        host.reinstall()
    assert step > 8


@pytest.mark.parametrize('written', range(1, 5))
@pytest.mark.parametrize('first_table', [True, False])
def test_a_power_cut_inside_sfdisk(host, raw, written, first_table):
    (disk,) = raw(16)
    before = bytes(16 * MIB)
    if not first_table:
        host.door.ensure(spec.VolumeSpec('a', 'fast', MIB))
        before = loop_devices.read(disk)
        host.door.ensure(spec.VolumeSpec('b', 'fast', MIB))
    else:
        # A drive is recorded only after its claim.
        host.reinstall()
    end = 16 * MIB
    # sfdisk writes the backup's entries and header, the primary's, the MBR.
    order = [(end - 16896, 16384), (end - 512, 512), (1024, 16384), (512, 512)]
    host.reboot()
    for offset, size in [*order, (0, 512)][written:]:
        loop_devices.write(disk, before[offset : offset + size], offset)

    assert not host.groups.apply().failures

    expected = [] if first_table else ['a', 'b'][: 1 + (written > 2)]
    assert [v.name for v in library.volumes(host.door) if v.device] == expected
    assert host.door.overview().group('fast').state == 'ok'
    assert 'No errors' in run('sfdisk', '--verify', disk)


def test_eight_processes_never_overlap_or_leak(host, raw):
    disks = raw(16, 24, 32, fill=b'x')
    door = host.door

    def work(number):
        choices = random.Random(number)
        for turn in range(4):
            name, size = f'v{number}.{turn}', choices.randint(1, 9) * MIB
            try:
                device = door.ensure(
                    spec.VolumeSpec(name, 'fast', size)
                ).device
            except errors.NoSpace:
                continue
            assert loop_devices.read(device) == bytes(size)
            loop_devices.write(device, bytes([number + 1]) * size)
            door.ensure(spec.VolumeSpec('shared', 'fast', MIB))
            assert loop_devices.read(device) == bytes([number + 1]) * size
            door.delete(name)

    door.ensure(spec.VolumeSpec('shared', 'fast', MIB))
    pids = [kills.spawn(lambda n=n: work(n)) for n in range(8)]
    assert [kills.wait(pid) for pid in pids] == [0] * 8

    door.delete('shared')
    assert door.overview().group('fast').capacity.empty_disks == 3
    assert not any(sysfs.partitions(os.path.basename(d)) for d in disks)


def test_eight_creates_of_one_name_make_one_volume(host, raw):
    raw(16, 16)
    door = host.door
    pids = [
        kills.spawn(lambda: door.ensure(spec.VolumeSpec('v', 'fast', MIB)))
        for _ in range(8)
    ]
    assert [kills.wait(pid) for pid in pids] == [0] * 8
    assert len(library.volumes(door)) == 1


def test_a_slow_erase_holds_up_nobody(host, raw):
    raw(16)
    door = host.door
    door.ensure(spec.VolumeSpec('slow', 'fast', 4 * MIB))

    def delete_for_ever():
        blockio.zero_step = lambda *args: os.kill(os.getpid(), signal.SIGSTOP)
        door.delete('slow')

    pid = kills.spawn(delete_for_ever)
    try:
        os.waitpid(pid, os.WUNTRACED)
        door.ensure(spec.VolumeSpec('v', 'fast', MIB))
        assert library.volume(door, 'v').parts[0].start == 5 * MIB
        assert not door.groups.apply().failures
        assert [v.state for v in library.volumes(door)] == ['erasing', 'ready']
    finally:
        os.kill(pid, signal.SIGKILL)
        kills.wait(pid)


def test_a_tool_that_outlives_its_parent_keeps_the_lock(tmp_path):
    fifo = tmp_path / 'fifo'
    os.mkfifo(fifo)

    def orphan_a_tool():
        with locks.held(str(tmp_path), locks.VOLUME.of('x')):
            process.run(['sh', '-c', 'kill -9 $PPID; exec cat $0', str(fifo)])

    assert kills.wait(kills.spawn(orphan_a_tool)) == -signal.SIGKILL
    try:
        with (
            pytest.raises(locks.Timeout),
            locks.held(str(tmp_path), locks.VOLUME.of('x'), timeout=0),
        ):
            pass
    finally:
        fifo.write_text('')
    with locks.held(str(tmp_path), locks.VOLUME.of('x'), timeout=60):
        pass
