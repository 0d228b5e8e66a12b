"""Disks that grow by a resize or by ``volume extend``, in Nova's flows."""

import json
import os
import subprocess
import sys
from unittest import mock

from nova import exception
from nova.policies import servers as server_policies
import pytest

from nova_serials.identity import size_record
from nova_serials.servers import disk_lists
from nova_serials.servers import growth
from nova_serials.virt.grouped import disks as group_disks
from nova_serials.virt.grouped import growing
from tests.rigs.nova import fake_server
from tests.rigs.nova import grouped_cloud

EPHEMERAL = 'disk.eph0'
periodic = pytest.mark.periodic


class _Growing(grouped_cloud.GroupedCloud):
    def data_flavor(self, gib):
        return self.grouped_flavor(ephemeral=gib, ephemeral_in='fast')

    def mapped(self, server):
        return sorted(
            b.volume_size for b in server.bdms if b.source_type == 'blank'
        )

    def recorded(self, server):
        sizes = size_record.load(server.instance.system_metadata)
        return {name: size >> 20 for name, size in sizes.items()}

    def volume(self, server, disk):
        return disk_lists.load(group_disks.directory_of(server.instance))[
            disk
        ].name

    def extend(self, server, mib, disk=EPHEMERAL, host=None, name=None):
        """Return what the command has complained of."""
        drives = self.drives[host or server.host]
        done = subprocess.run(
            [
                os.path.join(os.path.dirname(sys.executable), 'nova-serials'),
                *('volume', 'extend', name or self.volume(server, disk)),
                *(f'--size={mib}M', '--format=json'),
                f'--config-file={drives.config_file}',
                f'--config-file={self.directory}/instances.conf',
            ],
            capture_output=True,
            text=True,
        )
        if done.returncode == 0:
            assert json.loads(done.stdout)['size'] == mib << 20
        return done.stderr

    def killed(self, *methods):
        """Leave steps out, as a kill of nova-compute would."""
        steps = dict.fromkeys(methods, mock.DEFAULT)
        return mock.patch.multiple(growing.Growing, **steps)


class ResizeTest(_Growing):
    def test_the_flavors_ephemeral_grows_and_a_revert_undoes_it(self):
        self.add_host(fast=[1100])
        self.add_host('host2', fast=[2100])
        server = self.boot(self.data_flavor(1), host='host1')
        server.write(b'before', EPHEMERAL)
        serials, larger = server.block_serials, self.data_flavor(2)

        def state():
            self.assertEqual(b'before', server.read(EPHEMERAL))
            self.assertEqual(serials, server.block_serials)
            size = server.sizes[EPHEMERAL]
            return size, self.mapped(server), self.recorded(server)

        server.resize_to(larger)
        self.assertEqual((2048, [1], {EPHEMERAL: 2048}), state())
        self.assertIn('confirm or revert', self.extend(server, 2050))
        server.revert()
        self.assertEqual((1024, [1], {}), state())

        self.wait_for_eraser('host2')
        server.resize_to(larger)
        server.confirm()
        self.assertEqual([2], self.mapped(server))
        # The periodic task leaves a server alone while its move is open.
        self.wait(lambda: all(m.resting for m in self.moves()), 'the move')
        self.report('host2')
        self.assertEqual((2048, [2], {}), state())

    @periodic
    def test_what_a_kill_has_left_out_is_put_right(self):
        self.add_host(fast=[3200])
        server = self.boot(self.data_flavor(1))
        larger = self.data_flavor(2)

        server.resize_to(larger)
        with self.killed('keep'):
            server.revert()
        self.report()
        self.assertEqual(
            ([1], {}), (self.mapped(server), self.recorded(server))
        )

        self.volumes()
        with self.killed('left', 'confirmed'):
            server.resize_to(larger)
            server.confirm()
        self.assertEqual([1], self.mapped(server))
        self.restart_host()
        self.assertEqual([2], self.mapped(server))

    @periodic
    def test_it_grows_again_with_a_late_mapping_and_no_first_flavor(self):
        self.add_host(fast=[3100, 3100])
        first = self.data_flavor(1)
        server = self.boot(first)
        with self.killed('left', 'confirmed'):
            server.resize_to(self.data_flavor(2))
            server.confirm()
        self.api.delete_flavor(first)
        self.volumes()

        server.resize_to(self.data_flavor(3))

        self.assertEqual({EPHEMERAL: 3072}, server.sizes)
        self.assertEqual([2], self.mapped(server))

    @periodic
    def test_sizes_that_a_tenant_chose_stay(self):
        self.add_host(fast=[5200])
        for chosen in ([1], [1, 1]):
            image = self.image()
            bdms = [fake_server.ephemeral(size=size) for size in chosen]
            bdms.append(fake_server.root(image))
            server = self.boot(self.data_flavor(2), bdms, imageRef=image)
            server.resize_to(self.data_flavor(3))
            server.confirm()
            self.assertEqual({1024}, set(server.sizes.values()))
            self.assertEqual(chosen, self.mapped(server))
            server.delete()
            self.volumes()

    @periodic
    def test_a_disk_that_an_older_release_did_not_grow_catches_up(self):
        self.add_host(fast=[2100])
        self.add_host('host2', fast=[2100])
        server = self.boot(self.data_flavor(1), host='host1')
        with mock.patch.object(growth, 'floors_after_resize', return_value={}):
            server.resize_to(self.data_flavor(2))
            server.confirm()
        self.report(server.host)
        server.rebuild()
        self.assertEqual({EPHEMERAL: 1024}, server.sizes)
        self.volumes('host1')

        server.migrate()
        server.confirm()

        self.assertEqual({EPHEMERAL: 2048}, server.sizes)
        self.assertEqual([2], self.mapped(server))


