"""Cold migration, resize and growing of servers with disks on Ceph."""

import dataclasses
from unittest import mock

import fixtures
from nova.policies import servers as server_policies
from nova.virt.libvirt import imagebackend
import pytest

from nova_serials.groups.policies.rbd import pool as rbd_pool
from nova_serials.groups.pools.shared import record as records
from nova_serials.moves import transfer
from nova_serials.moves.hosts import recoverer
from nova_serials.moves.hosts import transfer_stream
from tests.grouped import test_cold_recovery as recovery
from tests.grouped import test_growing
from tests.rigs.ceph import cluster
from tests.rigs.drives import encrypted
from tests.rigs.nova import fake_libvirt
from tests.rigs.nova import shared_server

EPHEMERAL = 'disk.eph0'
periodic = pytest.mark.periodic


class _Moves(shared_server.Cloud):
    def setUp(self):
        super().setUp()
        self.useFixture(
            fixtures.MockPatchObject(recoverer, 'RESTING_PAUSE', 1)
        )

    def two_hosts(self, **groups):
        self.fenced = self.ceph.fenced()
        self.flags(allow_resize_to_same_host=False)
        self.add_host(**groups)
        self.add_host('host2', **groups)

    def started(self, flavor):
        server = self.boot(flavor, host='host1')
        server.write(b'before')
        return server

    def assert_ended(self, server):
        self.wait(lambda: not self.moves(), 'the move to end')
        self.assert_only(server)

    def there_and_back(self, server, flavor):
        """Revert a resize, and then confirm it."""
        serials, places = server.block_serials, server.places
        sizes, text = server.sizes, server.read()
        server.resize_to(flavor)
        self.assertEqual(text, server.read())
        server.write(b'undone')
        server.revert()
        self.assertEqual(
            (text, places, sizes), (server.read(), server.places, server.sizes)
        )
        self.assert_ended(server)

        self.confirm(server, flavor)
        self.assertEqual(
            (text, serials), (server.read(), server.block_serials)
        )

    def confirm(self, server, flavor):
        server._source = server.host
        for host in self.computes:
            self.volumes(host)
        server.resize_to(flavor)
        server.confirm()
        self.assert_ended(server)

    def volumes(self, name='host1'):
        door = self.drives[name].door
        shared = {volume.name for volume in door.overview().shared}
        return [each for each in super().volumes(name) if each not in shared]


class StayingTest(_Moves):
    def test_a_resize_grows_the_image_and_a_revert_rolls_it_back(self):
        self.two_hosts()
        server = self.started(self.grouped_flavor(root_in='ceph'))
        places = server.places

        with mock.patch.object(transfer.Stream, 'send') as send:
            self.there_and_back(server, self.grouped_flavor(2, root_in='ceph'))

        self.assertEqual(
            ('host2', places, {'disk': 2048}, self.fenced),
            (server.host, server.places, server.sizes, self.ceph.fenced()),
        )
        send.assert_not_called()

    @periodic
    def test_an_evacuation_finishes_a_rollback_that_broke_off(self):
        self.two_hosts()
        server = self.started(self.grouped_flavor(root_in='ceph'))
        (entry,) = self.shared_entries(server)
        shared = self.drives['host1'].door.shared
        shared.snapshot([entry.name], 'move')
        server.write(b'undone')
        with (
            mock.patch.object(
                rbd_pool.RbdPool, 'roll_back', side_effect=EOFError
            ),
            pytest.raises(EOFError),
        ):
            shared.roll_back([entry.name], 'move')

        server.evacuate()

        self.assertEqual(b'before', server.read())

    @periodic
    def test_a_migration_copies_only_the_local_disks(self):
        self.two_hosts(fast=[1100])
        flavor = self.grouped_flavor(
            1, 1, 8, root_in='ceph', ephemeral_in='fast', swap_in='ceph'
        )
        server = self.started(flavor)
        server.write(b'data', EPHEMERAL)
        places, serials = server.places, server.block_serials

        server.migrate()
        server.confirm()

        self.assert_ended(server)
        self.assertEqual(
            (b'before', b'data', places, serials, []),
            (
                *(server.read(), server.read(EPHEMERAL), server.places),
                *(server.block_serials, self.volumes('host1')),
            ),
        )

    @periodic
    def test_an_encrypted_disk_grows_and_goes_back(self):
        self.two_hosts()
        for host in self.drives.values():
            encrypted.give_group_secret(host)
        for host in self.computes:
            self.report(host)
            self.report(host)
        small, large = (
            self.grouped_flavor(gib, root_in='ceph', encrypted='true')
            for gib in (1, 2)
        )
        server = self.boot(small, host='host1')
        places = server.places

        def size():
            (entry,) = self.shared_entries(server)
            return entry.guest_size >> 30, server.places

        server.resize_to(large)
        self.assertEqual((2, places), size())
        server.revert()
        self.assertEqual((1, places), size())
        self.assert_ended(server)

    @periodic
    def test_a_server_leaves_a_host_whose_default_storage_is_lvm(self):
        self.two_hosts()
        server = self.started(self.grouped_flavor(root_in='ceph'))
        self.flags(
            images_type='lvm', images_volume_group='nova', group='libvirt'
        )
        self.useFixture(
            fixtures.MockPatchObject(imagebackend.Lvm, 'exists', lambda _: 0)
        )

        server.migrate()

        self.assertEqual(('host2', b'before'), (server.host, server.read()))


