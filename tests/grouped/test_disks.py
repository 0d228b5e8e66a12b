"""Servers on disk groups, from build to delete."""

import json
import os
import shutil
from unittest import mock

from lxml import etree
from nova.compute import api
import nova.conf
from nova.db.main import api as nova_db
from nova.tests.functional.api import client
from nova.virt.libvirt import guest
from oslo_utils import uuidutils

from nova_serials.db import cells
from nova_serials.flavors import fitting
from nova_serials.groups import errors
from nova_serials.groups.policies.raw import policy as raw
from nova_serials.groups.pools import allocation
from tests.rigs.drives import library
from tests.rigs.drives import loop_devices
from tests.rigs.nova import fake_server
from tests.rigs.nova import grouped_cloud
from tests.rigs.nova.grouped_cloud import ONE_GIB

CONF = nova.conf.CONF


def probe(path, tag):
    argv = ('blkid', '-p', '-o', 'value', '-s', tag, path)
    return loop_devices.run(*argv).strip()


class LifeTest(grouped_cloud.GroupedCloud):
    def disk_list(self, server):
        cell = cells.from_url('sqlite://')
        cell.engine = nova_db.get_engine(context=self.cell_context(server.id))
        drives = self.drives[server.host]
        with drives.config_file.open('a') as file:
            file.write(f'[grouped_disks]\nlinks_path={drives.directory}/links')
        with mock.patch('nova_serials.cmd.cells.find', return_value=[cell]):
            _, out, _ = drives.cli('disk', 'list', server.id, '-f', 'json')
        return {r['disk']: (r['group'], r['device']) for r in json.loads(out)}

    def test_disks_are_filled_once_and_erased_at_the_end(self):
        self.add_host(fast=[4200], slow=[1100])
        image = self.image()
        flavor = self.grouped_flavor(
            1, 3, 64, root_in='fast', ephemeral_in='fast', swap_in='slow'
        )
        bdms = [
            fake_server.root(image),
            fake_server.ephemeral('data'),
            fake_server.ephemeral('logs', 2, guest_format='ext3'),
            fake_server.swap(),
        ]
        server = self.boot(flavor, bdms, imageRef=image)
        paths = server.paths
        serials = server.block_serials

        self.assertEqual(
            {
                'disk': 1024,
                'disk.eph0': 1024,
                'disk.eph1': 2048,
                'disk.swap': 64,
            },
            server.sizes,
        )
        self.assertEqual(
            grouped_cloud.IMAGE,
            loop_devices.read(paths['disk'], 0, len(grouped_cloud.IMAGE)),
        )
        self.assertEqual(
            ['ext4', 'ext3', 'swap'],
            [probe(paths[name], 'TYPE') for name in sorted(paths)[1:]],
        )
        self.assertEqual(
            sorted((bdm.tag, bdm.uuid) for bdm in server.bdms), server.tagged
        )
        self.assertEqual({b.uuid for b in server.bdms}, set(serials.values()))

        self.assertEqual(
            {
                name: ('slow' if 'swap' in name else 'fast', os.readlink(path))
                for name, path in paths.items()
            },
            self.disk_list(server),
        )

        def reboot_host():
            self.drives['host1'].reboot()
            shutil.rmtree(self.drives['host1'].directory / 'links')
            server.reboot_host()

        def rescue(stable):
            server.rescue(stable)
            self.assertEqual(b'mine', server.read())
            server.unrescue()

        server.write(b'mine')
        volumes = self.volumes()
        for operation in (
            server.hard_reboot,
            reboot_host,
            lambda: rescue(stable=False),
            lambda: rescue(stable=True),
        ):
            operation()
            self.assertEqual(b'mine', server.read())
            self.assertEqual(serials, server.block_serials)
            self.assertEqual(volumes, self.volumes())

        server.rebuild()
        self.assertEqual(b'', server.read())
        self.assertEqual(serials, server.block_serials)
        self.assertEqual(4, len(set(self.volumes()) - set(volumes)))

        server.write(b'secret')
        door = self.drives['host1'].door
        [root] = [v for v in library.volumes(door) if v.name.endswith('-disk')]
        place = root.disks[0], root.parts[0].start, 8 << 20
        self.assertTrue(b'secret' in loop_devices.read(*place))
        server.delete()
        self.assertEqual([], self.volumes())
        self.assertFalse(any(loop_devices.read(*place)))
        self.assertFalse(any(map(os.path.lexists, paths.values())))

    def test_a_file_that_fails_for_a_moment_is_rescued_as_a_file(self):
        self.add_host(fast=[ONE_GIB])
        host, files = self.drives['host1'], self.directory / 'files'
        files.mkdir()
        host.write_groups(files=('HOST', [str(files)]))
        self.assertEqual((), host.groups.apply().failures)
        self.restart_host()
        server = self.boot(self.grouped_flavor(root_in='files'))
        self.restart_host()
        driver = self.computes['host1'].driver
        link = driver._grouped.paths(server.instance, ['disk'])['disk']
        make_xml = driver._get_guest_xml

        def while_it_fails(*args, **kwargs):
            busy = errors.Unavailable('It does not answer')
            with mock.patch.object(
                driver._grouped.volumes, 'activate', side_effect=busy
            ) as activate:
                xml = make_xml(*args, **kwargs)
            activate.assert_called()
            return xml

        with mock.patch.object(driver, '_get_guest_xml', while_it_fails):
            server.rescue()

        domain = etree.fromstring(server.domain.XMLDesc(0))
        (disk,) = domain.xpath('//disk[source/@* = $link]', link=link)
        self.assertEqual('file', disk.get('type'))
        self.assertEqual('ignore', disk.find('driver').get('discard'))

    def test_a_lost_disk_list_is_recovered_and_a_lost_volume_is_not(self):
        self.add_host(fast=[ONE_GIB])
        server = self.boot(self.grouped_flavor(root_in='fast'))
        server.write(b'mine')
        directory = os.path.join(CONF.instances_path, server.id)

        shutil.rmtree(directory)
        server.hard_reboot()
        self.assertEqual(b'mine', server.read())

        server.stop()
        self.drives['host1'].door.delete(*self.volumes())
        self.assertIn(
            'disk is missing from disk group fast, and was not recreated',
            server.attempt(server.start),
        )
        self.assertEqual([], self.volumes())
        server.delete()

    def test_a_failed_build_or_unshelve_leaves_nothing(self):
        self.add_host(fast=[2200])
        flavor = self.grouped_flavor(1, 1, ephemeral_in='fast')
        server = self.boot(flavor)
        server.shelve()
        self.assertEqual([], self.volumes())

        with mock.patch.object(guest.Guest, 'launch', side_effect=OSError):
            self.boot(flavor, status='ERROR')
            server.attempt(server.unshelve)
        self.assertEqual([], self.volumes())

        server.unshelve()
        self.assertEqual({'disk.eph0': 1024}, server.sizes)

    def test_a_rebuild_or_a_delete_that_cannot_finish_says_so(self):
        self.add_host(fast=[ONE_GIB])
        server = self.boot(self.grouped_flavor(root_in='fast'))
        server.write(b'mine')
        failure = OSError('no answer')

        with mock.patch.object(raw.RawBackend, 'scan', side_effect=failure):
            self.assertIn('must be repaired', server.attempt(server.rebuild))
            self.assertTrue(server.domain.isActive())
            failure.args = ('still no answer',)
            fault = server.attempt(lambda: self.api.delete_server(server.id))
        self.assertIn('still no answer', fault)
        self.assertEqual('ERROR', server.show()['status'])
        self.assertEqual(1, len(self.volumes()))

        full = errors.NoSpace('Another build took the room')
        with mock.patch.object(allocation, 'reserve', side_effect=full):
            self.assertEqual(str(full), server.attempt(server.rebuild))
        self.assertEqual('ERROR', server.show()['status'])
        self.assertEqual([], self.volumes())

    def test_an_evacuation_makes_new_disks_and_the_old_host_erases(self):
        self.add_host(fast=[ONE_GIB])
        self.add_host('host2', fast=[ONE_GIB])
        server = self.boot(self.grouped_flavor(root_in='fast'), host='host1')
        serials = server.block_serials

        server.evacuate()

        self.wait(lambda: not self.volumes('host1'), 'the erase')
        self.assertEqual(1, len(self.volumes('host2')))
        self.assertEqual(serials, server.block_serials)
        self.assertNotIn('Recovered', self.log.output)

    def test_wrong_flavors_fail_with_the_fix(self):
        self.add_host(**{'fast': [2200], 'a-b': [1100], 'a_b': [1100]})
        for root, specs, message in (
            (
                1,
                {'disk_group:root': 'fast'},
                'set resources:CUSTOM_DISK_GROUP_FAST=1 resources:DISK_GB=1',
            ),
            (
                0,
                {'disk_group:root': 'fast'},
                'A root disk of size 0 cannot be on a group',
            ),
            (1, {'disk_group:replicas': '2'}, 'need a group'),
        ):
            flavor = self.flavor(root, 1, 0, extra_spec=specs)
            self.assertIn(message, self.boot(flavor, status='ERROR').fault)
        self.assertIn('a-b and a_b would share', self.log.output)

        self.flags(enabled=True, group='ephemeral_storage_encryption')
        keys = mock.Mock()
        keys.create_key.return_value = uuidutils.generate_uuid()
        with mock.patch.object(api.API, 'key_manager', keys, create=True):
            server = self.boot(
                self.grouped_flavor(root_in='fast'), status='ERROR'
            )
        self.assertIn('set disk_group:encrypted=true', server.fault)
        self.assertEqual([], self.volumes())

        for specs in (
            {'disk_group:root': 'no spaces'},
            {'disk_group:rot': 'fast'},
            {'disk_group:replicas': '6'},
            {'disk_group:exclusive': 'maybe'},
        ):
            self.assertRaises(
                client.OpenStackApiException, self.flavor, extra_spec=specs
            )