@periodic
class CrossCellTest(_Growing):
    NUMBER_OF_CELLS = 2

    def test_the_ephemeral_is_built_in_its_new_size(self):
        self.flags(allow_resize_to_same_host=False, long_rpc_timeout=600)
        self.policy.set_rules(
            {server_policies.CROSS_CELL_RESIZE: '@'}, overwrite=False
        )
        self.add_host(cell='cell1', fast=[1100])
        self.add_host('host2', cell='cell2', fast=[2200])
        server = self.boot(self.data_flavor(1), host='host1')
        larger = self.data_flavor(2)

        server.resize_to(larger)
        server.revert()
        self.assertEqual(
            ([1], {}), (self.mapped(server), self.recorded(server))
        )

        self.volumes('host2')
        server.resize_to(larger)
        server.confirm()
        self.assertEqual({EPHEMERAL: 2048}, server.sizes)
        self.assertEqual({EPHEMERAL: 2048}, self.recorded(server))
        self._run_periodics(raise_on_error=True)
        self.assertEqual([2], self.mapped(server))


class ExtendTest(_Growing):
    def start(self, **second_host):
        self.add_host(fast=[2100])
        server = self.boot(self.data_flavor(1))
        server.write(b'before', EPHEMERAL)
        if second_host:
            self.add_host('host2', **second_host)
        return server

    def test_the_size_is_reserved_wherever_the_server_goes(self):
        server = self.start(fast=[2100])

        def check():
            self.assertEqual({EPHEMERAL: 1200}, server.sizes)
            self.assertEqual({EPHEMERAL: 1200}, self.recorded(server))
            self.assertEqual([1], self.mapped(server))
            self.assertEqual((2, 1), self.inventory(name=server.host))

        self.assertEqual('', self.extend(server, 1200))
        check()
        server.migrate()
        server.confirm()
        self.assertEqual(b'before', server.read(EPHEMERAL))
        check()
        self.volumes('host1')
        self.report('host1')
        self.assertEqual((2, 0), self.inventory(name='host1'))
        server.shelve()
        server.unshelve()
        check()

    @periodic
    def test_a_rebuild_an_evacuation_and_a_resize_keep_it(self):
        # Each resize goes to the other host.
        self.flags(allow_resize_to_same_host=False)
        server = self.start(fast=[2100])
        self.assertEqual('', self.extend(server, 1200))

        def resize(gib):
            for host in self.drives:
                self.volumes(host)
            self.flags(host=server.host)
            server.resize_to(self.data_flavor(gib))
            server.confirm()

        for operation in (server.rebuild, server.evacuate, lambda: resize(1)):
            operation()
            self.assertEqual({EPHEMERAL: 1200}, server.sizes)
        resize(2)
        self.report(server.host)
        self.assertEqual({EPHEMERAL: 2048}, server.sizes)
        self.assertEqual({}, self.recorded(server))

    @periodic
    def test_a_host_without_the_room_is_not_chosen(self):
        server = self.start(fast=[1100])
        self.assertEqual('', self.extend(server, 1200))
        driver = self.computes['host2'].driver

        with self.assertRaisesRegex(exception.MigrationPreCheckError, 'fit'):
            driver._live_moves.check_destination(server.instance)
        server.attempt(server.migrate)

        self.assertIn('DiskGroupFilter returned 0', self.stdlog.logger.output)
        self.assertEqual('host1', server.host)

    @periodic
    def test_it_cannot_leave_its_group_for_room_that_nobody_pays_for(self):
        server = self.start()
        self.assertEqual('', self.extend(server, 1200))

        fault = server.attempt(lambda: server.resize_to(self.flavor(1, 1, 0)))

        self.assertIn('disk.eph0 has grown to 1200 MiB', fault)

    def test_it_is_refused_during_a_move_and_finishes_after_a_kill(self):
        server = self.start()
        door, name = self.drives['host1'].door, self.volume(server, EPHEMERAL)
        instance = server.instance
        instance.task_state = 'migrating'
        instance.save()

        self.assertIn('is busy (migrating)', self.extend(server, 1200))
        self.assertEqual({EPHEMERAL: 1024}, server.sizes)

        # The command is killed before it can tell nova-compute.
        door.extend(name, 1200 << 20)
        self.report()
        self.assertEqual({}, self.recorded(server))
        instance.task_state = None
        instance.save()
        self.report()
        self.assertEqual({EPHEMERAL: 1200}, self.recorded(server))

        door.extend(name, 1300 << 20)
        server.shelve()
        self.assertEqual({EPHEMERAL: 1300}, self.recorded(server))

    @periodic
    def test_the_copy_that_is_kept_for_a_revert_does_not_grow(self):
        server = self.start(fast=[2100])
        kept = self.volume(server, EPHEMERAL)
        server.migrate()

        said = self.extend(server, 1200, host='host1', name=kept)

        self.assertIn('is not a present disk', said)

    @periodic
    def test_a_live_migration_announces_the_size_that_qemu_has(self):
        server = self.start()
        driver = self.computes['host1'].driver
        name = self.volume(server, EPHEMERAL)
        self.drives['host1'].door.extend(name, 1200 << 20)

        def resized_from(mib):
            with mock.patch.multiple(
                type(server.domain),
                blockInfo=mock.Mock(return_value=[mib << 20] * 3),
                blockResize=(resize := mock.Mock()),
            ):
                said = driver._live_moves.announce(server.instance, '[]')
            self.assertIn(f'"size": {1200 << 20}', said)
            return [call.args[1] >> 20 for call in resize.mock_calls]

        self.assertEqual([1200], resized_from(1024))
        # It would be cut down.
        self.assertEqual([], resized_from(1300))
