"""A server's repository, with real restic."""

import contextlib
import dataclasses
import os
import pathlib
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
import uuid

import psutil
import pytest

from nova_serials.backups import deleted
from nova_serials.backups import record
from nova_serials.backups import repository
from nova_serials.backups import restic as runner
from nova_serials.backups import restoring
from nova_serials.backups import settings
from nova_serials.backups import sources
from nova_serials.backups import taking
from nova_serials.groups import spec
from nova_serials.health import backup_checks
from nova_serials.host import retry
from nova_serials.host.qemu.scratch import Scratch
from tests.rigs import restic
from tests.rigs.drives import loop_devices
from tests.rigs.drives.loop_devices import run
from tests.storage.test_host_work import crowded  # noqa: F401
from tests.storage.test_host_work import requests  # noqa: F401
from tests.storage.test_host_work import total
from tests.unit.surface import command_line

SERVER = str(uuid.UUID(int=1))
DATA = random.Random(1).randbytes(3 << 20)
PAGE = pathlib.Path(__file__).parents[2] / 'docs/backups.rst'
periodic = pytest.mark.periodic


@pytest.fixture(params=['debian', pytest.param('current', marks=periodic)])
def place(request, tmp_path, monkeypatch):
    if request.param == 'current':
        monkeypatch.setenv('PATH', str(restic.current()), prepend=':')
    return restic.directory(tmp_path, keep=1)


def store(place, chunks=(DATA,), size=None, name='disk.eph0', **more):
    source = repository.Source(name, 'serial', size or len(DATA), chunks)
    return repository.Repository(place, SERVER).store(
        [source], time=1, frozen=True, host='host1', **more
    )


def contents(place):
    """Return the data of each backup."""
    found = repository.Repository(place, SERVER)
    return [b''.join(found.read(b, b.disks[0])) for b in found.backups()]


def test_what_broke_off_is_not_listed_and_pruning_keeps_the_good(place):
    found = repository.Repository(place, SERVER)
    store(place)

    with pytest.raises(settings.BackupError, match='gave 3 of its'):
        store(place, [b'cut'])
    found.prune()

    assert contents(place) == [DATA]
    assert len(os.listdir(f'{place.location(SERVER)}/snapshots')) == 2


@periodic
def test_old_backups_go_with_their_data(place):
    found = repository.Repository(place, SERVER)
    assert found.backups() == []
    with pytest.raises(runner.Missing):
        found.backups(expected=True)
    first = store(place)
    store(place, [b'new'], 3)
    with pytest.raises(ZeroDivisionError):
        store(place, confirm=lambda: 1 / 0)
    with pytest.raises(settings.BackupError, match='is not of server'):
        other = repository.Repository(place, str(uuid.uuid4()))
        next(other.read(first, first.disks[0]))

    found.prune()

    assert contents(place) == [b'new']
    assert int(run('du', '-sb', place.place).split()[0]) < len(DATA)


@periodic
def test_the_manuals_commands_get_a_disk_back(place, tmp_path):
    backup = store(place)
    store(place, [b'new'], 3)
    section = PAGE.read_text().partition('With restic alone')[2]
    script = '\n'.join(re.findall(r'(?m)^   \$ (.*)', section))
    for shown, real in {
        '/mnt/backups': place.place,
        '/etc/nova/backup-password': place.password_file,
        'SERVER_ID': SERVER,
        'SNAPSHOT': backup.disks[0].snapshot,
    }.items():
        script = script.replace(shown, real)

    said = subprocess.check_output(
        ['sh', '-ec', script],
        cwd=tmp_path,
        env={**os.environ, 'RESTIC_CACHE_DIR': f'{tmp_path}/cache'},
    )

    assert b'"size": 3,' in said
    assert (tmp_path / 'disk.raw').read_bytes() == DATA


