"""The order of many hosts, under all the weighers that the manual enables."""

import json
import random
import uuid

from nova import objects
import nova.conf
from nova.scheduler import host_manager
from nova.scheduler import weights
from oslo_config import fixture as config_fixture
import pytest

from nova_serials import conf
from tests.rigs import manual_settings

CONF = nova.conf.CONF
conf.register_opts(CONF)
objects.register_all()

TB = 1024
HERE, ELSEWHERE = (str(uuid.UUID(int=number)) for number in (1, 2))
GROUPED = {'disk_group:ephemeral': 'fast'}
strategies = pytest.mark.parametrize('strategy', ['binpack', 'spreadout'])


@pytest.fixture(autouse=True)
def flags():
    with config_fixture.Config(CONF) as fixture:
        settings = manual_settings.read('install', 'filter_scheduler')
        fixture.config(**settings, group='filter_scheduler')
        yield fixture.config


def make_host(name, strategy, drives):
    """Make a host that has so many gigabytes free on each drive."""
    host = host_manager.HostState(name, name, HERE)
    free = [gigabytes * 1024 for gigabytes in drives]
    capacity = json.dumps([1, sum(free), 0, [[[f], 1, 100] for f in free]])
    host.stats = {
        'disk_group:fast': f'1;{strategy};{sum(free)};{max(free)};{capacity}'
    }
    host.free = sum(drives)
    host.vcpus_total, host.cpu_allocation_ratio = 64, 4.0
    return host


def fleet(strategy, count=300, all_overcharged=False):
    """Make hosts of all sizes and loads, the strategy's favourite first."""
    rng = random.Random(count)
    hosts = []
    for hundreds in rng.sample(range(10, 2000), count):
        host = make_host(f'host{hundreds}', strategy, [hundreds * 100])
        host.vcpus_used = rng.randrange(250)
        host.num_io_ops = rng.randrange(4)
        host.hypervisor_version = rng.choice([7002000, 10000000])
        host.free_ram_mb = rng.randrange(-256, 512) * 1024
        # Nova charges the grouped disks to 400 GB of default storage.
        charged = rng.choice([500 * all_overcharged, rng.randrange(150 * TB)])
        host.free_disk_mb = (400 - charged) * 1024
        hosts.append(host)
    return sorted(hosts, key=lambda h: h.free, reverse=strategy != 'binpack')


def request(extra_specs=GROUPED, **fields):
    flavor = objects.Flavor(
        vcpus=4,
        memory_mb=8192,
        root_gb=20,
        ephemeral_gb=100,
        swap=0,
        extra_specs=extra_specs,
    )
    unset = ('image', 'instance_group', 'numa_topology', 'pci_requests')
    return objects.RequestSpec(flavor=flavor, **dict.fromkeys(unset) | fields)


def weigh(hosts, spec, classes=None):
    handler = weights.HostWeightHandler()
    found = handler.get_matching_classes(
        classes or CONF.filter_scheduler.weight_classes
    )
    mixed = random.Random(0).sample(hosts, len(hosts))
    weighed = handler.get_weighed_objects([c() for c in found], mixed, spec)
    return [(each.obj, each.weight) for each in weighed]


def order(hosts, spec=None):
    return [host for host, _ in weigh(hosts, spec or request())]


def by_nova_alone(hosts, spec):
    return weigh(hosts, spec, ['nova.scheduler.weights.all_weighers'])


def override(hosts, multiplier):
    metadata = {'disk_group_weight_multiplier': str(multiplier)}
    for host in hosts:
        host.aggregates = [objects.Aggregate(metadata=metadata)]


def soft(policy, hosts):
    """Make a request whose server group has a member on each of the hosts."""
    members = [str(uuid.UUID(int=number)) for number in range(len(hosts))]
    for member, host in zip(members, hosts, strict=True):
        host.instances = {member: None}
    group = objects.InstanceGroup(policy=f'soft-{policy}', members=members)
    return request(instance_group=group)


@strategies
@pytest.mark.parametrize('count', [2, 3, 300])
@pytest.mark.parametrize('all_overcharged', [False, True])
def test_every_host_is_in_the_strategys_order(
    strategy, count, all_overcharged
):
    # Alternates and host_subset_size take the hosts after the first.
    hosts = fleet(strategy, count, all_overcharged)
    assert order(hosts) == hosts


@strategies
def test_our_place_in_weight_classes_does_not_matter(strategy, flags):
    classes = CONF.filter_scheduler.weight_classes[::-1]
    flags(weight_classes=classes, group='filter_scheduler')
    hosts = fleet(strategy, 30)
    assert order(hosts) == hosts


@strategies
@pytest.mark.parametrize('multiplier', [1, -1])
def test_a_host_on_which_the_server_would_wait_comes_last(
    strategy, multiplier
):
    hosts = fleet(strategy, 5)[::multiplier]
    override(hosts, multiplier)
    # The disk of 100 GB fits in the second host's zeroed space.
    for host, zeroed in zip(hosts, (99, 100), strict=False):
        ready = make_host('', strategy, [zeroed]).stats['disk_group:fast']
        host.stats['disk_group_ready:fast'] = ready
    assert order(hosts) == [*hosts[1:], hosts[0]]


