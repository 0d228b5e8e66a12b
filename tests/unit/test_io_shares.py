"""The keys that say what a drive can do, and how that is divided."""

import dataclasses
import random

import pytest
import yaml

from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups import naming
from nova_serials.groups import shares
from nova_serials.groups.config import groupsfile
from nova_serials.host import hardware

MIB, GIB, TIB = 1 << 20, 1 << 30, 1 << 40
SSD = model.Speed(10_000, 1000 * MIB)
HARD_DISK = model.Speed(200, 200 * MIB)


@pytest.fixture
def load(tmp_path):
    def load(line, kind='policy: RAW\n  re: [sdb]'):
        path = tmp_path / 'groups.yaml'
        path.write_text(f'diskSelector:\n- name: g\n  {kind}\n  {line}\n')
        return groupsfile.load(str(path))

    return load


@pytest.mark.parametrize(
    'text', ['20000', '"20000"', '20,000', '20 000', '20_000', '20K', '0.02M']
)
def test_iops_as_typed(load, text):
    assert load(f'IOPS: {text}').groups[0].speed == model.Speed(20_000)


@pytest.mark.parametrize(
    'text', ['500M', '500 MiB/s', '500mb/s', '500MBps', '524288000']
)
def test_bandwidth_as_typed(load, text):
    (group,) = load(f'bandwidth: {text}').groups
    assert group.speed == model.Speed(0, 500 * MIB)


@pytest.mark.parametrize(
    ('line', 'fix'),
    [
        *((f'iops: {n}', 'whole number') for n in (0, -5, 19, '20.000', '2m')),
        ('iops: [1]', 'single value'),
        *((f'bandwidth: {n}', 'with its unit') for n in (0, 500, '1,5G')),
        *((f'bandwidth: {n}', 'not bits') for n in ('6Gb/s', '6 gbps')),
        ('placement: binpack', 'use pack or spread'),
    ],
)
def test_a_bad_figure_names_its_line_and_the_fix(load, line, fix):
    with pytest.raises(errors.InvalidGroupsFile, match=f'line 5: .*{fix}'):
        load(line, 'policy: HOST\n  re: /srv/volumes')


@pytest.mark.parametrize('line', ['iops: 50', 'bandwidth: 1G', 'placement:'])
def test_ceph_refuses_the_keys(load, line):
    with pytest.raises(errors.InvalidGroupsFile, match='has no drives'):
        load(line, 'policy: RBD\n  re: [disks]\n  capacity: 1T')


@pytest.mark.parametrize('size', ['1.3G', '2G'])
def test_convert_keeps_the_keys(load, tmp_path, size):
    file = load(f'iops: 1.5k\n  bandwidth: {size}\n  placement: Spread')
    assert file.groups[0].placement == model.SPREAD
    (tmp_path / 'new').write_text(yaml.safe_dump(groupsfile.dump(file)))
    assert groupsfile.load(str(tmp_path / 'new')) == file


def drive(name, size=TIB, **more):
    known = {'hardware': hardware.Hardware(f'/dev/{name}')}
    return model.Drive(name, f'/dev/{name}', size, **known | more)


def volume(name, state=model.READY, exclusive=False, **sizes):
    parts = tuple(model.Part(on, 0, size) for on, size in sizes.items())
    size = sum(sizes.values())
    return model.Volume(name, 'g', size, None, (), parts, state, exclusive)


def group(drives, *volumes, speed=SSD):
    return model.Group('g', 'LVM', True, tuple(drives), volumes, speed=speed)


def divided(*groups, moving=None):
    return shares.divide(shares.drives_of(groups, moving or {}))


def iops(division):
    return {name: share.iops for name, share in division.volumes.items()}


def test_without_the_keys_nothing_is_divided():
    plain = group([drive('a')], volume('v', a=GIB), speed=model.Speed())
    assert divided(plain) == shares.Division()


