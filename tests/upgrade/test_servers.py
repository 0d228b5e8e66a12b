"""Today's driver, started on a host that a release has left.

Nova's own rows differ between its releases, so they are not stored. Nova's
stock driver recreates them from the stored requests, and then all that the
release wrote is put in place. Today's code first runs after that.
"""

import contextlib
import json
import pathlib
from unittest import mock

import ddt
from lxml import etree
from nova import objects
from nova.compute import api as compute_api
import nova.conf
from nova.db.main import api as db
from nova.db.main import models
from nova.virt.libvirt import driver as libvirt_driver
from oslo_utils import uuidutils

from nova_serials.flavors import encryption
from nova_serials.scheduler import filters
from nova_serials.servers import disk_lists
from tests.rigs.drives import encrypted
from tests.rigs.drives import loop_devices
from tests.rigs.nova import fake_cloud
from tests.rigs.nova import grouped_cloud
from tests.upgrade import agent
from tests.upgrade import samples
from tests.upgrade import servers

CONF = nova.conf.CONF
STOCK = libvirt_driver.LibvirtDriver

each_release = ddt.data(*samples.releases('servers'))


class _UpgradedCloud(grouped_cloud.GroupedCloud):
    def start_host(self, name='host1', driver=fake_cloud.STOCK, **kwargs):
        return super().start_host(name, driver, **kwargs)

    def upgrade(self, release, *names):
        """Return these servers of the sample, or all, by name."""
        self.sample, images = samples.load(release, 'servers', self.directory)
        self.stored = self.sample['servers']
        with self._groups_on_offer(images):
            self.add_host(
                **{g: [i.stat().st_size >> 20] for g, i in images.items()}
            )
            made = {
                n: self._replay(self.stored[n]) for n in names or self.stored
            }
        drives = self.drives['host1']
        self.disks = {group: disk for group, (disk,) in drives.members.items()}
        self.images = {g: drives.images[d] for g, d in self.disks.items()}
        for group, disk in self.disks.items():
            samples.copy(images[group], disk)
            loop_devices.run('partx', '--update', disk)
        for name, text in self.sample['instances_path'].items():
            path = pathlib.Path(CONF.instances_path, name)
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
        agent.put_files(
            drives.directory / 'state', self.sample.get('state', {})
        )
        for name, server in made.items():
            self._restore_rows(server, self.stored[name])
            self._restore_guest(server, self.stored[name])
        assert samples.find(self.images['big'], 'secret')

        self.restart_host()
        # The test must not end while the drives are being written.
        self.wait(lambda: 'leaving' not in self.names(), 'the erase')
        return made

    @contextlib.contextmanager
    def _groups_on_offer(self, groups):
        """Let the stock driver take flavors that name groups."""
        update = STOCK.update_provider_tree
        offer = {
            f'CUSTOM_DISK_GROUP_{g.upper()}': {'total': 9} for g in groups
        }

        def with_groups(driver, tree, node, *args, **kwargs):
            update(driver, tree, node, *args, **kwargs)
            tree.update_inventory(node, tree.data(node).inventory | offer)
            tree.add_traits(node, encryption.TRAIT)

        with (
            mock.patch.object(STOCK, 'update_provider_tree', with_groups),
            mock.patch.object(
                filters.DiskGroupFilter,
                'filter_all',
                lambda _, hosts, spec: hosts,
            ),
        ):
            yield

    def _replay(self, stored):
        with mock.patch.object(
            compute_api, 'uuidutils', wraps=uuidutils
        ) as ids:
            ids.generate_uuid.return_value = stored['uuid']
            server = servers.boot(self, stored['request'])
        if resize := stored.get('resize'):
            server.resize(**resize['flavor'])
            if resize['confirmed']:
                server.confirm()
        return server

    def _restore_rows(self, server, stored):
        server.store_record(stored['record'] | stored.get('other_keys', {}))
        table = models.BlockDeviceMapping.__table__
        rows = zip(servers.mappings(server), stored['mappings'], strict=True)
        with db.get_engine(
            context=self.cell_context(server.id)
        ).begin() as cell:
            for bdm, values in rows:
                cell.execute(
                    table.update().where(table.c.id == bdm.id), values
                )

    def _restore_guest(self, server, stored):
        links = CONF.grouped_disks.links_path
        for name, (drive, number) in stored['links'].items():
            link = pathlib.Path(links, server.id, name)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(f'{self.disks[drive]}p{number}')
        domain = etree.fromstring(server.domain.defined_xml)
        etree.strip_elements(domain, 'disk')
        for parent, xml in stored['domain']:
            xml = xml.replace('@INSTANCES@', CONF.instances_path)
            xml = xml.replace('@LINKS@', links)
            domain.find(parent).append(etree.fromstring(xml))
        server.lose_domain()
        xml = etree.tostring(domain, encoding='unicode')
        self.connection('host1').defineXML(xml).create()

    def listed(self, command):
        drives = self.drives['host1']
        config = self.directory / 'nova.conf'
        config.write_text(f'[DEFAULT]\ninstances_path={CONF.instances_path}')
        code, out, err = drives.cli(
            *command.split(), '-f', 'json', '--config-file', config
        )
        self.assertEqual(0, code, err)
        return json.loads(out)

    def names(self, server=None):
        names = (row['name'] for row in self.listed('volume list'))
        return sorted(n for n in names if not server or server.id in n)

    def assert_reboots_as(self, expected, server):
        server.hard_reboot()
        self.assertEqual(expected, servers.guest_view(server))


