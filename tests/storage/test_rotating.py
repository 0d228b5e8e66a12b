"""``secret rotate``, on volumes that no guest has."""

import errno
import itertools
import os
import tempfile
from unittest import mock

import pytest

from nova_serials.groups import naming
from nova_serials.groups.policies.raw import policy as raw_policy
from nova_serials.groups.pools import allocation
from nova_serials.groups.pools import keys as retired_keys
from nova_serials.health import key_checks
from nova_serials.host.locking import locks
from nova_serials.host.qemu import luks
from nova_serials.moves import rotating
from nova_serials.moves.drives import mover
from nova_serials.moves.hosts import journal
from nova_serials.servers import unfilled
from nova_serials.volumes import keys
from nova_serials.volumes import rekeying
from tests.rigs.drives import encrypted
from tests.rigs.drives import kills
from tests.rigs.drives import library
from tests.rigs.drives import loop_devices
from tests.rigs.guests import libvirtd

MARKER = b'the data of a tenant'.ljust(512)


@pytest.fixture(scope='module')
def daemon():
    with (
        tempfile.TemporaryDirectory(prefix='serials-') as directory,
        libvirtd.Libvirtd(directory) as daemon,
    ):
        yield daemon


@pytest.fixture
def drives(host, raw, daemon):
    host.configure(
        f'[DEFAULT]\ninstances_path = {host.directory}/instances\n'
        f'[libvirt]\nconnection_uri = {daemon.uri}\n'
    )
    raw(40, 40, sector_size=4096)
    return host


def secret_of(drives):
    return keys.load(drives.groups.state_path)


def made(drives):
    disk = encrypted.new_spec(1)
    drives.door.create([disk])
    encrypted.write(drives.door, disk, MARKER)
    return disk


def opens(drives, disk):
    return encrypted.read(drives.door, disk, 0, 512) == MARKER


def left_for(drives, secret, *disks):
    images = drives.images.values()
    return sum(encrypted.opened_by(secret, d.name, images) for d in disks)


def secret_files(drives):
    state = drives.directory / 'state'
    return sorted(path.name for path in state.glob('secret*'))


@pytest.mark.periodic
def test_a_kill_at_every_step(drives):
    disk = made(drives)

    def command():
        assert drives.cli('secret', 'rotate')[0] == 0

    for steps in itertools.count(1):
        old = secret_of(drives)
        if not kills.rotation_killed_after(steps, command):
            break
        drives.reboot()
        assert opens(drives, disk)
        assert drives.door.obstacle_to_encryption() is None
        command()
        assert left_for(drives, old, disk) == 0
        assert secret_files(drives) == ['secret', 'secret.check']
    assert steps > 8 and opens(drives, disk)


def test_a_missing_drive_keeps_both_secrets_until_it_is_back(drives):
    disk, old = made(drives), secret_of(drives)
    (drive,) = library.volume(drives.door, disk.name).disks
    drives.unplug(drive)

    code, out, _ = drives.cli('secret', 'rotate', '-fvalue')
    assert code == 1 and 'waits Its drive is missing' in out
    later = made(drives)
    found = key_checks.examine(
        drives.groups.state_path, drives.door.overview()
    )
    assert 'warning' in [result for _, result, _ in found]
    drives.replug(drive)
    assert opens(drives, disk)

    assert set(drives.rows('secret', 'rotate', columns='name result')) == {
        (disk.name, 'rotated'),
        (later.name, 'unchanged'),
    }
    assert left_for(drives, old, disk, later) == 0
    assert opens(drives, disk) and opens(drives, later)
    logged = encrypted.audit_log(drives, 'volume event')
    assert logged == [(disk.name, 'secret-rotated')]


@pytest.mark.periodic
def test_stale_and_half_deleted_copies_lose_the_old_secret(drives):
    disk, old = made(drives), secret_of(drives)
    (drive,) = library.volume(drives.door, disk.name).disks
    drives.unplug(drive)
    drives.door.recreate(disk.name)
    drives.replug(drive)
    deleted = made(drives)
    with mock.patch.object(retired_keys, 'at_retire'):
        drives.door.retire([deleted.name])
    assert left_for(drives, old, disk, deleted) == 3

    assert drives.cli('secret', 'rotate')[0] == 0

    assert left_for(drives, old, disk, deleted) == 0
    assert left_for(drives, secret_of(drives), disk) == 2


@pytest.mark.periodic
def test_a_discarded_copy_on_a_missing_drive_is_named(drives):
    disk = made(drives)
    drives.unplug(*library.volume(drives.door, disk.name).disks)
    drives.door.recreate(disk.name)

    code, _, said = drives.cli('secret', 'rotate')

    assert code == 0 and f'{disk.name} on the missing drive' in said


@pytest.mark.periodic
def test_a_create_that_began_earlier_gets_the_new_secret(drives):
    made(drives)
    old, disk, real = (
        secret_of(drives),
        encrypted.new_spec(1),
        allocation.prepare,
    )

    def prepare(*args):
        real(*args)
        kills.wait(kills.spawn(lambda: drives.cli('secret', 'rotate')))

    with mock.patch.object(allocation, 'prepare', prepare):
        drives.door.create([disk])

    assert secret_files(drives) == ['secret', 'secret.check']
    assert left_for(drives, old, disk) == 0
    assert encrypted.read(drives.door, disk) == bytes(disk.size)


