"""Servers with disks on a Ceph group: one host, and an evacuation."""

import functools
import json
import os
import re
from unittest import mock

import fixtures
from lxml import etree
from nova import objects
import nova.conf
from nova.db.main import api as nova_db
from nova.virt.libvirt import driver as libvirt_driver
from nova.virt.libvirt import guest
import pytest

from nova_serials.db import cells
from nova_serials.servers import disk_lists
from nova_serials.virt import errors
from nova_serials.virt.grouped import shared
from tests.rigs.ceph import cluster
from tests.rigs.drives import loop_devices
from tests.rigs.nova import ceph_cloud
from tests.rigs.nova import fake_server
from tests.rigs.nova import grouped_cloud

CONF = nova.conf.CONF
STOCK = libvirt_driver.LibvirtDriver
OFFSET = 4 << 20


def elements(server):
    """Return the domain's disks on Ceph, by Nova's names."""
    domain = etree.fromstring(server.domain.XMLDesc(0))
    return {
        found[1]: disk
        for disk in domain.xpath('devices/disk')
        if (found := re.search(r'-(disk.*)\.', place(disk)))
    }


def place(disk):
    return disk.xpath('string(source/@name)')


def places(server):
    return {name: place(disk) for name, disk in elements(server).items()}


class _Shared(ceph_cloud.CephCloud):
    def boot_root(self, **roles):
        self.server = self.boot(self.grouped_flavor(root_in='ceph', **roles))
        self.root = places(self.server)['disk']
        self.write(self.root)
        return self.server

    def write(self, image):
        options = self.ceph.options
        loop_devices.run(
            *('qemu-io', '-fraw', f'-cwrite -P 7 {OFFSET} 512'),
            f'rbd:{image}:id={options["rbd_user"]}:conf={self.ceph.conf}',
        )

    def assert_kept(self, *images):
        for image in images or [self.root]:
            self.assertEqual(b'\7' * 4, self.ceph.read(image, OFFSET, 4))

    def assert_images(self, *images):
        self.wait(lambda: len(self.ceph.images()) <= len(images), 'removal')
        self.assertEqual(sorted(images), sorted(self.ceph.images()))

    def entries(self, server):
        return self.drives['host1'].door.shared.of_server(server.id)

    def allocations(self, server):
        found = self._get_allocations_by_server_uuid(server.id)
        return {uuid: found[uuid]['resources'] for uuid in found}

    def holders(self, server):
        return {e.host for e in self.entries(server) if e.held}

    def force_down(self, host, down=True):
        (service,) = self.api.get_services(binary='nova-compute', host=host)
        self.api.put_service(service['id'], {'forced_down': down})

    def evacuate(self, server, to, status='SHUTOFF'):
        self.force_down(server.host)
        server.act('evacuate', {'host': to}, status)

    def come_back(self, host):
        self.restart_host(host)
        self.force_down(host, False)

    def failing_to_start(self):
        return mock.patch.object(
            guest.Guest, 'launch', side_effect=RuntimeError('QEMU has failed')
        )


