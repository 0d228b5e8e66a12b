"""Groups with the policy HOST, on small file systems of their own."""

import contextlib
import errno
import itertools
import json
import logging
import os
import pathlib
import re
import signal
import subprocess
from unittest import mock
import uuid

import pytest

from nova_serials.flavors import allocator
from nova_serials.flavors import reports
from nova_serials.flavors import room
from nova_serials.groups import errors
from nova_serials.groups import spec
from nova_serials.groups.policies.directory import policy as directory
from nova_serials.groups.pools import kinds
from nova_serials.groups.pools import space
from nova_serials.groups.reading import survey
from nova_serials.host import mounts
from nova_serials.host import retry
from nova_serials.host.devices import blockio
from nova_serials.host.devices import usage
from nova_serials.host.locking import liveness
from nova_serials.volumes import summary
from tests.rigs.drives import kills
from tests.rigs.drives import library
from tests.rigs.drives import scrapes
from tests.rigs.drives import small_disk
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.drives.loop_devices import read
from tests.rigs.drives.loop_devices import run
from tests.rigs.drives.loop_devices import write

NOBODY = 65534
INSTANCE = uuid.uuid4()
DISK = f'nova-{INSTANCE}-0123abcd-disk'


on_ext4_and_btrfs = pytest.mark.parametrize(
    'mounted', ['ext4', 'btrfs'], indirect=True
)


@pytest.fixture
def mounted(host, request):
    """Return a new file system's mount point, and its loop device."""
    usual = getattr(request, 'param', 'ext4')
    with contextlib.ExitStack() as stack:

        def make(kind=usual, **options):
            disk = host.add_disk(64 if 'ext' in kind else 300, **options)
            path = host.directory / f'on {os.path.basename(disk)}'
            stack.enter_context(small_disk.on_a_loop_device(path, disk, kind))
            return path, disk

        yield make


def use(host, **paths):
    host.write_groups(**{n: ('HOST', [str(p)]) for n, p in paths.items()})
    assert not host.groups.apply().failures


def free(host, group='files'):
    return host.door.overview().group(group).capacity.free


def names(path):
    return sorted({*os.listdir(path)} - {'lost+found'})


def refused(host, *argv):
    code, _, err = host.cli(*argv)
    assert code == 1 and 'Traceback' not in err
    return err


def doctor(host, check='group files'):
    (host.directory / 'instances').mkdir(exist_ok=True)
    config = host.directory / 'nova.conf'
    config.write_text(f'[DEFAULT]\nstate_path = {host.directory}\n')
    _, out, _ = host.cli('doctor', '-f', 'json', f'--config-file={config}')
    rows = (row for row in json.loads(out) if row['check'] == check)
    return [(row['status'], row['detail']) for row in rows]


def punch(volume):
    run('fallocate', '--punch-hole', '--length', volume.size, volume.device)


def fill(path):
    """Leave not even root a block."""
    with open(path / 'other', 'wb', buffering=0) as file:
        for size in (MIB, 1024):
            with pytest.raises(OSError, match='No space'):
                while True:
                    file.write(bytes(size))
            os.fsync(file.fileno())


@pytest.mark.parametrize('group', ['files', 'drive'])
def test_each_new_size_is_logged_once(host, mounted, caplog, group):
    host.write_groups(
        files=('HOST', [str(mounted()[0])]), drive=('RAW', [host.add_disk(64)])
    )
    assert not host.groups.apply().failures
    with caplog.at_level(logging.INFO, 'nova_serials'):
        host.door.ensure(spec.VolumeSpec('v', group, MIB))
        host.door.extend('v', 2 * MIB)
    assert [m for m in caplog.messages if m.startswith('Volume v has')] == [
        f'Volume v has {size} bytes' for size in (MIB, 2 * MIB)
    ]


