"""``server rebuild --preserve-ephemeral``."""

import contextlib
import mmap
import os
import pathlib
from unittest import mock

import ddt
from lxml import etree
import nova.conf
from nova.virt.libvirt import driver as libvirt_driver
from nova.virt.libvirt import guest
import pytest

from nova_serials.servers import disk_lists
from nova_serials.servers import orphans
from nova_serials.servers.access import contents
from nova_serials.virt.grouped import disks as group_disks
from tests.rigs.nova import ceph_cloud
from tests.rigs.nova import grouped_cloud

CONF = nova.conf.CONF
STOCK = libvirt_driver.LibvirtDriver
DATA = 'disk.eph0'
MARK, OFFSET = b'\7' * 4096, 40 << 20


class _Preserving(grouped_cloud.GroupedCloud):
    @property
    def door(self):
        return self.drives['host1'].door

    def start(self, **roles):
        """Boot a server, and mark each of its grouped disks."""
        self.server = self.boot(self.grouped_flavor(1, 1, **roles))
        self.home = os.path.join(CONF.instances_path, self.server.id)
        self.before, self.serials = self.listed(), self.shown_serials()
        for disk in self.door.activate(list(self.before.values())):
            with self.opened(disk) as (opened, buffer):
                buffer[:] = MARK
                opened.write(buffer, OFFSET)
        return self.server

    def listed(self):
        return {n: d.name for n, d in disk_lists.load(self.home).items()}

    def shown_serials(self):
        domain = etree.fromstring(self.server.domain.XMLDesc(0))
        return domain.xpath('devices/disk/serial/text()')

    @contextlib.contextmanager
    def opened(self, disk):
        """Yield it as the guest sees it, and a buffer for direct I/O."""
        with contents.opened(self.door, disk.name, disk.size, os.O_RDWR) as it:
            yield it, memoryview(mmap.mmap(-1, len(MARK)))

    def has_mark(self, volume):
        (disk,) = self.door.activate([volume])
        with self.opened(disk) as (opened, buffer), opened.opened() as read:
            read(buffer, OFFSET)
            return buffer == MARK

    def marked(self):
        return {n for n, name in self.listed().items() if self.has_mark(name)}

    def preserve(self, image=None):
        image = image or self.server.show()['image']['id']
        request = {'imageRef': image, 'preserve_ephemeral': True}
        self.server.act('rebuild', request)

    def assert_preserved(self):
        after = self.listed()
        self.assertEqual({DATA}, self.marked())
        self.assertEqual(self.before.keys(), after.keys())
        self.assertEqual(self.before[DATA], after[DATA])
        self.assertEqual(self.serials, self.shown_serials())
        self.assertEqual([], self.notes())

    def notes(self):
        found = pathlib.Path(CONF.instances_path).glob(f'{self.server.id}_*')
        return [path for path in found if path.is_file()]

    @contextlib.contextmanager
    def breaking(self, step):
        """A kill leaves no time to take the new volumes away."""
        victim = {
            'destroyed': (group_disks.GroupedDisks, 'building'),
            'filling': (STOCK, '_create_image'),
            'killed': (STOCK, '_create_image'),
            'starting': (guest.Guest, 'launch'),
        }[step]
        with contextlib.ExitStack() as stack:
            stack.enter_context(
                mock.patch.object(*victim, side_effect=OSError)
            )
            if step == 'killed':
                stack.enter_context(
                    mock.patch.object(group_disks.GroupedDisks, 'retire')
                )
            yield
        self.assertEqual('ERROR', self.server.show()['status'])

    def break_off(self, step):
        with self.breaking(step):
            self.server.attempt(self.preserve)
        self.restart_host()


