"""No copy that may have been superseded is used, whatever the record says."""

import itertools
import os
import shutil
import uuid

import pytest

from nova_serials.groups import errors
from nova_serials.groups import spec
from nova_serials.groups.ownership import drive_record
from nova_serials.groups.pools import journal
from nova_serials.groups.reading import survey
from nova_serials.volumes import lost
from tests.rigs.drives import encrypted
from tests.rigs.drives import kills
from tests.rigs.drives import library
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.drives.loop_devices import holds
from tests.rigs.drives.loop_devices import read
from tests.rigs.drives.loop_devices import write
from tests.storage.test_failures import doctor
from tests.storage.test_failures import on

DISK = f'nova-{uuid.UUID(int=7)}-0123abcd-disk'


def move(host):
    return host.cli('volume', 'move', 'v')


def record(host):
    return host.directory / 'state/drives.json'


def begin_by_hand(host, name, switch):
    """Move a volume in the journal alone, which needs no server or device."""
    drives = survey.Survey(host.groups.settings())
    source = library.volume(host.door, name)
    step = journal.Move(name, source.id, f'{name}.m0123abcd')
    host.groups.cordon(source.drives[0])
    with drives.locked():
        journal.note(drives, step)
    host.add_volume(step.copy, 'fast', source.size >> 20)
    host.groups.cordon(source.drives[0], False)
    if switch:
        with drives.locked():
            journal.switch(drives, journal.rename(drives, step))
    return step


def killed_after_the_switch(host):
    kills.dies_after(journal, 'switch', lambda: move(host))


def test_a_service_does_not_go_back_to_where_it_saw_the_volume(host, raw):
    old, new = raw(16, 16)
    on(host, old, 'v')
    service = host.service()
    service.activate(['v'])
    killed_after_the_switch(host)
    write(library.volume(host.door, 'v').device, b'new v')
    record(host).unlink()
    assert host.cli('group', 'apply')[0] == 0

    with pytest.raises(errors.Conflict, match='volume choose v --drive'):
        service.activate(['v'])

    assert any(
        status == 'failed' and 'volume choose v' in detail
        for _, status, detail in doctor(host)
    )
    assert 'volume choose' in move(host)[2]
    assert host.cli('group', 'apply', '--erase')[0] == 0
    assert holds(old, b'old v') and holds(new, b'new v')
    (current,) = (v for v in library.volumes(host.door) if v.disks == (new,))
    with open(current.device, 'rb'):
        code, _, said = host.cli('volume', 'choose', 'v', '--drive', old)
        assert code == 1 and 'has the newest data' in said
        assert host.cli('volume', 'choose', 'v', '--drive', new)[0] == 0
    host.reinstall()
    assert read(service.device_of('v'), 0, 5) == b'new v'
    assert sorted(host.states()) == [('v', 'ready'), ('v', 'stale')]
    for argv, cause in (
        (f'v --drive {old}', 'is known to be on'),
        ('v --drive nothing', 'does not name one copy'),
        (f'w --drive {old}', 'There is no volume w'),
        (f'../w --drive {old}', 'Invalid volume name'),
    ):
        code, _, said = host.cli('volume', 'choose', *argv.split())
        assert (code, said.count('\n')) == (1, 1) and cause in said


@pytest.mark.parametrize('policy', ['RAW', 'LVM'])
def test_the_old_copy_is_not_used_while_the_new_one_is_away(host, policy):
    disks = host.make_group('fast', policy, 16, 16)
    host.add_volume('v', 'fast', 4)
    (old,) = library.volume(host.door, 'v').disks
    (new,) = set(disks) - {old}
    begin_by_hand(host, 'v', switch=True)
    host.reinstall()
    host.unplug(new)
    host.groups.apply()

    with pytest.raises(errors.Unavailable, match='volume choose v'):
        host.door.activate(['v'])

    assert host.cli('volume', 'choose', 'v', '--drive', old)[0] == 0
    host.replug(new)
    assert library.volume(host.door, 'v').disks == (old,)
    assert not host.door.overview().doubts


def test_a_recreated_volume_and_a_record_from_before(host, raw):
    old, _ = raw(16, 32)
    on(host, old, 'v')
    service = host.service()
    service.activate(['v'])
    backup = record(host).read_bytes()
    host.unplug(old)
    host.door.recreate('v')
    host.replug(old)

    record(host).write_bytes(backup)

    with pytest.raises(errors.Conflict):
        service.activate(['v'])


