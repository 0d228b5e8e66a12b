"""However a live migration ends, the server is where its current disks are.

Each server has a grouped root, a port and a Cinder volume.
"""

import json
import pathlib
from unittest import mock

from nova import exception
from nova.compute import manager as compute_manager
import nova.conf
from nova.tests.fixtures import libvirt as fakelibvirt
from nova.virt.libvirt import driver as libvirt_driver
from oslo_utils import uuidutils
import pytest

from nova_serials.virt.grouped.live import live_guest
from nova_serials.virt.grouped.live import uncopied
from nova_serials.virt.grouped.moving import following
from tests.rigs.nova import live_cloud
from tests.rigs.nova.live_cloud import DESTINATION
from tests.rigs.nova.live_cloud import SOURCE
from tests.rigs.nova.live_cloud import Libvirt

CONF = nova.conf.CONF
BROKE_OFF = 'A live migration of this server broke off'
ABORTED = fakelibvirt.VIR_FROM_QEMU, 78
UNANSWERED = fakelibvirt.VIR_FROM_RPC


def then_unanswered(step):
    def play(libvirt):
        step(libvirt)
        raise live_cloud.failure(UNANSWERED)

    return play


class LikelyTest(live_cloud.LiveCloud):
    def test_an_abort_and_then_a_success(self):
        self.migrate(lambda libvirt: libvirt.fail(*ABORTED))
        self.ends_on(SOURCE, b'stayed')
        self.assertEqual('cancelled', self.migration.status)

        self.migrate(Libvirt.succeed)
        self.ends_on(DESTINATION, b'moved')

    def test_libvirt_finishes_while_the_source_is_away(self):
        self.migrate(Libvirt.succeed, killed=True)
        files = pathlib.Path(CONF.instances_path).glob('*/moves-*/*.live.*')
        written = [path.read_text() for path in files]

        self.restart_host(SOURCE)

        self.ends_on(DESTINATION, b'moved')
        self.assertEqual(2, len(written))
        self.assertNotIn(live_cloud.PASSWORD, str(written))

    def test_a_power_cut_of_the_source_during_the_copy(self):
        self.migrate(Libvirt.fail, killed=True)
        self.cut_power(SOURCE)

        self.bring_back(SOURCE)

        self.ends_on(SOURCE, b'stayed')


