"""Live migration of a server whose root is on Ceph."""

from unittest import mock

from nova.tests.fixtures import libvirt as fakelibvirt
import pytest

from tests.grouped.test_live_recovery import ABORTED
from tests.grouped.test_live_recovery import then_unanswered
from tests.rigs.nova import fake_libvirt
from tests.rigs.nova import live_cloud
from tests.rigs.nova import shared_server
from tests.rigs.nova.live_cloud import DESTINATION
from tests.rigs.nova.live_cloud import SOURCE
from tests.rigs.nova.live_cloud import Libvirt


class _Live(live_cloud.LiveCloud, shared_server.Cloud):
    def setUp(self):
        # By host: what stands in for its QEMU.
        self.qemus = {}
        super().setUp()
        self.fenced = self.ceph.fenced()
        self._replace(fake_libvirt.Domain, blockInfo=lambda *_: [1 << 30] * 3)

    def grouped_flavor(self, **roles):
        return super().grouped_flavor(root_in='ceph')

    def qemu(self, host):
        if host not in self.qemus:
            self.qemus[host] = self.server.opened()
            self.addCleanup(self.qemus[host].close)
        return self.qemus[host]

    def write(self, host, text):
        self.assertTrue(self.qemu(host).write(text))

    def read(self, host):
        return self.server.read()

    def volumes(self, name):
        found = self.shared_entries(self.server)
        return [entry for entry in found if entry.host == name]

    def addresses(self):
        (entry,) = self.shared_entries(self.server)
        return entry.addresses

    def _get_allocations_by_server_uuid(self, consumer):
        """Leave the group's own provider out."""
        found = super()._get_allocations_by_server_uuid(consumer)
        hosts = self.compute_rp_uuids.values()
        self.assertEqual(bool(found), len(found.keys() - hosts))
        return {host: found[host] for host in found.keys() & hosts}

    def lives_on(self, host, data, status='ACTIVE'):
        super().lives_on(host, data, status)
        self.assert_only(self.server)

    def succeed(self, libvirt):
        libvirt.succeed()
        self.qemus.pop(SOURCE).close()


class LikelyTest(_Live):
    def test_an_abort_and_then_a_success(self):
        def abort(libvirt):
            libvirt.fail(*ABORTED)

        self.migrate(abort)
        self.ends_on(SOURCE, b'stayed')
        places, (at_source,) = self.server.places, self.addresses()
        source = shared_server.sources(self.domain(SOURCE))['disk']
        monitor = dict(source.find('host').attrib)
        self.domain(SOURCE)._disks['vda'].find('source/host').set('port', '1')

        self.migrate(self.succeed)

        self.ends_on(DESTINATION, b'moved')
        source = shared_server.sources(self.domain(DESTINATION))['disk']
        (at_destination,) = self.addresses()
        self.assertNotEqual(at_source, at_destination)
        self.assertEqual(
            (places, monitor, self.fenced),
            (
                *(self.server.places, dict(source.find('host').attrib)),
                self.ceph.fenced(),
            ),
        )

    def test_a_destination_that_is_given_up_is_fenced(self):
        def run_there(libvirt):
            self.kill(DESTINATION)
            libvirt.run_there()

        self.migrate(then_unanswered(run_there))
        self.cut_network()
        self.wait_for_obstacle(SOURCE, 'cannot be asked')
        with mock.patch.object(
            self.domain(SOURCE), 'resume', side_effect=AssertionError
        ):
            self.give_up_on_the_other(SOURCE)

        self.wait_for_the_end(SOURCE)
        self.assertFalse(self.qemu(DESTINATION).write(b'thawed'))
        self.qemus.pop(SOURCE).close()
        self.lives_on(SOURCE, b'moved')


@pytest.mark.periodic
class FailuresTest(_Live):
    def test_no_block_migration_is_needed(self):
        self.api.post_server_action(
            self.server.id,
            {
                'os-migrateLive': {
                    'host': DESTINATION,
                    'block_migration': False,
                }
            },
        )
        self.wait(lambda: self.migration.status == 'completed', 'the end')
        self.ends_on(DESTINATION, b'stayed')

    def test_the_destination_takes_over_and_fences_a_frozen_source(self):
        self.migrate(Libvirt.run_there, killed=True)
        self.set_down(SOURCE, True)
        self.lose_patience()

        self.wait_for_the_end(DESTINATION)

        self.assertFalse(self.qemu(SOURCE).write(b'thawed'))
        self.write(DESTINATION, b'goes on')
        self.bring_back(SOURCE)
        self.ends_on(DESTINATION, b'goes on')

    def test_the_source_keeps_its_own_guest_unfenced(self):
        def copy(libvirt):
            self.qemu(DESTINATION)
            libvirt.fail()

        self.migrate(copy, killed=True)
        self.restart_host(SOURCE)

        self.ends_on(SOURCE, b'stayed')
        self.assertFalse(self.qemu(DESTINATION).write(b'late'))
        self.write(SOURCE, b'goes on')

    def test_a_power_cut_of_the_source_during_the_copy(self):
        self.migrate(Libvirt.fail, killed=True)
        self.cut_power(SOURCE)
        self.qemus.pop(SOURCE).close()

        self.bring_back(SOURCE)

        self.ends_on(SOURCE, b'stayed')

    def test_libvirtd_dies_before_it_can_report_a_success(self):
        self.migrate(then_unanswered(self.succeed))
        self.ends_on(DESTINATION, b'moved')

    def test_a_guest_that_ran_on_both_hosts_continues_on_one(self):
        def run_on_both(libvirt):
            self.kill(DESTINATION)
            libvirt.run_there()
            libvirt.resume_here()

        self.migrate(then_unanswered(run_on_both))
        state, _ = self.domain(SOURCE).state()
        self.assertEqual(fakelibvirt.VIR_DOMAIN_PAUSED, state)

        self.restart_host(DESTINATION)

        self.ends_on(DESTINATION, b'moved')
        self.assertFalse(self.qemu(SOURCE).write(b'late'))
