"""The filter and the weigher beside two of Nova's own.

Every host has a group of four drives with free extents of its own, so no two
hosts share an answer. A sample is the CPU time of filtering all hosts and
weighing all hosts through Nova's handlers. "Cold" empties our cache first, as
if every host had changed since the last request.
"""

import random
import time

from nova import objects
import nova.conf
from nova.scheduler import filters as nova_filters
from nova.scheduler import host_manager
from nova.scheduler import weights as nova_weights
from nova.scheduler.filters import num_instances_filter
from nova.scheduler.weights import ram

from nova_serials.flavors import allocator
from nova_serials.flavors import flavor_specs
from nova_serials.flavors import room
from nova_serials.scheduler import filters
from nova_serials.scheduler import weights

GIB = 1 << 30
BOTH = {'disk_group:root': 'fast', 'disk_group:ephemeral': 'fast'}
FLAVORS = {
    'plain': BOTH,
    'exclusive': BOTH | {flavor_specs.EXCLUSIVE: 'true'},
    'mirrored': BOTH | {flavor_specs.REPLICAS: '2'},
}


def make_host(number, rng):
    drives = []
    for drive in range(4):
        empty = rng.random() < 0.4
        free = [2000] if empty else rng.sample(range(1, 400), 3)
        drives.append(
            allocator.DriveSpace(
                str(drive), tuple(gib * GIB for gib in free), empty, 100
            )
        )
    capacity = allocator.Capacity(8000 * GIB, False, tuple(drives))
    host = host_manager.HostState(f'host{number}', 'node', 'cell')
    host.free_ram_mb = rng.randrange(1 << 18)
    # Nova charges the grouped disks to the default storage.
    host.free_disk_mb = (400 - 8000) * 1024 + capacity.free // allocator.MIB
    host.stats = {room.key('fast'): room.dumps(capacity, 'spreadout')}
    return host


def make_spec(extra_specs):
    flavor = objects.Flavor(
        root_gb=40, ephemeral_gb=300, swap=0, extra_specs=extra_specs
    )
    return objects.RequestSpec(
        instance_uuid='6f1c1f0e-3a52-4c0b-9d6e-0123456789ab',
        flavor=flavor,
        is_bfv=False,
        scheduler_hints={},
    )


def sample(host_filter, weigher, hosts, spec):
    filtering = nova_filters.HostFilterHandler()
    weighing = nova_weights.HostWeightHandler()
    start = time.thread_time()
    passed = filtering.get_filtered_objects([host_filter], hosts, spec)
    weighing.get_weighed_objects([weigher], hosts, spec)
    assert passed
    return time.thread_time() - start


def compare(case, hosts, spec, rounds):
    stock = (num_instances_filter.NumInstancesFilter(), ram.RAMWeigher())
    ours = (filters.DiskGroupFilter(), weights.DiskGroupWeigher())
    for _ in range(rounds):
        room._fits.cache_clear()
        case.add(
            stock=sample(*stock, hosts, spec),
            cold=sample(*ours, hosts, spec),
            warm=sample(*ours, hosts, spec),
        )
    case.compare('cold', 'stock')
    case.compare('warm', 'stock')


def measure(bench):
    objects.register_all()
    nova.conf.CONF([], default_config_files=[], default_config_dirs=[])
    rng = random.Random(0)
    for count in bench.size((1000, 10_000), (100,)):
        hosts = [make_host(number, rng) for number in range(count)]
        for name, extra_specs in FLAVORS.items():
            case = bench.case(name, count, 'hosts')
            compare(case, hosts, make_spec(extra_specs), bench.rounds(7))