@pytest.mark.periodic
class FailuresTest(live_cloud.LiveCloud):
    def test_the_sources_qemu_dies_during_the_copy(self):
        def crash(libvirt):
            libvirt.source.destroy()
            libvirt.fail()

        self.migrate(crash)
        self.ends_on(SOURCE, b'stayed')

    def test_a_guest_that_powers_itself_off_stays_off(self):
        def power_off(libvirt):
            libvirt.source.destroy()
            libvirt.source.reasons = {fakelibvirt.VIR_DOMAIN_SHUTOFF: 1}
            libvirt.fail()

        self.migrate(power_off)

        self.wait_for_the_end()
        self.server.settle('SHUTOFF')
        self.server.start()
        self.ends_on(SOURCE, b'stayed')

    def test_the_destinations_qemu_dies_as_soon_as_it_has_the_guest(self):
        def crash(libvirt):
            libvirt.succeed()
            libvirt.destination.destroy()

        self.migrate(crash)
        self.ends_on(DESTINATION, b'moved')

    def test_libvirtd_dies_before_it_can_report_a_success(self):
        self.migrate(then_unanswered(Libvirt.succeed))
        self.ends_on(DESTINATION, b'moved')

    def test_libvirtd_dies_with_the_guest_paused_on_both_hosts(self):
        def die(libvirt):
            libvirt.end_copy()
            libvirt.fail(UNANSWERED)

        self.migrate(die)
        self.ends_on(SOURCE, b'stayed')

    def test_a_guest_that_libvirt_resumes_unanswered_is_paused_at_once(self):
        def run_on_both(libvirt):
            self.kill(DESTINATION)
            libvirt.run_there()
            libvirt.resume_here()

        self.migrate(then_unanswered(run_on_both))
        self.assertEqual(live_cloud.PAUSED, self.domain(SOURCE).state()[0])

        self.restart_host(DESTINATION)
        self.ends_on(DESTINATION, b'moved')

    def test_a_healthy_post_copy_outlives_the_sources_nova_compute(self):
        def begin(libvirt):
            libvirt.run_there()
            libvirt.destination.reasons = {live_cloud.RUNNING: 10}

        self.migrate(then_unanswered(begin), killed=True)
        self.set_down(SOURCE, True)
        self.lose_patience()

        own = self.computes[DESTINATION].driver._recoverer
        plan, forced = own.plan(*self.entries(DESTINATION))
        self.assertEqual((True, False), (plan.waits, forced.waits))

    def test_a_guest_is_resumed_while_neutron_is_away(self):
        def die(libvirt):
            libvirt.end_copy()
            libvirt.fail(UNANSWERED)

        with self.without_neutron():
            self.migrate(die)
            self.wait_for_obstacle(SOURCE, 'Neutron is away')
            self.assertEqual(
                live_cloud.RUNNING, self.domain(SOURCE).state()[0]
            )
        self.ends_on(SOURCE, b'stayed')

    def test_nova_does_not_stop_a_server_whose_recovery_waits(self):
        self.migrate(Libvirt.fail, killed=True)
        self.cut_power(SOURCE)

        with self.without_neutron():
            self.bring_back(SOURCE)
            self.wait_for_obstacle(SOURCE, 'Neutron is away')
            self.computes[SOURCE].manager._query_driver_power_state_and_sync(
                self.context, self.server.instance
            )
        self.ends_on(SOURCE, b'stayed')

    def without_neutron(self):
        away = OSError('Neutron is away')
        return mock.patch.object(following, 'ports_to', side_effect=away)

    def test_a_lun_that_another_server_has_by_now_is_left_alone(self):
        def connection(lun):
            return {'data': {'target_iqn': 'iqn.shared', 'target_lun': lun}}

        (bdm,) = (bdm for bdm in self.server.bdms if bdm.is_volume)
        bdm.connection_info = json.dumps(connection(1))
        bdm.save()
        stale = {
            volume: {'attachment': None, 'connection': connection(lun)}
            for lun, volume in enumerate(
                ['free', 'reused', self.volume, 'off']
            )
        }
        compute = self.computes[SOURCE].manager
        gone = live_guest.placeholder(uuidutils.generate_uuid())

        with mock.patch.object(compute.driver, '_disconnect_volume') as cut:
            following.volumes_away(compute, self.context, gone, stale, ['off'])

        cut.assert_called_once_with(self.context, connection(0), gone)

    def test_post_copy_fails(self):
        self.migrate(then_unanswered(Libvirt.break_post_copy))
        self.wait_for_obstacle(DESTINATION, 'Post-copy may still finish')

        self.lose_patience()

        self.ends_on(DESTINATION, b'moved')
        self.assertEqual(1, self.log.output.count('start or resume the guest'))

    def test_both_hosts_lose_power_in_the_hand_over_of_a_paused_server(self):
        self.server.act('pause', status='PAUSED')
        self.migrate(then_unanswered(Libvirt.run_there), killed=True)
        for host in live_cloud.HOSTS:
            self.cut_power(host)

        self.bring_back(SOURCE)
        self.wait_for_obstacle(SOURCE, 'cannot be asked')
        self.assertFalse(self.domain(SOURCE).isActive())
        self.assertEqual('MIGRATING', self.server.show()['status'])
        self.bring_back(DESTINATION)

        self.ends_on(DESTINATION, b'moved', 'PAUSED')

    def test_the_source_dies_while_the_destination_prepares(self):
        def die(*args):
            raise live_cloud.Killed

        self.kill(SOURCE)
        driver = self.computes[SOURCE].driver
        with mock.patch.object(driver, 'live_migration', die):
            self.migrate(None)
        # As a destination that is killed in its call to Cinder would.
        self.cinder.create_vol_attachment(self.volume, self.server.id)

        self.restart_host(SOURCE)

        self.ends_on(SOURCE, b'stayed')

    def test_the_source_restarts_with_the_migration_in_its_queue(self):
        manager = compute_manager.ComputeManager
        with mock.patch.object(manager, '_do_live_migration'):
            self.migrate(None)
        self.assertEqual('queued', self.migration.status)

        self.restart_host(SOURCE)

        self.ends_on(SOURCE, b'stayed')

    def test_the_destination_fails_to_prepare(self):
        stock = libvirt_driver.LibvirtDriver
        with mock.patch.object(
            stock, '_pre_live_migration_plug_vifs', side_effect=OSError
        ):
            self.migrate(None)

        self.ends_on(SOURCE, b'stayed')

    def test_the_source_keeps_its_copy_until_the_destination_has_answered(
        self,
    ):
        manager = self.computes[DESTINATION].manager
        self.kill(DESTINATION)
        with mock.patch.object(
            manager, 'post_live_migration_at_destination', side_effect=OSError
        ):
            self.migrate(Libvirt.succeed)
            self.wait_for_obstacle(SOURCE, 'cannot be asked')
        self.assertEqual(b'stayed', self.read(SOURCE))
        (entry,) = self.entries(SOURCE)
        self.assertEqual([self.volume], entry.data['disconnected'])

        self.restart_host(DESTINATION)

        self.ends_on(DESTINATION, b'moved')

    def test_the_source_finishes_for_a_destination_of_the_last_release(self):
        self.kill(DESTINATION)
        self.answer_as_the_last_release()
        self.migrate(Libvirt.succeed, killed=True)

        self.restart_host(SOURCE)

        self.wait_for_the_end(SOURCE)
        self.lives_on(DESTINATION, b'moved')
        self.is_empty(SOURCE)

    def test_a_guest_that_runs_on_the_destination_needs_no_source(self):
        self.migrate(then_unanswered(Libvirt.run_there), killed=True)
        self.cut_power(SOURCE)

        self.lose_patience()

        self.wait_for_the_end(DESTINATION)
        self.lives_on(DESTINATION, b'moved')
        self.bring_back(SOURCE)
        self.ends_on(DESTINATION, b'moved')

    def test_a_guest_that_runs_on_the_source_needs_no_destination(self):
        self.migrate(Libvirt.fail, killed=True)
        self.cut_power(DESTINATION)

        self.restart_host(SOURCE)

        self.wait_for_the_end(SOURCE)
        self.lives_on(SOURCE, b'stayed')
        self.bring_back(DESTINATION)
        self.ends_on(SOURCE, b'stayed')

    def test_a_writable_disk_that_is_not_on_novas_list_is_refused(self):
        with mock.patch.object(
            libvirt_driver.LibvirtDriver,
            '_live_migration_copy_disk_paths',
            return_value=([], []),
        ):
            self.migrate(Libvirt.succeed)

        self.ends_on(SOURCE, b'stayed')
        self.assertIn('QEMU would not copy disk', self.server.fault)

    def test_qemu_does_not_begin_once_nova_has_stopped_watching(self):
        def send(*args):
            self.wait(lambda: departures()[0]._unwatched, "the monitor's end")

        def departures():
            moves = self.computes[SOURCE].driver._live_moves
            return list(moves._departures.values())

        with (
            mock.patch.object(uncopied, 'send', send),
            mock.patch.object(
                libvirt_driver.LibvirtDriver,
                '_live_migration_data_gb',
                side_effect=live_cloud.failure(),
            ),
        ):
            self.migrate(Libvirt.succeed)

        self.ends_on(SOURCE, b'stayed')


