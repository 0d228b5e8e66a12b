"""Making file systems: after a kill, and without being root."""

import os
import sys
from unittest import mock

from nova.virt.disk import api as disk_api

from nova_serials.groups import spec
from tests.rigs.drives import loop_devices
from tests.rigs.guests import guest_view
from tests.rigs.nova import fake_server
from tests.rigs.nova import grouped_cloud

NOT_ROOT = """
import os, sys, types
import nova.conf
from nova_serials import conf
from nova_serials.host import privsep
from nova_serials.virt.grouped.images import formatting
from nova_serials.volumes import api, channel

conf.register_opts(nova.conf.CONF)
nova.conf.CONF(['--config-file', sys.argv[1]])
volumes = api.Volumes(nova.conf.CONF)
volumes.groups.file
privsep.CONTEXT.start()
os.setgid(65534)
os.setuid(65534)

instance = types.SimpleNamespace(uuid='server', os_type='linux')
for name in sys.argv[2:]:
    formatting.format_new(volumes, instance, 'disk.eph1', name, None)
"""


def test_a_service_that_is_not_root_formats_with_a_label(tmp_path):
    with loop_devices.Host(tmp_path) as host:
        groups = {
            f'g{size}': ('RAW', [host.add_disk(16, size)])
            for size in (512, 4096)
        }
        host.write_groups(**groups)
        assert not host.groups.apply().failures
        devices = [
            host.door.ensure(spec.VolumeSpec(g, g, 8 << 20)).device
            for g in groups
        ]
        helper = os.path.join(
            os.path.dirname(sys.executable), 'privsep-helper'
        )
        host.configure(f'[nova_serials_privsep]\nhelper_command = {helper}\n')

        loop_devices.run(
            sys.executable, '-c', NOT_ROOT, host.config_file, *groups
        )

        for device in devices:
            assert guest_view.labelled(device) == ('ext4', 'ephemeral1')
            assert os.stat(device).st_uid == 0


class RecreatedTest(grouped_cloud.GroupedCloud):
    def setUp(self):
        super().setUp()
        self.add_host(fast=[])
        self.host = self.drives['host1']
        first = self.host.add_mortal_disk(1100)
        self.plug(first)
        image = self.image()
        self.server = self.boot(
            self.grouped_flavor(1, 1, ephemeral_in='fast'),
            [
                fake_server.root(image),
                fake_server.ephemeral(guest_format='xfs'),
            ],
            imageRef=image,
        )
        self.server.act('os-stop', None, 'SHUTOFF')
        self.host.kill(first)
        self.plug(self.host.add_disk(1100), first)
        (name,) = (n for n, state in self.host.states() if state == 'lost')
        self.host.door.recreate(name)
        self.device = self.host.door.device_of(name)

    def plug(self, *disks):
        self.write_groups('host1', {'fast': disks})
        self.restart_host()
        self.wait_for_eraser()

    def test_a_format_that_was_cut_short_is_made_again(self):
        mkfs = disk_api.mkfs

        def half(*args, **kwargs):
            mkfs(*args, **kwargs)
            loop_devices.write(self.device, bytes(1 << 20), 512)
            raise RuntimeError('killed')

        driver = self.computes['host1'].driver
        instance = self.server.instance
        with mock.patch.object(disk_api, 'mkfs', half):
            self.assertRaises(
                RuntimeError,
                driver._grouped.attach,
                instance,
                driver._grouped.disk_list(instance),
            )
        self.restart_host()
        self.server.act('os-start', None, 'ACTIVE')

        loop_devices.run('xfs_repair', '-n', self.device)
        self.assertEqual(
            ('xfs', 'ephemeral0'), guest_view.labelled(self.device)
        )

    def test_data_that_an_operator_has_restored_is_kept(self):
        loop_devices.write(self.device, b'restored')

        self.server.act('os-start', None, 'ACTIVE')

        self.assertEqual(b'restored', loop_devices.read(self.device, 0, 8))
