"""Cold moves that break off, of a server with a port and a Cinder volume."""

import contextlib
import functools
import json
import os
import threading
from unittest import mock

import fixtures
from nova import objects
from nova.compute import manager
from nova.compute import resource_tracker
from nova.compute import rpcapi
import nova.conf
from nova.network import neutron
from nova.virt.libvirt import driver as libvirt_driver
from nova.volume import cinder
import pytest

from nova_serials.moves import transfer
from nova_serials.moves.hosts import cold_plans
from nova_serials.moves.hosts import offers
from nova_serials.moves.hosts import recoverer
from nova_serials.moves.hosts import transfer_stream
from nova_serials.virt.grouped import ledger
from nova_serials.virt.grouped.cold import cold_facts
from nova_serials.virt.grouped.cold import cold_journal
from nova_serials.virt.grouped.cold import moves as group_moves
from nova_serials.virt.grouped.cold import reception
from tests.rigs.nova import fake_libvirt
from tests.rigs.nova import fleet_commands
from tests.rigs.nova import grouped_cloud

CONF = nova.conf.CONF
STOCK = libvirt_driver.LibvirtDriver
MANAGER = manager.ComputeManager
CASTS = rpcapi.ComputeAPI
TRACKER = resource_tracker.ResourceTracker


class Killed(BaseException):
    """None of Nova's error handlers runs."""