class OneHostTest(_Shared):
    def setUp(self):
        super().setUp()
        self.add_host(fast=[1100])

    @pytest.mark.periodic
    def test_each_operation_keeps_the_disk(self):
        server = self.boot_root(specs={'quota:disk_read_iops_sec': '90'})
        serial = elements(server)['disk'].findtext('serial')

        for operation in (
            *(server.hard_reboot, server.soft_reboot, server.reboot_host),
            *(server.stop, server.start, server.suspend, server.resume),
            *(server.rescue, server.unrescue),
        ):
            operation()
            disk = elements(server)['disk']
            self.assertEqual(self.root, place(disk))
            self.assertEqual(serial, disk.findtext('serial'))
            self.assertEqual('90', disk.findtext('iotune/read_iops_sec'))
            held = set() if operation == server.stop else {'host1'}
            self.assertEqual(held, self.holders(server))

        self.assert_kept()
        self.assert_images(self.root)

    @pytest.mark.periodic
    def test_novas_cache_mode_for_network_disks_applies(self):
        self.flags(disk_cachemodes=['network=writeback'], group='libvirt')
        self.restart_host()

        driver = elements(self.boot_root())['disk'].find('driver')

        self.assertEqual('writeback', driver.get('cache'))
        self.assertEqual('unmap', driver.get('detect_zeroes'))

    @pytest.mark.periodic
    def test_a_rebuild_and_an_unshelve_make_new_disks(self):
        server = self.boot_root(replicas='2')
        image = grouped_cloud.IMAGE

        server.rebuild()
        rebuilt = places(server)['disk']
        self.assert_images(rebuilt)
        self.assertEqual(bytes(4), self.ceph.read(rebuilt, OFFSET, 4))
        server.shelve()
        self.assert_images()
        server.unshelve()

        (new,) = places(server).values()
        self.assert_images(new)
        self.assertEqual('copies2', new.partition('/')[0])
        self.assertEqual(image, self.ceph.read(new, 0, len(image)))

    @pytest.mark.periodic
    def test_a_rebuild_into_a_pool_that_is_not_offered_is_refused(self):
        server = self.boot_root()
        least = functools.partial(
            self.ceph.command, 'osd pool set', pool='copies3', var='min_size'
        )
        least(val='1')
        self.addCleanup(least, val='2')
        paid = self.allocations(server)

        self.assertIn('min_size', server.attempt(server.rebuild))

        self.assertEqual((2, paid), (len(paid), self.allocations(server)))
        self.assertTrue(server.domain.isActive())
        self.assert_kept()

    @pytest.mark.periodic
    def test_a_build_that_fails_leaves_nothing(self):
        flavor = self.grouped_flavor(1, 0, 8, root_in='ceph', swap_in='ceph')
        with self.failing_to_start():
            server = self.boot(flavor, status='ERROR')

        self.assertEqual([], list(self.entries(server)))
        self.assert_images()

    @pytest.mark.periodic
    def test_a_build_that_could_not_clean_up_is_finished_later(self):
        flavor = self.grouped_flavor(root_in='ceph')
        with (
            self.failing_to_start(),
            mock.patch.object(shared.SharedDisks, 'retire'),
        ):
            server = self.boot(flavor, status='ERROR')
        self.assertEqual(1, len(self.entries(server)))

        self.report()

        self.assert_images()

    @pytest.mark.periodic
    def test_a_lost_disk_list_comes_back_from_the_record(self):
        server = self.boot_root(swap=8, swap_in='fast')
        directory = os.path.join(CONF.instances_path, server.id)
        before = disk_lists.load(directory)
        disk_lists.save(directory, {})

        server.hard_reboot()

        self.assertEqual(before, disk_lists.load(directory))

    @pytest.mark.periodic
    def test_disk_list_shows_the_group_and_no_device(self):
        server = self.boot_root()
        cell = cells.from_url('sqlite://')
        cell.engine = nova_db.get_engine(context=self.cell_context(server.id))

        with mock.patch('nova_serials.cmd.cells.find', return_value=[cell]):
            _, out, _ = self.drives['host1'].cli(
                'disk', 'list', server.id, '-f', 'json'
            )

        (row,) = json.loads(out)
        self.assertEqual(('ceph', None), (row['group'], row['device']))
        self.assertEqual(
            elements(server)['disk'].findtext('serial'), row['serial']
        )

    @pytest.mark.periodic
    def test_a_server_that_is_deleted_while_its_host_is_down(self):
        server = self.boot_root()
        self.force_down('host1')
        server.delete()
        self.assert_kept()

        self.come_back('host1')

        self.assert_images()

    @pytest.mark.periodic
    def test_a_sick_ceph_harms_no_guest_and_a_delete_is_finished_later(self):
        server = self.boot_root()
        run = server.domain.ID()

        with self.ceph.killed(*cluster.OSDS[:2]):
            self.report()
            self.assertIn('Ceph', server.attempt(server.hard_reboot))
            self.assertEqual(run, server.domain.ID())
            server.delete()

        self.wait(lambda: self.report() or not self.ceph.images(), 'removal')

    @pytest.mark.periodic
    def test_nova_compute_starts_and_local_servers_work_without_ceph(self):
        server = self.boot_root()
        local = self.boot(self.grouped_flavor(root_in='fast'))
        run = server.domain.ID()

        with self.ceph.frozen(cluster.MONITOR):
            self.report()
            for operation in (
                server.soft_reboot,
                server.suspend,
                lambda: server.act('createImage', {'name': 'snapshot'}),
                server.shelve,
            ):
                fault = server.attempt(operation)
                self.assertIn('Ceph', fault, operation)
                self.assertEqual(run, server.domain.ID(), operation)
                self.assertTrue(server.domain.isActive(), operation)
            server.domain.destroy()
            instance = server.instance
            instance.vm_state = 'active'
            instance.task_state = 'reboot_pending_hard'
            instance.save()
            self.restart_host()
            local.hard_reboot()
            local.delete()

        self.wait(
            lambda: (
                server.attempt(server.hard_reboot) and server.domain.isActive()
            ),
            'Ceph',
        )
        self.assert_kept()