@ddt.ddt
class LocalTest(_Preserving):
    def setUp(self):
        super().setUp()
        self.add_host(fast=[2300])
        self.host = self.drives['host1']

    def start(self, **roles):
        both = {'root_in': 'fast', 'ephemeral_in': 'fast'}
        return super().start(**roles or both)

    def test_the_ephemeral_stays_through_a_kill_and_the_root_is_new(self):
        server = self.start()
        self.break_off('killed')

        fault = server.attempt(server.hard_reboot)
        self.assertIn('again with --preserve-ephemeral', fault)
        found = orphans.find(
            self.door, self.door.overview(), CONF.instances_path
        )
        states = {stray.owner.disk: stray.state for stray in found}
        self.assertEqual(orphans.KEPT, states[DATA])

        self.preserve(self.image())

        self.assert_preserved()
        self.assertEqual(sorted(self.listed().values()), self.volumes())

    def test_a_refusal_leaves_the_server_and_its_image_as_they_were(self):
        server = self.start(root_in='fast')
        before, domain = server.instance, server.domain.XMLDesc(0)
        image = self.image(hw_disk_bus='scsi', os_type='windows')

        fault = server.attempt(lambda: self.preserve(image))

        self.assertIn('disk.eph0 is not on a disk group', fault)
        self.assertEqual('ACTIVE', server.show()['status'])
        for field in ('image_ref', 'system_metadata', 'os_type', 'kernel_id'):
            self.assertEqual(before[field], server.instance[field])
        self.assertEqual(domain, server.domain.XMLDesc(0))
        self.assertEqual({'disk'}, self.marked())
        self.assertTrue(self._get_allocations_by_server_uuid(server.id))

    @pytest.mark.periodic
    @ddt.data(
        {'ephemeral_in': 'fast'},
        {'root_in': 'fast', 'ephemeral_in': 'fast', 'encrypted': 'true'},
        {'root_in': 'files', 'ephemeral_in': 'files'},
    )
    def test_each_kind_is_kept_and_a_lost_list_comes_back(self, roles):
        (self.directory / 'files').mkdir()
        self.host.write_groups(
            fast=(
                'RAW',
                [*self.host.members['fast'], self.host.add_disk(2300)],
            ),
            files=('HOST', [str(self.directory / 'files')]),
        )
        self.assertEqual((), self.host.groups.apply().failures)
        self.restart_host()
        self.report()
        server = self.start(**roles)

        self.preserve()
        os.unlink(os.path.join(self.home, disk_lists.FILE_NAME))
        server.hard_reboot()

        self.assert_preserved()

    @pytest.mark.periodic
    @ddt.data('destroyed', 'filling', 'starting')
    def test_a_rebuild_that_failed_is_repeated(self, step):
        self.start()
        self.break_off(step)

        self.preserve()

        self.assert_preserved()
        self.assertEqual(sorted(self.listed().values()), self.volumes())

    @pytest.mark.periodic
    def test_a_plain_rebuild_then_erases_it(self):
        server = self.start()
        self.break_off('filling')

        server.rebuild()

        self.assertEqual((set(), []), (self.marked(), self.notes()))
        self.assertEqual(sorted(self.listed().values()), self.volumes())

    @pytest.mark.periodic
    def test_a_delete_then_leaves_nothing(self):
        server = self.start()
        self.break_off('filling')

        server.delete()

        self.assertEqual(([], []), (self.volumes(), self.notes()))

    @pytest.mark.periodic
    def test_a_half_made_ephemeral_is_not_kept(self):
        server = self.start()
        with self.breaking('killed'):
            server.attempt(server.rebuild)

        self.assertIn('are not complete', server.attempt(self.preserve))

    @pytest.mark.periodic
    def test_a_grown_ephemeral_keeps_its_size_for_the_next_rebuild(self):
        server = self.start(ephemeral_in='fast')
        self.door.extend(self.before[DATA], 1100 << 20)

        self.preserve()
        self.assert_preserved()
        self.assertEqual(1100, server.sizes[DATA])
        server.rebuild()

        self.assertEqual(1100, server.sizes[DATA])


@ddt.ddt
class LostDriveTest(_Preserving):
    @pytest.mark.periodic
    @ddt.data('system', 'data')
    def test_only_a_lost_ephemeral_is_refused(self, group):
        self.add_host(system=[])
        host = self.drives['host1']
        members = {g: [host.add_mortal_disk(1100)] for g in ('system', 'data')}
        self.write_groups('host1', members)
        self.restart_host()
        server = self.start(root_in='system', ephemeral_in='data')
        host.kill(*members[group])
        members[group].append(host.add_disk(1100))
        self.write_groups('host1', members)
        self.restart_host()

        if group == 'data':
            fault = server.attempt(self.preserve)
            self.assertIn('disk.eph0 is missing', fault)
            self.assertEqual('ACTIVE', server.show()['status'])
            self.assertEqual(self.before, self.listed())
        else:
            self.preserve()
            self.assert_preserved()


@ddt.ddt
class CephTest(_Preserving, ceph_cloud.CephCloud):
    @pytest.mark.periodic
    @ddt.data('ceph', 'fast')
    def test_an_ephemeral_on_ceph_outlives_a_failed_rebuild(self, root_in):
        self.add_host(fast=[1100])
        server = self.start(root_in=root_in, ephemeral_in='ceph')
        self.break_off('starting')

        self.preserve()

        self.assert_preserved()
        images = 1 + (root_in == 'ceph')
        self.wait(lambda: len(self.ceph.images()) == images, 'the removal')
        self.break_off('filling')
        server.delete()
        self.wait(lambda: not self.ceph.images(), 'the removal')
        self.assertEqual([], self.notes())