class _Moves(grouped_cloud.GroupedCloud):
    CAST_AS_CALL = False
    #: Where the server is to go.
    DEST = 'host2'

    def setUp(self):
        super().setUp()
        for owner, name, value in (
            (recoverer, 'FIRST_PAUSE', 0.1),
            (recoverer, 'LONGEST_PAUSE', 0.4),
            (recoverer, 'RESTING_PAUSE', 0.4),
            (reception, 'WATCH_SECONDS', 1),
            (cold_plans, 'ATTEMPTS', 2),
        ):
            self.useFixture(fixtures.MockPatchObject(owner, name, value))
        self.add_host(fast=[4300])
        if self.DEST != 'host1':
            self.add_host(self.DEST, fast=[4300])
            self.flags(allow_resize_to_same_host=False)
        self.flavors = [
            self.grouped_flavor(1, 0, swap, swap_in='fast', root_in='fast')
            for swap in (8, 16)
        ]
        self.port = self.neutron.port_1['id']
        self.server = self.boot(
            self.flavors[0], host='host1', networks=[{'port': self.port}]
        )
        self.volume = self.server.attach()
        self.wait(lambda: self.volume in self.attached(), 'the volume')
        self.server.write(b'before')
        self.serials = self.server.block_serials

    def attached(self):
        return [d.serial for d in self.server.disks.values()]

    # Faults.

    @contextlib.contextmanager
    def once(self, owner, name, fault, after=False):
        """Replace the first call of a method, or follow it, with a fault."""
        step, met = getattr(owner, name), threading.Event()

        @functools.wraps(step)
        def faulty(*args, **kwargs):
            if met.is_set():
                return step(*args, **kwargs)
            if after:
                step(*args, **kwargs)
            try:
                return fault()
            finally:
                met.set()

        with mock.patch.object(owner, name, faulty):
            yield
            self.wait(met.is_set, f'the move to reach {name}')

    def stop_host(self, host):
        driver = self.computes[host].driver
        driver._recoverer.stop()
        driver._reception.stop()

    @contextlib.contextmanager
    def dying(self, host, owner, name, after=False):
        def die():
            self.stop_host(host)
            raise Killed

        with self.once(owner, name, die, after):
            yield
        driven = self.computes[host].driver._recoverer.is_driven
        self.wait(lambda: not driven(self.server.id), 'its thread to end')

    @contextlib.contextmanager
    def killed(self, host, owner, name, after=False):
        with self.dying(host, owner, name, after):
            yield
        self.restart_host(host)

    def failing(self, owner, name, after=False):
        return self.once(owner, name, mock.Mock(side_effect=OSError), after)

    @contextlib.contextmanager
    def losing(self, cast):
        with self.once(CASTS, cast, lambda: None):
            yield
        self.expect_no_cast()

    def expect_no_cast(self):
        self.useFixture(
            fixtures.MockPatchObject(cold_facts, 'CAST_SECONDS', 1)
        )

    # Requests.

    def ask(self, action, body=None):
        self.api.post_server_action(self.server.id, {action: body})

    def resize(self):
        self.ask('resize', {'flavorRef': self.flavors[1]})

    def resized(self):
        self.resize()
        self.assert_waiting()
        self.server.write(b'after')

    def confirm(self):
        self.flags(host='host1')
        self.ask('confirmResize')

    def revert(self):
        self.ask('revertResize')

    def give_up_the_other(self, host):
        client = offers.Client(CONF.instances_path, host)

        def offered():
            offer = client.offer(self.server.id)
            return offer and offer.needs_word and offer

        client.accept(self.wait(offered, 'an offer'))

    # Outcomes.

    @property
    def migration(self):
        context = self.cell_context(self.server.id)
        found = objects.MigrationList.get_by_filters(context, {})
        return max(found, key=lambda migration: migration.id)

    def wait_for(self, status):
        self.wait(lambda: self.server.show()['status'] == status, status)
        self.server.settle(status)

    def assert_on(self, host, new, text, running=True):
        server = self.server
        self.assertEqual(host, server.host)
        self.assertEqual(self.flavors[new], server.instance.flavor.flavorid)
        self.assertEqual(running, bool(server.domain.isActive()))
        self.assertEqual(text, server.read())
        self.assertEqual({'disk': 1024, 'disk.swap': 8 << new}, server.sizes)
        self.assertEqual(self.serials, server.block_serials)
        (swap,) = (bdm for bdm in server.bdms if bdm.guest_format == 'swap')
        self.assertEqual(8 << new, swap.volume_size)
        port = self.neutron.show_port(self.port)['port']
        self.assertEqual(host, port['binding:host_id'])
        (mapping,) = (bdm for bdm in server.bdms if bdm.is_volume)
        attachments = self.cinder.volume_to_attachment[self.volume]
        self.assertEqual([mapping.attachment_id], list(attachments))
        self.assertTrue(attachments[mapping.attachment_id]['connector'])
        self.assertIn(self.volume, self.attached())

    def consumers(self):
        return {
            (host, consumer)
            for host, provider in self.compute_rp_uuids.items()
            for consumer in self._get_allocations_by_provider_uuid(provider)
        }

    def assert_waiting(self, text=b'before', running=True):
        self.wait_for('VERIFY_RESIZE')
        self.assert_on(self.DEST, True, text, running)
        self.assertEqual('finished', self.migration.status)
        self.assertEqual(
            {('host1', self.migration.uuid), (self.DEST, self.server.id)},
            self.consumers(),
        )

    def assert_ended(self, status, text=b'before', running=True):
        self.wait(lambda: self.migration.status == status, status)
        self.wait(lambda: not self.moves(), 'the move to end')
        new = status == 'confirmed'
        host, server = self.DEST if new else 'host1', self.server
        server.settle('ACTIVE' if running else 'SHUTOFF')
        self.assertEqual(status, self.migration.status)
        self.assert_on(host, new, text, running)
        self.assertIsNone(server.instance.migration_context)
        spec = objects.RequestSpec.get_by_instance_uuid(
            self.cell_context(server.id), server.id
        )
        self.assertEqual(self.flavors[new], spec.flavor.flavorid)
        self.assertEqual({(host, server.id)}, self.consumers())
        self.assert_left(host)

    def assert_left(self, host):
        left = [
            n for n in os.listdir(CONF.instances_path) if self.server.id in n
        ]
        self.assertEqual([self.server.id] if host else [], left)
        for each in self.computes:
            domains = self.connection(each).listAllDomains(3)
            self.assertEqual(int(each == host), len(domains), each)
            self.assertEqual(2 * (each == host), len(self.volumes(each)), each)


