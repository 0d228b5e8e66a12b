"""Drives that can be read, and fail writes."""

import contextlib
import errno
import json
import os

import pytest

from nova_serials.groups import errors
from nova_serials.groups import spec
from nova_serials.groups.policies.lvm import policy as lvm
from nova_serials.groups.pools import keys
from nova_serials.groups.pools import kinds
from nova_serials.groups.pools.extent import zeroing
from nova_serials.groups.reading import survey
from nova_serials.health import metrics
from nova_serials.host import retry
from nova_serials.volumes import summary
from tests.rigs.drives import encrypted
from tests.rigs.drives import library
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.drives.loop_devices import holds
from tests.rigs.drives.loop_devices import read
from tests.rigs.drives.write_faults import fail_a_write
from tests.rigs.drives.write_faults import failing
from tests.rigs.drives.write_faults import untouched
from tests.storage.test_erasing import erase_all
from tests.storage.test_failures import doctor
from tests.storage.test_failures import on


def drives(host):
    rows = host.rows('group', 'show', columns='disk state cordoned')
    return {disk: (state, cordoned) for disk, state, cordoned in rows}


def listed(host):
    return sorted(host.rows('volume', 'list', columns='name state disk'))


def test_the_create_that_finds_it_out_goes_elsewhere(host, raw):
    # The smaller drive has the tightest gap.
    bad, good = raw(16, 64)
    service = host.service()
    before = service.last_retired()

    with failing(host, bad):
        made = service.create([spec.VolumeSpec(n, 'fast', MIB) for n in 'ab'])

    assert [volume.disks for volume in made] == [(good,), (good,)]
    assert service.last_retired() > before, 'nova-compute reports at once'
    assert drives(host) == {bad: ('failing', False), good: ('ok', False)}
    assert host.rows('group', 'list', columns='state free') == [
        ('degraded', 60 * MIB)
    ]
    assert any(
        status == 'failed' and f'{bad} has failed a write' in detail
        for _, status, detail in doctor(host)
    )
    overview = service.overview()
    assert sorted(
        labels['state']
        for name, labels, value in metrics.samples(metrics.Facts(overview))
        if name == 'drive_state' and value
    ) == ['failing', 'ok']
    assert summary.of(overview, overview.groups, 0)[0].state == 'degraded'
    with untouched(host, bad):
        assert host.door.ensure(spec.VolumeSpec('c', 'fast', MIB)).disks == (
            good,
        )
        assert not host.groups.apply().failures
        host.groups.erase_free_space()


def test_a_create_goes_elsewhere_though_the_record_cannot_be_written(
    host, raw, monkeypatch
):
    def full(*args):
        raise OSError(28, os.strerror(28))

    bad, good = raw(16, 64)
    monkeypatch.setattr('nova_serials.host.files.replace', full)
    with failing(host, bad):
        assert host.door.ensure(spec.VolumeSpec('v', 'fast', MIB)).disks == (
            good,
        )


def test_a_rescan_learns_of_a_guests_failed_write(host, raw):
    (bad,) = raw(16)
    device = on(host, bad, 'v').device

    def is_noticed():
        fail_a_write(device)
        host.door.rescan()
        return drives(host)[bad][0] == 'failing'

    with failing(host, bad):
        # The kernel logs only ten errors in five seconds.
        assert retry.until(is_noticed, 30, longest_pause=2)


def test_with_no_other_drive_the_create_says_why(host, raw):
    (bad,) = raw(16)
    with failing(host, bad), pytest.raises(errors.NoSpace, match='failed a'):
        host.door.ensure(spec.VolumeSpec('v', 'fast', MIB))


