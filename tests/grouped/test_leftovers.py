"""nova-compute retires the volumes that the database proves unwanted."""

import contextlib
from unittest import mock
import uuid

from nova import objects
from nova.virt.libvirt import driver as libvirt_driver

from nova_serials.groups import spec
from nova_serials.servers import links
from nova_serials.virt.grouped import cleanup
from tests.rigs.nova import grouped_cloud

STOCK = libvirt_driver.LibvirtDriver


class LeftoversTest(grouped_cloud.GroupedCloud):
    def setUp(self):
        super().setUp()
        self.add_host(fast=[2200])
        self.flavor_id = self.grouped_flavor(root_in='fast')
        self.server = self.boot(self.flavor_id)
        self.server.write(b'mine')
        self.before = self.volumes()

    @contextlib.contextmanager
    def missing_the_clean_up(self):
        """As when the group is broken at that moment."""
        with mock.patch.object(cleanup.Cleanup, '_retire_all'):
            yield
        self.assertEqual(self.before, self.volumes())

    def after_a_period(self):
        self.report()
        return self.volumes()

    def test_a_deleted_servers_volume_goes_once_it_is_closed(self):
        device = self.server.paths['disk']
        with self.missing_the_clean_up():
            self.server.delete()

        with open(device, 'rb'):
            self.assertEqual(self.before, self.after_a_period())
        self.assertEqual([], self.after_a_period())

    def test_the_source_of_a_move_goes_once_that_is_confirmed(self):
        self.add_host('host2', fast=[1100])
        with self.without_journal():
            self.server.migrate()
        self.assertEqual(self.before, self.after_a_period())
        with self.missing_the_clean_up():
            self.server.confirm()

        self.assertEqual([], self.after_a_period())
        self.server.hard_reboot()
        self.assertEqual(b'mine', self.server.read())

    def test_the_source_of_a_failed_move_waits_for_the_operator(self):
        self.add_host('host2', fast=[1100])
        with (
            self.without_journal(),
            mock.patch.object(STOCK, '_create_guest', side_effect=OSError),
        ):
            self.server.attempt(self.server.migrate)
        self.assertEqual('host2', self.server.host)

        self.assertEqual(self.before, self.after_a_period())

    def test_so_does_the_volume_of_a_server_that_the_cell_does_not_know(self):
        name = f'nova-{uuid.uuid4()}-0123abcd-disk'
        self.drives['host1'].door.ensure(
            spec.VolumeSpec(name, 'fast', 8 << 20)
        )

        self.restart_host()

        self.assertIn(name, self.after_a_period())
        self.assertIn(f'no server on this host: {name}.', self.log.output)

    def test_a_source_that_returns_while_its_evacuation_is_queued(self):
        self.add_host('host2', fast=[1100])
        (service,) = self.api.get_services(binary='nova-compute', host='host1')
        self.api.put_service(service['id'], {'forced_down': True})
        manager = self.computes['host2'].manager
        queued = mock.Mock(return_value=None)
        with mock.patch.object(manager, 'rebuild_instance', queued):
            self.api.post_server_action(self.server.id, {'evacuate': {}})

        # There is no destination to ask yet, and Nova then assumes this.
        with mock.patch.object(
            type(manager), '_is_instance_storage_shared', return_value=True
        ):
            self.restart_host('host1')
        (migration,) = objects.MigrationList.get_by_filters(
            self.server.instance.obj_context, {}
        )
        self.assertEqual('completed', migration.status)
        self.assertEqual(self.before, self.after_a_period(), 'it may fail')
        manager.rebuild_instance(
            *queued.call_args.args, **queued.call_args.kwargs
        )

        self.assertEqual('host2', self.server.host)
        self.assertEqual([], self.after_a_period())

    def test_a_build_is_not_taken_for_an_orphan(self):
        link, reporter = links.replace, self.computes['host1'].driver._reporter

        def rescan_first(*args):
            reporter._applied = None
            self.computes['host1'].driver.get_available_resource('host1')
            return link(*args)

        with mock.patch.object(links, 'replace', rescan_first):
            self.boot(self.flavor_id)

        self.assertNotIn('no server on this host', self.log.output)
