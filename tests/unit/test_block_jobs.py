"""How a block copy is made to gain on its guest."""

import pytest

from nova_serials.host.qemu import pacing
from nova_serials.host.qemu import write_limits

MIB = 1 << 20
SIZE = 4096 * MIB


def paces(target, writes, spread=1, rate=None, left_to_host=SIZE):
    """Yield each second's pace, until the copy is in step.

    :param spread: how many bytes one written byte makes dirty.
    """
    pace = pacing.Pace(copy=rate)
    then = pacing.Sample(0, 1, SIZE, 0, ready=False)
    while not pace.is_little(then):
        assert then.at < 100_000, 'The copy does not end'
        written = min(writes(then.at), pace.guest or SIZE)
        copied = min(target, pace.copy or target, left_to_host + pace.extra)
        left = min(max(then.left + written * spread - copied, 0), SIZE)
        now = pacing.Sample(
            *(then.at + 1, then.copied + copied, left),
            *(then.written + written, then.ready or not left),
        )
        pace, then = pacing.step(pace, then, now, rate), now
        yield pace


@pytest.mark.parametrize('spread', [1, 16, 128])
@pytest.mark.parametrize('rate', [None, 8 * MIB])
def test_a_copy_ends_under_a_flood(spread, rate):
    steps = list(paces(16 * MIB, lambda _: 1000 * MIB, spread, rate))
    assert len(steps) < 4 * SIZE / (16 * MIB)


@pytest.mark.parametrize('rate', [None, MIB])
@pytest.mark.parametrize('spread', [1, 256, 2048])
def test_a_copy_ends_on_a_full_hard_disk(spread, rate):
    steps = list(paces(200 * MIB, lambda _: 6 * MIB, spread, rate, 3 * MIB))

    assert len(steps) < 4 * SIZE / (rate or 3 * MIB)
    # Only a guest's last few writes come on top of the host's share.
    assert all(p.guest == pacing.FLOOR for p in steps if p.extra)
    assert any(p.extra for p in steps) == (spread > 1)


def test_a_guest_that_the_copy_outruns_is_not_slowed():
    assert not any(p.guest for p in paces(100 * MIB, lambda _: 60 * MIB))


def test_a_low_rate_slows_no_guest():
    steps = list(paces(500 * MIB, lambda _: 20 * MIB, rate=MIB))
    assert not any(p.guest for p in steps)
    assert len(steps) > 100


def test_a_burst_is_soon_forgotten():
    steps = list(paces(16 * MIB, lambda at: 100 * MIB * (at < 10)))
    assert steps[5].guest
    assert not any(p.guest for p in steps[20:])


def test_a_guest_is_not_slowed_for_a_hung_target():
    slowed = pacing.Pace(guest=MIB, achieved=MIB)
    then = pacing.Sample(0, MIB, MIB // 4, 0, ready=True)
    soon, later = (pacing.Sample(t, MIB, MIB // 4, t, True) for t in (2, 6))

    assert pacing.step(slowed, then, soon, None) is None
    pace = pacing.step(slowed, then, later, None)
    assert not pace.guest and not pace.is_little(later)


@pytest.mark.parametrize('key', ['total_bytes_sec', 'write_bytes_sec'])
@pytest.mark.parametrize('rate', [write_limits.HELD, MIB, write_limits.LIFTED])
def test_no_limit_of_the_flavor_is_raised(key, rate):
    own = {key: 8 * MIB, f'{key}_max': 32 * MIB, 'read_iops_sec': 100}

    limits = write_limits.lowered(own, rate)

    for suffix in '', '_max':
        ways = (f'{w}_bytes_sec{suffix}' for w in ('total', 'read', 'write'))
        assert sum(limits.get(way, 0) for way in ways) <= own[key + suffix]
    assert limits['read_iops_sec'] == 100
    assert 0 < (limits[key] or limits['write_bytes_sec']) <= rate + 1
    assert write_limits.is_lowered(limits) == (limits != own)


@pytest.mark.parametrize('rate', [write_limits.HELD, pacing.FLOOR, 7 * MIB])
def test_a_slowed_guest_can_still_read(rate):
    limits = write_limits.lowered({'total_bytes_sec': 8 * MIB}, rate)

    # QEMU refuses a joint limit beside one for reads.
    total, reads = limits['total_bytes_sec'], limits.get('read_bytes_sec', 0)
    assert not (total and reads)
    assert total + reads >= 4 * MIB
