"""Moves of grouped disks, between hosts that share their instances_path."""

import errno
import hashlib
import os
import re
import threading
from unittest import mock
import uuid

import fixtures
from nova import exception
import nova.conf
from nova.policies import servers as server_policies
from nova.tests.fixtures import libvirt as fakelibvirt
from nova.virt.libvirt import driver as libvirt_driver

from nova_serials.groups import spec
from nova_serials.moves import transfer
from nova_serials.moves.hosts import transfer_stream
from nova_serials.servers import disk_lists
from nova_serials.servers import layouts
from nova_serials.servers.access import contents
from nova_serials.servers.access import disk_files
from nova_serials.virt.grouped.cold import reception
from nova_serials.virt.grouped.live import live_migration
from nova_serials.virt.grouped.moving.arrival import Arrival
from tests.rigs.drives import library
from tests.rigs.drives import loop_devices
from tests.rigs.nova import grouped_cloud

CONF = nova.conf.CONF
STOCK = libvirt_driver.LibvirtDriver
MIGRATE = {'migrate': {'host': 'host2'}}


class _Moves(grouped_cloud.GroupedCloud):
    def start(self, **second_host):
        self.add_host(fast=[2200], slow=[3200])
        if second_host:
            self.add_host('host2', **second_host)
        flavor = self.grouped_flavor(1, 0, 8, root_in='fast', swap_in='fast')
        server = self.boot(flavor, host='host1')
        server.write(b'before')
        return server

    def states(self, server):
        pattern = rf'The move of server {server.id} is (\w+)'
        return ' '.join(re.findall(pattern, self.stdlog.logger.output))

    def assert_untouched(self, server, volumes):
        self.assertEqual('ACTIVE', server.show()['status'])
        self.assertEqual('host1', server.host)
        self.assertTrue(server.domain.isActive())
        self.assertEqual(b'before', server.read())
        self.assertEqual(volumes, self.volumes('host1'))
        self.assertEqual([], self.volumes('host2'))


class MovesTest(_Moves):
    def test_the_source_keeps_its_copy_until_the_move_is_confirmed(self):
        server = self.start(fast=[2200])
        volumes, serials = self.volumes(), server.block_serials

        server.migrate()
        self.assertEqual(b'before', server.read())
        self.assertEqual(volumes, self.volumes('host1'))
        server.write(b'after')
        server.revert()
        self.assert_untouched(server, volumes)

        server.migrate()
        server.confirm()
        server.hard_reboot()
        self.assertEqual([], self.volumes('host1'))
        self.assertEqual(b'before', server.read())
        self.assertEqual(serials, server.block_serials)
        steps = 'reserved copying verified switched'
        self.assertEqual(f'{steps} {steps} released', self.states(server))

    def test_the_stream_is_as_released(self):
        server = self.start()
        size, destination = 3 * transfer.CHUNK - 4096, mock.Mock()
        data = bytes(transfer.CHUNK) + os.urandom(size - transfer.CHUNK)
        loop_devices.write(server.paths['disk'], data)
        door = self.drives['host1'].door
        root = max(door.overview().volumes, key=lambda volume: volume.size)
        source = contents.idle(door, root.name, size)
        stream = transfer.Stream({'disk': source}, destination)

        stream.copy(bool)
        stream.verify(bool)

        digest = hashlib.sha256(str(size).encode())
        for offset in (4 << 20, 8 << 20):
            digest.update(offset.to_bytes(8, 'big') + data[offset:][: 4 << 20])
        destination.verify.assert_called_once_with(
            'disk', size, digest.hexdigest()
        )

    def test_a_resize_on_one_host_grows_into_another_group(self):
        server = self.start()
        volumes = self.volumes()
        larger = self.grouped_flavor(
            2, 1, 0, root_in='slow', ephemeral_in='slow'
        )

        server.resize_to(larger)
        self.assertEqual({'disk': 2048, 'disk.local': 1024}, server.sizes)
        server.write(b'after')
        server.revert()
        self.assertEqual(volumes, self.volumes())
        self.assertEqual({'disk': 1024, 'disk.swap': 8}, server.sizes)

        server.resize_to(larger)
        server.confirm()
        self.assertEqual(b'before', server.read())
        self.assertEqual(2, len(self.volumes()))
        groups = [v.group for v in library.volumes(self.drives['host1'].door)]
        self.assertEqual(['slow', 'slow'], groups)