class EvacuationTest(_Shared):
    def setUp(self):
        super().setUp()
        self.add_host(fast=[1100])

    def boot_and_add_host(self):
        server = self.boot_root()
        self.add_host('host2', fast=[1100])
        return server

    def test_shared_disks_keep_their_data_and_local_ones_start_blank(self):
        image = self.image()
        flavor = self.grouped_flavor(
            1, 1, 64, root_in='ceph', ephemeral_in='fast', swap_in='ceph'
        )
        bdms = [
            fake_server.root(image),
            fake_server.ephemeral('data'),
            fake_server.swap(),
        ]
        server = self.boot(flavor, bdms, imageRef=image)
        images, tagged = places(server), server.tagged
        self.assertEqual(sorted((b.tag, b.uuid) for b in server.bdms), tagged)
        self.assertEqual(b'the image', self.ceph.read(images['disk'], 0, 9))
        self.assertEqual(
            b'SWAPSPACE2', self.ceph.read(images['disk.swap'], 4086, 10)
        )
        for each in images.values():
            self.write(each)
        server.write(b'local', 'disk.eph0')
        self.add_host('host2', fast=[1100])
        self.glance.delete(None, image)

        server.evacuate()

        self.assertEqual((images, tagged), (places(server), server.tagged))
        self.assert_kept(*images.values())
        self.assertEqual(b'', server.read('disk.eph0'))
        self.assertEqual({'host2'}, self.holders(server))
        self.assertEqual([], self.volumes('host1'))
        server.delete()

        self.assert_images()
        self.assertEqual([], list(self.entries(server)))

    def test_a_failed_evacuation_removes_nothing(self):
        server = self.boot_and_add_host()
        paid = self.allocations(server)

        with self.failing_to_start():
            server.attempt(lambda: self.evacuate(server, 'host2'))
        self.assertEqual('host1', server.host)
        self.assertEqual(paid, self.allocations(server))
        self.come_back('host1')
        server.hard_reboot()

        self.assertEqual({'host1'}, self.holders(server))
        self.assert_kept()

    @pytest.mark.periodic
    def test_a_failed_evacuation_can_be_repeated(self):
        server = self.boot_and_add_host()
        with self.failing_to_start():
            server.attempt(lambda: self.evacuate(server, 'host2'))

        self.evacuate(server, 'host2', 'ACTIVE')

        self.assertEqual({'disk': self.root}, places(server))
        self.assert_kept()

    @pytest.mark.periodic
    def test_a_faulty_pool_and_a_resizes_snapshot_do_not_matter(self):
        server = self.boot_and_add_host()
        least = functools.partial(
            self.ceph.command, 'osd pool set', pool='copies2', var='min_size'
        )
        least(val='1')
        self.addCleanup(least, val='2')
        names = [entry.name for entry in self.entries(server)]
        self.drives['host1'].door.shared.snapshot(names, 'a-resize')

        self.evacuate(server, 'host2')

        self.assert_kept()
        self.assertEqual('', self.ceph.run('rbd', 'snap', 'ls', self.root))

    @pytest.mark.periodic
    def test_a_server_whose_rebuild_has_failed_gets_new_disks(self):
        server = self.boot_and_add_host()
        with self.failing_to_start():
            server.attempt(server.rebuild)
        self.assert_images()

        self.evacuate(server, 'host2', 'ACTIVE')

        self.assert_images(places(server)['disk'])

    @pytest.mark.periodic
    def test_a_second_evacuation_goes_back(self):
        server = self.boot_and_add_host()

        server.evacuate()
        server.evacuate()

        self.assertEqual({'host1'}, self.holders(server))
        self.assertEqual({'disk': self.root}, places(server))
        self.assert_kept()

    @pytest.mark.periodic
    def test_the_old_host_returns_in_the_middle(self):
        server = self.boot_and_add_host()
        old, inherit = self.computes['host1'], shared.SharedDisks.inherit

        def after_the_return(disks, instance, planned):
            nodes = old.manager._get_nodes(self.context)
            with mock.patch.object(
                old.manager, '_is_instance_storage_shared', return_value=False
            ):
                old.manager._destroy_evacuated_instances(self.context, nodes)
            return inherit(disks, instance, planned)

        with mock.patch.object(
            shared.SharedDisks, 'inherit', after_the_return
        ):
            self.evacuate(server, 'host2')

        self.assertEqual({'disk': self.root}, places(server))
        self.assert_kept()

    @pytest.mark.periodic
    def test_a_host_with_other_pools_makes_no_blank_disks(self):
        server = self.boot_and_add_host()
        door = self.computes['host2'].driver._grouped.volumes

        with mock.patch.object(door.shared, 'of_server', return_value=[]):
            fault = server.attempt(lambda: self.evacuate(server, 'host2'))

        self.assertIn('no disk of the server', fault)
        self.assert_images(self.root)


