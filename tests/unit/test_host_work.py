"""What the host's jobs may take of a drive, and the keys of a bench."""

import dataclasses
import random
import types

import pytest

from nova_serials.groups import extents
from nova_serials.groups import model
from nova_serials.groups import naming
from nova_serials.groups import shares
from nova_serials.groups import spec
from nova_serials.groups.pools import benching
from nova_serials.groups.pools import host_work
from nova_serials.host import retry
from nova_serials.host import throttle
from nova_serials.host.devices import measuring
from nova_serials.servers import admission
from nova_serials.virt.grouped.live import copy_rates
from nova_serials.volumes import overview

MIB, GIB = 1 << 20, 1 << 30
DISK = model.Speed(200, 200 * MIB)
ENCRYPTED = 'nova-11111111-2222-4333-8444-555555555555-0123abcd-luks-disk'


def group(speed, *volumes):
    """Each volume is a name, a drive and its GiB, of the drive's 1,000."""
    drives = tuple(model.Drive(d, f'/dev/{d}', 1000 * GIB) for d in 'ab')
    made = tuple(
        model.Volume(
            n, 'g', gib * GIB, None, (), (model.Part(d, 0, gib * GIB),)
        )
        for n, d, gib in volumes
    )
    return model.Group('g', 'RAW', False, drives, made, speed=speed)


def limit(found, *places, idle=(), jobs=1, moving=None):
    uses = host_work.uses([found], moving or {}, places, idle)
    return host_work.limit_of([(use, jobs) for use in uses])


def test_a_full_drive_leaves_enough_to_make_progress():
    found = limit(group(DISK, ('x', 'a', 1000)), 'a')

    assert 10 * MIB <= found.rate <= 20 * MIB
    assert found.request == MIB


def test_there_is_no_limit_without_keys_or_with_nobody_in_the_way():
    assert limit(group(model.Speed(), ('x', 'a', 500)), 'a') is None
    assert limit(group(DISK, ('x', 'a', 500)), 'b') is None
    assert limit(group(DISK, ('x', 'a', 500)), 'x', idle=['x']) is None


def test_only_an_idle_disk_lends_its_share():
    found = group(DISK, ('x', 'a', 500), ('y', 'a', 500))

    lent = limit(found, 'x', idle=['x']).rate - limit(found, 'x').rate

    assert lent == 90 * MIB


def test_a_mirror_and_a_move_go_by_their_fuller_drive():
    first, second = (naming.replica('m', digit * 32) for digit in '01')
    found = group(DISK, (first, 'a', 10), (second, 'b', 10), ('y', 'b', 900))
    assert limit(found, 'm') == limit(found, 'b') != limit(found, 'a')

    found = group(DISK, ('x', 'a', 500), ('y', 'a', 500), ('copy', 'b', 500))
    moving = limit(found, 'x', 'copy', idle=['copy'], moving={'copy': 'x'})
    assert moving == limit(found, 'a')


@pytest.mark.parametrize(
    ('clean', 'name', 'replicas', 'gib'),
    [
        (0, 'new', None, 100),
        (40, 'new', None, 60),
        (500, 'new', None, 0),
        (40, 'new', 2, 60),
        (0, ENCRYPTED, None, 0),
    ],
)
def test_the_wait_for_zeros_beside_guests(clean, name, replicas, gib):
    found = group(DISK, ('x', 'a', 500), ('y', 'b', 500))
    drives = tuple(
        dataclasses.replace(
            d,
            free=(extents.Extent(d.id, 500 * GIB, 500 * GIB),),
            clean=(extents.Extent(d.id, 500 * GIB, clean * GIB),)[:clean],
        )
        for d in found.drives
    )
    host = overview.Overview((dataclasses.replace(found, drives=drives),))
    disk = spec.VolumeSpec(name, 'g', 100 * GIB, replicas=replicas)

    seconds = admission.wait_for_zeros(host, [disk])

    assert seconds == pytest.approx(gib * GIB / (110 * MIB), rel=0.01)


@pytest.mark.parametrize('writes', [0, 2 * MIB])
def test_a_live_migration_in_rare_bursts_gains_on_its_guest(
    writes, monkeypatch
):
    allowed = types.SimpleNamespace(rate=MIB)
    disk = copy_rates._Disk(allowed)
    now, credit, done, left, speeds = 0, 0, 0, 4 * GIB, [0]
    monkeypatch.setattr(
        copy_rates, 'time', types.SimpleNamespace(monotonic=lambda: now)
    )
    while left > 0:
        assert now < 5000, 'The copy does not end'
        job = {'offset': done, 'len': done + left, 'speed': speeds[-1]}
        speeds.append(disk.speed(job | {'ready': False}))
        # QEMU sends 16 MiB, and then rests until its limit has allowed them.
        now, credit = now + 0.25, credit + speeds[-1] // 4
        burst = 16 * MIB * (credit > 0)
        credit, done = credit - burst, done + burst
        left += writes // 4 - burst
        # Other jobs come and go.
        allowed.rate = MIB - 1024 * (now // 20 % 2 == 1)

    assert max(speeds) <= 2 * (MIB + writes) if writes else max(speeds) == MIB


def test_jobs_and_guests_together_never_overbook_a_drive():
    chance = random.Random(25)
    for _ in range(300):
        iops = chance.choice([0, 20, 150, 9000, 10**6])
        speed = model.Speed(
            iops, chance.choice([0] * bool(iops) + [MIB, 3 * GIB])
        )
        count, jobs = chance.randint(1, 30), chance.randint(1, 9)
        sizes = (chance.randint(1, 1000 // count) for _ in range(count))
        found = group(speed, *((f'v{n}', 'a', s) for n, s in enumerate(sizes)))
        division = shares.divide(shares.drives_of([found], {}))
        left = division.left(division.drive('a'))

        each = limit(found, 'a', jobs=jobs)

        for size in 512, each.request:
            a_second = jobs / each.seconds(size) * 0.999
            assert a_second * size <= left.bandwidth or not speed.bandwidth
            if iops:
                assert a_second * max(size / left.request_size, 1) <= left.iops


def test_a_throttle_spaces_small_requests_and_follows_its_limit(monkeypatch):
    clock = types.SimpleNamespace(now=100.0)
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, 'now', clock.now + seconds)
    monkeypatch.setattr(throttle, 'time', clock)
    limits = [throttle.Limit(1000, 100, least_seconds=0.05)]
    allowed = throttle.Throttle(lambda: limits[0])

    sizes = [piece.stop - piece.start for piece in allowed.pieces(1010)]
    assert sizes == [100] * 10 + [10]
    for _ in range(20):
        allowed.take(1)
    assert 1.9 < clock.now - 100 <= 2

    limits[0] = None
    clock.now += 2
    assert retry.until(lambda: allowed.limit is None, 30)
    assert allowed.take(GIB) == GIB


def test_the_keys_are_safe_on_the_slowest_drive():
    def result(iops, mib, spins=False):
        figures = measuring.Figures(iops * 3, iops, mib * MIB, GIB, 0.001, GIB)
        return benching.Result('/dev/x', figures, spins)

    left_out = benching.Result('/dev/y', reason='It is full')
    both = [result(123_456, 500), result(400_000, 333), left_out]
    assert benching.keys(both) == model.Speed(49_000, 130 * MIB)
    spinning = [result(400, 200, True)]
    assert benching.keys(spinning) == model.Speed(100, 50 * MIB)
    assert benching.keys([result(3, 1)]) == model.Speed(20, MIB)