class _EachWindow:
    """These hold between two hosts and on one."""

    def test_the_source_dies_just_before_the_commit(self):
        with self.killed('host1', neutron.API, 'migrate_instance_start'):
            self.resize()

        self.assert_ended('error')

    def test_the_destination_dies_with_the_guest_started(self):
        with self.killed(self.DEST, MANAGER, '_complete_volume_attachments'):
            self.resize()
        self.server.write(b'after')

        self.assert_waiting(b'after')
        with self.killed('host1', STOCK, '_cleanup_resize'):
            self.confirm()
        self.assert_ended('confirmed', b'after')

    @pytest.mark.periodic
    def test_the_source_never_hears_of_the_claim(self):
        with self.losing('resize_instance'):
            self.resize()
        self.report('host1')

        self.assert_ended('error')

    @pytest.mark.periodic
    def test_the_source_dies_before_its_driver_has_the_move(self):
        self.expect_no_cast()
        with self.killed(
            'host1', MANAGER, '_send_resize_instance_notifications'
        ):
            self.resize()

        self.assert_ended('error')

    @pytest.mark.periodic
    def test_the_source_dies_while_the_guest_shuts_down(self):
        with self.killed('host1', STOCK, 'power_off'):
            self.resize()

        self.assert_ended('error')
        self.assertIn('finish its shutdown', self.log.output)

    @pytest.mark.periodic
    def test_the_source_dies_in_the_copy(self):
        with self.killed('host1', transfer.Stream, 'verify'):
            self.resize()

        self.assert_ended('error')

    @pytest.mark.periodic
    def test_the_source_dies_between_two_attachments(self):
        with self.killed('host1', cinder.API, 'attachment_delete'):
            self.resize()

        self.assert_ended('error')

    @pytest.mark.periodic
    def test_a_stopped_server_stays_stopped(self):
        self.server.stop()
        with self.failing(MANAGER, '_terminate_volume_connections', True):
            self.resize()
        self.assert_ended('error', running=False)

        with self.failing(STOCK, '_create_image'):
            self.resize()
        self.assert_waiting(running=False)

        with self.failing(STOCK, 'finish_revert_migration'):
            self.revert()
        self.assert_ended('reverted', running=False)

    @pytest.mark.periodic
    def test_the_cast_to_the_destination_is_lost(self):
        with self.losing('finish_resize'):
            self.resize()

        self.assert_waiting()

    @pytest.mark.periodic
    def test_the_cast_to_the_destination_fails(self):
        with self.failing(CASTS, 'finish_resize'):
            self.resize()

        if self.DEST == 'host1':
            self.assert_ended('error')
        else:
            self.assert_waiting()

    @pytest.mark.periodic
    def test_the_destination_fails_once_and_the_move_is_reverted(self):
        with self.failing(STOCK, '_create_guest'):
            self.resize()
        self.assert_waiting()
        self.server.write(b'after')

        self.revert()
        self.assert_ended('reverted')

    @pytest.mark.periodic
    def test_qemu_dies_before_the_confirm(self):
        self.resized()

        self.server.domain.destroy()

        self.wait(lambda: 'start the guest again' in self.log.output, 'it')
        domains = self.connection(self.DEST).listAllDomains
        self.wait(lambda: any(d.isActive() for d in domains(3)), 'the guest')
        self.confirm()
        self.assert_ended('confirmed', b'after')

    @pytest.mark.periodic
    def test_the_cast_of_a_confirm_is_lost(self):
        self.resized()
        with self.losing('confirm_resize'):
            self.confirm()

        self.assert_ended('confirmed', b'after')

    @pytest.mark.periodic
    def test_a_confirm_fails_before_the_driver(self):
        self.resized()
        with self.failing(neutron.API, 'setup_networks_on_host'):
            self.confirm()

        self.assert_ended('confirmed', b'after')

    @pytest.mark.periodic
    def test_the_source_dies_at_the_end_of_a_confirm(self):
        self.resized()
        with self.killed('host1', TRACKER, 'drop_move_claim_at_source', True):
            self.confirm()

        self.assert_ended('confirmed', b'after')

    @pytest.mark.periodic
    def test_the_first_cast_of_a_revert_is_lost(self):
        self.resized()
        with self.losing('revert_resize'):
            self.revert()

        self.assert_ended('reverted')

    @pytest.mark.periodic
    def test_the_second_cast_of_a_revert_is_lost(self):
        self.resized()
        with self.losing('finish_revert_resize'):
            self.revert()

        self.assert_ended('reverted')

    @pytest.mark.periodic
    def test_the_destination_dies_in_a_revert(self):
        self.resized()
        with self.killed(self.DEST, MANAGER, '_terminate_volume_connections'):
            self.revert()

        self.assert_ended('reverted')

    @pytest.mark.periodic
    def test_the_source_dies_at_the_end_of_a_revert(self):
        self.resized()
        with self.killed('host1', MANAGER, '_complete_volume_attachments'):
            self.revert()
        self.server.write(b'newest')

        self.assert_ended('reverted', b'newest')

    def never_starting(self):
        """No QEMU starts with the new flavor's swap."""
        create = fake_libvirt.Domain.createWithFlags

        def start(domain, flags):
            if 'swap>16<' in domain.defined_xml:
                raise OSError('QEMU is broken')
            return create(domain, flags)

        return mock.patch.object(fake_libvirt.Domain, 'createWithFlags', start)

    def test_a_guest_that_never_starts_there_returns_to_the_source(self):
        with self.never_starting():
            self.resize()
            self.wait(lambda: 'give up the new' in self.log.output, 'its end')
            self.assert_ended('error')

    def stuck(self):
        """The guest has run on the new copy, and then cannot start again."""
        with self.dying(self.DEST, MANAGER, '_complete_volume_attachments'):
            self.resize()
        self.server.write(b'after')
        self.server.domain.destroy()
        with self.never_starting():
            self.restart_host(self.DEST)
            self.wait(
                lambda: 'set the server to ERROR' in self.log.output, 'it'
            )
            self.wait_for('ERROR')

    @pytest.mark.periodic
    def test_a_guest_that_has_run_there_waits_for_a_hard_reboot(self):
        self.stuck()

        self.ask('reboot', {'type': 'HARD'})

        self.assert_waiting(b'after')

    @pytest.mark.periodic
    def test_a_delete_leaves_nothing(self):
        self.stuck()

        self.api.delete_server(self.server.id)

        self.wait(lambda: not self.moves(), 'the move to end')
        self.assert_left(None)
        self.assertEqual(set(), self.consumers())

    @pytest.mark.periodic
    def test_a_hard_reboot_starts_no_copy_that_is_out_of_its_place(self):
        def fail():
            self.computes['host1'].driver._recoverer.stop()
            raise OSError

        with self.once(neutron.API, 'migrate_instance_start', fail):
            self.resize()
        self.wait_for('ERROR')

        self.ask('reboot', {'type': 'HARD'})
        self.wait(lambda: 'is being recovered' in self.server.fault, 'a fault')
        self.server.settle('ERROR')

        self.restart_host('host1')
        self.assert_ended('error')