class LeavingTest(_Moves):
    def test_swap_leaves_its_group_for_storage_that_takes_no_files(self):
        server = self.start()
        refusal = disk_files.NoFiles('A host on LVM')

        with mock.patch.object(reception, 'storage', side_effect=refusal):
            server.resize_to(self.grouped_flavor(1, 0, 8, root_in='slow'))
        server.confirm()

        self.assertEqual({'disk': 1024}, server.sizes)
        self.assertIn('disk.swap', server.serials)
        self.assertEqual(b'before', server.read())

    def test_disks_that_become_files_are_announced(self):
        files = disk_files.Incoming(
            str(uuid.uuid4()), '0123abcd', {'disk': 1 << 30}
        )
        arrival = Arrival({}, [], files)

        announced = arrival.announce('[]')

        self.assertEqual(arrival, Arrival.announced(announced))


class DeleteTest(_Moves):
    # The API must answer while the copy continues.
    CAST_AS_CALL = False

    def delete_during(self, server, move, owner, method):
        """Hold a move in a method, until the driver is told to delete."""
        held, told = threading.Event(), threading.Event()
        driver = self.computes['host1'].driver
        step, destroy = getattr(owner, method), driver.destroy

        def hold(*args, **kwargs):
            held.set()
            self.wait(told.is_set, 'the delete to reach the driver')
            return step(*args, **kwargs)

        def tell(*args, **kwargs):
            told.set()
            return destroy(*args, **kwargs)

        with (
            mock.patch.object(owner, method, hold),
            mock.patch.object(driver, 'destroy', tell),
        ):
            self.api.post_server_action(server.id, move)
            self.wait(held.is_set, f'the move to reach {method}')
            self.api.delete_server(server.id)
            self.wait(lambda: not self.api.get_servers(), 'the delete')

        for host, provider in self.compute_rp_uuids.items():
            self.assertEqual([], self.volumes(host))
            self.assertEqual([], self.connection(host).listAllDomains())
            self.wait(
                lambda p=provider: (
                    not self._get_allocations_by_provider_uuid(p)
                ),
                'the allocations to go',
            )

    def note_reads(self):
        """Return a list that gains the thread of each chunk that is read."""
        threads, read = [], os.preadv

        def note(*args):
            if len(args[1][0]) == transfer.CHUNK:
                threads.append(threading.get_native_id())
            return read(*args)

        self.useFixture(fixtures.MockPatchObject(os, 'preadv', note))
        return threads

    def test_a_copy_blocks_no_green_thread_and_a_delete_stops_it(self):
        server = self.start()
        resize = {'resize': {'flavorRef': self.grouped_flavor(root_in='slow')}}
        threads = self.note_reads()

        self.delete_during(server, resize, transfer.Intake, 'write')

        # The disk has 256 chunks. The first was being written, and two
        # were read ahead.
        self.assertEqual(3, len(threads))
        self.assertNotIn(threading.get_native_id(), threads)

    def test_a_delete_stops_a_copy_to_another_host(self):
        server = self.start(fast=[2200])
        threads = self.note_reads()

        self.delete_during(server, MIGRATE, transfer_stream.Sender, 'write')

        self.assertEqual(3, len(threads))

    def test_a_delete_while_the_copy_is_verified_erases_it(self):
        server = self.start(fast=[2200])

        self.delete_during(server, MIGRATE, transfer_stream.Sender, 'verify')


