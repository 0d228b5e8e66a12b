"""A drive dies under servers."""

import nova.conf

from tests.functional import disk_command
from tests.rigs import failure_page
from tests.rigs.drives import encrypted
from tests.rigs.drives import loop_devices
from tests.rigs.nova import fake_server
from tests.rigs.nova import grouped_cloud
from tests.rigs.nova.grouped_cloud import ONE_GIB

CONF = nova.conf.CONF


def formats(server):
    probe = ('wipefs', '-n', '-i', '-O', 'TYPE,LABEL')
    return {
        disk: loop_devices.run(*probe, path).split()[:2]
        for disk, path in server.paths.items()
    }


class FailureTest(grouped_cloud.GroupedCloud):
    def setUp(self):
        super().setUp()
        self.add_host(safe=[ONE_GIB], fast=[])
        self.host = self.drives['host1']
        self.plug(self.host.add_mortal_disk(3100))

    def plug(self, disk, *others):
        self.disk = disk
        members = self.host.members | {'fast': [disk, *others]}
        self.write_groups('host1', members)
        self.restart_host()
        self.wait_for_eraser()

    def lost(self):
        return [name for name, state in self.host.states() if state == 'lost']

    def audit(self, server):
        config = self.host.directory / 'nova.conf'
        config.write_text(
            f'[DEFAULT]\ninstances_path = {CONF.instances_path}\n'
            f'{self.host.config_file.read_text()}'
        )
        rows = disk_command.run(server, 'audit', f'--config-file={config}')
        return {disk: row['status'] for disk, row in rows.items()}

    def test_the_manual_gives_a_server_its_disks_back(self):
        flavor = self.grouped_flavor(
            1, 2, 8, root_in='safe', ephemeral_in='fast', swap_in='fast'
        )
        server = self.boot(
            flavor,
            [
                fake_server.root(self.image()),
                fake_server.ephemeral(guest_format='ext3'),
                fake_server.ephemeral(),
            ],
        )
        server.write(b'mine')
        serials, before = server.block_serials, formats(server)
        self.assertEqual(
            {'ext3', 'ext4', 'swap'}, {f[0] for f in before.values() if f}
        )
        (drive,) = self.host.door.overview().group('fast').drives

        self.host.kill(self.disk)
        self.report()
        self.report()

        total, reserved = self.inventory()
        self.assertEqual(3, total - reserved, 'only what is allocated')
        log = self.log.output
        self.assertEqual(
            1, log.count(f'disk.eph1 of server {server.id} is lost')
        )
        self.assertEqual(
            {'disk': 'ok'} | dict.fromkeys(serials.keys() - {'disk'}, 'lost'),
            self.audit(server),
        )
        other = self.grouped_flavor(1, 1, ephemeral_in='fast')
        self.assertIn('No valid host', self.boot(other, status='ERROR').fault)

        def openstack(_, action, server_id):
            status = {'stop': 'SHUTOFF', 'start': 'ACTIVE'}[action]
            server.act(f'os-{action}', None, status)

        discard, claim = failure_page.blocks(2)
        words = {'DRIVE': drive.id, 'SERVER': server.id}
        failure_page.follow(discard, self.host, openstack, **words)
        self.plug(self.host.add_disk(3100))
        failure_page.follow(claim, self.host)
        (steps,) = failure_page.blocks(4)
        *first, last = self.lost()
        for name in first:
            failure_page.follow(steps, self.host, VOLUME=name)
        failure_page.follow(steps, self.host, openstack, VOLUME=last, **words)

        self.assertEqual(
            (serials, before), (server.block_serials, formats(server))
        )
        self.assertEqual(b'mine', server.read())
        self.assertEqual({'ok'}, set(self.audit(server).values()))
        # It is formatted once only, whatever the guest does with it.
        loop_devices.write(server.paths['disk.eph0'], bytes(1 << 20))
        server.act('reboot', {'type': 'HARD'}, 'ACTIVE')
        self.assertEqual([], formats(server)['disk.eph0'])

    def test_a_lost_encrypted_disk_is_recreated_and_formatted(self):
        flavor = self.grouped_flavor(1, 1, ephemeral_in='fast', encrypted='1')
        server = self.boot(flavor)
        server.act('os-stop', None, 'SHUTOFF')
        self.host.kill(self.disk)
        self.plug(self.host.add_disk(1100), self.disk)
        door = self.host.door

        (name,) = self.lost()
        door.recreate(name)
        server.act('os-start', None, 'ACTIVE')

        (disk,) = door.activate([name])
        self.assertEqual((1 << 30, False), (disk.size, disk.unformatted))
        superblock = encrypted.read(door, disk, 1024, 1024)
        self.assertEqual(b'\x53\xef', superblock[56:58], "ext4's magic")
        image = self.host.images[self.disk]
        self.assertEqual(set(), loop_devices.find(image, [superblock]))

    def test_a_lost_root_is_rebuilt_or_deleted(self):
        flavor = self.grouped_flavor(root_in='fast')
        rebuilt, deleted = self.boot(flavor), self.boot(flavor)
        serials = rebuilt.block_serials
        self.host.kill(self.disk)
        self.plug(self.host.add_disk(ONE_GIB), self.disk)

        deleted.delete()
        image = self.api.get_server(rebuilt.id)['image']['id']
        rebuilt.act('rebuild', {'imageRef': image}, 'ACTIVE')

        self.assertEqual([], self.lost())
        self.assertEqual(serials, rebuilt.block_serials)
        image = loop_devices.read(
            rebuilt.paths['disk'], 0, len(grouped_cloud.IMAGE)
        )
        self.assertEqual(grouped_cloud.IMAGE, image)