@on_ext4_and_btrfs
def test_only_an_operator_marks_a_directory(host, mounted):
    path, disk = mounted()
    host.write_groups(files=('HOST', [f'{path}/']))
    assert not host.door.rescan().failures
    plan = host.rows('group', 'plan', columns='disk action reason')
    kind = mounts.file_system_of(str(path))
    reason = f'has no mark yet, and is on the {kind} mounted at {path}'
    assert plan[-1] == (str(path), 'claim', reason)
    create = ('volume', 'create', 'v', '--group=files', '--size=8M')
    assert 'not marked yet' in refused(host, *create)
    assert doctor(host)[0][0] == 'warning'
    assert names(path) == []

    assert host.cli('group', 'apply')[0] == host.cli(*create)[0] == 0
    write(library.volume(host.door, 'v').device, b'kept')
    assert doctor(host)[0][0] == 'ok'

    # Nothing is written under a mount point, whoever asks.
    run('umount', path)
    host.cli('group', 'apply')
    assert host.states() == [('v', 'lost')]
    assert "lacks the group's mark" in doctor(host)[0][1]
    assert 'mount its' in refused(host, *create[:2], 'w', *create[3:])
    assert 'group release' in refused(host, 'volume', 'recreate', 'v')
    use(host, renamed=path)
    assert names(path) == []
    use(host, files=path)
    run('mount', disk, path)
    assert read(host.door.device_of('v'), size=4) == b'kept'

    # It stays in use where it is, and is followed to a new mount point.
    moved = host.directory / 'moved'
    moved.mkdir()
    use(host, files=moved)
    assert names(moved) == [] and library.volume(host.door, 'v').disks == (
        str(path),
    )
    run('umount', path)
    run('mount', disk, moved)
    try:
        assert library.volume(host.door, 'v').disks == (str(moved),)
    finally:
        run('umount', moved)

    use(host, files=path)
    assert host.cli('group', 'release', path)[0] == 0
    assert host.cli('group', 'apply')[0] == 0
    assert read(host.door.recreate('v').device) == bytes(8 * MIB)
    run('mount', disk, path)
    assert sorted(host.states()) == [('v', 'lost'), ('v', 'stale')]


# Like ZFS, ext3 cannot preallocate.
@pytest.mark.parametrize('kind', ['ext4', 'xfs', 'ext3', 'btrfs'])
def test_room_is_never_overcommitted(host, mounted, kind):
    path, _ = mounted(kind)
    for name in ('a', 'b'):
        (path / name).mkdir()
    use(host, files=path / 'a', more=path / 'b')
    door, whole = host.door, free(host)
    both = [spec.VolumeSpec(g, g, whole) for g in ('files', 'more')]
    with pytest.raises(errors.NoSpace):
        door.create(both)
    assert host.states() == []

    door.ensure(spec.VolumeSpec('v', 'files', 8 * MIB))
    small = door.ensure(spec.VolumeSpec('w', 'more', 4 * MIB))
    write(library.volume(door, 'v').device, b'old')
    volume = door.extend('v', 16 * MIB)
    assert read(volume.device) == b'old'.ljust(16 * MIB, b'\0')
    allocated = os.stat(volume.device).st_blocks * 512 >= volume.size
    assert allocated == (kind != 'ext3')
    punch(volume)
    punch(small)
    write(library.volume(door, 'v').device, b'old')
    (path / 'other').write_bytes(bytes(4 * MIB))
    run('sync', '--file-system', path)
    assert whole - 25 * MIB <= free(host) <= whole - 24 * MIB
    assert free(host) == free(host, 'more')
    with pytest.raises(errors.NoSpace, match='has only'):
        door.ensure(spec.VolumeSpec('last', 'more', free(host) + MIB))
    last = door.ensure(spec.VolumeSpec('last', 'more', free(host)))

    # A rebuild in a full group takes its old room, and waits for no zeros.
    (new,) = door.create([spec.VolumeSpec('v', 'files', 16 * MIB)], ['v'])
    assert read(new.device) == bytes(16 * MIB)
    door.delete('v', wait=False)
    later = space.later(door.overview().group('files'))
    ready = space.ready(later, [later.drives[0].id])
    assert ready.capacity == later.capacity
    new = door.ensure(spec.VolumeSpec('new', 'files', 12 * MIB))
    for each in (new, small, last):
        write(each.device, b'x' * each.size)

    punch(small)
    door.activate(['w'])
    assert (os.stat(small.device).st_blocks * 512 > MIB) == allocated

    # On a full file system, volumes still start and can be deleted.
    punch(new)
    fill(path)
    assert free(host) == 0
    assert any('more than its file system' in d for _, d in doctor(host))
    door.activate(['new'])
    for name in ('last', 'w', 'new'):
        door.delete(name)
    assert not door.groups.apply().failures
    assert names(path / 'a') == names(path / 'b') == [directory.MARK]