@pytest.mark.periodic
def test_a_drive_that_the_record_does_not_know_keeps_the_old_secret(drives):
    disk = made(drives)
    (drive,) = library.volume(drives.door, disk.name).disks
    drives.unplug(drive)
    (drives.directory / 'state' / 'drives.json').unlink()

    code, _, said = drives.cli('secret', 'rotate')

    assert code == 1 and 'may hold encrypted volumes' in said
    assert secret_files(drives) == ['secret', 'secret.check', 'secret.new']


@pytest.mark.periodic
def test_a_header_that_cannot_be_read_keeps_the_old_secret(drives):
    disk = made(drives)
    made(drives)
    loop_devices.write(drives.door.device_of(disk.name), bytes(4096), 4 << 16)

    code, out, _ = drives.cli('secret', 'rotate', '-fvalue')

    assert code == 1 and 'header cannot be read' in out and ' rotated' in out
    assert 'secret.new' in secret_files(drives)


def test_a_group_that_breaks_meanwhile_keeps_the_old_secret(host, raw):
    raw(40)
    disk, real = encrypted.new_spec(1), rekeying.names
    host.door.create([disk])
    # It must not get as far as libvirt.
    work = mover.Mover(host.door, str(host.directory), 'test:///default')

    with pytest.MonkeyPatch.context() as patch:

        def names(view):
            found = real(view)
            fault = mock.Mock(side_effect=OSError(errno.EIO, 'I/O error'))
            patch.setattr(raw_policy.RawBackend, 'scan', fault)
            return found

        patch.setattr(rekeying, 'names', names)
        (outcome,) = rotating.rotate(work).outcomes

    # This raises if neither secret opens the volume.
    assert host.door.passphrase(disk.name)
    assert outcome.result == 'waits' and 'cannot be read' in outcome.reason
    assert 'secret.new' in secret_files(host)


def test_a_volume_that_turns_up_meanwhile_is_rotated_too(drives, daemon):
    first, late = made(drives), made(drives)
    old, real = secret_of(drives), rekeying.names
    listings = iter([[first.name]])
    work = mover.Mover(drives.door, str(drives.directory), daemon.uri)

    with mock.patch.object(
        rekeying, 'names', lambda view: next(listings, None) or real(view)
    ):
        assert rotating.rotate(work).finished

    assert opens(drives, late) and not left_for(drives, old, first, late)


def test_a_kill_while_both_secrets_open_a_volume(drives):
    # QEMU makes its header, as in earlier releases.
    with mock.patch.object(luks, 'TOOL', 'not-installed'):
        disk, old = made(drives), secret_of(drives)

    kills.dies_after(
        luks.Header, 'add', lambda: drives.cli('secret', 'rotate')
    )

    assert opens(drives, disk) and left_for(drives, old, disk) == 1
    new = secret_of(drives)
    assert drives.cli('secret', 'rotate')[0] == 0
    assert opens(drives, disk) and left_for(drives, old, disk) == 0
    assert secret_of(drives).value == new.value


@pytest.mark.periodic
def test_a_build_and_an_arriving_server_wait(drives):
    built, arriving = made(drives), made(drives)
    instances = drives.directory / 'instances'
    instances.mkdir()
    home = str(instances / naming.owner_of(built.name).instance)
    unfilled.note(home, [built.name])
    moves = journal.Journal(str(instances), 'host1')
    moves.prepare()
    server, live = naming.owner_of(arriving.name).instance, journal.Kind.LIVE
    moves.open(
        journal.Entry(server, 'm', live, journal.Role.DESTINATION, 'b', '')
    )

    code, out, _ = drives.cli('secret', 'rotate', '-fvalue')

    assert code == 1 and 'being built' in out and 'has not ended' in out
    assert left_for(drives, secret_of(drives).previous, built, arriving) == 2


@pytest.mark.periodic
def test_a_backup_is_not_ended(drives):
    disk = made(drives)
    backup = locks.BACKUP.of(naming.owner_of(disk.name).instance)

    with locks.held(drives.groups.lock_path, backup):
        code, out, _ = drives.cli('secret', 'rotate', '-fvalue')

    assert code == 1 and 'being backed up' in out
    assert drives.cli('secret', 'rotate')[0] == 0


def test_a_given_secret_and_bad_input(drives):
    code, _, said = drives.cli('secret', 'rotate')
    assert code == 0 and 'no secret yet' in said and not secret_files(drives)
    disk, old = made(drives), secret_of(drives)
    given, line = (
        drives.directory / 'given',
        f'nova-serials-secret-1:{"7" * 64}',
    )
    argv = ('secret', 'rotate', '--new-secret', given)

    for text, cause in ((None, 'Cannot read'), (line[:-1], 'is damaged')):
        if text:
            given.write_text(text)
        code, _, said = drives.cli(*argv)
        assert code == 1 and cause in said and '777' not in said
    given.write_text(line)
    os.rename(old.path, backup := drives.directory / 'backup')
    assert 'is missing' in drives.cli(*argv)[2]
    os.rename(backup, old.path)
    assert secret_files(drives) == ['secret', 'secret.check']

    for rows in ([('rotated',)], []):
        assert drives.rows(*argv, columns='result') == rows
        assert secret_of(drives).value == b'\x77' * 32
    assert opens(drives, disk) and left_for(drives, old, disk) == 0
