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
from nova_serials.groups.pools import erasing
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


def with_secret(groups, name, size, group='fast'):
    volume = groups.create(name, group, size)
    for offset in {0, size // 2, size - MIB}:
        write(volume.device, SECRET, offset)
    return volume


def states(groups):
    return sorted((v.name, v.state, v.size // MIB) for v in groups.volumes())


def erased(groups, name):
    found = (v.erased for v in groups.volumes() if v.name == name)
    return sum(map(extents.total, found))


def erase_all(volumes):
    for drive in (d.id for g in volumes.snapshot().groups for d in g.drives):
        drive_eraser.take_turns(
            lambda seconds, d=drive: volumes.erase_for(d, seconds)
        )


@contextlib.contextmanager
def eraser(host, **options):
    """Erase in the background, as nova-compute does."""
    volumes = library.Groups(**host.options, **options).door
    running = erasers.Eraser(volumes, lambda: None)
    running.notice(volumes.snapshot())
    try:
        yield
    finally:
        running.stop()


@pytest.fixture
def retired(host, raw):
    """A slow drive, all of which is the retired volume "old"."""
    (disk,) = raw(LONG // MIB + 2, slow=True)
    with_secret(host.groups, 'old', LONG)
    host.slow[disk].throttle()
    assert host.cli('volume', 'delete', 'old', '--no-wait')[0] == 0
    return disk


def test_group_show_tells_how_far_the_erase_is(host, retired):
    def shown():
        (row,) = json.loads(host.cli('group', 'show', '-f', 'json')[1])
        return row['to_erase'], row['erase_rate'], row['erase_time_left']

    assert states(host.groups) == [('old', 'erasing', 4096)]
    assert shown() == (LONG, None, None)
    with eraser(host):
        seen = []
        wait_for(lambda: seen.append(shown()) or seen[-1][1])
        wait_for(lambda: 'MiB/s' in host.cli('group', 'show')[1])
    left, rate, seconds = seen[-1]
    assert 0 < left < LONG
    assert seconds == -(-left // rate)
    assert shown()[1:] == (None, None)

    host.slow[retired].throttle(0)
    assert host.cli('group', 'apply')[0] == 0
    assert states(host.groups) == []


def test_a_killed_erase_goes_on_where_it_was(host, retired):
    groups = host.groups
    pid = kills.spawn(lambda: erase_all(groups.door))
    try:
        wait_for(lambda: erased(groups, 'old'))
    finally:
        os.kill(pid, signal.SIGKILL)
        kills.wait(pid)
    done, steps = erased(groups, 'old'), []

    host.slow[retired].throttle(0)
    groups.delete('old', on_step=steps.append)

    assert sum(steps) == LONG - done < LONG
    device = groups.create('new', 'fast', LONG).device
    for offset in (0, LONG // 2, LONG - MIB):
        assert read(device, offset, MIB) == bytes(MIB)


def test_a_create_waits_for_its_own_bytes_only(host, retired):
    groups = host.groups
    with eraser(host):
        wait_for(lambda: groups.door.snapshot().backlogs[0].rate)
        # It gets the start of the old volume, and may have its name too.
        for name in ('new', 'old'):
            device = groups.create(name, 'fast', 32 * MIB).device
            assert read(device) == bytes(32 * MIB)
        assert states(groups) == [
            ('new', 'ready', 32),
            ('old', 'erasing', 4096 - 64),
            ('old', 'ready', 32),
        ]


def test_a_waiting_create_goes_first_and_holds_up_no_other(host, raw):
    slow, quick = host.add_disk(4200, slow=True), host.add_disk(16)
    host.write_groups(fast=('RAW', [slow]), other=('RAW', [quick]))
    groups = host.groups
    groups.apply()
    for name, size in (('old', LONG), ('kept', MIB), ('small', 101 * MIB)):
        with_secret(groups, name, size)
    host.slow[slow].throttle()
    groups.door.retire(['old', 'small'])
    waiting = threading.Thread(
        target=groups.create, args=('big', 'fast', LONG)
    )
    waiting.start()
    try:
        wait_for(lambda: ('big', 'erasing', 4096) in states(groups))
        with eraser(host):
            groups.create('elsewhere', 'other', MIB)
            with pytest.raises(errors.NoSpace):
                groups.create('thief', 'fast', 200 * MIB)
            drive = groups.group('fast').drives[0].id
            outcome = groups.door.erase_for(drive, 3)
            assert outcome is drive_eraser.Outcome.BUSY
            assert waiting.is_alive() and not erased(groups, 'small')

            host.slow[slow].throttle(0)
            wait_for(lambda: 'small' not in [v.name for v in groups.volumes()])
    finally:
        host.slow[slow].throttle(0)
        waiting.join()
    assert read(groups.get('big').device, LONG // 2, MIB) == bytes(MIB)


def test_a_delete_ends_the_wait_of_a_create(host, retired):
    groups = host.groups
    with futures.ThreadPoolExecutor() as pool:
        try:
            creating = pool.submit(groups.create, 'new', 'fast', LONG)
            # Its progress would outlive a restart.
            wait_for(lambda: erased(groups, 'new'))
            groups.door.retire(['new'])
            with pytest.raises(errors.Conflict, match='deleted while it wait'):
                creating.result()
            assert states(groups) == [('new', 'erasing', 4096)]
        finally:
            host.slow[retired].throttle(0)


def test_apply_goes_on_after_a_create_has_taken_a_part(host, retired):
    groups = host.groups
    with futures.ThreadPoolExecutor() as pool:
        try:
            applying = pool.submit(groups.apply)
            wait_for(lambda: erased(groups, 'old'))
            groups.create('new', 'fast', MIB)
        finally:
            host.slow[retired].throttle(0)
        assert not applying.result().failures
    assert states(groups) == [('new', 'ready', 1)]


def test_a_create_gets_several_drives_from_their_erasers(
    host, raw, monkeypatch
):
    disks = raw(4098, 4098, 4098, slow=True)
    for disk in disks:
        host.slow[disk].throttle()
    groups, scans = host.groups, []
    read_all = survey.Survey.read

    def count(self):
        scans.append(threading.current_thread())
        read_all(self)

    with eraser(host, erase_ahead=True):
        wait_for(lambda: all(d.clean for d in groups.group('fast').drives))
        monkeypatch.setattr(survey.Survey, 'read', count)
        wanted = [spec.VolumeSpec(n, 'fast', MIB, True) for n in 'abc']
        assert len(groups.door.create(wanted)) == 3
    # An eraser that is between two turns can cost one more.
    assert scans.count(threading.current_thread()) <= 4


def test_a_volume_that_cannot_be_erased_stops_no_other(host, raw, caplog):
    (disk,) = raw(16)
    groups = host.groups
    stuck = groups.create('stuck', 'fast', MIB)
    with_secret(groups, 'other', 4 * MIB)
    groups.door.retire(['stuck', 'other'])
    run('partx', '--update', disk)
    with blockio.opened(stuck.device, os.O_RDONLY | os.O_EXCL):
        erase_all(groups.door)
    assert states(groups) == [('stuck', 'erasing', 1)]
    assert 'Cannot erase volume stuck' in caplog.text


def test_drives_are_erased_side_by_side_at_low_priority(
    host, raw, monkeypatch
):
    disks = raw(4098, 4098, slow=True)
    groups = host.groups
    for name in 'ab':
        with_secret(groups, name, LONG)
    for disk in disks:
        host.slow[disk].throttle()
    groups.door.retire(['a', 'b'])
    priorities, unmap = set(), blockio._LIBC.fallocate64

    def note(*args):
        thread = psutil.Process(threading.get_native_id())
        priorities.add(thread.ionice().ioclass)
        return unmap(*args)

    monkeypatch.setattr(blockio._LIBC, 'fallocate64', note)
    with eraser(host):
        wait_for(lambda: erased(groups, 'a') and erased(groups, 'b'))
    assert priorities == {psutil.IOPRIO_CLASS_IDLE}
    assert len(groups.volumes()) == 2


def test_new_drives_are_zeroed_ahead_and_stay_free(host, raw):
    (disk,) = raw(4098, slow=True)
    write(disk, SECRET, 9 * MIB)
    groups = host.groups
    with eraser(host, erase_ahead=False):
        assert groups.door.snapshot().backlogs == ()

    host.slow[disk].throttle()
    with eraser(host, erase_ahead=True):
        wait_for(lambda: extents.total(groups.group('fast').clean) > 9 * MIB)
        assert read(host.images[disk], 9 * MIB, 8) == bytes(8)
        assert groups.volumes() == []
        assert groups.group('fast').capacity.empty_disks == 1
        groups.create('v', 'fast', MIB, exclusive=True)
        groups.delete('v')
    with eraser(host, erase_ahead=True):
        wait_for(lambda: survey.Survey(groups.settings()).groups[0].volumes)
        groups.release(disk)
    assert read(host.images[disk], 0, MIB) == bytes(MIB)


def test_space_that_cannot_be_recorded_is_zeroed_once(host, raw, monkeypatch):
    raw(16)
    host.groups.create('v', 'fast', 8 * MIB)
    monkeypatch.setattr(
        'nova_serials.groups.policies.raw.rawdrive._MAX_CLEAN_RANGES', 0
    )
    monkeypatch.setattr(erasing, 'turn_length', lambda worked: 0)
    host.groups.delete('v')
    host.groups.erase_free_space()
    assert host.groups.group('fast').clean == ()


def test_clean_space_is_preferred_where_the_rule_leaves_a_choice(host, raw):
    raw(*[10] * 6)
    groups = host.groups
    disks = groups.create('first', 'fast', 8 * MIB).disks
    for _ in range(4):
        groups.delete('first')
        assert groups.create('first', 'fast', 8 * MIB).disks == disks


def test_a_thin_drive_gets_its_blocks_back(host, raw):
    (disk,) = raw(66)
    write(host.groups.create('v', 'fast', 64 * MIB).device, b'x' * 64 * MIB)
    host.groups.delete('v')
    assert host.images[disk].stat().st_blocks * 512 < 2 * MIB


def test_a_drive_that_cannot_unmap_is_written(host, raw, monkeypatch):
    def refuse(*args):
        ctypes.set_errno(errno.EOPNOTSUPP)
        return -1

    (disk,) = raw(18)
    with_secret(host.groups, 'v', 16 * MIB)
    monkeypatch.setattr(blockio._LIBC, 'fallocate64', refuse)
    host.groups.delete('v')
    assert not holds(disk, SECRET)


def test_a_kill_at_any_step_of_a_rebuild_exposes_nothing(host, raw):
    (disk,) = raw(10)
    groups = library.Groups(**host.options, erase_ahead=True)
    with_secret(groups, 'old', 8 * MIB)
    start = read(disk)
    wanted = [spec.VolumeSpec(name, 'fast', 3 * MIB) for name in 'ab']

    def rebuild():
        groups.door.create(wanted, replacing=['old'])
        erase_all(groups.door)

    for step in itertools.count(1):
        host.reboot()
        write(disk, start)
        groups.apply()
        if not kills.killed_after(step, rebuild):
            break
        group = space.later(groups.group('fast'))
        for part in group.clean:
            assert read(disk, part.start, part.size) == bytes(part.size)
        for volume in group.volumes:
            if volume.name != 'old':
                assert not any(read(groups.activate(volume.name).device))
        groups.door.retire(['old'])
        erase_all(groups.door)
        assert not holds(disk, SECRET)
    assert step > 20


def test_a_rebuild_keeps_its_room_from_another_create(host, raw, monkeypatch):
    raw(10)
    groups = host.groups
    (drive,) = with_secret(groups, 'old', 8 * MIB).drives
    refusals = []
    locked = survey.Survey.locked

    def intrude(self, *near, **options):
        """Try to take the room whenever the rebuild lets go of the lock."""
        with monkeypatch.context() as patch:
            patch.setattr(survey.Survey, 'locked', locked)
            groups.door.erase_for(drive, 3)
            with pytest.raises(errors.NoSpace) as refusal:
                groups.create('thief', 'fast', MIB)
            refusals.append(refusal)
        return locked(self, *near, **options)

    monkeypatch.setattr(survey.Survey, 'locked', intrude)
    wanted = spec.VolumeSpec('new', 'fast', 8 * MIB)
    (made,) = groups.door.create([wanted], replacing=['old'])
    assert read(made.device) == bytes(8 * MIB)
    assert len(refusals) > 3


def test_a_hung_drive_stops_no_other_group(host, monkeypatch):
    monkeypatch.setattr(liveness, 'ANSWER_SECONDS', 5)
    hanging, sound = host.add_disk(16, slow=True), host.add_disk(16)
    host.write_groups(ill=('RAW', [hanging]), well=('RAW', [sound]))
    groups = host.groups
    groups.apply()
    groups.create('kept', 'ill', MIB)

    with host.hung(hanging):
        groups.create('v', 'well', MIB)
        # A new process learns of the drive without waiting for it again.
        monkeypatch.setattr(liveness, 'ANSWER_SECONDS', 3600)
        code, out, _ = host.cli('group', 'plan', '-f', 'json')
        reasons = {row['disk']: row['reason'] for row in json.loads(out)}
        assert code == 0 and reasons[hanging].endswith('does not answer')
        code, _, err = host.cli('volume', 'extend', 'kept', '--size=2M')
        assert code == 1 and 'is lost' in err
        host.groups.delete('v')

    wait_for(lambda: states(groups) == [('kept', 'ready', 1)])


def test_a_snapshot_writes_nothing_and_a_create_reads_once(
    host, raw, monkeypatch
):
    disks = raw(16, 16, 16)
    groups = host.groups
    groups.create('idle', 'fast', MIB)
    groups.create('retired', 'fast', MIB)
    groups.delete('retired', wait=False)
    host.reboot()
    before = list(map(read, disks))
    for command in ('group list', 'group show', 'volume list', 'replica list'):
        assert host.cli(*command.split())[0] == 0
    host.cli('doctor')
    assert list(map(read, disks)) == before
    assert groups.get('idle').device is None

    sizes, scan = [], raw_policy.RawBackend.scan
    monkeypatch.setattr(
        raw_policy.RawBackend,
        'scan',
        lambda self, *args: sizes.append(len(args[0])) or scan(self, *args),
    )
    groups.door.create([spec.VolumeSpec(n, 'fast', MIB) for n in 'abc'])
    groups.door.activate(list('abc'))
    assert sizes[0] == 3 and set(sizes[1:]) == {1}