class CopyingTest(_Moves):
    def test_a_disk_comes_onto_ceph(self):
        self.two_hosts(fast=[1100])
        server = self.started(self.grouped_flavor(root_in='fast'))

        self.confirm(server, self.grouped_flavor(root_in='ceph'))
        self.assertEqual(
            (b'before', ['disk']), (server.read(), [*server.places])
        )

    @periodic
    def test_a_disk_leaves_ceph(self):
        self.two_hosts(fast=[1100])
        server = self.started(self.grouped_flavor(root_in='ceph'))

        self.there_and_back(server, self.grouped_flavor(root_in='fast'))

        self.assertEqual([], self.ceph.images())

    @periodic
    def test_a_disk_changes_its_pool_on_one_host(self):
        self.add_host()
        server = self.started(self.grouped_flavor(root_in='ceph'))

        fewer = self.grouped_flavor(root_in='ceph', replicas='2')
        self.there_and_back(server, fewer)

        self.assertIn(f'{cluster.POOLS[2]}/', server.places['disk'])

    @periodic
    def test_a_disk_changes_its_group(self):
        self.shared_groups = (
            cluster.group(copies=[3]),
            cluster.group('cheap', copies=[2]),
        )
        self.two_hosts()
        server = self.started(self.grouped_flavor(root_in='ceph'))

        self.there_and_back(server, self.grouped_flavor(root_in='cheap'))

        self.assertIn(f'{cluster.POOLS[2]}/', server.places['disk'])

    @periodic
    def test_only_one_of_the_hosts_has_the_group(self):
        self.flags(allow_resize_to_same_host=False)
        self.add_host()
        on_ceph = self.grouped_flavor(root_in='ceph')
        self.shared_groups = ()
        self.add_host('host2', fast=[1100])
        server = self.started(on_ceph)

        self.there_and_back(server, self.grouped_flavor(root_in='fast'))
        self.assertEqual([], self.ceph.images())
        self.there_and_back(server, on_ceph)


@periodic
class WithoutTheGroupTest(_Moves):
    """Of three hosts, host2 lacks the group. One dies before the confirm."""

    def setUp(self):
        super().setUp()
        self.flags(allow_resize_to_same_host=False)
        self.add_host()
        self.on_ceph = self.grouped_flavor(root_in='ceph')
        self.local = self.grouped_flavor(root_in='fast')
        self.shared_groups = ()
        self.add_host('host2', fast=[1100])

    def add_third(self):
        self.shared_groups = (cluster.group(),)
        self.add_host('host3', fast=[1100])

    def lose(self, host):
        self.computes[host].driver._recoverer.stop()
        self.computes[host].driver._reception.stop()
        (service,) = self.api.get_services(binary='nova-compute', host=host)
        self.api.put_service(service['id'], {'forced_down': True})

    def give_up_the_other(self, server, host):
        self.server = server
        self.flags(host=host)
        recovery._Moves.give_up_the_other(self, host)
        self.wait(lambda: server.show()['status'] == 'ACTIVE', 'ACTIVE')
        self.wait(lambda: not server.instance.migration_context, 'the end')

    def evacuate(self, server, to):
        self.api.post_server_action(
            server.id, {'os-resetState': {'state': 'error'}}
        )
        server.act('evacuate', {'host': to}, None)
        self.assertEqual(to, server.host, server.fault)

    def assert_no_image(self):
        self.wait(lambda: not self.ceph.images(), 'the removal')

    def test_an_evacuation_does_not_revive_the_disk_that_was_left(self):
        server = self.started(self.on_ceph)
        server.resize_to(self.local)
        self.add_third()
        self.lose('host2')

        self.evacuate(server, 'host3')

        self.assertEqual({}, server.places)
        self.assert_no_image()

    def test_a_third_host_clears_up_for_a_lost_source(self):
        server = self.started(self.on_ceph)
        server.resize_to(self.local)
        self.lose('host1')
        self.add_third()
        self.assertEqual(1, len(self.shared_entries(server)))
        self.give_up_the_other(server, 'host2')

        self.restart_host('host3')

        self.assert_no_image()
        self.assertEqual(b'before', server.read())

    def test_a_third_host_clears_up_for_a_lost_destination(self):
        server = self.boot(self.local, host='host2')
        server.write(b'before')
        server.resize_to(self.on_ceph)
        self.lose('host1')
        self.give_up_the_other(server, 'host2')

        self.add_third()

        self.assert_no_image()
        self.assertEqual(b'before', server.read())