class TwoHostsTest(_EachWindow, _Moves):
    def test_the_destination_is_beyond_repair(self):
        self.resized()
        client = offers.Client(CONF.instances_path, 'host1')
        self.wait(lambda: not client.offer(self.server.id).digest, 'rest')
        self.stop_host('host2')

        self.give_up_the_other('host1')

        self.restart_host('host2')
        self.assert_ended('reverted')

    @pytest.mark.periodic
    def test_a_destination_that_cannot_start_the_guest_again_is_too(self):
        self.stuck()

        self.give_up_the_other('host1')

        self.assert_ended('error')

    @pytest.mark.periodic
    def test_the_source_is_beyond_repair(self):
        self.resized()
        self.stop_host('host1')

        self.give_up_the_other('host2')

        self.server.settle('ACTIVE')
        self.assertEqual({('host2', self.server.id)}, self.consumers())
        self.restart_host('host1')
        self.assert_ended('confirmed', b'after')

    @pytest.mark.periodic
    def test_the_source_is_lost_just_before_the_commit(self):
        with self.dying('host1', neutron.API, 'migrate_instance_start'):
            self.resize()

        def named():
            self.report('host2')
            return fleet_commands.audit(self)

        with mock.patch.object(ledger, 'PATIENCE', 0):
            (row,) = self.wait(named, 'the audit to name the move')
        self.assertEqual('unended', row['status'])
        self.assertIn(f'disk recover {self.server.id}" on host2', row['fix'])
        self.give_up_the_other('host2')

        self.server.settle('ACTIVE')
        self.restart_host('host1')
        self.assert_ended('confirmed')

    @pytest.mark.periodic
    def test_a_revert_erases_nothing_while_the_source_is_down(self):
        self.resized()
        volumes = self.volumes('host2')
        (service,) = self.api.get_services(binary='nova-compute', host='host1')
        self.api.put_service(service['id'], {'forced_down': True})

        self.revert()
        self.wait_for('ERROR')
        self.assertEqual(volumes, self.volumes('host2'))
        self.assertTrue(self.server.domain.isActive())

        self.api.put_service(service['id'], {'forced_down': False})
        self.assert_ended('reverted')

    @pytest.mark.periodic
    def test_the_destination_hangs_up_before_it_has_synced(self):
        refusal = mock.Mock(side_effect=transfer.CopyFailed('It hung up'))
        with self.once(transfer_stream.Sender, 'hand_over', refusal):
            self.resize()

        self.assert_ended('error')

    @pytest.mark.periodic
    def test_the_destination_hangs_up_on_a_source_that_is_cut_off(self):
        sender, left_open = transfer_stream.Sender, []

        def stay(*args):
            left_open.append(args)

        with (
            mock.patch.object(sender, '__exit__', stay),
            self.killed('host1', transfer.Stream, 'verify'),
        ):
            self.resize()
        self.addCleanup(sender.__exit__, *left_open[0])

        self.assert_ended('error')

    @pytest.mark.periodic
    def test_an_older_source_is_lost_just_after_the_commit(self):
        with (
            mock.patch.object(group_moves.ColdMoves, 'hand_over'),
            self.dying('host1', CASTS, 'finish_resize'),
        ):
            self.resize()

        self.give_up_the_other('host2')

        self.server.settle('ACTIVE')
        self.assert_on('host2', True, b'before')

    @pytest.mark.periodic
    def test_a_hard_reboot_withdraws_such_a_revert(self):
        self.resized()
        (service,) = self.api.get_services(binary='nova-compute', host='host1')
        self.api.put_service(service['id'], {'forced_down': True})
        self.revert()
        self.wait_for('ERROR')

        self.ask('reboot', {'type': 'HARD'})

        self.assert_waiting(b'after')

    def deliver_late(self, cast, kept):
        getattr(CASTS(), cast)(*kept.call_args.args, **kept.call_args.kwargs)
        self.wait(lambda: self.server.show()['status'] == 'ERROR', 'ERROR')
        self.wait(
            lambda: self.report() or self.server.show()['status'] != 'ERROR',
            'the repair',
        )

    @pytest.mark.periodic
    def test_a_confirm_comes_after_recovery_has_done_it(self):
        self.resized()
        self.expect_no_cast()
        with mock.patch.object(CASTS, 'confirm_resize') as cast:
            self.confirm()
        self.assert_ended('confirmed', b'after')

        self.deliver_late('confirm_resize', cast)

        self.assert_ended('confirmed', b'after')

    @pytest.mark.periodic
    def test_a_lost_destination_returns_and_finds_the_cast(self):
        with mock.patch.object(CASTS, 'finish_resize') as cast:
            self.resize()
            self.wait(lambda: cast.called, 'the cast')
        self.stop_host('host2')
        self.give_up_the_other('host1')
        self.restart_host('host2')
        self.assert_ended('error')

        self.deliver_late('finish_resize', cast)

        self.assert_ended('error')

    @pytest.mark.periodic
    def test_an_evacuated_server_is_not_revived_on_its_source(self):
        with self.dying('host1', neutron.API, 'migrate_instance_start'):
            self.resize()
        self.ask('os-resetState', {'state': 'error'})
        (service,) = self.api.get_services(binary='nova-compute', host='host1')
        self.api.put_service(service['id'], {'forced_down': True})
        self.ask('evacuate', {})
        self.wait(lambda: self.migration.status == 'done', 'the evacuation')

        self.restart_host('host1')

        self.wait(lambda: not self.moves(), 'the move to end')
        self.assert_left('host2')
        self.assertEqual({('host2', self.server.id)}, self.consumers())


