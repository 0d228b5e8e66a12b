"""LVM's metadata. Its volumes need device-mapper: see tests/kernel."""

import pytest

from nova_serials.groups import errors
from nova_serials.groups import spec
from tests.rigs.drives import library
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.drives.loop_devices import run


def make_vg(name, disk, *volumes):
    run('vgcreate', '--devices', disk, name, disk)
    for volume in volumes:
        run(
            'lvcreate',
            '--devices',
            disk,
            '-an',
            '-Zn',
            '-L8m',
            '-n',
            volume,
            name,
        )


def test_a_group_is_one_volume_group_in_lower_case(host):
    disks = [host.add_disk(), host.add_disk()]
    host.write_groups(BigPool=('LVM', disks))
    host.groups.apply()
    devices = ','.join(disks)
    report = run(
        'vgs', '--devices', devices, '--noheadings', '-oname,pv_count'
    )
    assert report.split() == ['bigpool', '2']
    room = host.door.overview().group('BigPool').capacity
    assert room.total == room.largest == 124 * MIB
    assert room.empty_disks == 2


def test_no_volume_can_reach_the_end_of_a_drive(host):
    host.write_groups(pool=('LVM', [host.add_disk(64)]))
    host.groups.apply()
    (drive,) = host.door.overview().group('pool').drives
    (free,) = drive.free
    # Extents are counted from 1 MiB into the drive.
    assert MIB + free.start + free.size == 63 * MIB


def test_a_volume_group_is_adopted_and_its_volumes_left_alone(host):
    old, new = host.add_disk(), host.add_disk()
    make_vg('pool', old, 'theirs')
    host.write_groups(pool=('LVM', [old, new]))
    door = host.door

    actions = {step.disk: step.action for step in door.groups.apply().steps}

    assert actions == {old: 'adopt', new: 'claim'}
    assert {step.action for step in door.groups.plan().steps} == {'keep'}
    assert door.overview().group('pool').capacity.free == (51 + 59) * MIB
    for change in (
        lambda: door.delete('theirs'),
        lambda: door.extend('theirs', 16 * MIB),
        lambda: door.ensure(spec.VolumeSpec('theirs', 'pool', 8 * MIB)),
    ):
        with pytest.raises(errors.Conflict, match='leaves it alone'):
            change()
    with pytest.raises(errors.Busy):
        door.groups.release(old)
    assert library.volume(door, 'theirs').size == 8 * MIB


def test_a_group_with_no_patterns_adopts_only_when_told(host):
    old, blank = host.add_disk(), host.add_disk()
    make_vg('pool', old, 'theirs')
    host.write_groups(pool=('LVM', []))
    door = host.door

    actions = {step.disk: step.action for step in door.groups.apply().steps}

    assert actions == {old: 'skip', blank: 'skip'}
    door.groups.adopt(old)
    plan = door.groups.plan()
    assert {step.disk: step.reason for step in plan.steps} == {
        old: 'is a member',
        blank: 'matches no group',
    }
    assert not plan.warnings
    assert door.overview().group('pool').capacity.free == 51 * MIB


def test_another_volume_group_is_not_adopted(host):
    disk = host.add_disk()
    make_vg('system', disk, 'root')
    host.write_groups(pool=('LVM', [disk]))
    assert host.groups.apply().steps[0].action == 'skip'
    assert library.volumes(host.door) == []


def test_two_volume_groups_of_one_name_break_only_that_group(host):
    a, b, c = (host.add_disk() for _ in range(3))
    make_vg('pool', a)
    make_vg('pool', b)
    host.write_groups(pool=('LVM', [a, b]), fine=('LVM', [c]))
    (failure,) = host.groups.apply().failures
    assert 'different volume groups' in failure
    assert [group.state for group in host.door.overview().groups] == [
        'broken',
        'ok',
    ]


def test_carinas_old_volumes_are_identified_before_and_after_convert(host):
    disk = host.add_disk()
    make_vg('carina-vg-hdd', disk, 'volume-pvc-1')
    host.groups_file.write_text(
        '{"diskSelector": ["none"], "diskGroupPolicy": "type"}'
    )
    host.groups.adopt(disk)
    before = library.volumes(host.door)
    assert [(v.name, v.group) for v in before] == [('volume-pvc-1', 'hdd')]
    host.groups_file.write_text(host.cli('group', 'convert')[1])
    assert host.groups.file.warnings == ()
    assert library.volumes(host.door) == before


def test_a_volume_that_gets_no_device_is_an_error_and_is_undone(host):
    host.write_groups(pool=('LVM', [host.add_disk()]))
    host.groups.apply()
    with pytest.raises(errors.Unavailable, match='LVM made no device'):
        host.door.ensure(spec.VolumeSpec('v', 'pool', MIB))
    assert library.volumes(host.door) == []


def test_exclusive_is_for_raw_groups(host):
    host.write_groups(pool=('LVM', [host.add_disk()]))
    with pytest.raises(errors.InvalidRequest, match='Only a RAW group'):
        host.door.ensure(spec.VolumeSpec('v', 'pool', MIB, exclusive=True))
