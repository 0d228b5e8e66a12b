"""A host whose default storage is Ceph: reverts, restarts and images."""

import functools
import io
import os
from unittest import mock
import uuid

import fixtures
from nova import objects
import nova.conf
from nova.storage import rbd_utils
from nova.tests import fixtures as nova_fixtures
from nova.virt import images
from nova.virt.libvirt import driver as libvirt_driver
import pytest

from tests.rigs.ceph import cluster
from tests.rigs.ceph import novas_pool
from tests.rigs.drives import loop_devices
from tests.rigs.nova import ceph_cloud

IMAGE = b'the image '.ljust(1 << 20, b'\0')
SNAPSHOT = 'nova-resize'
STOCK = libvirt_driver.LibvirtDriver
CREATE_IMAGE = STOCK._create_image


class _Ceph(ceph_cloud.CephCloud):
    shared_groups = ()

    def setUp(self):
        self.useFixture(
            fixtures.MockPatchObject(
                nova_fixtures, 'LibvirtImageBackendFixture', fixtures.Fixture
            )
        )
        super().setUp()
        self.pool = self.useFixture(novas_pool.Pool(self.ceph))
        self.flags(
            images_type='rbd',
            images_rbd_pool=cluster.NOVAS_POOL,
            group='libvirt',
        )
        self.add_host(fast=[2200])

    def _fake_storage(self):
        self.useFixture(
            fixtures.MockPatchObject(STOCK, '_create_image', CREATE_IMAGE)
        )

    def upload(self, in_ceph=True):
        image_id = str(uuid.uuid4())
        metadata = {
            'id': image_id,
            'name': 'image',
            'status': 'active',
            'disk_format': 'raw',
            'container_format': 'bare',
            'size': len(IMAGE),
            'min_disk': 0,
            'min_ram': 0,
            'properties': {},
            'locations': [self.pool.store(image_id, IMAGE)] if in_ceph else [],
        }
        return self.glance.create(None, metadata, io.BytesIO(IMAGE))['id']


class RevertTest(_Ceph):
    def boot_with_leftover(self, flavor):
        """An earlier resize has failed, and the guest has kept writing."""
        server = self.boot(flavor, imageRef=self.upload())
        self.root = self.pool.image(f'{server.id}_disk')
        self.root.write(b'months ago', 0)
        self.root.create_snap(SNAPSHOT)
        self.root.write(b'just now..', 0)
        return server

    def assert_as_before(self, server):
        self.assertEqual(b'just now..', self.root.read(0, 10))
        self.assertEqual([], self.root.snapshots())
        self.assertTrue(server.domain.isActive())

    def beside(self):
        return self.grouped_flavor(1, 0, 8, swap_in='fast')

    def test_a_root_that_went_onto_a_group(self):
        server = self.boot_with_leftover(self.flavor(1, 0, 0))

        server.resize_to(self.grouped_flavor(root_in='fast'))
        loop_devices.write(server.paths['disk'], b'afterwards')
        server.revert()

        self.assert_as_before(server)

    def test_a_root_that_stayed_on_ceph(self):
        server = self.boot_with_leftover(self.beside())

        server.resize_to(self.beside())
        self.root.write(b'afterwards', 0)
        server.revert()

        self.assert_as_before(server)

    @pytest.mark.periodic
    def test_a_root_that_left_its_group_where_an_old_image_was(self):
        flavor = self.grouped_flavor(root_in='fast')
        server = self.boot(flavor, imageRef=self.upload())
        server.write(b'just now')
        name = f'{server.id}_disk'
        self.pool.create(name, 1 << 30)
        self.pool.image(name).create_snap(SNAPSHOT)
        self.flags(rbd_destroy_volume_retry_interval=0, group='libvirt')

        server.resize_to(self.flavor(1, 0, 0))
        self.assertEqual(IMAGE, self.pool.image(name).read(0, len(IMAGE)))
        server.revert()

        self.assertEqual(b'just now', server.read())
        self.assertNotIn(name, self.pool.list())

    def failing_once(self, name):
        """Fail the driver after a step, so that recovery repeats it."""
        step, failures = getattr(STOCK, name), [OSError()]

        @functools.wraps(step)
        def failing(*args, **kwargs):
            result = step(*args, **kwargs)
            if failures:
                raise failures.pop()
            return result

        return mock.patch.object(STOCK, name, failing)

    @pytest.mark.periodic
    def test_a_move_that_is_undone_finds_no_snapshot_of_an_earlier_one(self):
        server = self.boot_with_leftover(self.beside())

        with self.failing_once('migrate_disk_and_power_off'):
            server.attempt(lambda: server.resize_to(self.beside()))
        self.wait(lambda: not self.moves(), 'the move to end')

        self.assert_as_before(server)

    @pytest.mark.periodic
    def test_a_finish_and_a_revert_that_are_repeated(self):
        server = self.boot_with_leftover(self.beside())

        with self.failing_once('finish_migration'):
            server.attempt(lambda: server.resize_to(self.beside()))
            self.root.write(b'afterwards', 0)
            self._wait_for_state_change(server.show(), 'VERIFY_RESIZE')
        with self.failing_once('_finish_revert_migration_vtpm'):
            server.attempt(server.revert)
        self.wait(lambda: not self.moves(), 'the move to end')

        self.assert_as_before(server)

    @pytest.mark.periodic
    def test_a_root_that_is_taken_up_twice(self):
        flavor = self.grouped_flavor(root_in='fast')
        server = self.boot(flavor, imageRef=self.upload())

        with self.failing_once('_ensure_console_log_for_instance'):
            server.attempt(lambda: server.resize_to(self.flavor(1, 0, 0)))
        self._wait_for_state_change(server.show(), 'VERIFY_RESIZE')

        root = self.pool.image(f'{server.id}_disk')
        self.assertEqual(IMAGE, root.read(0, len(IMAGE)))

    def restart_in_a_move(self, server):
        """Leave what Nova has saved when it asks the source for the disks."""
        instance = server.instance
        migration = objects.Migration(
            self.cell_context(server.id),
            instance_uuid=server.id,
            migration_type='migration',
            status='migrating',
        )
        migration.create()
        instance.migration_context = objects.MigrationContext(
            instance_uuid=server.id,
            migration_id=migration.id,
            new_numa_topology=None,
            old_numa_topology=None,
        )
        instance.new_flavor = instance.flavor
        instance.task_state = 'resize_migrating'
        instance.save()
        self.restart_host()

    def test_a_restart_rolls_nothing_back(self):
        for flavor in self.beside(), self.flavor(1, 0, 0):
            server = self.boot_with_leftover(flavor)
            server.domain.destroy()

            self.restart_in_a_move(server)

            self.assert_as_before(server)

    def test_a_restart_leaves_the_root_of_a_running_guest_alone(self):
        server = self.boot(self.beside(), imageRef=self.upload())
        spies = {'create_snap': mock.Mock(), 'rollback_to_snap': mock.Mock()}

        with mock.patch.multiple(rbd_utils.RBDDriver, **spies):
            self.restart_in_a_move(server)

        self.assertEqual([], [spy for spy in spies if spies[spy].called])


