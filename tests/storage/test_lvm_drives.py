"""LVM groups on drives that are odd, damaged, full or back again."""

import functools
import os
import pathlib
import struct

import pytest

from nova_serials.groups import errors
from nova_serials.groups import spec
from nova_serials.host.devices import lvm
from nova_serials.host.devices import lvm_label
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.drives.loop_devices import read
from tests.rigs.drives.loop_devices import run
from tests.rigs.drives.loop_devices import write


def settings():
    return pathlib.Path(os.environ['LVM_SYSTEM_DIR'])


@pytest.fixture
def bulk(host):
    return functools.partial(host.make_group, 'bulk', 'LVM')


def damage(disk):
    (offset,) = struct.unpack('<Q', read(disk, 4096 + 40, 8))
    write(disk, b'damage', 4096 + offset + 100)


def resize(host, disk, mib):
    os.truncate(host.images[disk], mib * MIB)
    run('losetup', '--set-capacity', disk)


def tag(disk, *options):
    return lvm.run('vgchange', [disk], *options, 'bulk')


def test_damage_harms_no_other_group(host):
    disks = [host.add_disk() for _ in range(3)]
    run('vgcreate', '--devices', disks[2], 'neighbour', disks[2])
    host.write_groups(a=('LVM', [disks[0], disks[2]]), b=('LVM', [disks[1]]))
    host.groups.apply()
    damage(disks[2])
    assert [group.state for group in host.door.overview().groups] == [
        'ok',
        'ok',
    ]
    damage(disks[1])
    a, b = host.door.overview().groups
    assert a.state == 'ok' and b.problem
    host.add_volume('v', 'a', 4)


def test_one_damaged_copy_of_the_metadata_loses_nothing(host, bulk):
    first, _ = bulk(32, 32)
    host.add_volume('v', 'bulk', 50)
    damage(first)
    assert host.states() == [('v', 'ready')]


def test_lvm_conf_may_decorate_the_output(host, bulk):
    with (settings() / 'lvm.conf').open('a') as file:
        file.write(
            'log { prefix = "lvm: " command_names = 1 verbose = 1 }\n'
            'report { list_item_separator = ";" output_format = "json" }\n'
        )
    bulk(32)
    host.add_volume('v', 'bulk', 4)
    assert host.states() == [('v', 'ready')]


def test_a_drive_that_shrinks_or_grows(host, bulk):
    (disk,) = bulk(128)
    host.call_clean('bulk')
    resize(host, disk, 64)
    group = host.door.overview().group('bulk')
    assert 'smaller than' in group.problem and group.capacity.free == 0

    resize(host, disk, 256)
    assert not host.groups.apply().failures
    group = host.door.overview().group('bulk')
    assert group.capacity.free == 254 * MIB
    assert [part.size for part in group.clean] == [126 * MIB]


@pytest.mark.parametrize('first_run', [True, False])
def test_the_plan_keeps_sector_sizes_apart(host, first_run):
    small, large = host.add_disk(), host.add_disk(sector_size=4096)
    if not first_run:
        host.write_groups(bulk=('LVM', [small]))
        host.groups.apply()
    host.write_groups(bulk=('LVM', [small, large]))
    plan = host.groups.plan()
    assert host.groups.apply() == plan
    (step,) = (step for step in plan.steps if step.disk == large)
    assert step.action == 'skip' and 'sectors of 4096' in step.reason
    assert run('wipefs', large) == ''


@pytest.mark.parametrize('cause', ['null', 'taken', 'refused'])
def test_the_plan_promises_no_claim_that_would_fail(host, cause):
    disk, other = host.add_disk(), host.add_disk()
    host.write_groups(**{cause: ('LVM', [disk])})
    if cause == 'taken':
        run('vgcreate', '--devices', other, cause, other)
    if cause == 'refused':
        with (settings() / 'lvm.conf').open('a') as file:
            file.write('devices { pv_min_size = 1000000 }\n')
    plan = host.groups.plan()
    assert {step.action for step in plan.steps} == {'skip'}
    assert host.groups.apply() == plan


def test_a_drive_that_returns_is_used_again(host, bulk):
    away, stays = bulk(64, 32)
    host.add_volume('away', 'bulk', 40)
    host.add_volume('stays', 'bulk', 4)
    host.call_clean('bulk')
    host.unplug(away)
    host.door.delete('stays', wait=False)
    assert ('away', 'lost') in host.states()

    host.replug(away)
    assert 'is back' in host.door.overview().group('bulk').problem
    host.groups.apply(sweep=False)

    group = host.door.overview().group('bulk')
    assert group.state == 'ok' and ('away', 'ready') in host.states()
    assert [d.disk for d in group.drives if d.clean] == [stays]
    host.add_volume('more', 'bulk', 30)