def test_it_is_cordoned_drained_and_released_with_no_write(host, raw):
    bad, good = raw(32, 64)
    on(host, bad, 'moved')
    on(host, bad, 'deleted')
    with failing(host, bad):
        assert host.cli('group', 'cordon', bad)[0] == 0
    assert drives(host)[bad] == ('failing', True)

    with untouched(host, bad):
        assert 'drain the drive' in host.cli('group', 'release', bad)[2]
        assert host.cli('group', 'uncordon', bad)[0] == 1
        assert (
            'pass --move'
            in host.cli('volume', 'extend', 'deleted', '--size=5M')[2]
        )
        with open(library.volume(host.door, 'deleted').device, 'rb'):
            assert 'stop using' in host.cli('volume', 'delete', 'deleted')[2]
        code, _, said = host.cli('volume', 'delete', 'deleted')
        assert code == 0 and 'deleted, but it is NOT erased' in said

        code, out, said = host.cli('group', 'drain', bad, '-f', 'json')
        assert (code, [row['to'] for row in json.loads(out)]) == (0, [good])
        assert 'has no volumes now' not in said
        assert 'NOT erased: moved, deleted' in said
        assert listed(host) == [
            ('deleted', 'unerased', bad),
            ('moved', 'ready', good),
            ('moved', 'unerased', bad),
        ]
        assert any('NOT erased: moved' in row[2] for row in doctor(host))
        assert host.cli('group', 'apply')[0] == 0

        code, _, said = host.cli('group', 'release', bad)
        assert code == 0 and 'NOT erased: moved, deleted' in said
        assert host.cli('group', 'apply')[0] == 0
        said = host.cli('group', 'list')[2]
        assert f'{bad} was cordoned or failing when it was released' in said

    assert drives(host) == {good: ('ok', False)}
    assert listed(host) == [('moved', 'ready', good)]
    assert read(host.door.device_of('moved'), 0, 9) == b'old moved'


@pytest.mark.parametrize('found_by', ['the delete', 'the erase'])
def test_other_drives_are_erased_and_a_repaired_one_too(host, raw, found_by):
    bad, good = raw(16, 16)
    on(host, bad, 'a')
    on(host, good, 'b')
    door = host.door
    if found_by == 'the erase':
        door.retire(['a', 'b'])
    with failing(host, bad):
        door.retire(['a', 'b'])
        erase_all(door)
        assert listed(host) == [('a', 'unerased', bad)]
        assert holds(bad, b'old a') and not holds(good, b'old b')
        host.groups.cordon(bad)
        code, _, said = host.cli('group', 'retest', bad)
        assert code == 1 and 'still fails writes' in said

    assert host.cli('group', 'retest', bad)[0] == 0

    host.reinstall()
    assert drives(host)[bad] == ('ok', True)
    assert host.cli('group', 'apply')[0] == 0
    assert listed(host) == [] and not holds(bad, b'old a')


def test_a_copy_that_cannot_be_retired_stops_no_other(host, raw):
    disks = raw(16, 16)
    for disk, name in zip(disks, 'ab', strict=True):
        on(host, disk, name)
    for disk, name in zip(disks, 'ab', strict=True):
        host.unplug(disk)
        host.door.delete(name)
    bad, good = map(host.replug, disks)

    with failing(host, bad):
        host.groups.apply()

    assert not holds(good, b'old b')


def test_a_key_that_stays_is_named(host, raw):
    (bad,) = raw(32)
    wanted = encrypted.new_spec(1)
    host.door.create([wanted])

    with failing(host, bad):
        code, _, said = host.cli('volume', 'delete', wanted.name)
        assert code == 0 and f'key of {wanted.name} is NOT destroyed' in said
        code, _, said = host.cli('group', 'release', bad)
        assert code == 0 and 'its key may not be destroyed' in said

    assert holds(bad, encrypted.HEADER)
    assert host.door.overview().group('fast').drives == ()


@pytest.mark.parametrize('found_by', ['a create', 'a cordon'])
def test_an_lvm_group_continues_without_it(host, found_by):
    bad, good = host.make_group('fast', 'LVM', 16, 32)
    host.groups.cordon(good)
    host.add_volume('old', 'fast', 4)
    host.groups.cordon(good, False)
    with failing(host, bad):
        if found_by == 'a create':
            # LVM writes its metadata to every drive.
            host.add_volume('first', 'fast', 20)
        else:
            host.groups.cordon(bad)
    assert drives(host)[bad][0] == 'failing'

    with untouched(host, bad):
        assert host.cli('group', 'cordon', bad)[0] == 0
        host.add_volume('new', 'fast', 4)
        assert library.volume(host.door, 'new').disks == (good,)
        third = host.add_disk(16)
        host.write_groups(fast=('LVM', [bad, good, third]))
        host.groups.apply()
        code, _, said = host.cli('volume', 'delete', 'old')
        assert code == 0 and 'NOT erased' in said
        code, _, said = host.cli('group', 'release', bad)
        assert code == 0 and 'NOT erased: old' in said
        host.groups.apply()

    assert drives(host) == {good: ('ok', False), third: ('ok', False)}
    assert ('new', 'ready') in host.states()