@pytest.mark.parametrize('compressed', [False, True])
def test_overwrites_take_no_room_on_btrfs(host, mounted, compressed):
    path, _ = mounted('btrfs')
    if compressed:
        run('mount', '-oremount,compress-force=zstd', path)
        run('chattr', '+c', path)
    use(host, files=path)
    volume = host.door.ensure(spec.VolumeSpec('v', 'files', free(host)))
    data = os.urandom(MIB)

    with blockio.opened(volume.device, os.O_RDWR) as disk:
        for start, size in (0, MIB), (4096, MIB // 2), (8192, MIB // 2):
            for offset in range(start, volume.size, MIB):
                blockio.write(disk, offset, data[:size])

    assert not [row for row in doctor(host) if 'may need' in row[1]]


def test_a_file_that_btrfs_copies_closes_its_group(host, mounted, monkeypatch):
    path, _ = mounted('btrfs')
    use(host, files=path)
    with monkeypatch.context() as released:
        released.setattr(directory.folders, 'write_in_place', id, False)
        file = host.door.ensure(spec.VolumeSpec('v', 'files', MIB)).device
    write(file, b'kept')

    assert any(
        f'copies {os.path.basename(file)}' in d for _, d in doctor(host)
    )
    assert free(host) == 0 and host.door.device_of('v') == file

    page = pathlib.Path(__file__).parents[2] / 'docs/upgrading.rst'
    steps = re.findall(r'# (.*\$FILE.*)', page.read_text())
    run('env', f'FILE={file}', 'sh', '-ec', '\n'.join(steps))
    assert read(file) == b'kept'.ljust(MIB, b'\0')
    host.door.ensure(spec.VolumeSpec('w', 'files', MIB))


def test_zfs_with_small_records_takes_no_volume(host, mounted, monkeypatch):
    path, _ = mounted()
    use(host, files=path)
    # Like ext4 here, it reports its record size as the size of a block.
    zfs = mounts.Mount('pool/volumes', str(path), 'zfs')
    monkeypatch.setattr(mounts, 'mount_of', lambda path: zfs)

    create = ('volume', 'create', 'v', '--group=files', '--size=1M')
    assert 'set recordsize=128K' in refused(host, *create)


@on_ext4_and_btrfs
def test_what_a_directory_cannot_do_is_refused(host, mounted):
    path, _ = mounted()
    use(host, files=path)
    create = ('volume', 'create', 'v', '--group=files', '--size=1M')
    assert 'Only a RAW group' in refused(host, *create, '--exclusive')
    assert 'without replicas' in refused(host, *create, '--replicas=1')
    text = room.dumps(host.door.overview().group('files').capacity, 'binpack')
    requests = [(False, None), (True, None), (False, 1)]
    fitting = [room.Need([room.request(MIB, *r)]).fits(text) for r in requests]
    assert fitting == [True, False, False]
    assert allocator.Capacity.loads(text.split(';')[-1]).pooled
    assert host.states() == []

    assert host.cli(*create)[0] == 0
    assert 'one directory' in refused(host, 'volume', 'move', 'v')
    assert 'holds 1 volume' in refused(host, 'group', 'release', path)
    assert 'one directory' in refused(host, 'group', 'drain', path)
    assert host.rows('group', 'show', columns='cordoned') == [(True,)]
    assert 'uncordon' in refused(host, 'volume', 'extend', 'v', '--size=2M')
    assert host.cli('group', 'uncordon', path)[0] == 0
    assert host.cli('volume', 'extend', 'v', '--size=2M')[0] == 0

    # A group that has left the file is still found.
    host.write_groups()
    assert host.cli('volume', 'delete', 'v', '--unlisted')[0] == 0
    assert host.cli('group', 'release', path)[0] == 0
    assert names(path) == []


@on_ext4_and_btrfs
def test_only_the_owner_of_a_file_can_use_it(host, mounted):
    path, _ = mounted()
    path.chmod(0o700)
    use(host, files=path)
    file = pathlib.Path(
        host.door.ensure(spec.VolumeSpec('v', 'files', MIB)).device
    )
    assert file.parent == path
    # pytest's own directory is closed to others.
    assert any('chmod o+x' in detail for _, detail in doctor(host))

    def can_read(user):
        options = {'cwd': path, 'user': user, 'group': user}
        argv = ['head', '-c1', file.name]
        done = subprocess.run(argv, capture_output=True, **options)
        return done.returncode == 0

    os.chown(file, NOBODY, NOBODY)
    assert can_read(NOBODY) and not can_read(NOBODY - 1)

    assert host.door.in_use('v') is None
    with file.open('rb'):
        assert f'process {os.getpid()}' in host.door.in_use('v')
        with pytest.raises(errors.Busy):
            host.door.delete('v')
    host.door.delete('v', wait=False)
    drives = survey.Survey(host.groups.settings())
    with drives.locked():
        ((group, retired),) = drives.named('v')
        pool = kinds.pool(drives, group)
        with pool.driver().open_for_erasing(retired) as descriptor:
            blockio.write(descriptor, 0, b'x' * 8192)
            blockio.write_zeros(descriptor, 0, 4096)
        assert read(file, 4095, 2) == b'\0x'
        pool.remove(retired, erased=False)
    assert names(path) == [directory.MARK]


@on_ext4_and_btrfs
def test_a_guest_that_cannot_be_seen_keeps_its_file(
    host, mounted, monkeypatch
):
    path, _ = mounted()
    use(host, files=path)
    link = host.directory / 'disk'
    link.symlink_to(
        host.door.ensure(spec.VolumeSpec(DISK, 'files', MIB)).device
    )
    notes = host.directory / 'guest.xml'
    notes.write_text(
        f'<domstatus><domain><uuid>{INSTANCE}</uuid><devices><disk>'
        f'<source file="{link}"/></disk></devices></domain></domstatus>'
    )
    # As it is for the privsep helper in a container.
    monkeypatch.setattr(usage, '_RUNNING_GUESTS', str(notes))
    monkeypatch.setattr(usage, '_ALL_PROCESSES', 'another')
    monkeypatch.setattr(usage, '_can_lease', lambda path: None)

    with pytest.raises(errors.Busy, match=f'open in guest {INSTANCE}'):
        host.door.delete(DISK)
    notes.unlink()
    host.door.delete(DISK)


@on_ext4_and_btrfs
def test_the_metrics_and_the_fleets_report(host, mounted):
    path, _ = mounted()
    host.configure(f'[DEFAULT]\nstate_path = {host.directory}\n')
    (host.directory / 'instances').mkdir()
    use(host, files=path)
    volume = host.door.ensure(spec.VolumeSpec(DISK, 'files', 2 * MIB))

    def reported():
        found = host.door.overview()
        stats = reports.items(summary.of(found, found.groups, 0))
        (report,) = reports.read(stats)
        return report.health, scrapes.once(host, '--timeout=120')

    health, scraped = reported()
    assert health[1:4] == ('files', 'HOST', 'ok')
    assert health.free == scraped('group_free_bytes') == free(host) > 0
    assert health.total == scraped('group_size_bytes') == free(host) + 2 * MIB
    assert health.to_erase == scraped('drive_erase_backlog_bytes') == 0
    assert scraped('drive_info', disk=str(path)) == 1
    assert scraped('orphaned_bytes') == 2 * MIB
    # So a migration holds the disks of a server that has yet to arrive.
    with open(volume.device, 'rb'):
        assert reported()[1]('orphaned_bytes') == 0

    (path / directory.MARK).unlink()
    health, scraped = reported()
    assert (health.state, health.free) == ('degraded', 0)
    assert scraped('group_state', policy='HOST', state='degraded') == 1
    assert health.lost_volumes == scraped('volumes', state='lost') == 1


@on_ext4_and_btrfs
def test_nothing_is_reached_through_a_link(host, mounted):
    path, _ = mounted()
    home, precious = path / 'home', path / 'precious'
    precious.write_bytes(b'x' * MIB)
    (path / 'link').symlink_to(path)
    (path / 'open').mkdir()
    (path / 'open').chmod(0o777)
    for name, why in {
        'link/open': 'link is a symbolic link',
        'open': 'other than root can write',
        'home': 'does not exist',
    }.items():
        host.write_groups(files=('HOST', [str(path / name)]))
        step = host.groups.apply().steps[-1]
        assert step.action == 'skip' and why in step.reason
    assert names(path / 'open') == []

    home.mkdir()
    use(host, files=home)
    for put in (os.symlink, os.link, lambda _, file: os.mkfifo(file)):
        file = host.door.ensure(spec.VolumeSpec('v', 'files', MIB)).device
        os.unlink(file)
        put(precious, file)
        assert host.states() == [('v', 'lost')]
        with pytest.raises(errors.Lost):
            host.door.activate(['v'])
        host.door.recreate('v')
        host.door.delete('v')
        assert names(home) == [directory.MARK]
    assert precious.read_bytes() == b'x' * MIB

    host.door.ensure(spec.VolumeSpec('v', 'files', MIB))
    mark = home / directory.MARK
    good = mark.read_text()
    for old, new, why in (
        ('"version": 1', '"version": 2', 'upgrade nova-serials'),
        ('"name": "v"', '"name": "../precious"', 'damaged'),
    ):
        mark.write_text(bad := good.replace(old, new))
        host.groups.apply()
        assert why in host.door.overview().group('files').problem
        assert mark.read_text() == bad


def test_wrong_permissions_are_no_reason_to_recreate(host, mounted):
    path, _ = mounted()
    use(host, files=path)
    host.door.ensure(spec.VolumeSpec('v', 'files', MIB))
    path.chmod(0o777)

    ((_, advice),) = doctor(host, 'lost volume')

    assert 'chmod go-w' in advice and 'recreate' not in advice
    path.chmod(0o755)
    assert doctor(host, 'lost volume') == []


def test_a_directory_has_no_extents(host, mounted):
    path, _ = mounted()
    use(host, files=path)
    for name in 'abc':
        host.door.ensure(spec.VolumeSpec(name, 'files', 4 * MIB))
    host.door.delete('b')
    host.door.extend('a', 8 * MIB)
    host.door.ensure(spec.VolumeSpec('d', 'files', 4 * MIB))

    def found():
        group = host.door.overview().group('files')
        assert not any(d.free or d.clean for d in group.drives)
        assert not any(volume.parts for volume in group.volumes)
        return {volume.name: volume.size // MIB for volume in group.volumes}

    assert found() == {'a': 8, 'c': 4, 'd': 4}
    ((bar, legend),) = host.rows('group', 'show', columns='layout volumes')
    assert re.fullmatch(r'\[a+b+c+\.+\]', bar)
    assert legend == ['a=a', 'b=c', 'c=d']
    # The last release tells volumes apart by these ranges, also to erase them.
    listed = json.loads((path / directory.MARK).read_text())['volumes']
    ranges = sorted(each for volume in listed for each in volume['extents'])
    assert all(sum(a) <= b[0] for a, b in itertools.pairwise(ranges))

    (path / directory.MARK).unlink()
    assert found() == {'a': 8, 'c': 4, 'd': 4}
    with pytest.raises(errors.Lost) as refusal:
        host.door.activate(['a'])
    assert 'drive' not in str(refusal.value)


@pytest.mark.parametrize('kind', ['ext4', 'ext3'])
def test_holes_are_filled_once(host, mounted, monkeypatch, kind):
    path, _ = mounted(kind)
    use(host, files=path)
    punch(host.door.ensure(spec.VolumeSpec('v', 'files', 4 * MIB)))
    preallocate = mock.Mock(wraps=directory.folders.preallocate)
    monkeypatch.setattr(directory.folders, 'preallocate', preallocate)

    for _ in range(3):
        host.door.activate(['v'])

    assert preallocate.call_count == (kind == 'ext4')


def killed_at(step, function):
    """Kill a child before one of its calls that change a file system."""
    counter = itertools.count(1)

    def counted(real):
        def wrapper(*args, **kwargs):
            if next(counter) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*args, **kwargs)

        return wrapper

    def child():
        for name in ('replace', 'unlink', 'ftruncate', 'fsync'):
            setattr(os, name, counted(getattr(os, name)))
        function()

    status = kills.wait(kills.spawn(child))
    assert status in (0, -signal.SIGKILL)
    return status != 0


@pytest.mark.parametrize(
    ('change', 'before', 'after'),
    [
        (
            lambda door: door.ensure(spec.VolumeSpec('v', 'files', MIB)),
            None,
            1,
        ),
        (lambda door: door.extend('v', 2 * MIB), 1, 2),
        (lambda door: door.delete('v'), 1, None),
    ],
    ids=['create', 'extend', 'delete'],
)
@on_ext4_and_btrfs
def test_a_killed_change_is_made_or_not(host, mounted, change, before, after):
    path, _ = mounted()
    use(host, files=path)
    door, seen = host.door, set()
    for step in itertools.count(1):
        if before:
            write(
                door.ensure(spec.VolumeSpec('v', 'files', MIB)).device, b'kept'
            )
        if not killed_at(step, lambda: change(door)):
            break
        assert not door.groups.apply().failures
        volume = {v.name: v for v in library.volumes(door)}.get('v')
        seen.add(volume and volume.size // MIB)
        assert len(names(path)) == 1 + len(host.states()) == 1 + bool(volume)
        if volume:
            data = b'kept' * bool(before)
            assert read(volume.device) == data.ljust(volume.size, b'\0')
            door.delete('v')
    assert seen == {before, after}


@on_ext4_and_btrfs
def test_a_failed_allocation_changes_nothing(host, mounted, monkeypatch):
    def fail(*args):
        raise OSError(errno.EDQUOT, 'Disk quota exceeded')

    path, _ = mounted()
    use(host, files=path)
    host.door.ensure(spec.VolumeSpec('v', 'files', MIB))
    volume, listed = library.volume(host.door, 'v'), names(path)
    monkeypatch.setattr(directory.folders, 'preallocate', fail)
    with pytest.raises(errors.NoSpace):
        host.door.ensure(spec.VolumeSpec('w', 'files', MIB))
    with pytest.raises(errors.NoSpace):
        host.door.extend('v', 2 * MIB)
    assert library.volumes(host.door) == [volume] and names(path) == listed


@pytest.mark.parametrize('failing', ['replace', 'remove'])
def test_a_delete_that_finds_no_room_says_so(
    host, mounted, monkeypatch, failing
):
    def fail(*args):
        raise OSError(errno.ENOSPC, 'No space left on device')

    path, _ = mounted()
    use(host, files=path)
    host.door.ensure(spec.VolumeSpec('v', 'files', MIB))
    with monkeypatch.context() as patch:
        patch.setattr(directory, '_FREEING_SECONDS', 1)
        for step in {'replace', failing}:
            patch.setattr(directory.folders.Folder, step, fail)
        with pytest.raises(errors.NoSpace, match='remove other data'):
            host.door.retire(['v'])

    host.door.delete('v')
    assert host.states() == [] and names(path) == [directory.MARK]


def test_a_hung_file_system_stops_no_other(host, mounted, monkeypatch):
    monkeypatch.setattr(liveness, 'ANSWER_SECONDS', 3)
    (slow, disk), (sound, _) = mounted(slow=True), mounted()
    # Only the directory is to be asked.
    monkeypatch.setattr(survey.sysfs, 'disks', lambda *args: [])
    use(host, files=slow, more=sound)
    host.door.ensure(spec.VolumeSpec('v', 'files', MIB))
    run('sync', '--file-system', slow)
    with host.hung(disk):
        host.door.ensure(spec.VolumeSpec('w', 'more', MIB))
        problem = host.door.overview().group('files').problem
        assert problem == f'directory {slow} does not answer'
        assert host.states() == [('v', 'lost'), ('w', 'ready')]
    assert retry.until(lambda: ('v', 'ready') in host.states(), 30)