@ddt.ddt
class ServersTest(_UpgradedCloud):
    @each_release
    def test_the_host_carries_on(self, release):
        made = self.upgrade(release)

        self.assertEqual([], samples.find(self.images['big'], 'secret'))
        for group, expected in self.sample['inventory'].items():
            self.assertEqual(expected, list(self.inventory(group)), group)
        self.assertEqual(
            [
                (n, 'kept')
                for n in self.stored['resized']['resize']['volumes_before']
            ],
            sorted(
                (r['name'], r['state']) for r in self.listed('volume orphans')
            ),
        )

        resized = made.pop('resized')
        for name, server in made.items():
            self.assert_reboots_as(self.stored[name]['guest'], server)
            # A host that is not upgraded yet must still be able to read it.
            self.assertEqual(self.stored[name]['record'], server.record)
            self.assertEqual(
                self.stored[name].get('other_keys', {}),
                servers.other_keys(server),
            )
        # A format that went unread would have been made up again.
        self.assertNotIn('Recovered', self.log.output)

        for name in ('grouped', 'exclusive'):
            made[name].delete()
            self.wait(lambda n=name: not self.names(made[n]), 'the erase')
            for image in self.images.values():
                self.assertEqual([], samples.find(image, f'{name}: disk'))
        new = self.boot(self.grouped_flavor(2, root_in='fast'))
        self.assertEqual(b'', new.read())
        self.assertEqual(
            self.stored['resized']['guest']['disks'],
            servers.guest_view(resized)['disks'],
        )

    def test_what_a6e29ae_first_wrote_of_servers(self):
        made = self.upgrade('a6e29ae', 'encrypted', 'tagged', 'usb')
        views = {}
        for name, server in made.items():
            server.lose_domain()
            self.assert_reboots_as(self.stored[name]['guest'], server)
            views[name] = self.stored[name]['guest']

        self.assertEqual(20, len(views['usb']['disks']['disk']['serial']))
        self.assertIn('scratch;v=2', dict(views['tagged']['tagged']))
        server = made['encrypted']
        (root,) = disk_lists.load(
            f'{CONF.instances_path}/{server.id}'
        ).values()
        text = grouped_cloud.IMAGE + b'encrypted: disk\n' * 100
        door = self.drives['host1'].door
        self.assertEqual(text, encrypted.read(door, root, 0, len(text)))
        self.assertEqual([], samples.find(self.images['slow'], 'encrypted: '))

        (node,) = objects.ComputeNodeList.get_all(self.cell_context(server.id))
        node.stats = self.sample['stats']
        node.save()
        stored = self.sample['fleet']
        self.assertEqual({'ok'}, {row['state'] for row in stored})
        self.assertEqual(
            stored,
            [
                {key: row[key] for key in stored[0]}
                for row in servers.fleet_list(self, server)
            ],
        )

    @each_release
    def test_the_record_alone_is_enough(self, release):
        made = self.upgrade(release, 'older', 'usb', 'grouped')

        for name, server in made.items():
            server.lose_domain()
            self.assert_reboots_as(self.stored[name]['guest'], server)
            self.assertEqual(self.stored[name]['record'], server.record)

    @each_release
    def test_the_copy_in_the_domain_alone_is_enough(self, release):
        made = self.upgrade(release, 'older', 'swapless', 'grouped')

        for name, server in made.items():
            server.store_record({})
            self.assert_reboots_as(self.stored[name]['guest'], server)
            self.assertEqual(self.stored[name]['record'], server.record)

    @each_release
    def test_swap_returns_with_its_serial_and_tag(self, release):
        (server,) = self.upgrade(release, 'swapless').values()
        stored = self.stored['swapless']

        server.resize(**stored['request']['flavor'])
        server.confirm()

        self.assertEqual(
            stored['resize']['guest_before'], servers.guest_view(server)
        )

    @each_release
    def test_the_resize_is_confirmed(self, release):
        (server,) = self.upgrade(release, 'resized').values()
        stored = self.stored['resized']
        before = stored['resize']['volumes_before']
        after = [name for name in self.names(server) if name not in before]

        server.confirm()

        self.assertEqual(
            stored['guest']['disks'], servers.guest_view(server)['disks']
        )
        self.wait(lambda: self.names(server) == after, 'the erase')
        self.assertEqual([], samples.find(self.images['fast'], 'resized: '))
        self.assert_reboots_as(stored['guest'], server)

    @each_release
    def test_the_resize_is_reverted(self, release):
        (server,) = self.upgrade(release, 'resized').values()
        resize = self.stored['resized']['resize']

        server.revert()

        self.assertEqual(resize['guest_before'], servers.guest_view(server))
        before = resize['volumes_before']
        self.wait(lambda: self.names(server) == before, 'the erase')
        for image in self.images.values():
            self.assertEqual([], samples.find(image, 'after the resize'))
        self.assert_reboots_as(resize['guest_before'], server)

    @each_release
    def test_a_server_is_resized_again(self, release):
        (server,) = self.upgrade(release, 'exclusive').values()

        server.resize_to(self.grouped_flavor(root_in='fast'))
        server.confirm()

        self.assert_reboots_as(self.stored['exclusive']['guest'], server)
        self.wait(
            lambda: not samples.find(self.images['solo'], 'exclusive: '),
            'the erase',
        )