@pytest.mark.periodic
class ThawedHostTest(_Shared):
    """The old host freezes in an operation, and continues after the move."""

    def setUp(self):
        super().setUp()
        self.add_host()
        self.boot_root()
        self.add_host('host2')
        self.old = self.computes['host1'].driver
        self.stale = objects.Instance.get_by_uuid(
            self.context, self.server.id, ['flavor', 'system_metadata']
        )

    def freeze_before(self, owner, name):
        step = getattr(owner, name)
        patch = fixtures.MockPatchObject(owner, name)

        def frozen(*args, **kwargs):
            setattr(owner, name, step)
            self.evacuate(self.server, 'host2')
            self.server.start()
            return step(*args, **kwargs)

        self.useFixture(patch)
        setattr(owner, name, frozen)

    def assert_left_alone(self):
        domains = self.connection('host1').listAllDomains(3)
        self.assertEqual([], [d for d in domains if d.isActive()])
        self.assertEqual({'host2'}, self.holders(self.server))
        self.assertEqual({'disk': self.root}, places(self.server))
        self.assert_images(self.root)
        self.assert_kept()

    def reboot(self):
        with self.assertRaisesRegex(errors.Refused, 'host'):
            self.old.reboot(
                self.context, self.stale, [], 'HARD', share_info=[]
            )

    def test_its_qemu_never_runs(self):
        self.freeze_before(guest.Guest, 'launch')
        resumed = set()

        with mock.patch.object(
            guest.Guest, 'resume', lambda g: resumed.add(g._domain._connection)
        ):
            self.reboot()

        # The new host's guest alone has run.
        self.assertEqual(1, len(resumed))
        self.assert_left_alone()

    def test_it_does_not_take_the_disks_back_after_its_check(self):
        self.server.stop()
        self.freeze_before(self.old._grouped.volumes.shared, 'take_over')

        self.reboot()

        self.assert_left_alone()

    def test_it_does_not_take_them_back_later(self):
        self.server.stop()
        self.evacuate(self.server, 'host2')
        self.server.start()

        self.reboot()

        self.assert_left_alone()

    def test_its_delete_removes_nothing(self):
        self.stale.task_state = 'deleting'
        self.freeze_before(self.old._grouped.volumes, 'retire')

        with mock.patch.object(self.stale, 'save'):
            self.old.destroy(self.context, self.stale, [])

        self.assert_left_alone()

    def test_its_rebuild_removes_nothing(self):
        self.server.stop()
        self.stale.task_state = 'rebuild_spawning'
        self.freeze_before(self.old._grouped.volumes, 'retire')

        with self.assertRaisesRegex(errors.Refused, 'host'):
            self.old.spawn(
                self.context,
                self.stale,
                self.stale.image_meta,
                [],
                None,
                {},
                [],
            )

        self.assert_left_alone()
