"""Nova's operations on a drive that takes minutes to erase a disk.

The tests assert order: an operation has ended, and the erase has not.
"""

from unittest import mock

from nova.compute import manager
from nova.virt.libvirt import guest
import pytest

from nova_serials.groups import errors
from nova_serials.groups import extents
from nova_serials.groups import spec
from nova_serials.groups.policies.raw import policy as raw
from nova_serials.moves import transfer
from tests.rigs.drives import library
from tests.rigs.drives import loop_devices
from tests.rigs.nova import grouped_cloud

GIB = 1 << 30
#: The slow drive needs over eight minutes for so many GiB.
SIZE = 8
ONE_DISK = SIZE * 1024 + 2


class _Slow(grouped_cloud.GroupedCloud):
    def start(self, disks, name='host1', **others):
        """Start a host whose group "hdd" has room for so many root disks."""
        self.add_host(
            name, throttled=['hdd'], hdd=[disks * ONE_DISK], **others
        )
        self.large = self.grouped_flavor(SIZE, root_in='hdd')
        server = self.boot(self.large, host=name)
        server.write(b'secret')
        self.throttle(name)
        return server

    def throttle(self, name='host1', *rate):
        for slow in self.drives[name].slow.values():
            slow.throttle(*rate)

    def erasing(self, name='host1'):
        volumes = library.volumes(self.drives[name].door)
        return [volume for volume in volumes if volume.state == 'erasing']

    def erased(self):
        return sum(extents.total(volume.erased) for volume in self.erasing())

    def finish(self):
        self.throttle('host1', 0)
        self.wait(lambda: not self.erasing(), 'the erase')


class NothingWaitsTest(_Slow):
    def test_delete_restart_and_a_build_on_another_group(self):
        server = self.start(1, fast=[1100])
        (old,) = library.volumes(self.drives['host1'].door)
        place = (old.disks[0], old.parts[0].start, 8 << 20)
        self.assertIn(b'secret', loop_devices.read(*place))

        server.delete()
        self.boot(self.grouped_flavor(root_in='fast'))
        self.wait(self.erased, 'the first turn of the eraser')
        self.restart_host()
        before = self.erased()

        self.assertEqual([old.name], [v.name for v in self.erasing()])
        self.wait(lambda: self.erased() > before, 'the eraser to continue')
        self.finish()
        self.assertFalse(any(loop_devices.read(*place)))

    @pytest.mark.periodic
    def test_rebuild_confirm_revert_shelve_and_a_failed_build(self):
        server = self.start(7)
        other = self.grouped_flavor(SIZE, root_in='hdd')

        def resize(ending, flavor):
            server.resize_to(flavor)
            ending()

        def failed_build():
            with mock.patch.object(guest.Guest, 'launch', side_effect=OSError):
                self.boot(self.large, status='ERROR')

        # A copy is not what is on trial, and would read 8 GiB twice.
        with mock.patch.object(transfer, '_read', return_value=''):
            operations = (
                server.rebuild,
                lambda: resize(server.revert, other),
                lambda: resize(server.confirm, other),
                failed_build,
                server.shelve,
            )
            for count, operation in enumerate(operations, 1):
                operation()
                self.assertEqual(count, len(self.erasing()))
        self.finish()
        self.assertEqual([], self.volumes())

    def test_a_start_that_finishes_a_delete(self):
        server = self.start(1)
        with mock.patch.object(manager.ComputeManager, 'terminate_instance'):
            self.api.delete_server(server.id)

        self.restart_host()

        self.assertEqual([], self.api.get_servers())
        self.assertEqual(1, len(self.erasing()))


class RoomTest(_Slow):
    # The API must answer while a build waits.
    CAST_AS_CALL = False

    def test_room_that_is_being_erased_is_given_out_last(self):
        server = self.start(1)
        self.add_host('host2', hdd=[1100])
        small = self.grouped_flavor(root_in='hdd')
        server.delete()
        self.assertEqual((SIZE, 0), self.inventory('hdd'))

        # By its room alone, host1 would come first.
        self.assertEqual('host2', self.boot(small).host)

        request = {
            'name': 'waits',
            'networks': 'none',
            'flavorRef': self.large,
        }
        request['imageRef'] = self.image()
        created = self.api.post_server({'server': request})
        waiting = grouped_cloud.Server(self, created['id'])
        self.wait(lambda: any(v.reserved for v in self.erasing()), 'its room')
        self.report()
        self.assertEqual('BUILD', waiting.show()['status'])

        self.finish()
        waiting.settle('ACTIVE')
        self.assertEqual(('host1', b''), (waiting.host, waiting.read()))

    def test_a_rebuild_on_a_full_group_keeps_its_room(self):
        server = self.start(1)
        self.throttle('host1', 0)
        driver = self.computes['host1'].driver
        door, refusals = self.drives['host1'].door, []

        def spawn(*args, real=driver.spawn, **kwargs):
            thief = spec.VolumeSpec('thief', 'hdd', GIB)
            refusals.append(
                self.assertRaises(errors.NoSpace, door.create, [thief])
            )
            real(*args, **kwargs)

        with mock.patch.object(driver, 'spawn', spawn):
            server.rebuild()

        self.assertIn('has only 0 bytes free', str(*refusals))
        self.assertEqual(b'', server.read())


class ScanTest(grouped_cloud.GroupedCloud):
    def test_a_build_of_three_disks_reads_every_drive_twice(self):
        self.add_host(fast=[2200, 2200])
        roles = dict.fromkeys(('root_in', 'ephemeral_in', 'swap_in'), 'fast')
        flavor = self.grouped_flavor(1, 1, 8, **roles)
        scan, sizes = raw.RawBackend.scan, []

        def note(backend, disks, names):
            sizes.append(len(disks))
            return scan(backend, disks, names)

        with mock.patch.object(raw.RawBackend, 'scan', note):
            self.boot(flavor)

        self.assertEqual(2, sizes.count(2))