@pytest.mark.periodic
class DoubtTest(live_cloud.LiveCloud):
    """Both hosts have lost power, just after the guest ran on the second."""

    def setUp(self):
        super().setUp()
        self.kill(DESTINATION)
        self.migrate(then_unanswered(Libvirt.run_there), killed=True)
        for host in live_cloud.HOSTS:
            self.cut_power(host)

    def returns_alone(self, host):
        self.lose_patience()
        self.bring_back(host)
        self.wait_for_obstacle(host, 'cannot be asked')

    def test_nothing_is_started_copied_or_erased(self):
        self.cut_network()
        for host in live_cloud.HOSTS:
            self.returns_alone(host)
        context, instance = self.context, self.server.instance
        driver = self.computes[SOURCE].driver

        for call in (
            lambda: driver.reboot(context, instance, [], 'HARD'),
            lambda: driver.snapshot(context, instance, 'id', None),
            lambda: driver.rebuild(context, instance, None),
            lambda: driver.resume(context, instance, []),
            lambda: driver.migrate_disk_and_power_off(
                context, instance, DESTINATION, instance.flavor, []
            ),
        ):
            self.assertRaisesRegex(Exception, BROKE_OFF, call)

        for host in live_cloud.HOSTS:
            self.assertFalse(self.domain(host).isActive())
            self.assertEqual(1, len(self.volumes(host)))
        self.cut_network(False)
        self.ends_on(DESTINATION, b'moved')

    def test_the_destination_is_given_up_and_returns(self):
        self.returns_alone(SOURCE)

        self.assertIn('is lost', self.give_up_on_the_other(SOURCE).loss)

        self.lives_on(SOURCE, b'stayed')
        self.cut_network()
        self.bring_back(DESTINATION)
        self.ends_on(SOURCE, b'stayed')

    def test_the_source_is_given_up_and_returns(self):
        self.returns_alone(DESTINATION)

        self.give_up_on_the_other(DESTINATION)

        self.lives_on(DESTINATION, b'moved')
        self.cut_network()
        self.bring_back(SOURCE)
        self.ends_on(DESTINATION, b'moved')

    def test_a_server_that_is_deleted_meanwhile(self):
        migration = self.migration.uuid
        self.server.delete()

        for host in live_cloud.HOSTS:
            self.bring_back(host)

        self.wait_for_the_end()
        for host in live_cloud.HOSTS:
            self.is_empty(host)
        self.assertEqual({}, self._get_allocations_by_server_uuid(migration))
        self.assertEqual({}, self.cinder.volume_to_attachment[self.volume])

    def test_a_server_that_is_evacuated_meanwhile(self):
        self.add_host('host3', fast=[live_cloud.MIB])
        self.evacuate()

        for host in live_cloud.HOSTS:
            self.bring_back(host)

        self.wait_for_the_end()
        for host in live_cloud.HOSTS:
            self.is_empty(host)
        self.is_charged_to('host3')
        self.assertEqual(1, len(self.cinder.volume_to_attachment[self.volume]))
        self.server.start()