def test_a_volume_has_its_part_of_the_room_and_the_host_the_rest():
    division = divided(
        group(
            [drive('a'), drive('b')],
            volume('half', a=TIB // 2),
            volume('deleted', model.ERASING, a=TIB // 2),
            volume('alone', exclusive=True, b=GIB),
        )
    )
    assert iops(division) == {'half': 4500, 'alone': 9500}
    assert division.volumes['half'] == shares.Share(4500, 450 * MIB, 104858)
    a, b = division.drives
    assert division.left(a) == shares.Share(5500, 550 * MIB, 104858)
    assert division.left(b).iops == 500
    assert division.left(b, idle=['alone']).iops == SSD.iops


def test_volumes_that_arrive_together_are_filled_within_what_is_left():
    new = {'root': TIB // 16, 'data': TIB * 3 // 16}
    division = divided(
        group(
            [drive('a'), drive('b')],
            volume('neighbour', a=TIB // 2),
            *(volume(name, a=size) for name, size in new.items()),
            volume('alone', b=GIB),
        )
    )

    rates = division.rates_to_fill([*new, 'alone'])

    assert rates.keys() == new.keys()
    assert 549 * MIB < sum(rates.values()) <= 550 * MIB
    assert rates['data'] == pytest.approx(3 * rates['root'], rel=0.01)


def test_a_mirror_and_a_move_are_charged_on_each_drive():
    one, two = (naming.replica('m', digit * 32) for digit in '12')
    drives = [drive('a'), drive('b', 2 * TIB)]
    for copy in volume('v.m1', b=TIB // 4), volume('v', 'stale', b=TIB // 4):
        volumes = [volume(one, a=TIB // 2), volume(two, b=TIB // 2)]
        volumes += [volume('v', a=TIB // 4), copy]
        division = divided(group(drives, *volumes), moving={'v.m1': 'v'})
        assert iops(division) == {'m': 4500, 'v': 2250}
        assert [division.left(d).iops for d in division.drives] == [3250] * 2


def test_one_extent_on_a_full_drive_does_not_stop_a_volume():
    both = volume('both', a=TIB, b=MIB)
    full = volume('full', b=TIB - MIB)
    drives = [drive('a'), drive('b')]
    assert iops(divided(group(drives, both))) == {'both': 9000}
    assert iops(divided(group(drives, both, full))) == {
        'both': 501,
        'full': 8999,
    }


@pytest.mark.parametrize(
    ('servers', 'root', 'swap'), [(1, 179, 10), (4, 44, 3), (30, 5, 1)]
)
def test_swap_on_a_full_hard_disk(servers, root, swap):
    size = 16 * TIB // servers - GIB
    volumes = [volume(f'root{n}', a=size) for n in range(servers)]
    volumes += [volume(f'swap{n}', a=GIB) for n in range(servers)]
    division = divided(
        group([drive('a', 16 * TIB)], *volumes, speed=HARD_DISK)
    )
    assert (iops(division)['root0'], iops(division)['swap0']) == (root, swap)
    assert division.volumes['swap0'].rate > 256 << 10
    assert division.is_crowded(division.drives[0]) == (swap == 1)


def test_two_directories_of_one_file_system_are_one_drive():
    def directory(name, speed):
        member = drive(name, 3 * GIB, room=2 * GIB, file_system='one')
        file = dataclasses.replace(volume(name), shares=((name, GIB),))
        return group([member], file, speed=speed)

    division = divided(directory('a', SSD), directory('b', model.Speed()))
    assert iops(division) == {'a': 2250, 'b': 2250}
    assert division.drive('a') is division.drive('b')


def test_the_namespaces_of_an_nvme_drive_are_one_drive():
    drives = [
        drive(name, hardware=hardware.Hardware(f'/dev/{name}', serial='S'))
        for name in ('nvme0n1', 'nvme0n2')
    ]
    alone = volume('v', exclusive=True, nvme0n1=GIB)
    assert iops(divided(group(drives, alone))) == {'v': 4750}


def random_drives(rng):
    speed = model.Speed(
        rng.choice([0, 20, 200, 200, 9973, 10**6]),
        rng.choice([MIB, 200 * MIB, 7 * GIB]),
    )
    if speed.iops and rng.random() < 0.3:
        speed = model.Speed(speed.iops)
    drives = []
    names = [f'v{n}' for n in range(rng.choice([1, 3, 12, 60, 400]))]
    for number in range(rng.randint(1, 3)):
        there = rng.sample(names, rng.randint(0, len(names)))
        sizes = {name: MIB << rng.randint(0, 20) for name in there}
        room = sum(sizes.values()) * rng.choice([1, 1, 2, 50]) or TIB
        exclusive = there if len(there) == 1 else ()
        drives.append(
            shares.Drive((str(number),), speed, room, sizes, exclusive)
        )
    return drives


def test_no_drive_is_ever_overbooked_and_promises_hold():
    for seed in range(100):
        drives = random_drives(random.Random(seed))
        division, speed = shares.divide(drives), drives[0].speed
        for each in drives:
            left = division.left(each)
            assert left.iops * 20 >= speed.iops, seed
            assert left.bandwidth * 20 >= speed.bandwidth, seed
        for name, share in division.volumes.items():
            assert bool(share.iops) == bool(speed.iops), seed
            assert share.bandwidth or not speed.bandwidth, seed
            own = [each for each in drives if name in each.volumes]
            part = min(0.9 * each.volumes[name] / each.room for each in own)
            if not any(map(division.is_crowded, own)):
                assert share.iops + 1 >= speed.iops * part, seed
                assert share.bandwidth + 1 >= speed.bandwidth * part, seed
