"""A kill of nova-compute while it fills a server's new disks."""

import pathlib
from unittest import mock

import nova.conf
from nova.virt.libvirt import driver as libvirt_driver

from nova_serials.virt.grouped import disks as group_disks
from tests.rigs.nova import grouped_cloud

CONF = nova.conf.CONF


class BrokenBuildTest(grouped_cloud.GroupedCloud):
    def setUp(self):
        super().setUp()
        self.add_host(fast=[2200])
        self.server = self.boot(self.grouped_flavor(root_in='fast'))
        stock = libvirt_driver.LibvirtDriver
        # A kill leaves no time to take the volumes away.
        with (
            mock.patch.object(stock, '_create_image', side_effect=OSError),
            mock.patch.object(group_disks.GroupedDisks, 'retire'),
        ):
            self.server.attempt(self.server.rebuild)

    def left(self):
        found = pathlib.Path(CONF.instances_path).glob(f'{self.server.id}_*')
        return [path for path in found if path.is_file()]

    def test_the_disks_are_not_started_until_a_rebuild(self):
        self.server.attempt(self.server.hard_reboot)

        self.assertEqual('ERROR', self.server.show()['status'])
        self.assertIn(
            'are not complete', self.server.show()['fault']['message']
        )

        self.server.rebuild()
        self.server.hard_reboot()

        self.assertEqual([], self.left())

    def test_a_delete_leaves_nothing(self):
        self.server.delete()

        self.wait_for_eraser()
        self.assertFalse(self.volumes())
        self.assertEqual([], self.left())
