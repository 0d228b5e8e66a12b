"""What Nova does with a cordoned drive."""

from tests.rigs.drives import library
from tests.rigs.nova import grouped_cloud


class CordonTest(grouped_cloud.GroupedCloud):
    def cordon(self, *disks, cordoned=True):
        for disk in disks:
            self.drives['host1'].groups.cordon(disk, cordoned)
        self.report()

    def test_its_room_is_not_offered_and_a_rebuild_goes_elsewhere(self):
        self.add_host(fast=[2200, 2200])
        drives = self.drives['host1']
        flavor = self.grouped_flavor(root_in='fast')
        server = self.boot(flavor)
        server.write(b'before')
        (old,) = library.volumes(drives.door)[0].disks
        (other,) = set(drives.members['fast']) - {old}

        self.cordon(old, other)
        self.assertEqual((4, 3), self.inventory())
        self.assertIn(
            'No valid host',
            self.boot(flavor, status='ERROR').show()['fault']['message'],
        )
        self.assertIn('do not fit', server.attempt(server.rebuild))
        server.hard_reboot()
        self.assertEqual(b'before', server.read())

        self.cordon(other, cordoned=False)
        self.assertTrue(self._get_allocations_by_server_uuid(server.id))
        self.assertEqual((4, 1), self.inventory())
        server.rebuild()
        self.volumes()
        self.assertEqual((other,), library.volumes(drives.door)[0].disks)