@periodic
def test_a_killed_prune_leaves_no_lock_in_the_way(place):
    store(place)
    locks = pathlib.Path(place.location(SERVER), 'locks')
    argv = ['restic', '-r', locks.parent, '-p', place.password_file]
    with subprocess.Popen([*argv, '--no-cache', 'prune']) as prune:
        assert retry.until(lambda: list(locks.glob('?' * 64)), 60, 0.002)
        # Its pid stays in use, as it may be in a new container.
        prune.send_signal(signal.SIGSTOP)
        try:
            store(place, [DATA[::-1]])
        finally:
            prune.kill()

    assert contents(place) == [DATA, DATA[::-1]]


@periodic
def test_restic_dies_with_its_caller(place):
    store(place)
    script = f"""if True:
        import os
        from nova_serials.backups import repository, settings
        def chunks():
            yield bytes(4 << 20)
            print(flush=True)
            os.read(0, 1)
        place = settings.Settings({place.place!r}, {place.password_file!r})
        repository.Repository(place, {SERVER!r}).store(
            [repository.Source('disk', None, 1, chunks())],
            time=1, frozen=True, host='host1')
    """
    pipes = {'stdin': subprocess.PIPE, 'stdout': subprocess.PIPE}
    with subprocess.Popen([sys.executable, '-c', script], **pipes) as caller:
        caller.stdout.readline()
        (child,) = psutil.Process(caller.pid).children()
        assert restic.PASSWORD not in str([child.cmdline(), child.environ()])
        child.suspend()
        caller.kill()

    def is_dead():
        with contextlib.suppress(psutil.NoSuchProcess):
            return child.status() == psutil.STATUS_ZOMBIE
        return True

    assert retry.until(is_dead, 60)
    repository.Repository(place, SERVER).prune()
    assert contents(place) == [DATA]


@periodic
def test_a_full_place_fails_the_backup_and_keeps_the_last(place):
    run('mount', '-t', 'tmpfs', '-o', 'size=12m', 'tmpfs', place.place)
    try:
        store(place)
        large = random.Random(2).randbytes(40 << 20)
        with pytest.raises(settings.BackupError, match='make room'):
            store(place, [large], len(large))
        repository.Repository(place, SERVER).prune()
        store(place, [b'new'], 3)

        assert contents(place) == [DATA, b'new']
    finally:
        run('umount', '--lazy', place.place)


@periodic
def test_a_lock_that_roots_restic_has_left_is_removed():
    with tempfile.TemporaryDirectory(dir='/var/tmp') as top:
        ours = restic.directory(pathlib.Path(top), instances_path=top)
        run('chown', '-R', 'nobody:', top)
        store(ours)
        lock = pathlib.Path(ours.location(SERVER), 'locks', '0' * 64)
        lock.touch(0o400)

        repository.Repository(ours, SERVER).prepare()

        assert not lock.exists()


@periodic
def test_a_killed_restic_is_not_blamed_on_the_place(place):
    def chunks():
        for child in psutil.Process().children():
            if '--stdin' in child.cmdline():
                child.kill()
        yield DATA

    with pytest.raises(settings.BackupError, match='restic was killed; see'):
        store(place, chunks())


@periodic
def test_root_leaves_files_that_novas_user_can_read():
    top = pathlib.Path(run('mktemp', '-d', '-p', '/var/tmp').strip())
    try:
        ours = restic.directory(top, instances_path=str(top))
        run('chown', '-R', 'nobody:', top)
        store(ours)
        control_node = dataclasses.replace(ours, instances_path=f'{top}/none')
        second = store(control_node, [DATA[::-1]])
        repository.Repository(control_node, SERVER).delete([second.id])
        deleted.Deleted(control_node).open()

        assert run('find', top, '-user', 'root') == ''
        assert contents(ours) == [DATA]
        (top / 'env').touch(0o600)
        with pytest.raises(settings.BackupError, match=r'env.*give nova'):
            backup_checks._place(
                dataclasses.replace(ours, environment_file=f'{top}/env')
            )
    finally:
        run('rm', '-r', top)