class _Refusals(_Moves):
    CAST_AS_CALL = False

    def assert_refused(self, server, reason, action='migrate', body=None):
        before, domain = server.fault, server.domain.ID()
        self.api.post_server_action(server.id, {action: body})
        self.wait(lambda: server.fault != before, 'a fault')
        server.settle('ACTIVE')
        self.assertIn(reason, server.fault)
        self.assertEqual(
            ('host1', domain, True, b'before'),
            (
                *(server.host, server.domain.ID()),
                *(bool(server.domain.isActive()), server.read()),
            ),
        )
        self.assert_ended(server)


@periodic
class RefusalsTest(_Refusals):
    def setUp(self):
        super().setUp()
        self.two_hosts()
        self.server = self.started(self.grouped_flavor(root_in='ceph'))

    def test_a_destination_that_has_lost_the_group(self):
        self.drives['host2'].use_ceph(self.ceph, name='host2')
        self.assert_refused(self.server, 'the same cluster and pools')

    def test_a_destination_that_knows_no_such_stream(self):
        with mock.patch.object(transfer_stream, '_STAYING', 99):
            self.assert_refused(self.server, 'upgrade nova-serials')

    def test_a_pool_that_keeps_its_guests_waiting(self):
        with mock.patch.object(
            rbd_pool.RbdPool, 'stalled', return_value='It lacks copies'
        ):
            self.assert_refused(self.server, 'It lacks copies')

    def test_a_change_of_the_copies_that_is_under_way(self):
        (entry,) = self.shared_entries(self.server)
        image = records.Image.new(entry.name, cluster.POOLS[2], 2)
        change = records.Change(image, 'host2', 'copying')
        self.drives['host1'].door.shared.swap(
            entry, dataclasses.replace(entry, change=change)
        )
        self.assert_refused(self.server, 'changing the copies')


@periodic
class CrossCellTest(_Refusals):
    NUMBER_OF_CELLS = 2

    def test_the_source_refuses_while_the_guest_runs(self):
        self.flags(allow_resize_to_same_host=False, long_rpc_timeout=600)
        self.policy.set_rules(
            {server_policies.CROSS_CELL_RESIZE: '@'}, overwrite=False
        )
        self.add_host(cell='cell1')
        self.add_host('host2', cell='cell2', fast=[1100])
        server = self.started(self.grouped_flavor(root_in='ceph'))
        body = {'flavorRef': self.grouped_flavor(root_in='fast')}

        self.assert_refused(server, 'another cell', 'resize', body)


class ExtendTest(_Moves, test_growing._Growing):
    @periodic
    def test_the_guest_is_told_and_a_migration_keeps_the_size(self):
        self.two_hosts()
        server = self.started(self.grouped_flavor(root_in='ceph'))

        with mock.patch.multiple(
            fake_libvirt.Domain,
            blockInfo=lambda *args: [1 << 30] * 3,
            blockResize=mock.DEFAULT,
        ) as qemu:
            self.assertEqual('', self.extend(server, 1500, 'disk'))
            self.assertEqual(
                ('vda', 1500 << 20), qemu['blockResize'].call_args.args
            )
            server.migrate()

        self.assertEqual(
            ({'disk': 1500}, {'disk': 1500}),
            (server.sizes, self.recorded(server)),
        )


class _BrokenMoves(recovery._Moves, shared_server.Cloud):
    """The root stays, and swap gets a new image in each resize."""

    def grouped_flavor(self, *sizes, **roles):
        return super().grouped_flavor(*sizes, **dict.fromkeys(roles, 'ceph'))

    def volumes(self, name):
        found = self.shared_entries(self.server)
        return [entry for entry in found if entry.host == name]

    def assert_left(self, host):
        super().assert_left(host)
        if host:
            self.assert_only(self.server)
        else:
            self.wait(lambda: not self.ceph.images(), 'the removal')


@periodic
class LostHostTest(_BrokenMoves):
    def test_a_destination_that_is_given_up_can_write_no_more(self):
        self.resized()
        with self.server.opened() as qemu:
            self.computes['host2'].driver._grouped.shared.note_clients(
                self.server.instance
            )
            self.assertTrue(qemu.write(b'after'))
            self.stop_host('host2')

            self.give_up_the_other('host1')

            self.wait_for('ACTIVE')
            self.assertFalse(qemu.write(b'thawed'))
        self.assertEqual(b'before', self.server.read())
        self.assert_only(self.server)

    def test_the_destination_cleans_up_for_a_source_that_is_given_up(self):
        self.resized()
        self.stop_host('host1')

        self.give_up_the_other('host2')

        self.wait_for('ACTIVE')
        self.assertEqual(b'after', self.server.read())
        self.assert_only(self.server)


@periodic
class TwoHostsTest(recovery._EachWindow, _BrokenMoves):
    pass


@periodic
class OneHostTest(recovery._EachWindow, _BrokenMoves):
    DEST = 'host1'
