"""Flavors on shared groups: their specs, their hosts and their fixes."""

import json
import types

import hypothesis
from hypothesis import strategies as st
from nova import objects
from nova.scheduler import utils as scheduler_utils
import pytest

from nova_serials.flavors import corrections
from nova_serials.flavors import flavor_specs
from nova_serials.flavors import offers
from nova_serials.flavors import reports
from nova_serials.flavors import room
from nova_serials.groups.pools.shared import record as records
from nova_serials.health import fleet
from nova_serials.scheduler import filters
from nova_serials.scheduler import weights
from nova_serials.servers import payment
from tests.unit import test_flavors
from tests.unit.surface import command_line
from tests.unit.test_flavors import GIB
from tests.unit.test_flavors import flavor_disks

CEPH = 'resources_CEPH:CUSTOM_DISK_GROUP_CEPH'
HERE, THERE = (f'00000000-0000-0000-0000-00000000000{n}' for n in (1, 2))
LOCAL = flavor_specs.LOCAL


def request(most=3, moving=False, **wish):
    wish = {'root': 10, 'root_in': 'ceph'} | wish
    spec = test_flavors.request_spec(**wish)
    spec.flavor.extra_specs = flavor_disks(**wish).on({'ceph': most}).specs()
    if moving:
        cell = objects.CellMapping(uuid=HERE)
        spec.requested_destination = objects.Destination(cell=cell)
    return spec


def host(name, copies=None, encrypts=False, pools=None, cell=HERE, **local):
    stats = {
        room.key(group): room.dumps(test_flavors.capacity(*free), 'spreadout')
        for group, free in local.items()
    }
    if copies is not None:
        offer = offers.Offer(copies, encrypts, pools or copies)
        stats[offers.key('ceph')] = offer.dumps()
    return types.SimpleNamespace(
        host=name, stats=stats, num_instances=0, cell_uuid=cell
    )


HOSTS = [
    host('none'),
    host('local', ceph=[99, 99]),
    host('cut off', (), pools=(2, 3)),
    host('sound', (2, 3)),
    host('keyed', (2, 3), encrypts=True, fast=[5, 5]),
    host('three is unsafe', (2,), pools=(2, 3)),
    host('other cell', (3,), cell=THERE),
]


@pytest.mark.parametrize(
    ('wish', 'passing'),
    [
        ({}, ['sound', 'keyed', 'other cell']),
        ({'replicas': '2'}, ['sound', 'keyed', 'three is unsafe']),
        ({'replicas': '4'}, []),
        ({'encrypted': 'true'}, ['keyed']),
        ({'replicas': '2', 'ephemeral': 4, 'ephemeral_in': 'fast'}, ['keyed']),
        ({'replicas': '2', 'ephemeral': 6, 'ephemeral_in': 'fast'}, []),
        ({'most': LOCAL}, ['local']),
        # These hosts refuse the build, and say which specs would be right.
        ({'most': 2}, ['sound', 'keyed', 'three is unsafe', 'other cell']),
        ({'moving': True}, ['sound', 'keyed']),
        ({'moving': True, 'most': 1}, ['sound', 'keyed', 'three is unsafe']),
        ({'moving': True, 'most': LOCAL, 'root': 100}, []),
    ],
)
def test_the_filter_passes_those_that_offer_it(wish, passing, monkeypatch):
    monkeypatch.setattr(filters, '_grown', lambda spec: {})
    found = filters.DiskGroupFilter().filter_all(iter(HOSTS), request(**wish))
    assert [each.host for each in found] == passing


@pytest.mark.parametrize(
    'item', ['[2,[3],true,[3]]', '[1,3,true,3]', '7', '{']
)
def test_an_offer_that_cannot_be_read_is_none(item, caplog):
    unread = host('unread')
    unread.stats[offers.key('ceph')] = item
    assert not filters.DiskGroupFilter().host_passes(unread, request())
    assert 'upgrade nova-serials' in caplog.text


def test_only_local_groups_order_the_hosts():
    def score(state, **wish):
        return weights.DiskGroupWeigher()._weigh_object(state, request(**wish))

    mixed = {'ephemeral': 1, 'ephemeral_in': 'fast'}
    small, large = host('a', (3,), fast=[2]), host('b', (3,), fast=[9])
    assert score(small) == score(large)
    assert score(small, **mixed) < score(large, **mixed)


def test_a_mixed_flavor_pays_for_each_group_by_its_kind():
    line = (
        'flavor specs --disk 20 --ephemeral 5 --swap 1 --root-group Ceph '
        '--ephemeral-group fast --shared CEPH=3 -f json'
    )
    code, out, err = command_line.run('nova-serials', *line.split())
    assert (code, err) == (0, '')
    spec = request()
    spec.flavor.extra_specs = json.loads(out)
    asked = scheduler_utils.ResourceRequest.from_request_spec(spec)

    assert asked.get_request_group('_CEPH').resources == {
        'CUSTOM_DISK_GROUP_CEPH': 60
    }
    assert asked.get_request_group(None).resources == {
        'VCPU': 1,
        'MEMORY_MB': 1,
        'CUSTOM_DISK_GROUP_FAST': 5,
        'DISK_GB': 1,
    }
    disks = flavor_specs.parse(json.loads(out), 20, 5, 1)
    assert (disks.copies('ceph'), disks.copies('fast')) == (3, None)


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ('--shared ceph', 'as in ceph=3'),
        ('--shared ceph=6', '1 to 5 copies'),
        ('--shared other=3', "No disk is on the group 'other'"),
        ('--shared ceph=3 --exclusive', 'unset disk_group:exclusive'),
        ('--config-file=/no/such.conf', '/no/such.conf'),
    ],
)
def test_a_mistake_gets_one_line(options, message):
    line = f'flavor specs --disk 1 --root-group ceph {options}'
    code, out, err = command_line.run('nova-serials', *line.split())
    assert (bool(code), out, err.count('\n')) == (True, '', 1)
    assert message in err