@periodic
def test_a_wrong_password_or_a_missing_place_is_no_empty_list(place):
    store(place)
    pathlib.Path(place.password_file).write_text('another')
    with pytest.raises(settings.BackupError, match=r'same .* on all hosts'):
        contents(place)

    with pytest.raises(settings.BackupError, match='No such file'):
        store(dataclasses.replace(place, place=f'{place.place}/unmounted'))


@periodic
def test_on_s3_until_the_server_hangs(place, tmp_path):
    with restic.s3(tmp_path) as (server, options):
        place = dataclasses.replace(place, **options, keep_deleted_days=0)
        assert contents(place) == []
        store(place, [b'old'], 3)
        store(place)
        repository.Repository(place, SERVER).prune()
        assert contents(place) == [DATA]

        def hanging():
            server.send_signal(signal.SIGSTOP)
            yield DATA

        found = repository.Repository(
            dataclasses.replace(place, timeout=10), SERVER
        )
        source = repository.Source('disk', None, len(DATA), hanging())
        with pytest.raises(settings.BackupError, match='no progress'):
            found.store([source], time=1, frozen=True, host='host1')
        server.send_signal(signal.SIGCONT)
        assert contents(place) == [DATA]

        gone = deleted.Deleted(place)
        gone.add([SERVER], 'host1')
        gone.sweep(lambda server: False)
        assert gone.entries() == contents(place) == []
        packs = (tmp_path / 's3/bucket/nova' / SERVER).glob('data/*/*')
        assert list(packs) == []


@periodic
def test_doctor_finds_a_password_that_differs(place, tmp_path):
    def checked():
        (tmp_path / 'nova.conf').write_text(
            f'[DEFAULT]\ninstances_path = {tmp_path}\n[backups]\nrepository = '
            f'{place.place}\npassword_file = {place.password_file}\n'
        )
        argv = ('doctor', f'--config-file={tmp_path}/nova.conf', '-f', 'value')
        out = command_line.run('nova-serials', *argv)[1]
        return re.findall(r'(?m)^backups (.*)', out)[0]

    assert re.match('warning .* may be lost with it', checked())
    pathlib.Path(place.password_file).write_text('another')
    assert re.match('failed .* wrong password', checked())


def noted(backup):
    return record.Record(backup.id, backup.time, 0)


def damage_manifest(directory, backup):
    """Spoil the newest manifest, and return its file and its right bytes."""
    files = pathlib.Path(directory, SERVER, 'snapshots').iterdir()
    path = max(files, key=lambda each: each.stat().st_mtime_ns)
    assert not path.name.startswith(backup.disks[0].snapshot)
    right = path.read_bytes()
    path.write_bytes(right[::-1])
    return path, right


@periodic
def test_a_damaged_snapshot_stops_only_what_needs_it(place):
    found = repository.Repository(place, SERVER)
    store(place, [b'old'], 3)
    backup = store(place)
    path, right = damage_manifest(place.place, backup)

    for refused in (found.prune, lambda: found.newest(noted(backup))):
        with pytest.raises(settings.BackupError, match=path.name):
            refused()
    new = store(place, [b'new'], 3)
    assert found.newest(noted(new)) == new
    path.write_bytes(right)
    assert contents(place) == [b'old', DATA, b'new']
    path.write_bytes(right[::-1])
    found.prune(new)

    assert contents(place) == [b'new']
    assert len(os.listdir(path.parent)) == 2


@periodic
def test_a_directory_that_lost_its_config_keeps_its_key(place):
    store(place)
    home = pathlib.Path(place.location(SERVER))
    config = (home / 'config').rename(home / 'away')

    with pytest.raises(settings.BackupError, match='lost its config'):
        store(place)

    config.rename(home / 'config')
    assert contents(place) == [DATA]


@periodic
def test_no_new_repository_hides_under_a_missing_mount(place):
    found = repository.Repository(place, SERVER)

    with pytest.raises(settings.BackupError, match='mount that place'):
        found.prepare(expected=True)
    assert os.listdir(place.place) == []

    deleted.Deleted(place).open()
    found.prepare(expected=True)


