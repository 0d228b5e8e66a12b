"""Retiring and erasing, on drives that take their time."""

from concurrent import futures
import contextlib
import ctypes
import errno
import itertools
import json
import os
import signal
import threading

import psutil
import pytest

from nova_serials.groups import errors
from nova_serials.groups import extents
from nova_serials.groups import spec
from nova_serials.groups.policies.raw import policy as raw_policy
from nova_serials.groups.pools import drive_eraser
from nova_serials.groups.pools import pool as pools
from nova_serials.groups.pools import space
from nova_serials.groups.reading import survey
from nova_serials.host import retry
from nova_serials.host.devices import blockio
from nova_serials.host.locking import liveness
from nova_serials.volumes import eraser as erasers
from tests.rigs.drives import kills
from tests.rigs.drives import library
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.drives.loop_devices import holds
from tests.rigs.drives.loop_devices import read
from tests.rigs.drives.loop_devices import run
from tests.rigs.drives.loop_devices import write

SECRET = b'a secret'
#: On the slow drive, this takes over four minutes to erase.
LONG = 4096 * MIB


def wait_for(condition):
    assert retry.until(condition, 120)


def with_secret(door, name, size, group='fast'):
    volume = door.ensure(spec.VolumeSpec(name, group, size))
    for offset in {0, size // 2, size - MIB}:
        write(volume.device, SECRET, offset)
    return library.volume(door, name)


def states(door):
    return sorted(
        (v.name, v.state, v.size // MIB) for v in library.volumes(door)
    )


def erased(door, name):
    found = (v.erased for v in library.volumes(door) if v.name == name)
    return sum(map(extents.total, found))


def erase_all(volumes):
    for drive in (d.id for g in volumes.overview().groups for d in g.drives):
        drive_eraser.take_turns(
            lambda seconds, d=drive: volumes.erase_for(d, seconds)
        )


@contextlib.contextmanager
def eraser(host, **options):
    """Erase in the background, as nova-compute does."""
    volumes = library.open_volumes(**host.options, **options)
    running = erasers.Eraser(volumes, lambda: None)
    running.notice(volumes.overview())
    try:
        yield
    finally:
        running.stop()


@pytest.fixture
def retired(host, raw):
    """A slow drive, all of which is the retired volume "old"."""
    (disk,) = raw(LONG // MIB + 2, slow=True)
    with_secret(host.door, 'old', LONG)
    host.slow[disk].throttle()
    assert host.cli('volume', 'delete', 'old', '--no-wait')[0] == 0
    return disk


def test_group_show_tells_how_far_the_erase_is(host, retired):
    def shown():
        (row,) = json.loads(host.cli('group', 'show', '-f', 'json')[1])
        return row['to_erase'], row['erase_rate'], row['erase_time_left']

    assert states(host.door) == [('old', 'erasing', 4096)]
    assert shown() == (LONG, None, None)
    with eraser(host):
        seen = []
        wait_for(lambda: seen.append(shown()) or seen[-1][1])
        wait_for(lambda: 'MiB/s' in host.cli('group', 'show', '--long')[1])
    left, rate, seconds = seen[-1]
    assert 0 < left < LONG
    assert seconds == -(-left // rate)
    assert shown()[1:] == (None, None)

    host.slow[retired].throttle(0)
    assert host.cli('group', 'apply')[0] == 0
    assert states(host.door) == []


def test_a_killed_erase_continues_where_it_was(host, retired):
    door = host.door
    pid = kills.spawn(lambda: erase_all(door))
    try:
        wait_for(lambda: erased(door, 'old'))
    finally:
        os.kill(pid, signal.SIGKILL)
        kills.wait(pid)
    done, steps = erased(door, 'old'), []

    host.slow[retired].throttle(0)
    door.delete('old', on_step=steps.append)

    assert sum(steps) == LONG - done < LONG
    device = door.ensure(spec.VolumeSpec('new', 'fast', LONG)).device
    for offset in (0, LONG // 2, LONG - MIB):
        assert read(device, offset, MIB) == bytes(MIB)


def test_a_create_waits_for_its_own_bytes_only(host, retired):
    door = host.door
    with eraser(host):
        wait_for(lambda: door.overview().backlogs[0].rate)
        # It gets the start of the old volume, and may have its name too.
        for name in ('new', 'old'):
            device = door.ensure(
                spec.VolumeSpec(name, 'fast', 32 * MIB)
            ).device
            assert read(device) == bytes(32 * MIB)
        assert states(door) == [
            ('new', 'ready', 32),
            ('old', 'erasing', 4096 - 64),
            ('old', 'ready', 32),
        ]


def test_a_waiting_create_goes_first_and_holds_up_no_other(host, raw):
    slow, quick = host.add_disk(4200, slow=True), host.add_disk(16)
    host.write_groups(fast=('RAW', [slow]), other=('RAW', [quick]))
    door = host.door
    door.groups.apply()
    for name, size in (('old', LONG), ('kept', MIB), ('small', 101 * MIB)):
        with_secret(door, name, size)
    host.slow[slow].throttle()
    door.retire(['old', 'small'])
    waiting = threading.Thread(
        target=door.ensure, args=[spec.VolumeSpec('big', 'fast', LONG)]
    )
    waiting.start()
    try:
        wait_for(lambda: ('big', 'erasing', 4096) in states(door))
        with eraser(host):
            door.ensure(spec.VolumeSpec('elsewhere', 'other', MIB))
            with pytest.raises(errors.NoSpace):
                door.ensure(spec.VolumeSpec('thief', 'fast', 200 * MIB))
            drive = door.overview().group('fast').drives[0].id
            outcome = door.erase_for(drive, 3)
            assert outcome is drive_eraser.Outcome.BUSY
            assert waiting.is_alive() and not erased(door, 'small')

            host.slow[slow].throttle(0)
            wait_for(
                lambda: 'small' not in [v.name for v in library.volumes(door)]
            )
    finally:
        host.slow[slow].throttle(0)
        waiting.join()
    assert read(library.volume(door, 'big').device, LONG // 2, MIB) == bytes(
        MIB
    )


def test_a_delete_ends_the_wait_of_a_create(host, retired):
    door = host.door
    with futures.ThreadPoolExecutor() as pool:
        try:
            creating = pool.submit(
                door.ensure, spec.VolumeSpec('new', 'fast', LONG)
            )
            # Its progress would outlive a restart.
            wait_for(lambda: erased(door, 'new'))
            door.retire(['new'])
            with pytest.raises(errors.Conflict, match='deleted while it wait'):
                creating.result()
            assert states(door) == [('new', 'erasing', 4096)]
        finally:
            host.slow[retired].throttle(0)


def test_apply_continues_after_a_create_has_taken_a_part(host, retired):
    door = host.door
    with futures.ThreadPoolExecutor() as pool:
        try:
            applying = pool.submit(door.groups.apply)
            wait_for(lambda: erased(door, 'old'))
            door.ensure(spec.VolumeSpec('new', 'fast', MIB))
        finally:
            host.slow[retired].throttle(0)
        assert not applying.result().failures
    assert states(door) == [('new', 'ready', 1)]


def test_a_create_gets_several_drives_from_their_erasers(
    host, raw, monkeypatch
):
    disks = raw(4098, 4098, 4098, slow=True)
    for disk in disks:
        host.slow[disk].throttle()
    door, scans = host.door, []
    read_all = survey.Survey.read

    def count(self):
        scans.append(threading.current_thread())
        read_all(self)

    with eraser(host, erase_ahead=True):
        wait_for(
            lambda: all(d.clean for d in door.overview().group('fast').drives)
        )
        monkeypatch.setattr(survey.Survey, 'read', count)
        wanted = [spec.VolumeSpec(n, 'fast', MIB, True) for n in 'abc']
        assert len(door.create(wanted)) == 3
    # An eraser that is between two turns can cost one more.
    assert scans.count(threading.current_thread()) <= 4


def test_a_volume_that_cannot_be_erased_stops_no_other(host, raw, caplog):
    (disk,) = raw(16)
    door = host.door
    stuck = door.ensure(spec.VolumeSpec('stuck', 'fast', MIB))
    with_secret(door, 'other', 4 * MIB)
    door.retire(['stuck', 'other'])
    run('partx', '--update', disk)
    with blockio.opened(stuck.device, os.O_RDONLY | os.O_EXCL):
        erase_all(door)
    assert states(door) == [('stuck', 'erasing', 1)]
    assert 'Cannot erase volume stuck' in caplog.text


def test_drives_are_erased_side_by_side_at_low_priority(
    host, raw, monkeypatch
):
    disks = raw(4098, 4098, slow=True)
    door = host.door
    for name in 'ab':
        with_secret(door, name, LONG)
    for disk in disks:
        host.slow[disk].throttle()
    door.retire(['a', 'b'])
    priorities, unmap = set(), blockio._LIBC.fallocate64

    def note(*args):
        thread = psutil.Process(threading.get_native_id())
        priorities.add(thread.ionice().ioclass)
        return unmap(*args)

    monkeypatch.setattr(blockio._LIBC, 'fallocate64', note)
    with eraser(host):
        wait_for(lambda: erased(door, 'a') and erased(door, 'b'))
    assert priorities == {psutil.IOPRIO_CLASS_IDLE}
    assert len(library.volumes(door)) == 2


def test_new_drives_are_zeroed_ahead_and_stay_free(host, raw):
    (disk,) = raw(4098, slow=True)
    write(disk, SECRET, 9 * MIB)
    door = host.door
    with eraser(host, erase_ahead=False):
        assert door.overview().backlogs == ()

    host.slow[disk].throttle()
    with eraser(host, erase_ahead=True):
        wait_for(
            lambda: (
                extents.total(door.overview().group('fast').clean) > 9 * MIB
            )
        )
        assert read(host.images[disk], 9 * MIB, 8) == bytes(8)
        assert library.volumes(door) == []
        assert door.overview().group('fast').capacity.empty_disks == 1
        door.ensure(spec.VolumeSpec('v', 'fast', MIB, exclusive=True))
        door.delete('v')
    with eraser(host, erase_ahead=True):
        wait_for(
            lambda: survey.Survey(door.groups.settings()).groups[0].volumes
        )
        door.groups.release(disk)
    assert read(host.images[disk], 0, MIB) == bytes(MIB)


def test_space_that_cannot_be_recorded_is_zeroed_once(host, raw, monkeypatch):
    raw(16)
    host.door.ensure(spec.VolumeSpec('v', 'fast', 8 * MIB))
    monkeypatch.setattr(
        'nova_serials.groups.policies.raw.rawdrive._MAX_CLEAN_RANGES', 0
    )
    monkeypatch.setattr(pools, 'turn_length', lambda worked: 0)
    host.door.delete('v')
    host.groups.erase_free_space()
    assert host.door.overview().group('fast').clean == ()


def test_clean_space_is_preferred_where_the_rule_leaves_a_choice(host, raw):
    raw(*[10] * 6)
    door = host.door
    disks = door.ensure(spec.VolumeSpec('first', 'fast', 8 * MIB)).disks
    for _ in range(4):
        door.delete('first')
        assert (
            door.ensure(spec.VolumeSpec('first', 'fast', 8 * MIB)).disks
            == disks
        )


def test_a_thin_drive_gets_its_blocks_back(host, raw):
    (disk,) = raw(66)
    write(
        host.door.ensure(spec.VolumeSpec('v', 'fast', 64 * MIB)).device,
        b'x' * 64 * MIB,
    )
    host.door.delete('v')
    assert host.images[disk].stat().st_blocks * 512 < 2 * MIB


def test_a_drive_that_cannot_unmap_is_written(host, raw, monkeypatch):
    def refuse(*args):
        ctypes.set_errno(errno.EOPNOTSUPP)
        return -1

    (disk,) = raw(18)
    with_secret(host.door, 'v', 16 * MIB)
    monkeypatch.setattr(blockio._LIBC, 'fallocate64', refuse)
    host.door.delete('v')
    assert not holds(disk, SECRET)


def test_a_kill_at_any_step_of_a_rebuild_exposes_nothing(host, raw):
    (disk,) = raw(10)
    door = library.open_volumes(**host.options, erase_ahead=True)
    with_secret(door, 'old', 8 * MIB)
    start = read(disk)
    wanted = [spec.VolumeSpec(name, 'fast', 3 * MIB) for name in 'ab']

    def rebuild():
        door.create(wanted, replacing=['old'])
        erase_all(door)

    for step in itertools.count(1):
        host.reboot()
        write(disk, start)
        door.groups.apply()
        if not kills.killed_after(step, rebuild):
            break
        group = space.later(door.overview().group('fast'))
        for part in group.clean:
            assert read(disk, part.start, part.size) == bytes(part.size)
        for volume in group.volumes:
            if volume.name != 'old':
                assert not any(read(door.device_of(volume.name)))
        door.retire(['old'])
        erase_all(door)
        assert not holds(disk, SECRET)
    assert step > 20


def test_a_rebuild_keeps_its_room_from_another_create(host, raw, monkeypatch):
    raw(10)
    door = host.door
    (drive,) = with_secret(door, 'old', 8 * MIB).drives
    refusals = []
    locked = survey.Survey.locked

    def intrude(self, *near, **options):
        """Try to take the room whenever the rebuild lets go of the lock."""
        with monkeypatch.context() as patch:
            patch.setattr(survey.Survey, 'locked', locked)
            door.erase_for(drive, 3)
            with pytest.raises(errors.NoSpace) as refusal:
                door.ensure(spec.VolumeSpec('thief', 'fast', MIB))
            refusals.append(refusal)
        return locked(self, *near, **options)

    monkeypatch.setattr(survey.Survey, 'locked', intrude)
    wanted = spec.VolumeSpec('new', 'fast', 8 * MIB)
    (made,) = door.create([wanted], replacing=['old'])
    assert read(made.device) == bytes(8 * MIB)
    assert len(refusals) > 3


def test_a_hung_drive_stops_no_other_group(host, monkeypatch):
    monkeypatch.setattr(liveness, 'ANSWER_SECONDS', 5)
    hanging, sound = host.add_disk(16, slow=True), host.add_disk(16)
    host.write_groups(ill=('RAW', [hanging]), well=('RAW', [sound]))
    door = host.door
    door.groups.apply()
    door.ensure(spec.VolumeSpec('kept', 'ill', MIB))

    with host.hung(hanging):
        door.ensure(spec.VolumeSpec('v', 'well', MIB))
        # A new process learns of the drive without waiting for it again.
        monkeypatch.setattr(liveness, 'ANSWER_SECONDS', 3600)
        code, out, _ = host.cli('group', 'plan', '-f', 'json')
        reasons = {row['disk']: row['reason'] for row in json.loads(out)}
        assert code == 0 and reasons[hanging].endswith('does not answer')
        code, _, err = host.cli('volume', 'extend', 'kept', '--size=2M')
        assert code == 1 and 'is lost' in err
        host.door.delete('v')

    wait_for(lambda: states(door) == [('kept', 'ready', 1)])


def test_an_overview_writes_nothing_and_a_create_reads_once(
    host, raw, monkeypatch
):
    disks = raw(16, 16, 16)
    door = host.door
    door.ensure(spec.VolumeSpec('idle', 'fast', MIB))
    door.ensure(spec.VolumeSpec('retired', 'fast', MIB))
    door.delete('retired', wait=False)
    host.reboot()
    before = list(map(read, disks))
    for command in ('group list', 'group show', 'volume list', 'replica list'):
        assert host.cli(*command.split())[0] == 0
    host.cli('doctor')
    assert list(map(read, disks)) == before
    assert library.volume(door, 'idle').device is None

    sizes, scan = [], raw_policy.RawBackend.scan
    monkeypatch.setattr(
        raw_policy.RawBackend,
        'scan',
        lambda self, *args: sizes.append(len(args[0])) or scan(self, *args),
    )
    door.create([spec.VolumeSpec(n, 'fast', MIB) for n in 'abc'])
    door.activate(list('abc'))
    assert sizes[0] == 3 and set(sizes[1:]) == {1}
