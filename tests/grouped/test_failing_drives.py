"""What Nova does with a drive that fails writes."""

import time

from tests.rigs.drives import library
from tests.rigs.drives.write_faults import fail_a_write
from tests.rigs.drives.write_faults import failing
from tests.rigs.nova import grouped_cloud


class FailingDriveTest(grouped_cloud.GroupedCloud):
    def test_a_build_goes_elsewhere_and_a_delete_ends(self):
        self.add_host(fast=[3200, 4200])
        drives = self.drives['host1']
        bad, good = drives.members['fast']
        flavor = self.grouped_flavor(root_in='fast')
        old = self.boot(flavor)
        self.assertEqual(
            [(bad,)], [v.disks for v in library.volumes(drives.door)]
        )

        with failing(drives, bad):
            new = self.boot(flavor)
            disks = [volume.disks for volume in library.volumes(drives.door)]
            self.assertCountEqual([(bad,), (good,)], disks)
            old.delete()
        self.report()

        self.assertIn('is deleted, but it is NOT erased', self.log.output)
        total, reserved = self.inventory()
        self.assertEqual(4, total - reserved, 'only the sound drive')
        self.assertEqual('ACTIVE', new.show()['status'])

    def test_a_guests_failed_write_closes_the_drive_with_no_rescan(self):
        self.add_host(fast=[3200])
        drives = self.drives['host1']
        server = self.boot(self.grouped_flavor(root_in='fast'))

        def is_closed():
            # The kernel logs only ten errors in five seconds.
            fail_a_write(server.paths['disk'])
            time.sleep(1)
            return self.inventory() == (3, 2)

        with failing(drives, *drives.members['fast']):
            self.wait(is_closed, 'placement to lose the free room')