def test_two_shared_groups_need_a_group_policy():
    disks = flavor_disks(1, 1, root_in='a', ephemeral_in='b')
    disks = disks.on({'a': 3, 'b': 2})
    specs = disks.specs()
    disks.check(specs | {'group_policy': 'isolate'})
    assert specs.pop('group_policy') == 'none'
    with pytest.raises(flavor_specs.InvalidFlavor, match='group_policy=none'):
        disks.check(specs)


GROUPS = {'ceph': {2, 3}, 'fast': {LOCAL}, 'both': {LOCAL, 3}, 'sick': set()}


@pytest.mark.parametrize(
    ('wish', 'most', 'to_set'),
    [
        ({}, 3, {}),
        ({}, 2, {CEPH: '30'}),
        ({}, LOCAL, {CEPH: '30'}),
        ({'replicas': '2'}, 3, {}),
        ({'replicas': '1'}, 3, {CEPH: '20', 'disk_group:replicas': '2'}),
        ({'replicas': '5'}, 3, {CEPH: '30', 'disk_group:replicas': '3'}),
        ({'root_in': 'fast'}, 3, {'resources:CUSTOM_DISK_GROUP_FAST': '10'}),
        *(({'root_in': g}, n, {}) for g in ('both', 'sick') for n in (0, 3)),
    ],
)
def test_the_check_knows_each_groups_kind_and_copies(wish, most, to_set):
    wish = {'root_in': 'ceph'} | wish
    specs = flavor_disks(10, **wish).on({wish['root_in']: most}).specs()
    found = corrections.correct(specs, (10, 0, 0), GROUPS)
    assert (found.to_set, bool(found.problems)) == (to_set, bool(to_set))


NAMES = st.sampled_from([*GROUPS, 'cehp', 'gone'])
AMOUNTS = st.sampled_from(['', '0', '10', '25', '30', '-1', 'x', '²'])


@test_flavors.quick
@hypothesis.given(
    st.tuples(st.sampled_from([0, 10]), st.integers(0, 1), st.just(0)),
    st.fixed_dictionaries(
        {},
        optional={
            'disk_group:root': NAMES,
            'disk_group:ephemeral': NAMES,
            'disk_group:replicas': st.sampled_from('01235'),
            'disk_group:exclusive': st.just('true'),
            'disk_group:encrypted': st.just('true'),
            CEPH: AMOUNTS,
            'resources:CUSTOM_DISK_GROUP_CEPH': AMOUNTS,
            flavor_specs.charge('fast', shared=True): AMOUNTS,
            flavor_specs.charge('both', shared=True): AMOUNTS,
        },
    ),
)
def test_a_fix_leaves_nothing_to_fix(sizes, specs):
    found = corrections.correct(specs, sizes, GROUPS)
    assert bool(found.problems) == bool(found.to_set or found.to_unset)
    fixed = {k: v for k, v in specs.items() if k not in found.to_unset}
    again = corrections.correct(fixed | found.to_set, sizes, GROUPS)
    assert again == corrections.Correction([], {}, [])


@pytest.mark.parametrize(
    ('flavor_gb', 'unpaid_gb'), [(1, 12), (3, 6), (5, 0), (9, 0)]
)
def test_a_servers_disks_share_what_its_flavor_pays(flavor_gb, unpaid_gb):
    image = records.Image('pool', 'image', 3)
    entries = [
        records.Entry(f'v{gb}', 'Ceph', gb * GIB, image, 3 * GIB, 'host')
        for gb in (2, 3)
    ]
    asked = flavor_disks(1, flavor_gb, ephemeral_in='ceph').on({'ceph': 3})

    right = payment.corrected(entries, asked)

    assert -(-sum(entry.unpaid for entry in right) // GIB) == unpaid_gb
    assert payment.corrected(right, asked) == right


def test_the_fleet_has_one_row_and_the_hosts_that_differ():
    def group(name, time, state='ok', total=90, copies=(3,)):
        health = reports.Health(time, 'ceph', 'RBD', state, True, total, time)
        stats = reports.items([health._replace(largest=time)])
        stats[offers.key('ceph')] = offers.Offer(copies, True, copies).dumps()
        return fleet.Host(
            'cell1', name, 'up', stats, None, reports.read(stats)
        )

    found = fleet.Fleet(
        [
            group('a', 1),
            group('b', 2),
            group('cut off', 3, 'unavailable', copies=()),
            group('smaller', 0, total=50),
        ],
        [],
        [],
    )

    rows = found.rows()
    assert [
        (row.host, row.report.health.state, row.report.health.free)
        for row in rows
    ] == [
        ('*', 'ok', 2),
        ('cut off', 'unavailable', None),
        ('smaller', 'ok', None),
    ]
    for size, hosts in (2, ['*']), (3, []):
        need = room.Need([room.request(size, False, None)])
        assert [row.host for row in rows if row.takes(need)] == hosts
    assert found.copies() == {'ceph': {3}}
