"""A group that is also the volume group of Nova's own LVM storage."""

import fixtures

from tests.rigs.nova import grouped_cloud

SIZE = 10


class SharedVolumeGroupTest(grouped_cloud.GroupedCloud):
    def offered(self, novas):
        self.flags(images_volume_group=novas, group='libvirt')
        self.report()
        found = self._get_provider_inventory(self.compute_rp_uuids['host1'])
        return sorted(
            each['total'] - each['reserved']
            for name, each in found.items()
            if 'DISK' in name
        )

    def test_each_gigabyte_is_offered_once(self):
        # Nova would run "vgs", which looks at every disk of this machine.
        self.stub_out(
            'nova.virt.libvirt.driver.LibvirtDriver._get_local_gb_info',
            lambda _: {'total': SIZE, 'used': 0, 'free': SIZE},
        )
        (self.directory / 'lvm.conf').write_text('global { activation = 0 }')
        self.useFixture(
            fixtures.EnvironmentVariable('LVM_SYSTEM_DIR', str(self.directory))
        )
        self.flags(erase_ahead=False, group='disk_groups')
        self.flags(images_type='lvm', group='libvirt')
        self.flags(reserved_host_disk_mb=0)
        self.add_host()
        self.drives['host1'].make_group('both', 'LVM', (SIZE << 10) + 99)
        self.restart_host()

        self.assertEqual([SIZE, SIZE], self.offered('another'))
        self.assertEqual([SIZE // 2, SIZE // 2], self.offered('both'))
