"""RAW volumes, checked against what sfdisk and the kernel say."""

import json
import os

import pytest

from nova_serials.flavors import room
from nova_serials.groups import errors
from nova_serials.groups import spec
from nova_serials.groups.pools import space
from nova_serials.host import process
from nova_serials.host.devices import blockio
from nova_serials.host.devices import gpt
from tests.rigs.drives import library
from tests.rigs.drives import loop_devices
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.drives.loop_devices import run


def partitions(disk):
    table = json.loads(run('sfdisk', '--json', disk))['partitiontable']
    unit = table['sectorsize'] / MIB
    return [
        (entry['start'] * unit, entry['size'] * unit)
        for entry in table.get('partitions', [])
    ]


@pytest.fixture
def zeroed(monkeypatch):
    """The size in MiB of each step that erases a volume's space."""
    sizes = []
    zero = blockio.zero_step

    def spy(descriptor, start, size, *more):
        if size >= MIB:
            sizes.append(size // MIB)
        zero(descriptor, start, size, *more)

    monkeypatch.setattr(blockio, 'zero_step', spy)
    return sizes


@pytest.mark.parametrize('sector_size', [512, 4096])
def test_a_volume_is_one_aligned_partition_of_zeros(host, raw, sector_size):
    (disk,) = raw(16, sector_size=sector_size, fill=b'x')
    name = 'n' * 128
    volume = host.door.ensure(spec.VolumeSpec(name, 'FAST', 5 * MIB))
    assert partitions(disk) == [(1, 5)]
    assert loop_devices.read(volume.device) == bytes(5 * MIB)
    assert (volume.group, volume.disks) == ('fast', (disk,))
    assert host.door.overview().volumes == [volume]


def test_the_designs_rule(host, raw):
    small, medium, large = raw(32, 64, 128)

    def disk_for(name, mib):
        return host.door.ensure(
            spec.VolumeSpec(name, 'fast', mib * MIB)
        ).disks[0]

    assert disk_for('a', 40) == medium
    assert disk_for('b', 10) == medium
    assert disk_for('c', 100) == large
    assert disk_for('d', 12) == medium
    avoid = library.volume(host.door, 'c').drives
    wanted = spec.VolumeSpec('e', 'fast', 5 * MIB)
    assert library.place(host.door, wanted, avoid).disks == (small,)


def test_an_exclusive_drive_takes_nothing_else_until_it_is_empty(host, raw):
    small, large = raw(32, 64)
    door = host.door
    volume = door.ensure(
        spec.VolumeSpec('own', 'fast', 3 * MIB, exclusive=True)
    )
    assert (volume.disks, volume.size) == ((small,), 3 * MIB)
    assert door.ensure(spec.VolumeSpec('v', 'fast', MIB)).disks == (large,)
    assert door.overview().group('fast').capacity.free == 61 * MIB
    with pytest.raises(errors.NoSpace, match='no empty disk'):
        door.ensure(spec.VolumeSpec('second', 'fast', MIB, exclusive=True))
    assert door.extend('own', 30 * MIB).exclusive
    door.delete('own')
    assert door.overview().group('fast').capacity.empty_disks == 1
    assert partitions(small) == []
    second = door.ensure(
        spec.VolumeSpec('second', 'fast', MIB, exclusive=True)
    )
    assert second.disks == (small,)


def test_a_request_that_fits_no_single_disk_says_so(host, raw):
    raw(64, 64)
    with pytest.raises(errors.NoSpace) as error:
        host.door.ensure(spec.VolumeSpec('v', 'fast', 63 * MIB))
    assert str(error.value).startswith(
        '63 MiB fits the total of 124 MiB free in group fast, but no single '
        'disk: the largest volume possible is 62 MiB'
    )
    with pytest.raises(errors.NoSpace, match='has only 124 MiB free'):
        host.door.ensure(spec.VolumeSpec('v', 'fast', 125 * MIB))
    assert (
        host.door.ensure(spec.VolumeSpec('v', 'fast', 62 * MIB)).size
        == 62 * MIB
    )


def test_create_is_idempotent(host, raw):
    (disk,) = raw(16)
    volume = host.door.ensure(spec.VolumeSpec('v', 'fast', 14 * MIB))
    stored = library.volume(host.door, 'v')
    loop_devices.write(volume.device, b'kept')
    host.reboot()
    assert host.door.ensure(spec.VolumeSpec('v', 'fast', 14 * MIB)) == volume
    assert library.volume(host.door, 'v') == stored
    assert loop_devices.read(volume.device, 0, 4) == b'kept'
    with pytest.raises(errors.Conflict, match='14 MiB'):
        host.door.ensure(spec.VolumeSpec('v', 'fast', MIB))
    assert partitions(disk) == [(1, 14)]


def test_a_create_does_not_erase_what_a_delete_did(host, raw, zeroed):
    raw(32, fill=b'x')
    door = host.door
    zeroed.clear()
    loop_devices.write(
        door.ensure(spec.VolumeSpec('a', 'fast', 8 * MIB)).device, b's' * MIB
    )
    door.delete('a')
    door.ensure(spec.VolumeSpec('b', 'fast', 6 * MIB))
    volume = door.extend('b', 11 * MIB)
    assert sum(zeroed) == 8 + 8 + 3
    assert loop_devices.read(volume.device) == bytes(11 * MIB)


def test_free_space_can_be_erased_ahead(host, raw, zeroed):
    (disk,) = raw(16, fill=b'x')
    loop_devices.write(
        host.door.ensure(spec.VolumeSpec('a', 'fast', MIB)).device, b'kept'
    )
    assert host.cli('group', 'apply', '--erase')[0] == 0
    zeroed.clear()
    volume = host.door.ensure(spec.VolumeSpec('b', 'fast', 13 * MIB))
    assert zeroed == []
    assert loop_devices.read(volume.device) == bytes(13 * MIB)
    assert loop_devices.read(disk, MIB, 4) == b'kept'


def test_space_freed_by_hand_is_not_trusted(host, raw):
    (disk,) = raw(16)
    host.groups.erase_free_space()
    loop_devices.write(
        host.door.ensure(spec.VolumeSpec('a', 'fast', MIB)).device, b'secret'
    )
    run('sfdisk', '--no-reread', '--no-tell-kernel', '--delete', disk, 1)
    volume = host.door.ensure(spec.VolumeSpec('b', 'fast', 2 * MIB))
    assert loop_devices.read(volume.device) == bytes(2 * MIB)


def test_an_open_volume_grows_and_its_neighbours_do_not_change(host, raw):
    (disk,) = raw(32, fill=b'x')
    door = host.door
    a, _, c = (
        door.ensure(spec.VolumeSpec(name, 'fast', 4 * MIB)) for name in 'abc'
    )
    loop_devices.write(a.device, b'a' * 4 * MIB)
    loop_devices.write(c.device, b'c' * 4 * MIB)
    with pytest.raises(errors.NoSpace, match='can grow to 4 MiB at most'):
        door.extend('a', 5 * MIB)
    with open(a.device, 'rb') as held, open(c.device, 'rb'):
        door.delete('b')
        door.extend('a', 8 * MIB)
        assert held.read() == b'a' * 4 * MIB + bytes(4 * MIB)
    assert loop_devices.read(c.device) == b'c' * 4 * MIB
    assert partitions(disk) == [(1, 8), (9, 4)]
    with pytest.raises(errors.InvalidRequest, match='cannot shrink'):
        door.extend('a', MIB)


def test_growing_keeps_the_owner_of_the_node(host, raw):
    raw(16)
    device = host.door.ensure(spec.VolumeSpec('v', 'fast', MIB)).device
    os.chown(device, 1234, -1)
    host.door.extend('v', 2 * MIB)
    assert os.stat(device).st_uid == 1234


def test_a_volume_in_use_is_not_deleted(host, raw):
    raw(16)
    device = host.door.ensure(spec.VolumeSpec('v', 'fast', MIB)).device
    loop_devices.write(device, b'kept')
    with open(device, 'rb'):
        assert f'process {os.getpid()}' in host.door.in_use('v')
        with pytest.raises(errors.Busy, match='open in process'):
            host.door.delete('v')
    assert host.door.in_use('v') is None
    assert (
        loop_devices.read(library.volume(host.door, 'v').device, 0, 4)
        == b'kept'
    )
    host.door.delete('v')
    with pytest.raises(errors.VolumeNotFound):
        host.door.delete('v')
    host.door.retire(['v'])


def test_a_guests_signatures_confuse_nothing(host, raw):
    (disk,) = raw(64)
    host.write_groups(fast=('RAW', [disk]), pool=('LVM', [f'{disk}p.']))
    door = host.door
    first, second, last = (
        door.ensure(spec.VolumeSpec(name, 'fast', size * MIB)).device
        for name, size in (('a', 16), ('b', 16), ('c', 30))
    )
    run('vgcreate', '--devices', first, 'pool', first)
    loop_devices.write(second, loop_devices.read(disk, 0, MIB))
    run('mkfs.ext4', '-q', last)
    before = door.overview().groups

    assert [s.action for s in door.groups.apply().steps] == ['keep']
    assert door.overview().groups == before
    assert door.overview().group('pool').drives == ()
    assert run('blkid', '-p', '-ovalue', '-sPTTYPE', '-sTYPE', disk) == 'gpt\n'
    door.delete('a')
    assert not any(
        loop_devices.read(
            door.ensure(spec.VolumeSpec('d', 'fast', MIB)).device
        )
    )


def test_a_name_made_again_while_its_drive_was_away(host, raw):
    small, large = raw(16, 32)
    host.door.ensure(spec.VolumeSpec('v', 'fast', MIB))
    host.unplug(small)
    with pytest.raises(errors.Lost, match='recreate'):
        host.door.ensure(spec.VolumeSpec('v', 'fast', MIB))
    host.reinstall()
    with pytest.raises(errors.VolumeNotFound, match='missing from fast'):
        library.volume(host.door, 'v')
    host.door.ensure(spec.VolumeSpec('v', 'fast', MIB))
    small = host.replug(small)
    with pytest.raises(errors.Conflict, match='--drive'):
        host.door.delete('v')
    host.door.delete('v', drive=small)
    assert library.volume(host.door, 'v').disks == (large,)


def test_a_drive_takes_128_volumes(host, raw):
    (disk,) = raw(160)
    door = host.door
    loop_devices.populate(disk, 127)
    assert (
        door.ensure(spec.VolumeSpec('last', 'fast', MIB)).device
        == f'{disk}p128'
    )
    offered = space.later(door.overview().group('fast')).capacity
    assert offered.free == 0
    stats = room.dumps(offered, 'binpack')
    assert not room.Need([room.request(MIB, False, None)]).fits(stats)
    with pytest.raises(errors.NoSpace):
        door.ensure(spec.VolumeSpec('more', 'fast', MIB))
    assert len(partitions(disk)) == 128


def test_sfdisk_is_not_taken_at_its_word(host, raw, monkeypatch):
    raw(16)
    monkeypatch.setattr(gpt, 'write', lambda *args: None)
    with pytest.raises(process.HostError, match='did not write the table'):
        host.door.ensure(spec.VolumeSpec('v', 'fast', MIB))