@pytest.mark.periodic
class OneHostTest(_EachWindow, _Moves):
    DEST = 'host1'

    def test_a_start_is_tried_again_after_a_long_outage(self):
        self.stuck()

        with mock.patch.object(cold_facts, '_RETRY_SECONDS', 0):
            self.assert_waiting(b'after')

    def test_a_volume_that_only_its_owner_can_open_needs_a_hard_reboot(self):
        connect = STOCK._connect_volume

        def needing_a_key(driver, context, *args, **kwargs):
            if not context.user_id:
                raise OSError('The key manager wants a token')
            return connect(driver, context, *args, **kwargs)

        with mock.patch.object(STOCK, '_connect_volume', needing_a_key):
            with self.failing(neutron.API, 'migrate_instance_start'):
                self.resize()
            self.wait(lambda: 'server to ERROR' in self.log.output, 'its end')
            self.wait_for('ERROR')

            self.ask('reboot', {'type': 'HARD'})

            self.assert_ended('error')

    def test_a_revert_that_comes_twice_erases_nothing_more(self):
        self.resized()
        with mock.patch.object(CASTS, 'revert_resize') as cast:
            self.expect_no_cast()
            self.revert()
        self.assert_ended('reverted')

        CASTS().revert_resize(*cast.call_args.args)

        self.wait(lambda: 'undone already' in self.server.fault, 'a refusal')
        self.server.settle('ACTIVE')
        self.assertEqual(b'before', self.server.read())
        self.assert_left('host1')


def test_a_second_try_converts_no_file_twice(tmp_path):
    names = ['disk', 'disk.local']
    for name in names:
        (tmp_path / name).touch()
    disks = [{'path': f'/on/the/source/{n}', 'type': 'raw'} for n in names]
    data = {
        'disk_info': json.dumps(disks),
        'inodes': cold_journal._inodes(tmp_path, json.dumps(disks)),
    }
    # As Nova replaces a raw file.
    (tmp_path / 'disk_qcow').touch()
    (tmp_path / 'disk_qcow').rename(tmp_path / 'disk')

    left = cold_journal.unconverted(mock.Mock(data=data), tmp_path)

    assert json.loads(left) == disks[1:]
