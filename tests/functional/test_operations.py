"""The contract through each operation of tests/operations.csv.

The database returns mappings in reverse throughout.
"""

import ddt
from nova.policies import servers as server_policies
import pytest

from tests import operations
from tests.functional import bdm_order
from tests.functional import contract
from tests.rigs.nova import fake_cloud
from tests.rigs.nova import fake_server
from tests.rigs.nova.fake_server import Server

ALL = set(contract.TAGS)
GROWN = {'root': 2, 'ephemeral': 4, 'swap': 128}


def _attach_and_detach(server):
    server.detach(server.attach(tag='volume'))


def _swap_volume(server):
    server.attach(server.cloud.cinder.SWAP_OLD_VOL)
    server.swap_volume(server.cloud.cinder.SWAP_NEW_VOL)
    volumes = [bdm.volume_id for bdm in server.bdms if bdm.volume_id]
    assert volumes == [server.cloud.cinder.SWAP_NEW_VOL]


def _resize(server):
    server.resize(**GROWN)


# The steps of each operation, with the local disks that the guest then has.
STEPS = {
    'soft reboot': [(Server.soft_reboot, ALL)],
    'hard reboot': [(Server.hard_reboot, ALL)],
    'stop and start': [(Server.stop, ALL), (Server.start, ALL)],
    'suspend and resume': [(Server.suspend, ALL), (Server.resume, ALL)],
    'host reboot': [(Server.reboot_host, ALL)],
    'legacy rescue and unrescue': [
        (Server.rescue, {'disk', 'disk.rescue'}),
        (Server.unrescue, ALL),
    ],
    'stable rescue and unrescue': [
        (lambda server: server.rescue(stable=True), ALL | {'disk.rescue'}),
        (Server.unrescue, ALL),
    ],
    'rebuild': [(Server.rebuild, ALL)],
    'evacuate': [(Server.evacuate, ALL)],
    'resize and confirm': [(_resize, ALL), (Server.confirm, ALL)],
    'resize and revert': [(_resize, ALL), (Server.revert, ALL)],
    'cold migration': [(Server.migrate, ALL), (Server.confirm, ALL)],
    'live migration': [(Server.live_migrate, ALL)],
    'cross-cell resize and confirm': [(_resize, ALL), (Server.confirm, ALL)],
    'cross-cell resize and revert': [(_resize, ALL), (Server.revert, ALL)],
    'shelve and unshelve': [(Server.shelve, None), (Server.unshelve, ALL)],
    'snapshot': [(Server.snapshot, ALL)],
    'volume attach and detach': [(_attach_and_detach, ALL)],
    'volume swap': [(_swap_volume, ALL)],
}
CROSS_CELL = [name for name in operations.OPERATIONS if 'cross-cell' in name]
ONE_CELL = [name for name in operations.OPERATIONS if name not in CROSS_CELL]


def follow(operation, server, promise):
    for step, disks in STEPS[operation]:
        step(server)
        if disks is not None:
            promise.check(disks)
    server.hard_reboot()
    promise.check(ALL)