class CrossCellTest(_Moves):
    NUMBER_OF_CELLS = 2

    def test_the_source_keeps_its_disks_until_the_resize_is_confirmed(self):
        self.flags(allow_resize_to_same_host=False, long_rpc_timeout=600)
        self.policy.set_rules(
            {server_policies.CROSS_CELL_RESIZE: '@'}, overwrite=False
        )
        self.add_host(cell='cell1', fast=[1100])
        self.add_host('host2', cell='cell2', fast=[2200])
        server = self.boot(self.grouped_flavor(root_in='fast'), host='host1')
        server.write(b'before')
        volumes, serials = self.volumes(), server.block_serials
        larger = self.grouped_flavor(2, root_in='fast')

        server.resize_to(larger)
        self.assertEqual(volumes, self.volumes('host1'))
        server.write(b'after')
        server.revert()
        self.assert_untouched(server, volumes)

        server.resize_to(larger)
        server.confirm()
        self.assertEqual('host2', server.host)
        self.assertEqual({'disk': 2048}, server.sizes)
        self.assertEqual(serials, server.block_serials)
        self.wait(lambda: not self.volumes('host1'), 'the erase')


class RefusalsTest(_Moves):
    # As a call, the failure would reach prep_resize, which sets ERROR.
    CAST_AS_CALL = False

    def fault_of(self, server, action, body):
        before = server.fault
        self.api.post_server_action(server.id, {action: body})
        self.wait(lambda: server.fault != before, 'a fault')
        server.settle()
        # The allocation goes back to the instance last.
        provider = self.compute_rp_uuids['host1']
        self.wait(
            lambda: (
                list(self._get_allocations_by_provider_uuid(provider))
                == [server.id]
                and len(self._get_allocations_by_server_uuid(server.id)) == 1
            ),
            'the allocation',
        )
        self.wait(lambda: not self.moves(), 'the move to end')
        return server.fault

    def test_what_cannot_be_done_is_refused_while_the_guest_runs(self):
        server = self.start(fast=[2200])
        volumes = self.volumes()
        power_off = self.useFixture(
            fixtures.MockPatchObject(STOCK, 'power_off')
        ).mock

        def resize(flavor):
            return self.fault_of(server, 'resize', {'flavorRef': flavor})

        live = {'host': 'host2', 'block_migration': 'auto'}
        self.fault_of(server, 'os-migrateLive', live)
        self.assertIn('cannot migrate live', self.stdlog.logger.output)

        # Behind the scheduler's back.
        others = self.drives['host2'].door
        others.ensure(spec.VolumeSpec('other', 'fast', 2000 << 20))
        self.assertIn(
            'Group fast has only',
            self.fault_of(server, 'migrate', {'host': 'host2'}),
        )
        others.delete('other')
        self.report('host2')

        aside = os.path.join(CONF.instances_path, f'{server.id}_resize')
        os.mkdir(aside)
        self.assertIn(
            'An earlier move has left',
            self.fault_of(server, 'migrate', {'host': 'host2'}),
        )
        os.rmdir(aside)

        wrong = self.grouped_flavor(
            root_in='slow', specs={'resources:DISK_GB': '1'}
        )
        self.assertIn('resources:DISK_GB=0', resize(wrong))

        power_off.assert_not_called()
        self.assert_untouched(server, volumes)

    def test_disks_arrive_only_for_a_move_that_nova_has_under_way(self):
        server = self.start(fast=[2200])
        volumes = self.volumes()
        home = os.path.join(CONF.instances_path, server.id)
        disk_list = layouts.renewed(server.id, disk_lists.load(home))

        with self.assertRaisesRegex(transfer.CopyFailed, 'Nova has no migr'):
            transfer_stream.Sender(self.receiver, 'x', disk_list).__enter__()

        self.assert_untouched(server, volumes)

    def test_a_host_that_encrypts_takes_no_plaintext(self):
        server = self.start(fast=[2200])
        volumes, enter = self.volumes(), transfer_stream.Sender.__enter__

        def encrypting(sender):
            # The hosts share one configuration, and the source has checked.
            self.flags(enabled=True, group='ephemeral_storage_encryption')
            return enter(sender)

        with mock.patch.object(
            transfer_stream.Sender, '__enter__', encrypting
        ):
            fault = self.fault_of(server, 'migrate', {'host': 'host2'})

        self.assertIn("127.0.0.2: Nova's own ephemeral encryption", fault)
        self.assert_untouched(server, volumes)

    def test_an_encrypted_disk_does_not_migrate_live_in_plain_text(self):
        self.add_host(fast=[2200])
        self.add_host('host2', fast=[2200])
        flavor = self.grouped_flavor(root_in='fast', encrypted='1')
        server = self.boot(flavor, host='host1')
        self.flags(migration_network_is_encrypted=False, group='grouped_disks')

        with mock.patch.object(
            STOCK, '_check_shared_storage_test_file', return_value=False
        ):
            live = {'host': 'host2', 'block_migration': 'auto'}
            self.fault_of(server, 'os-migrateLive', live)

        self.assertIn('in plain text; migrate', self.stdlog.logger.output)
        self.assertEqual('ACTIVE', self.api.get_server(server.id)['status'])
        self.flags(live_migration_with_native_tls=True, group='libvirt')
        driver = self.computes['host1'].driver
        live_migration._refuse_plain_text(
            driver._grouped.disk_list(server.instance)
        )

    def test_live_migration_is_refused_in_a_tunnel(self):
        server = self.start(fast=[2200])
        volumes = self.volumes()
        self.flags(live_migration_tunnelled=True, group='libvirt')

        with mock.patch.object(
            STOCK, '_check_shared_storage_test_file', return_value=False
        ):
            live = {'host': 'host2', 'block_migration': 'auto'}
            self.fault_of(server, 'os-migrateLive', live)

        self.assertIn(
            'live_migration_tunnelled; turn', self.stdlog.logger.output
        )
        self.assert_untouched(server, volumes)

    def test_the_check_refuses_a_disk_that_qemu_cannot_grow(self):
        server = self.start(fast=[2200])
        driver = self.computes['host1'].driver
        # So says QEMU of a disk that a move has put on a larger volume.
        fixed = fakelibvirt.make_libvirtError(
            fakelibvirt.libvirtError, 'Cannot resize fixed-size raw disks'
        )

        with (
            mock.patch.object(
                STOCK, '_check_shared_storage_test_file', return_value=False
            ),
            mock.patch.multiple(
                type(server.domain),
                blockInfo=mock.Mock(return_value=[1 << 20] * 3),
                blockResize=mock.Mock(side_effect=fixed),
            ),
            self.assertRaisesRegex(
                exception.MigrationPreCheckError, 'hard reboot it first'
            ),
            driver._live_moves.checking_source(server.instance, mock.Mock()),
        ):
            pass

    def test_a_failed_copy_leaves_the_guest_running_on_its_source(self):
        server = self.start(fast=[2200])
        volumes = self.volumes()
        write = transfer_stream.Sender.write

        def corrupt(sender, disk, offset, data):
            write(sender, disk, offset, b'?' + data[1:])

        with mock.patch.object(transfer_stream.Sender, 'write', corrupt):
            fault = self.fault_of(server, 'migrate', {'host': 'host2'})

        self.assertIn('The copy of disk differs from the original', fault)
        self.assert_untouched(server, volumes)
        self.assertEqual('reserved copying abandoned', self.states(server))

    def test_a_failure_of_the_last_write_is_not_missed(self):
        server = self.start(fast=[64])
        volumes, write = self.volumes(), os.pwritev
        resize = {'flavorRef': self.grouped_flavor(root_in='slow')}

        def fail(descriptor, buffers, offset):
            if offset == len(buffers[0]) == transfer.CHUNK:
                raise OSError(errno.EIO, 'Input/output error')
            return write(descriptor, buffers, offset)

        with mock.patch.object(os, 'pwritev', fail):
            fault = self.fault_of(server, 'resize', resize)

        self.assertIn('Cannot write disk: Input/output error', fault)
        self.assert_untouched(server, volumes)