class SchedulingTest(grouped_cloud.GroupedCloud):
    def test_inventory_follows_the_drives_and_the_file(self):
        self.add_host(fast=[3100], spare=[1100])
        members = self.drives['host1'].members
        self.assertEqual((3, 0), self.inventory())

        self.drives['host1'].groups.release(*members['spare'])
        self.write_groups(
            'host1', {'fast': members['fast'] + members['spare']}
        )
        self.report()
        self.assertEqual((4, 0), self.inventory())
        self.assertEqual((1, 1), self.inventory('spare'))

        # It takes the smaller drive, then the larger with 2 GiB to spare.
        flavor = self.grouped_flavor(root_in='fast', exclusive='true')
        servers = [self.boot(flavor), self.boot(flavor)]
        self.assertEqual((4, 2), self.inventory())
        servers.pop().delete()
        self.assertEqual((4, 0), self.inventory())

        self.drives['host1'].groups_file.write_text('diskSelector: [')
        self.restart_host()
        self.assertEqual((1, 0), self.inventory())
        self.assertIn('No valid host', self.boot(flavor, status='ERROR').fault)

    def test_servers_can_leave_a_group_that_was_removed(self):
        self.add_host(fast=[2200])
        self.add_host('host2', fast=[2200])
        flavor = self.grouped_flavor(1, 0, 64, swap_in='fast')
        server = self.boot(flavor, host='host1')

        self.write_groups('host1', {})
        self.restart_host()
        self.assertEqual((2, 1), self.inventory())
        server.hard_reboot()
        server.migrate()
        server.confirm()
        self.report()

        self.assertEqual([], self.volumes('host1'))
        self.assertEqual((2, 2), self.inventory())

    def test_the_filter_and_the_weigher_choose_the_host(self):
        self.add_host('split', 'binpack', fast=[ONE_GIB, ONE_GIB])
        self.add_host('small', 'binpack', fast=[3100])
        self.add_host('large', 'binpack', fast=[9000])
        two = self.grouped_flavor(2, root_in='fast')

        self.assertEqual('small', self.boot(two).host)
        self.assertEqual('large', self.boot(two).host)
        whole = self.grouped_flavor(root_in='fast', exclusive='true')
        self.assertEqual('split', self.boot(whole).host)

    def test_the_loser_of_the_last_extent_is_rescheduled(self):
        # The total is enough for two, and only one drive for either.
        self.add_host('host1', 'binpack', fast=[2100, ONE_GIB, ONE_GIB])
        self.add_host('host2', 'binpack', fast=[9000])
        flavor = self.grouped_flavor(2, root_in='fast')

        # As if both were scheduled before the first was built.
        with mock.patch.object(fitting, 'has_room', return_value=True):
            hosts = [self.boot(flavor).host for _ in range(2)]

        self.assertEqual(['host1', 'host2'], hosts)
        self.assertIn('no single disk', self.stdlog.logger.output)
        self.assertEqual(1, len(self.volumes('host1')))
