"""A share and a flavor's quota, as QEMU's limits."""

import random

from lxml import etree
import pytest

from nova_serials.groups.shares import Share
from nova_serials.host.qemu import write_limits
from nova_serials.servers.access import io_limits

MIB = 1 << 20
SHARE = Share(1000, 64 * MIB, 65536)
SERVER = '11111111-2222-4333-8444-555555555555'


def domain(more='', **limits):
    tune = ''.join(f'<{key}>{n}</{key}>' for key, n in limits.items())
    return f"""<domain><uuid>{SERVER}</uuid><devices>
      <disk><source dev="/links/{SERVER}/disk"/><target dev="vda"/>
        {tune and f'<iotune>{tune}</iotune>'}{more}</disk>
      <disk><source dev="/dev/sdx"/><target dev="vdb"/></disk>
    </devices></domain>"""


def root_of(xml):
    return io_limits.disks_of(etree.fromstring(xml))['disk']


def limits_in(xml):
    return io_limits.present(root_of(xml))


@pytest.mark.parametrize(
    ('own', 'expected'),
    [
        ({}, {'total': 1000}),
        ({'total': 5000}, {'total': 1000}),
        ({'total': 100}, {'total': 100}),
        ({'read': 1000, 'write': 2000}, {'total': 1000}),
        ({'read': 100, 'write': 200}, {'read': 100, 'write': 200}),
        ({'write': 100}, {'read': 900, 'write': 100}),
        ({'read': 900, 'write': 800}, {'read': 500, 'write': 500}),
    ],
)
def test_the_lower_of_quota_and_share_wins(own, expected):
    own = {f'{way}_iops_sec': count for way, count in own.items()}
    assert io_limits.merged(own, SHARE) == {
        'total_bytes_sec': 64 * MIB,
        'size_iops_sec': 65536 * 1000 // sum(expected.values()),
        **{f'{way}_iops_sec': count for way, count in expected.items()},
    }


def test_no_merge_passes_a_limit_or_is_refused_by_qemu():
    rng = random.Random(1)
    for _ in range(2000):
        ways = rng.choice([['total'], ['read'], ['write'], ['read', 'write']])
        own = {way: rng.randint(1, 12) for way in ways}
        share = Share(rng.randint(1, 12), 0, 4096)
        limits = io_limits.merged(
            {f'{way}_iops_sec': count for way, count in own.items()}, share
        )
        size = limits.pop('size_iops_sec')
        got = {key.split('_')[0]: count for key, count in limits.items()}
        assert got.keys() in ({'total'}, {'read', 'write'})
        assert min(got.values()) > 0
        assert sum(got.values()) <= share.iops
        assert sum(got.values()) * size <= share.rate
        assert all(got.get(w, got.get('total')) <= own[w] for w in own)


def test_a_share_is_not_taken_for_a_block_jobs_limit():
    for rate in 1, MIB + 1:
        assert not write_limits.is_lowered(
            io_limits.merged({}, Share(0, rate))
        )


def test_the_quota_outlasts_any_share():
    xml = domain(write_iops_sec=700)
    assert io_limits.with_shares(xml, {'disk': None}) is xml
    for share, writes in (Share(10, 0, 512), None), (SHARE, 500), (None, 700):
        xml = io_limits.with_shares(xml, {'disk': share})
        assert limits_in(xml).get('write_iops_sec') == writes
    assert limits_in(xml).keys() == {'write_iops_sec', 'group_name'}


def test_a_share_comes_off_without_a_trace():
    xml = io_limits.with_shares(domain(), {'disk': SHARE})
    assert xml.count('<iotune>') == 1
    assert io_limits.with_shares(xml, {'disk': SHARE}) is xml
    assert 'iotune' not in io_limits.with_shares(xml, {'disk': None})


def test_a_block_job_keeps_the_rate_that_it_holds_a_guest_to():
    new = limits_in(io_limits.with_shares(domain(), {'disk': SHARE}))

    def possible(limits, **live):
        disk = root_of(domain('<mirror/>', **new | live))
        return io_limits.for_running(disk, limits)

    held = possible(new, total_bytes_sec=1, total_iops_sec=2000)
    assert held['total_iops_sec'] == 1000
    assert not any('bytes' in key for key in held)
    above = possible(new, total_bytes_sec=128 * MIB + 1)
    assert above['total_bytes_sec'] == 64 * MIB
    assert possible({}) == {}