@periodic
@pytest.mark.parametrize('kind', ['place', 's3', 'sftp'])
def test_a_killed_init_does_not_hinder_the_next_backup(place, tmp_path, kind):
    with contextlib.ExitStack() as stack:
        if kind != 'place':
            _, options = stack.enter_context(getattr(restic, kind)(tmp_path))
            place = dataclasses.replace(place, **options)
        home = tmp_path / kind.replace('s3', 's3/bucket/nova') / SERVER
        # Before the S3 server has seen the files, which it would remember.
        home.parent.mkdir(exist_ok=True)
        direct = dataclasses.replace(place, place=str(home.parent))
        repository.Repository(direct, SERVER).prepare()
        # It writes the key first.
        (home / 'config').unlink()
        assert contents(place) == []

        store(place, [b'old'], 3)
        repository.Repository(place, SERVER).prune(store(place))

        assert contents(place) == [DATA]


@periodic
def test_over_sftp_with_damage_and_until_the_server_ends(place, tmp_path):
    with restic.sftp(tmp_path) as (server, options):
        place = dataclasses.replace(place, **options)
        found = repository.Repository(place, SERVER)
        path, _ = damage_manifest(tmp_path / 'sftp', store(place, [b'old'], 3))
        backup = store(place)
        assert found.newest(noted(backup)) == backup
        path.unlink()
        found.prune(backup)
        assert contents(place) == [DATA]

        server.kill()
        server.wait()
        with pytest.raises(settings.BackupError, match='Connection refused'):
            contents(place)


@periodic
def test_a_backup_sends_no_more_than_the_rate(place):
    data = random.Random(3).randbytes(12 << 20)
    store(place)
    start = time.monotonic()

    store(dataclasses.replace(place, rate_mb=1), [data], len(data))

    # A slow machine only makes this longer. The first second is free.
    assert time.monotonic() - start > 10
    assert contents(place) == [DATA, data]


@periodic
def test_a_server_that_is_still_backed_up_is_not_swept(place):
    place = dataclasses.replace(place, keep_deleted_days=0)
    gone = deleted.Deleted(place)
    gone.add([SERVER], 'host1')
    repository.Repository(place, SERVER).store(
        [repository.Source('disk', None, 3, [b'new'])],
        time=time.time() + 86400,
        frozen=True,
        host='in another cell',
    )

    gone.sweep(lambda server: False)

    assert (gone.entries(), contents(place)) == ([], [b'new'])


@periodic
def test_an_older_backup_does_not_stand_in_until_the_operator_says(place):
    found = repository.Repository(place, SERVER)
    old = store(place)
    assert found.newest(record.Record('pruned', old.time - 1, 0)) == old
    elsewhere = record.Record('12345678', old.time + 1, 0)
    with pytest.raises(settings.BackupError, match='12345678, is not in'):
        found.newest(elsewhere)

    found.drop([elsewhere.id], 'host2')
    found.prune()
    assert found.newest(elsewhere) == old
    found.drop([old.id], 'host2')
    assert found.newest(elsewhere) is None


@periodic
@pytest.mark.usefixtures('crowded')
def test_both_ways_keep_to_the_hosts_share(host, requests, tmp_path):  # noqa: F811
    place = restic.directory(tmp_path)
    old, new = (spec.VolumeSpec(name, 'fast', 4 << 20) for name in 'vw')
    host.door.create([old, new])
    loop_devices.write(host.door.device_of('v'), DATA)
    requests.clear()

    backup = taking.take(
        *(place, host.door, sources.Room(str(tmp_path), Scratch(0), 0)),
        taking.Server(SERVER, '', str(tmp_path), {'disk': old}, {}, None, int),
        *(int, max),
    )
    assert total(requests) == old.size
    restoring.fill(
        *(repository.Repository(place, SERVER), host.door),
        *(restoring.plan(backup, ['disk'], {}), {'disk': new}),
    )

    assert total(requests) == 2 * old.size
    assert loop_devices.read(host.door.device_of('w'), 0, len(DATA)) == DATA