@ddt.ddt
class OneCellTest(fake_cloud.FakeCloud):
    def setUp(self):
        super().setUp()
        self.start_host('host1')
        self.start_host('host2')
        self.useFixture(bdm_order.reversed_ids())

    @ddt.data(*ONE_CELL)
    def test_operation(self, operation):
        server = Server.boot(self)
        follow(operation, server, contract.Contract(server))

    def test_swap_removed_and_brought_back_keeps_serial_and_tag(self):
        server = Server.boot(self)
        promise = contract.Contract(server)
        before = {bdm.uuid for bdm in server.bdms}

        server.resize(swap=0)
        promise.check(ALL - {'disk.swap'})
        server.revert()

        self.assertNotEqual(before, {bdm.uuid for bdm in server.bdms})
        promise.check(ALL)
        server.hard_reboot()
        promise.check(ALL)

    def test_added_swap_keeps_clear_of_volumes(self):
        flavor = self.flavor(ephemeral=0, swap=0)
        server = Server.boot(self, bdms=[], flavorRef=flavor)
        promise = contract.Contract(server, {})
        server.attach()

        server.resize(ephemeral=0)
        promise.check({'disk', 'disk.swap'})
        server.confirm()
        server.attach()
        server.hard_reboot()

        promise.check({'disk', 'disk.swap'})
        self.assertEqual('vdc', server.disks['disk.swap'].target)

    @pytest.mark.slow
    def test_disks_added_by_a_resize(self):
        flavor = self.flavor(ephemeral=0, swap=0)
        server = Server.boot(self, 'scsi', bdms=[], flavorRef=flavor)
        promise = contract.Contract(server, {})
        added = {'disk', 'disk.local', 'disk.swap'}

        server.resize()
        promise.check(added)
        server.revert()
        promise.check({'disk'})
        server.resize()
        server.confirm()
        promise.check(added)
        server.resize(**GROWN)
        promise.check(added)

    def test_rescue_with_no_domain_comes_back_whole(self):
        server = Server.boot(self)
        promise = contract.Contract(server)
        volume = server.attach(tag='volume')
        promise.volume_tags[volume] = 'volume'
        before = server.disks
        server.lose_domain()

        server.rescue()
        promise.check({'disk', 'disk.rescue'})
        server.unrescue()

        promise.check(ALL)
        self.assertEqual(before, server.disks)

    def test_boot_from_volume_with_local_ephemerals(self):
        volume = self.cinder.IMAGE_BACKED_VOL
        server = Server.boot(
            self,
            imageRef='',
            bdms=[
                fake_server.volume(volume, boot_index=0, tag='root'),
                fake_server.ephemeral('data'),
                fake_server.ephemeral('logs', 2),
                fake_server.swap(),
            ],
        )
        self.assertEqual(volume, server.serials['volume vda'])
        promise = contract.Contract(server, volume_tags={volume: 'root'})

        server.migrate()
        server.confirm()
        promise.check(ALL - {'disk'})
        server.shelve()
        server.unshelve()
        promise.check(ALL - {'disk'})

    def test_boot_from_a_snapshot_gives_new_serials(self):
        original = Server.boot(self)
        image = original.snapshot()
        self.assertIn(
            'nova_serials:disk', self.glance.images[image]['properties']
        )

        copy = Server.boot(self, imageRef=image)

        contract.Contract(copy).check(ALL)
        self.assertIn('image_nova_serials:disk', copy.instance.system_metadata)
        self.assertFalse(
            {*original.serials.values()} & {*copy.serials.values()}
        )

    def test_multi_create_gives_distinct_serials(self):
        Server.boot(self, min_count=3)
        serials = set()
        for listed in self.api.get_servers():
            server = Server(self, listed['id'])
            server.settle('ACTIVE')
            contract.Contract(server).check(ALL)
            serials |= set(server.serials.values())
        self.assertEqual(3 * len(ALL), len(serials))


@pytest.mark.slow
@ddt.ddt
class CrossCellTest(fake_cloud.FakeCloud):
    NUMBER_OF_CELLS = 2

    def setUp(self):
        super().setUp()
        self.flags(allow_resize_to_same_host=False, long_rpc_timeout=60)
        self.policy.set_rules(
            {server_policies.CROSS_CELL_RESIZE: '@'}, overwrite=False
        )
        self.start_host('host1', cell_name='cell1')
        self.start_host('host2', cell_name='cell2')
        self.useFixture(bdm_order.reversed_ids())

    @ddt.data(*CROSS_CELL)
    def test_operation(self, operation):
        server = Server.boot(self)
        source = server.host
        follow(operation, server, contract.Contract(server))
        self.assertEqual('revert' in operation, server.host == source)

    def test_swap_with_no_mapping_has_the_same_serial_each_time(self):
        server = Server.boot(self, bdms=[], flavorRef=self.flavor(swap=0))
        promise = contract.Contract(server, {})
        for finish in (server.revert, server.confirm):
            server.resize()
            promise.check({'disk', 'disk.eph0', 'disk.swap'})
            finish()
        self.assertEqual(2, len(server.bdms))