def test_a_drive_that_was_given_up_comes_back_blank(host, bulk):
    gone, _ = bulk(64, 32)
    for name in 'ab':
        host.add_volume(name, 'bulk', 10)
    (drive,) = (
        d.id
        for d in host.door.overview().group('bulk').drives
        if d.disk == gone
    )
    host.unplug(gone)
    with pytest.raises(errors.Unavailable, match=f'release {drive} --force'):
        host.door.recreate('a')
    code, _, said = host.cli('group', 'release', drive)
    assert code == 1 and '--force' in said

    assert host.cli('group', 'release', drive, '--force')[0] == 0
    assert host.door.overview().group('bulk').state == 'ok'
    assert sorted(host.states()) == [('a', 'lost'), ('b', 'lost')]

    gone = host.replug(gone)
    host.write_groups(bulk=('LVM', [gone]))
    (step,) = (s for s in host.groups.apply().steps if s.disk == gone)
    assert 'still listed as lost' in step.reason
    assert sorted(host.states()) == [('a', 'lost'), ('b', 'lost')]
    for name in 'ab':
        host.door.delete(name)
    assert not host.groups.apply().failures
    assert host.door.overview().group('bulk').capacity.free == 92 * MIB


def test_an_old_volume_group_does_not_replace_the_new_one(host, bulk):
    (old,) = bulk(32)
    host.add_volume('v', 'bulk', 4)
    new = host.add_disk(32)
    host.write_groups(bulk=('LVM', [r'loop\d+']))
    (drive,) = host.door.overview().group('bulk').drives
    host.unplug(old)
    (step,) = host.groups.apply().steps
    assert 'all drives of that group are missing' in step.reason

    host.groups.release(drive.id)
    host.groups.apply()
    host.replug(old)

    group = host.door.overview().group('bulk')
    assert (group.state, [d.disk for d in group.drives]) == ('ok', [new])
    assert host.states() == [('v', 'lost')]


def test_a_real_drive_can_record_ten_thousand_volumes(host, bulk):
    (disk,) = bulk(16 << 10)
    (empty,) = lvm.report([disk])
    for number in range(10):
        host.add_volume(f'nova-{number:036}-0123abcd-disk.eph0', 'bulk', 1)
    (used,) = lvm.report([disk])
    each = (empty.metadata_room - used.metadata_room) / 10
    assert empty.metadata_room / each > 10_000


def fill_metadata(disk, leave):
    """Use the metadata area up with somebody else's tags."""
    number = 0
    while (room := lvm.report([disk])[0].metadata_room - leave) > 2048:
        count = min(room // 1010, 100)
        tags = [f'--addtag={number + n:01000}' for n in range(count)]
        tag(disk, *tags)
        number += count


def test_a_full_group_offers_no_room_and_still_deletes(host, bulk):
    (disk,) = bulk(64)
    host.add_volume('v', 'bulk', 4)
    fill_metadata(disk, leave=16 << 10)
    assert lvm_label.read(disk).vg_name == 'bulk'

    assert host.door.overview().group('bulk').capacity.free == 0
    with pytest.raises(errors.NoSpace, match='as many volumes as'):
        host.door.ensure(spec.VolumeSpec('w', 'bulk', MIB))
    host.door.delete('v', wait=False)
    assert host.states() == [('v', 'erasing')]


def test_a_group_that_others_have_filled_still_deletes(host, bulk):
    (disk,) = bulk(64)
    host.add_volume('v', 'bulk', 4)
    fill_metadata(disk, leave=0)
    for length in (512, 256, 128, 64, 32, 16, 8, 4):
        for number in range(9):
            try:
                tag(disk, f'--addtag={number:0{length}}')
            except lvm.MetadataFull:
                break

    host.door.delete('v', wait=False)

    assert host.states() == [('v', 'erasing')]
    assert host.rows('group', 'show', columns='to_erase') == [(4 * MIB,)]
    tag(disk, *(f'--deltag={number:01000}' for number in range(60)))
    host.groups.apply(sweep=False)
    host.reinstall()
    assert host.states() == [('v', 'erasing')]


def test_the_archive_stays_small(host, bulk):
    bulk(64)
    for number in range(15):
        host.add_volume(f'v{number}', 'bulk', 1)
    assert len(list((settings() / 'archive').iterdir())) <= 11


def test_a_released_drive_alone_is_not_the_group(host, bulk):
    released, member = bulk(64, 32)
    drive = host.door.overview().group('bulk').drives[0]
    assert drive.disk == released
    host.unplug(released)
    host.groups.release(drive.id)
    host.add_volume('new', 'bulk', 4)
    host.unplug(member)
    released = host.replug(released)
    host.write_groups(bulk=('LVM', [released]))
    before = read(released, 0, MIB)

    host.groups.apply()

    assert host.states() == [('new', 'lost')]
    assert read(host.images[released], 0, MIB) == before
