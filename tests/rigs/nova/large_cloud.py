"""Nova's API, scheduler and placement, over hosts too large to be real.

The hosts run Nova's fake driver. Each has a RAW group, ``fast``, and reports
only its room, with no help from the code under test.
"""

import json
import uuid

import fixtures
from nova.virt import fake

from nova_serials.flavors import flavor_specs
from tests.rigs import manual_settings
from tests.rigs.nova import fake_cloud
from tests.rigs.nova import fake_server

FAST = 'CUSTOM_DISK_GROUP_FAST'
TB = 1024


class _Driver(fake.FakeDriver):
    vcpus = 64
    memory_mb = 512 * 1024
    local_gb = 400
    strategy = None
    drives = ()

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._taken = {}

    def spawn(self, context, instance, *args, **kwargs):
        super().spawn(context, instance, *args, **kwargs)
        specs = instance.flavor.extra_specs
        self._taken[instance.uuid] = int(specs.get(f'resources:{FAST}', 0))

    def get_available_resource(self, nodename):
        taken = sum(self._taken.get(each, 0) for each in self.instances)
        free, drives = [], []
        for size in self.drives:
            used = min(size, taken)
            taken -= used
            free.append((size - used) * 1024)
            drives.append([[free[-1]], int(not used), 100])
        capacity = json.dumps([1, sum(self.drives) * 1024, 0, drives])
        text = f'1;{self.strategy};{sum(free)};{max(free, default=0)}'
        return super().get_available_resource(nodename) | {
            'disk_available_least': self.local_gb,
            'stats': {'disk_group:fast': f'{text};{capacity}'},
        }

    def update_provider_tree(self, provider_tree, nodename, allocations=None):
        super().update_provider_tree(provider_tree, nodename, allocations)
        if self.drives:
            inventory = provider_tree.data(nodename).inventory
            inventory[FAST] = {'total': sum(self.drives)}
            provider_tree.update_inventory(nodename, inventory)


class LargeCloud(fake_cloud.FakeCloud):
    def setUp(self):
        super().setUp()
        self.useFixture(
            fixtures.MonkeyPatch('nova.virt.fake.SmallFakeDriver', _Driver)
        )
        self.flags(compute_driver='fake.SmallFakeDriver')

    def _setup_scheduler_service(self):
        manual_settings.apply(self, 'install', 'filter_scheduler')
        # Nova's tests turn this weigher off.
        fake_cloud.CONF.clear_override(
            'build_failure_weight_multiplier', 'filter_scheduler'
        )
        return self.start_service('scheduler')

    def add_host(self, name, strategy, drives):
        """Start a host whose group has drives of so many gigabytes."""
        self.computes[name] = self.start_service('compute', host=name)
        self.computes[name].driver.drives = drives
        self.computes[name].driver.strategy = strategy
        self.report(name)

    def report(self, name):
        self.computes[name].manager.update_available_resource(self.context)

    def grouped_flavor(self, gigabytes, **more):
        """Make a flavor whose ephemeral disk is on the group."""
        asked = {
            flavor_specs.PREFIX + key: value
            for key, value in (more | {'ephemeral': 'fast'}).items()
        }
        specs = flavor_specs.parse(asked, 20, gigabytes, 0).specs()
        return self.flavor(20, gigabytes, 0, extra_spec=specs)

    def boot(self, flavor, count=1, hints=None, **request):
        """Create servers in one request, and return them."""
        name = str(uuid.uuid4())
        server = {
            'name': name,
            'imageRef': self.image(),
            'flavorRef': flavor,
            'networks': 'none',
            'min_count': count,
        }
        self.api.post_server(
            {'server': server | request, 'os:scheduler_hints': hints or {}}
        )
        listed = self.api.get_servers(False, {'name': name})
        servers = [fake_server.Server(self, each['id']) for each in listed]
        for each in servers:
            each.settle('ACTIVE')
        for host in {each.host for each in servers}:
            self.report(host)
        return servers