@pytest.mark.parametrize(
    'steps', ['the last', pytest.param('all', marks=pytest.mark.periodic)]
)
def test_no_older_record_brings_an_old_copy_back(host, raw, steps):
    """The move is killed, the volume written, and each record put back."""
    disks = raw(8, 8)
    on(host, disks[0], 'v', 1)
    saved, save = host.directory / 'saved', drive_record.save

    def state():
        return {path: read(path) for path in (*disks, record(host))}

    def go_back(to):
        host.reboot()
        for disk in disks:
            write(disk, to[disk])
        record(host).write_bytes(to[record(host)])

    def keeping_records():
        def keep(*args):
            save(*args)
            shutil.copy(record(host), saved / str(len(os.listdir(saved))))

        drive_record.save = keep
        move(host)

    start = state()
    for step in itertools.count(1):
        go_back(start)
        shutil.rmtree(saved, ignore_errors=True)
        saved.mkdir()
        shutil.copy(record(host), saved / '0')
        service = host.service()
        service.activate(['v'])
        if steps == 'all':
            killed = kills.killed_after(step, keeping_records)
        else:
            killed = kills.dies_after(journal, 'switch', keeping_records)
        write(host.door.device_of('v'), b'new v')
        written = state()
        for backup in (None, *sorted(saved.iterdir())):
            go_back(written)
            record(host).unlink()
            if backup:
                shutil.copy(backup, record(host))
            for _ in range(2):
                try:
                    data = read(service.device_of('v'), 0, 5)
                except (errors.Conflict, errors.NotFound):
                    assert any(holds(disk, b'new v') for disk in disks)
                else:
                    assert data == b'new v', (step, backup)
                host.cli('group', 'apply')
        if not killed:
            break


def test_a_deleted_server_takes_both_copies_along(host, raw):
    raw(16, 16)
    host.door.ensure(spec.VolumeSpec(DISK, 'fast', MIB))
    begin_by_hand(host, DISK, switch=True)
    host.reinstall()

    host.door.retire([DISK])

    host.groups.apply()
    assert host.states() == []


def test_a_copy_with_no_move_goes_with_its_volume(host, raw):
    raw(16, 16)
    host.door.ensure(spec.VolumeSpec(DISK, 'fast', MIB))
    copy = begin_by_hand(host, DISK, switch=False).copy
    assert (copy, 'copy') in host.states()
    host.reinstall()
    host.groups.apply()
    assert sorted(host.states()) == [(DISK, 'ready'), (copy, 'stale')]

    host.door.retire([DISK])

    host.groups.apply()
    assert host.states() == []


def test_a_copy_whose_server_is_gone_is_an_orphan(host, raw):
    disks = raw(16, 16)
    on(host, disks[0], DISK)
    copy = begin_by_hand(host, DISK, switch=False).copy
    host.reinstall()
    host.unplug(disks[0])
    (host.directory / 'instances').mkdir()
    host.configure(f'[DEFAULT]\nstate_path = {host.directory}\n')

    assert host.rows('volume', 'orphans', columns='name state') == [
        (copy, 'orphan')
    ]

    assert host.cli('volume', 'orphans', '--erase', copy)[0] == 0
    assert host.states() == []


def test_a_drain_after_a_kill_at_the_end_of_a_move(host, raw):
    old, new = raw(16, 16)
    on(host, old, 'v')

    def killed_once_it_is_struck_out():
        save = drive_record.save

        def last(path, written):
            save(path, written)
            if written.given_up and not written.moves:
                os._exit(9)

        drive_record.save = last
        host.cli('group', 'drain', old)

    assert kills.wait(kills.spawn(killed_once_it_is_struck_out)) == 9

    assert host.cli('group', 'drain', old, '--dry-run')[0] == 0
    assert host.cli('group', 'drain', old)[0] == 0
    assert sorted(host.states()) == [('v', 'erasing'), ('v', 'ready')]
    assert library.volume(host.door, 'v').disks == (new,)


def test_a_chosen_old_copy_is_not_taken_for_a_recreated_one(host, raw):
    old, _ = raw(16, 16)
    on(host, old, 'v')
    host.unplug(old)
    kills.dies_after(
        lost, 'discard', lambda: host.cli('volume', 'recreate', 'v')
    )
    old = host.replug(old)

    assert host.cli('volume', 'choose', 'v', '--drive', old)[0] == 0

    (volume,) = host.door.activate(['v'])
    assert not volume.unformatted
    assert read(volume.place, 0, 5) == b'old v'


@pytest.mark.periodic
def test_an_old_record_gives_no_new_key_to_a_disk_in_use(host, raw):
    raw(32, 32)
    door, disk = host.door, encrypted.new_spec(1)
    (made,) = door.create([disk])
    host.unplug(*made.disks)
    door.recreate(disk.name)
    backup = record(host).read_bytes()
    door.note_formatted(disk.name)
    encrypted.write(door, disk, b'tenant')
    record(host).write_bytes(backup)

    blank = door.starts_blank(disk.name)

    assert encrypted.read(door, disk, size=6) == b'tenant'
    assert not blank