@pytest.mark.periodic
class BeyondRepairTest(live_cloud.LiveCloud):
    def test_a_destination_that_dies_after_nova_has_turned_to_it(self):
        def die(context, **request):
            queued.append((context, request))
            self.cut_power(DESTINATION)
            raise OSError

        manager, queued = self.computes[DESTINATION].manager, []
        with mock.patch.object(
            manager, 'post_live_migration_at_destination', die
        ):
            self.migrate(Libvirt.succeed)
        self.wait_for_obstacle(SOURCE, 'cannot be asked')
        self.assertEqual(DESTINATION, self.server.host)

        self.give_up_on_the_other(SOURCE)

        self.lives_on(SOURCE, b'stayed')
        self.bring_back(DESTINATION)
        ((context, request),) = queued
        late = self.computes[DESTINATION].manager
        with pytest.raises(exception.UnexpectedTaskStateError):
            late.post_live_migration_at_destination(context, **request)
        self.ends_on(SOURCE, b'stayed')

    def test_a_server_that_is_evacuated_to_the_destination(self):
        def charges():
            held = self._get_allocations_by_server_uuid(self.server.id)
            return [each['resources'] for each in held.values()]

        self.migrate(Libvirt.fail, killed=True)
        self.cut_power(SOURCE)
        before = charges()

        self.evacuate()

        self.wait_for_the_end(DESTINATION)
        self.bring_back(SOURCE)
        self.wait_for_the_end()
        self.is_empty(SOURCE)
        self.is_charged_to(DESTINATION)
        self.assertEqual(before, charges())
        self.server.start()
        self.assertEqual(1, len(self.volumes(DESTINATION)))

    def test_an_evacuation_that_meets_the_guest_on_the_destination(self):
        def arrive_unseen(libvirt):
            self.kill(DESTINATION)
            libvirt.succeed()

        self.migrate(arrive_unseen, killed=True)
        self.cut_power(SOURCE)
        fault = self.server.attempt(lambda: self.server.act('evacuate', {}))
        self.assertIn('already exists', fault)

        self.restart_host(DESTINATION)
        self.bring_back(SOURCE)

        self.ends_on(DESTINATION, b'moved')

    def test_a_source_that_dies_during_the_copy(self):
        self.migrate(Libvirt.fail, killed=True)
        self.cut_power(SOURCE)
        self.lose_patience()
        self.wait_for_obstacle(DESTINATION, 'cannot be asked')

        self.assertIn(
            'incomplete', self.give_up_on_the_other(DESTINATION).loss
        )

        self.is_empty(DESTINATION)
        self.is_charged_to(SOURCE)
        self.bring_back(SOURCE)
        self.ends_on(SOURCE, b'stayed')
