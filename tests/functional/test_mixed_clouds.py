"""Instances that are older than the driver, and hosts that lack it."""

import ddt
import pytest

from tests.functional import bdm_order
from tests.functional import contract
from tests.rigs.nova import fake_cloud
from tests.rigs.nova import fake_server
from tests.rigs.nova.fake_server import Server

ALL = set(contract.TAGS)


def with_serials(server):
    return {name for name, serial in server.serials.items() if serial}


@ddt.ddt
class OlderInstanceTest(fake_cloud.FakeCloud):
    def boot_then_install(self, policy='safe', **request):
        self.start_host(driver=fake_cloud.STOCK)
        server = Server.boot(self, **request)
        self.flags(existing_instances=policy, group='serials')
        self.restart_host()
        return server

    def assert_metadata_agrees(self, server):
        self.assertEqual(
            sorted(
                (tag, server.serials[name])
                for name, tag in contract.TAGS.items()
            ),
            server.tagged,
        )

    @ddt.data(
        ('safe', {'disk', 'disk.eph0', 'disk.swap'}),
        ('all', ALL),
        ('none', set()),
    )
    @ddt.unpack
    def test_policy(self, policy, gaining):
        image = self.image()
        server = self.boot_then_install(
            policy,
            imageRef=image,
            bdms=[
                fake_server.root(image),
                fake_server.ephemeral('data'),
                fake_server.ephemeral('logs', disk_bus='scsi'),
                fake_server.swap(),
            ],
        )

        # An attach rebuilds the metadata, and must promise nothing early.
        server.detach(server.attach())
        self.assertEqual(set(), with_serials(server))
        self.assert_metadata_agrees(server)

        server.hard_reboot()
        self.assertEqual(gaining, with_serials(server))
        self.assert_metadata_agrees(server)

        self.flags(existing_instances='all', group='serials')
        server.shelve()
        server.unshelve()
        self.assertEqual(gaining, with_serials(server))

        server.rebuild()
        contract.Contract(server).check(ALL)

    def test_a_new_instance_is_never_held_back(self):
        self.flags(existing_instances='none', group='serials')
        self.start_host()
        contract.Contract(Server.boot(self, 'scsi')).check(ALL)

    @ddt.data('evacuate', 'unshelve')
    def test_a_second_spawn_does_not_make_it_new(self, operation):
        server = self.boot_then_install(bus='sata')
        self.start_host('host2')
        if operation == 'unshelve':
            server.shelve()
        getattr(server, operation)()
        self.assertEqual(set(), with_serials(server))
        self.assertIn('state=held', server.record['nova_serials:disk'])

    def test_a_refused_rebuild_releases_no_disk(self):
        server = self.boot_then_install(bus='scsi')
        request = {
            'imageRef': server.show()['image']['id'],
            'preserve_ephemeral': True,
        }
        fault = server.attempt(lambda: server.act('rebuild', request))
        self.assertIn('preserving ephemeral', fault)
        server.hard_reboot()
        self.assertEqual(set(), with_serials(server))

    def test_ephemerals_stay_as_the_guest_has_them(self):
        self.start_host(driver=fake_cloud.STOCK)
        server = Server.boot(self)
        with bdm_order.reversed_ids():
            server.hard_reboot()
        targets = {name: disk.target for name, disk in server.disks.items()}
        self.assertEqual('vdc', targets['disk.eph0'])
        self.restart_host()

        server.hard_reboot()

        self.assertEqual(
            targets, {name: disk.target for name, disk in server.disks.items()}
        )

    def test_a_host_reboot_updates_the_metadata(self):
        server = self.boot_then_install()
        server.reboot_host()
        contract.Contract(server).check(ALL)

    def test_a_resume_with_no_domain_updates_the_metadata(self):
        server = self.boot_then_install()
        server.suspend()
        server.lose_domain()
        server.resume()
        contract.Contract(server).check(ALL)

    def test_a_resume_changes_no_hardware(self):
        server = self.boot_then_install('all')
        server.suspend()
        server.resume()
        self.assertEqual(set(), with_serials(server))

    def test_a_serial_gained_in_a_rescue_stays(self):
        server = self.boot_then_install()
        server.rescue()
        promise = contract.Contract(server)
        server.unrescue()
        promise.check(ALL)

    def test_a_disk_added_later_is_not_held_back(self):
        server = self.boot_then_install(
            bus='scsi', bdms=[], flavorRef=self.flavor(swap=0)
        )
        server.resize()
        self.assertEqual({'disk.swap'}, with_serials(server))


class StockHostTest(fake_cloud.FakeCloud):
    def setUp(self):
        super().setUp()
        self.start_host('ours')
        self.start_host('stock', fake_cloud.STOCK)

    @pytest.mark.slow
    def test_moves_from_a_stock_host(self):
        cold = Server.boot(self, host='stock')
        cold.migrate()
        contract.Contract(cold).check(ALL)

        live = Server.boot(self, host='stock')
        live.live_migrate()
        self.assertEqual(set(), with_serials(live))
        live.hard_reboot()
        contract.Contract(live).check(ALL)

    @pytest.mark.slow
    def test_moves_to_a_stock_host_and_back(self):
        server = Server.boot(self, 'scsi', host='ours')
        promise = contract.Contract(server)

        server.live_migrate()
        promise.check(ALL)
        server.hard_reboot()
        self.assertEqual(set(), with_serials(server))
        server.migrate()
        server.confirm()
        promise.check(ALL)

        server.migrate()
        self.assertEqual(set(), with_serials(server))
        server.revert()
        promise.check(ALL)

    def test_removing_the_driver_and_installing_it_again(self):
        server = Server.boot(self, 'scsi', host='ours')
        promise = contract.Contract(server)

        self.restart_host('ours', fake_cloud.STOCK)
        server.soft_reboot()
        promise.check(ALL)
        server.hard_reboot()
        self.assertEqual(set(), with_serials(server))

        self.restart_host('ours')
        server.hard_reboot()
        promise.check(ALL)
