"""A guest sees the same disks on each kind of group as on Nova's storage.

LVM and mirrors are compared in the kernel suite.
"""

import io
import os
import random
from unittest import mock

import fixtures
from lxml import etree
import nova.conf
import nova.privsep.fs
from nova.tests import fixtures as nova_fixtures
from nova.virt.libvirt import driver as libvirt_driver
from nova.virt.libvirt import utils as libvirt_utils
import pytest

from nova_serials.servers.access import contents
from tests.rigs.drives import loop_devices
from tests.rigs.guests import guest_view
from tests.rigs.kernel import kernel_package
from tests.rigs.nova import fake_server
from tests.rigs.nova import grouped_cloud

CONF = nova.conf.CONF

IMAGE = bytes(1024) + random.Random(0).randbytes((1 << 20) - 1024)
KINDS = {
    'RAW': ('fast', {}),
    'RAW, with sectors of 4096 bytes': ('wide', {}),
    'directory': ('files', {}),
    'encrypted': ('vault', {'encrypted': 'true'}),
}
STOCK = libvirt_driver.LibvirtDriver
REAL = {
    name: vars(STOCK)[name] for name in ('_create_image', '_create_ephemeral')
}


class ComparisonTest(grouped_cloud.GroupedCloud):
    def setUp(self):
        self.useFixture(
            fixtures.MockPatchObject(
                nova_fixtures, 'LibvirtImageBackendFixture', fixtures.Fixture
            )
        )
        super().setUp()
        # With qcow2, Nova gives ephemerals of one size the first one's label.
        self.flags(use_cow_images=False, default_ephemeral_format=None)
        self.flags(mkisofs_cmd=kernel_package.which('genisoimage'))
        self.add_host(fast=[8300], vault=[8300])
        self.host = self.drives['host1']
        (self.directory / 'files').mkdir()
        self.host.write_groups(
            **{
                name: ('RAW', disks)
                for name, disks in self.host.members.items()
            },
            wide=('RAW', [self.host.add_disk(8300, sector_size=4096)]),
            files=('HOST', [str(self.directory / 'files')]),
        )
        self.assertEqual((), self.host.groups.apply().failures)
        self.restart_host()
        self.wait_for_eraser()

    def _fake_storage(self):
        for name, real in REAL.items():
            self.useFixture(fixtures.MockPatchObject(STOCK, name, real))

    def upload(self, data=IMAGE, disk_format='raw', **properties):
        metadata = {
            'name': 'image',
            'disk_format': disk_format,
            'container_format': 'bare',
            'size': len(data),
            'min_disk': 0,
            'min_ram': 0,
            'properties': properties,
        }
        return self.glance.create(None, metadata, io.BytesIO(data))['id']

    def flavor_on(self, kind, ephemeral, swap, specs=None, roles=None):
        if kind is None:
            return self.flavor(1, ephemeral, swap, extra_spec=specs)
        group, more = KINDS[kind]
        sizes = {'root': 1, 'ephemeral': ephemeral, 'swap': swap}
        asked = {f'{r}_in': group for r in roles or sizes if sizes[r]}
        return self.grouped_flavor(1, ephemeral, swap, specs, **asked, **more)

    def seen(self, server):
        directory = libvirt_utils.get_instance_path(server.instance)
        domain = etree.fromstring(server.domain.XMLDesc(0))
        return dict(
            guest_view.of(disk, self.host.door, directory)
            for disk in domain.iter('disk')
        )

    def compare(self, make):
        """Return each disk's type and label, once all the kinds agree."""
        expected = self.seen(make(None))
        for kind in KINDS:
            self.assertEqual(expected, self.seen(make(kind)), kind)
        return {
            name: (seen.get('TYPE'), seen.get('LABEL'))
            for name, seen in expected.items()
        }

    def compare_one_ephemeral(self, **properties):
        image = self.upload(**properties)
        return self.compare(
            lambda kind: self.boot(
                self.flavor_on(kind, 1, 0, roles=['ephemeral']), imageRef=image
            )
        )['disk.eph0']

    def virt_mkfs(self, os_type, command):
        """Do as nova-compute does when it starts, and its helper does not."""
        unset = {'_MKFS_COMMAND': {}, '_DEFAULT_MKFS_COMMAND': None}
        for name, value in unset.items():
            self.stub_out(f'nova.privsep.fs.{name}', value)
        nova.privsep.fs.load_mkfs_command(os_type, command)

    def test_a_server_with_every_kind_of_disk(self):
        image = self.upload(
            os_type='linux', hw_disk_bus='scsi', hw_scsi_model='virtio-scsi'
        )
        bdms = [
            fake_server.root(image),
            fake_server.ephemeral('etcd'),
            fake_server.ephemeral(guest_format='xfs', disk_bus='virtio'),
        ]
        limit = {'quota:disk_total_iops_sec': '500'}

        found = self.compare(
            lambda kind: self.boot(
                self.flavor_on(kind, 2, 8, limit),
                bdms,
                imageRef=image,
                config_drive=True,
            )
        )

        self.assertEqual(
            {
                'disk': (None, None),
                'disk.eph0': ('ext4', 'ephemeral0'),
                'disk.eph1': ('xfs', 'ephemeral1'),
                'disk.swap': ('swap', None),
                'disk.config': ('iso9660', 'config-2'),
            },
            found,
        )

    @pytest.mark.periodic
    def test_virt_mkfs(self):
        self.virt_mkfs('default', 'mkfs.ext2 -F -L my%(fs_label)s %(target)s')
        self.assertEqual(
            ('ext2', 'myephemeral0'), self.compare_one_ephemeral()
        )

    @pytest.mark.periodic
    def test_virt_mkfs_for_one_os_type(self):
        self.virt_mkfs('windows', 'mkfs.vfat -n WINDOWS %(target)s')
        self.assertEqual(
            ('vfat', 'WINDOWS'), self.compare_one_ephemeral(os_type='windows')
        )

    def test_a_live_migration_gets_time_for_each_disk_once(self):
        driver = self.computes['host1'].driver
        for kind in (None, 'directory', next(iter(KINDS))):
            server = self.boot(
                self.flavor_on(kind, 0, 0), imageRef=self.upload()
            )
            domain = etree.fromstring(server.domain.XMLDesc(0))
            paths = domain.xpath('//disk/source/@file | //disk/source/@dev')

            counted = driver._live_migration_data_gb(server.instance, paths)

            # Nova counts 2 GiB at least, for the memory and for each disk.
            self.assertEqual(2 + 2, counted, kind)

    @pytest.mark.periodic
    def test_an_image_with_no_os_type(self):
        self.assertEqual(('vfat', 'ephemeral0'), self.compare_one_ephemeral())

    @pytest.mark.periodic
    def test_default_ephemeral_format(self):
        self.flags(default_ephemeral_format='xfs')
        self.assertEqual(
            ('xfs', 'ephemeral0'), self.compare_one_ephemeral(os_type='linux')
        )

    @pytest.mark.periodic
    def test_windows_gets_ntfs_and_does_not_fill_the_host(self):
        fill, drafts = contents.fill, []

        def measure(volumes, name, source, *more):
            drafts.append(os.stat(source).st_blocks * 512)
            fill(volumes, name, source, *more)

        with mock.patch.object(contents, 'fill', measure):
            found = self.compare_one_ephemeral(os_type='windows')

        self.assertEqual(('ntfs', 'ephemeral0'), found)
        self.assertLess(max(drafts), 64 << 20)

    @pytest.mark.periodic
    def test_the_disks_that_a_resize_adds(self):
        image = self.upload(os_type='linux')

        def resized(kind):
            server = self.boot(self.flavor(1, 0, 0), imageRef=image)
            roles = ['ephemeral', 'swap']
            server.resize_to(self.flavor_on(kind, 1, 8, roles=roles))
            return server

        found = self.compare(resized)

        self.assertEqual(('ext4', 'ephemeral0'), found['disk.local'])
        self.assertEqual(('swap', None), found['disk.swap'])

    def compare_root(self, disk_format, *command):
        raw, made = self.directory / 'raw', self.directory / 'made'
        raw.write_bytes(IMAGE)
        loop_devices.run(*(word.format(raw, made) for word in command))
        image = self.upload(made.read_bytes(), disk_format)
        return self.compare(
            lambda kind: self.boot(self.flavor_on(kind, 0, 0), imageRef=image)
        )['disk']

    @pytest.mark.periodic
    def test_a_root_from_a_qcow2_image(self):
        convert = ('qemu-img', 'convert', '-fraw', '-Oqcow2', '{0}', '{1}')
        self.assertEqual((None, None), self.compare_root('qcow2', *convert))

    @pytest.mark.periodic
    def test_a_root_from_an_iso_image(self):
        make = (CONF.mkisofs_cmd, '-V', 'LIVE', '-o', '{1}', '{0}')
        self.assertEqual(('iso9660', 'LIVE'), self.compare_root('iso', *make))