def test_the_only_drive_of_an_lvm_group(host):
    (bad,) = host.make_group('fast', 'LVM', 16)
    host.add_volume('old', 'fast', 4)
    with failing(host, bad):
        assert host.cli('volume', 'delete', 'old')[0] == 0
    assert listed(host) == [('old', 'unerased', bad)]
    with untouched(host, bad):
        assert host.cli('group', 'cordon', bad)[0] == 0
        assert host.cli('group', 'release', bad)[0] == 0
        assert not host.groups.apply().failures
    assert drives(host) == {} and listed(host) == []


def test_an_lvm_drive_comes_back_with_new_metadata(host):
    bad, good = host.make_group('fast', 'LVM', 16, 32)
    with failing(host, bad):
        host.add_volume('v', 'fast', 20)

    assert host.cli('group', 'retest', bad)[0] == 0

    assert drives(host) == {bad: ('ok', False), good: ('ok', False)}
    assert holds(bad, b'nova-serials.1.name=v')


def test_old_lvm_metadata_does_not_come_to_outrank_the_new(host):
    bad, good = host.make_group('fast', 'LVM', 16, 32)
    with failing(host, bad):
        host.add_volume('v', 'fast', 20)
    host.unplug(good)

    code, _, said = host.cli('group', 'retest', bad)
    for verb in ('cordon', 'uncordon') * 2:
        host.cli('group', verb, bad)
    host.replug(good)

    assert host.states() == [('v', 'ready')]
    assert code == 1 and 'bring the missing drive back' in said
    assert host.cli('group', 'retest', bad)[0] == 0


def test_an_lvm_group_keeps_its_last_drive_with_new_metadata(host):
    bad, good = host.make_group('fast', 'LVM', 16, 32)
    host.groups.cordon(good)
    host.add_volume('old', 'fast', 4)
    with failing(host, bad):
        assert host.cli('volume', 'delete', 'old')[0] == 0

    code, _, said = host.cli('group', 'release', good)

    assert listed(host) == [('old', 'unerased', bad)]
    assert code == 1 and f'release {bad} first' in said
    for disk in (bad, good):
        assert host.cli('group', 'release', disk)[0] == 0


def test_once_released_it_does_not_keep_the_first_secret_away(host, raw):
    bad, good = raw(16, 32)
    with failing(host, bad):
        assert host.cli('group', 'release', bad)[0] == 0

    (made,) = host.door.create([encrypted.new_spec(1)])

    assert made.disks == (good,)


@pytest.mark.parametrize('work', ['the key', 'the erase'])
def test_a_failed_flush_is_not_blamed_on_the_drive_that_was_written(
    host, monkeypatch, tmp_path, work
):
    """device-mapper passes a flush on to every drive of a volume."""
    host.make_group('fast', 'LVM', 16, 16)
    host.add_volume('v', 'fast', 20)
    good, bad = library.volume(host.door, 'v').disks
    host.door.retire(['v'])
    fsync = os.fsync

    @contextlib.contextmanager
    def opened(backend, volume):
        def flush(descriptor):
            if descriptor == file.fileno():
                monkeypatch.setattr(os, 'fsync', fsync)
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            fsync(descriptor)

        with open(tmp_path / 'device', 'wb') as file:
            monkeypatch.setattr(os, 'fsync', flush)
            yield file.fileno()

    monkeypatch.setattr(lvm.LvmBackend, 'open_for_erasing', opened)
    found = survey.Survey(host.groups.settings())
    ((group, volume),) = found.named('v')
    pool = kinds.pool(found, group)

    with failing(host, bad), contextlib.suppress(errors.Unavailable):
        if work == 'the key':
            with found.locked():
                keys.destroy(found, pool.group, volume)
        else:
            zeroing.Erase(pool, volume).zero(lambda drive: True)

    assert drives(host) == {good: ('ok', False), bad: ('failing', False)}


def test_a_change_that_reaches_only_a_decoy_has_failed(host):
    first, second = host.make_group('fast', 'LVM', 16, 32)
    host.add_volume('v', 'fast', 20)
    with failing(host, first):
        host.groups.cordon(first)

    with failing(host, second):
        host.door.retire(['v'])

    assert [state for _, state, _ in listed(host)] == ['unerased']
    assert drives(host)[second][0] == 'failing'