@strategies
def test_nova_chooses_between_hosts_with_equal_room(strategy):
    hosts = [make_host(name, strategy, [200 * TB]) for name in 'abc']
    for host, gigabytes in zip(hosts, (300, 200, 100), strict=True):
        host.free_ram_mb = gigabytes * 1024
    assert order(hosts) == hosts


@pytest.mark.parametrize(
    ('strategy', 'drives', 'specs', 'expected'),
    [
        ('binpack', ([200 * TB], [200 * TB + 50]), {}, 'aaaa'),
        ('spreadout', ([200 * TB], [200 * TB + 250]), {}, 'bbbaba'),
        (
            'spreadout',
            ([4 * TB] * 4, [4 * TB] * 3 + [TB]),
            {'disk_group:exclusive': 'true'},
            'abbab',
        ),
    ],
)
def test_a_request_for_many_counts_its_earlier_servers(
    strategy, drives, specs, expected
):
    hosts = [make_host(n, strategy, drives[i]) for i, n in enumerate('ab')]
    spec = request(GROUPED | specs)
    chosen = ''
    for _ in expected:
        best = order(hosts, spec)[0]
        best.consume_from_request(spec)
        chosen += best.host
    assert chosen == expected


@strategies
@pytest.mark.parametrize('specs', [{}, {'disk_group:root': 'no good'}])
def test_a_flavor_with_no_group_gets_novas_own_weights(strategy, specs):
    hosts = fleet(strategy, 30)
    assert weigh(hosts, request(specs)) == by_nova_alone(hosts, request(specs))


@strategies
@pytest.mark.parametrize('in_aggregate', [False, True])
def test_zero_turns_it_off_and_a_negative_reverses_it(
    strategy, in_aggregate, flags
):
    hosts = fleet(strategy, 30)

    def multiply_by(value):
        if in_aggregate:
            override(hosts, value)
        else:
            flags(weight_multiplier=value, group='grouped_disks')

    multiply_by(0)
    assert weigh(hosts, request()) == by_nova_alone(hosts, request())
    multiply_by(-1)
    assert order(hosts) == hosts[::-1]


@strategies
def test_an_aggregate_with_a_higher_multiplier_is_preferred(strategy):
    first, second, third, last = hosts = fleet(strategy, 4)
    override([first], -1)
    override([second], 0)
    override([last], 5)
    assert order(hosts) == [last, third, second, first]


def test_a_multiplier_still_sets_the_balance_with_another_weigher(flags):
    full, empty = (make_host('h', 'binpack', [n * TB]) for n in (1, 2))
    empty.free_ram_mb = 1024
    for ours, rams, winner in (
        (1, 1, full),
        (0.01, 1, empty),
        (1, 20, empty),
        (3, 20, full),
    ):
        flags(weight_multiplier=ours, group='grouped_disks')
        flags(ram_weight_multiplier=rams, group='filter_scheduler')
        assert order([full, empty])[0] is winner


@strategies
@pytest.mark.parametrize('multiplier', [1, 1e6, -1])
def test_failed_builds_cells_and_soft_policies_come_first(
    strategy, multiplier, flags
):
    flags(weight_multiplier=multiplier, group='grouped_disks')
    hosts = fleet(strategy)[:: -1 if multiplier < 0 else 1]
    best, rest = hosts[:200], hosts[200:]

    assert order(hosts, soft('anti-affinity', best)) == rest + best
    for host in best:
        host.instances = {}
    assert order(hosts, soft('affinity', rest)) == rest + best

    for host in best:
        host.cell_uuid = ELSEWHERE
    home = objects.Destination(
        cell=objects.CellMapping(uuid=HERE), allow_cross_cell_move=True
    )
    assert order(hosts, request(requested_destination=home)) == rest + best

    for host in best:
        host.failed_builds = 1
    assert order(hosts) == rest + best


def test_an_aggregate_does_not_overrule_a_soft_policy():
    favoured, other = hosts = [make_host(n, 'binpack', [TB]) for n in 'ab']
    override([favoured], 5)
    assert order(hosts, soft('anti-affinity', [favoured]))[0] is other


def test_a_soft_policy_that_the_operator_turned_off_stays_off(flags):
    flags(soft_anti_affinity_weight_multiplier=0, group='filter_scheduler')
    hosts = fleet('binpack', 3)
    assert order(hosts, soft('anti-affinity', hosts[:1])) == hosts


def test_a_host_whose_report_cannot_be_read_comes_last():
    hosts = fleet('spreadout', 4)
    hosts[0].stats['disk_group:fast'] = '2;newer'
    del hosts[1].stats
    assert order(hosts)[:2] == hosts[2:]