class ImageTest(_Ceph):
    def setUp(self):
        super().setUp()
        self.grouped = self.grouped_flavor(root_in='fast')
        self.download = self.useFixture(
            fixtures.MockPatchObject(
                images.IMAGE_API, 'download', wraps=images.IMAGE_API.download
            )
        ).mock

    def assert_filled(self, server):
        root = loop_devices.read(server.paths['disk'], 0, len(IMAGE))
        self.assertEqual(IMAGE, root)
        self.assertEqual(
            [], [name for name in self.pool.list() if server.id in name]
        )

    def test_an_unshelve_reads_the_root_from_ceph(self):
        self.flags(never_download_image_if_on_rbd=True, group='workarounds')
        server = self.boot(self.grouped, imageRef=self.upload())
        self.assert_filled(server)
        server.write(b'mine')

        def upload(context, image_id, metadata, data=None, **kwargs):
            if data:
                head = self.glance._imagedata[image_id] = data.read(8 << 20)
                stored = self.pool.store(image_id, head)
                metadata = metadata | {'locations': [stored]}
            return update(context, image_id, metadata, **kwargs)

        update = self.glance.update
        self.stub_out('nova.virt.libvirt.utils.file_open', open)
        with mock.patch.object(self.glance, 'update', upload):
            server.shelve()
        server.unshelve()

        self.assert_filled(server)
        self.assertEqual(b'mine', server.read())
        self.download.assert_not_called()

    def test_an_image_from_elsewhere_is_downloaded_unless_forbidden(self):
        image = self.upload(in_ceph=False)
        self.flags(never_download_image_if_on_rbd=True, group='workarounds')

        refused = self.boot(self.grouped, imageRef=image, status='ERROR')

        self.assertIn('No image locations are accessible', refused.fault)
        self.download.assert_not_called()
        self.flags(never_download_image_if_on_rbd=False, group='workarounds')
        self.assert_filled(self.boot(self.grouped, imageRef=image))

    def test_a_snapshot_from_elsewhere_stays_out_of_the_cache(self):
        image = self.upload(in_ceph=False)
        self.glance.images[image]['properties']['instance_uuid'] = image

        self.assert_filled(self.boot(self.grouped, imageRef=image))

        cache = f'{nova.conf.CONF.instances_path}/_base'
        self.assertEqual([], os.listdir(cache))

    def test_a_signature_is_still_checked(self):
        self.flags(verify_glance_signatures=True, group='glance')

        self.assert_filled(self.boot(self.grouped, imageRef=self.upload()))

        self.download.assert_called_once()


@pytest.mark.periodic
class SharedGroupTest(_Ceph):
    shared_groups = (cluster.group(),)

    def test_nova_neither_misses_nor_harms_a_disk_in_another_pool(self):
        image = self.upload()
        novas = self.ceph.images(cluster.NOVAS_POOL)
        flavor = self.grouped_flavor(1, 0, 8, root_in='ceph')
        server = self.boot(flavor, imageRef=image)
        (root,) = self.ceph.images()
        self.add_host('host2')

        server.act('rescue', {}, 'RESCUE')
        server.unrescue()
        server.evacuate()
        server.stop()
        with mock.patch.object(self.glance, 'update') as upload:
            server.act('createImage', {'name': 'snapshot'}, 'SHUTOFF')

        _, _, metadata = upload.call_args.args
        self.assertIsNotNone(upload.call_args.kwargs['data'])
        self.assertEqual('raw', metadata['disk_format'])
        self.assertEqual([root], self.ceph.images())
        self.assertEqual(IMAGE[:9], self.ceph.read(root, 0, 9))
        server.delete()
        self.wait(lambda: not self.ceph.images(), 'the removal')
        self.assertEqual(novas, self.ceph.images(cluster.NOVAS_POOL))
