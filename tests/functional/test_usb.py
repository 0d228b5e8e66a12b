"""USB serials, of which QEMU 9.1 and later accept only 20 characters."""

import uuid

import ddt
import pytest

from tests.functional import contract
from tests.functional import disk_command
from tests.rigs.nova import fake_cloud
from tests.rigs.nova import fake_server
from tests.rigs.nova.fake_server import Server
from tests.rigs.released import released_record

OLD_QEMU, NEW_QEMU = 9_000_002, 9_001_000


class _UsbCloud(fake_cloud.FakeCloud):
    def start_hosts(self, *versions):
        for number, version in enumerate(versions, 1):
            self.start_host(f'host{number}', qemu_version=version)

    def set_qemu(self, version, host='host1'):
        self.connection(host).fakeVersion = version

    def boot(self, bus='usb', **request):
        return Server.boot(self, bus, host='host1', **request)

    def reboot_as_released(self, server):
        xml = released_record.domain(server.domain.defined_xml)
        server.lose_domain()
        self.connection(server.host).defineXML(xml).create()
        instance = server.instance
        whole = {s[:20]: s for s in released_record.read_copy(xml).values()}
        for device in getattr(instance.device_metadata, 'devices', ()):
            device.serial = whole.get(device.serial, device.serial)
        instance.device_metadata = instance.device_metadata
        instance.save()

    def boot_released(self, bus='usb', **request):
        server = self.boot(bus, **request)
        self.reboot_as_released(server)
        released_record.forget_later_keys(server.instance)
        return server

    def boot_untagged_released(self):
        return self.boot_released(bdms=[], flavorRef=self.flavor(ephemeral=0))

    def lose_record(self, server):
        server.store_record({})
        released_record.forget_later_keys(server.instance)

    def assert_shows(self, server, length):
        """Check the domain, the metadata, and that the release reads both."""
        whole = released_record.read(server.instance.system_metadata)
        self.assertEqual(
            whole, released_record.read_copy(server.domain.XMLDesc(0))
        )
        self.assertTrue(server.domain.isActive())
        self.assertEqual(
            {name: whole[name][:length] for name in server.serials},
            server.serials,
        )
        if server.tagged and 'disk.rescue' not in server.serials:
            self.assertEqual(
                sorted(
                    (contract.TAGS[name], serial)
                    for name, serial in server.serials.items()
                ),
                server.tagged,
            )

    def rescue(self, server, **properties):
        image = self.image(**properties)
        server.act('rescue', {'rescue_image_ref': image}, 'RESCUE')

    def check_a_life(self, server, length):
        before = server.serials
        for operation in (
            [server.hard_reboot],
            [server.suspend, server.resume],
            [server.shelve, server.unshelve],
            [server.migrate, server.confirm],
            [server.live_migrate],
            [lambda: server.resize(swap=0), server.revert],
            [server.rescue, server.unrescue],
            [server.rebuild],
            [server.evacuate],
        ):
            for step in operation:
                step()
            self.assert_shows(server, length)
            self.assertEqual(before, server.serials, operation)


@ddt.ddt
class NewDiskTest(_UsbCloud):
    @pytest.mark.slow
    def test_it_has_20_characters_for_life_on_an_old_qemu_too(self):
        self.start_hosts(OLD_QEMU, OLD_QEMU)
        server = self.boot()
        by_tag = {bdm.tag: bdm.uuid[:20] for bdm in server.bdms}
        self.assertEqual(sorted(by_tag.items()), server.tagged)
        self.check_a_life(server, 20)

    def test_it_live_migrates_to_a_new_qemu(self):
        self.start_hosts(OLD_QEMU, NEW_QEMU)
        server = self.boot()
        server.live_migrate()
        self.assert_shows(server, 20)

    def test_other_buses_are_whole_and_store_nothing_more(self):
        self.start_hosts(NEW_QEMU)
        image = self.image(hw_disk_bus='scsi')
        server = self.boot(
            imageRef=image,
            bdms=[
                fake_server.root(image),
                fake_server.ephemeral(),
                fake_server.ephemeral(disk_bus='usb'),
            ],
        )
        self.assertEqual(
            {('scsi', 36), ('usb', 20)},
            {(disk.bus, len(disk.serial)) for disk in server.disks.values()},
        )
        self.assertEqual(
            {'nova_serials_usb:disk.eph1': 'v=1;length=20'},
            {
                key: value
                for key, value in server.instance.system_metadata.items()
                if key.startswith('nova_serials') and key not in server.record
            },
        )

    def test_a_disk_added_to_a_released_server(self):
        self.start_hosts(OLD_QEMU)
        server = self.boot_released(bdms=[], flavorRef=self.flavor(swap=0))
        server.resize()
        lengths = {name: len(s) for name, s in server.serials.items()}
        self.assertEqual(
            {'disk': 36, 'disk.eph0': 36, 'disk.swap': 20}, lengths
        )

    def test_a_rescue_on_usb(self):
        self.start_hosts(OLD_QEMU)
        server = self.boot_released('virtio')
        self.rescue(server, hw_disk_bus='usb')
        self.assertEqual({'usb'}, {d.bus for d in server.disks.values()})
        self.assert_shows(server, 20)
        self.assertEqual(
            {('ok', None)},
            {
                (row['status'], row['detail'])
                for row in disk_command.run(server, 'audit').values()
            },
        )
        server.unrescue()

        self.set_qemu(NEW_QEMU)
        self.rescue(server, hw_rescue_bus='usb')
        self.assertEqual(20, len(server.serials['disk.rescue']))
        self.assertEqual({'ok'}, disk_command.statuses(server))
        server.unrescue()
        self.assert_shows(server, 36)
        self.assertNotIn('Recovered', self.log.output)

    def test_a_rescue_that_moves_the_root_off_usb(self):
        self.start_hosts(NEW_QEMU)
        server = self.boot()
        self.rescue(server, hw_disk_bus='virtio')
        self.assertEqual('virtio', server.disks['disk'].bus)
        self.assertEqual({'ok'}, disk_command.statuses(server))
        server.unrescue()
        self.assert_shows(server, 20)

    def test_a_rebuild_that_moves_a_disk_to_usb(self):
        self.start_hosts(OLD_QEMU)
        server = self.boot(
            'scsi', bdms=[], flavorRef=self.flavor(ephemeral=0, swap=0)
        )
        # A disk with no mapping goes where the image says.
        for bdm in server.bdms:
            bdm.destroy()
        server.act('rebuild', {'imageRef': self.image(hw_disk_bus='usb')})
        self.assertEqual('usb', server.disks['disk'].bus)
        self.assert_shows(server, 20)

    @pytest.mark.slow
    @ddt.data('adopt', 'adopt unrecorded', 'released adopt', 'rebuild', 'all')
    def test_a_disk_that_is_older_than_the_driver(self, way):
        self.start_host(driver=fake_cloud.STOCK, qemu_version=OLD_QEMU)
        server = self.boot()
        self.restart_host()
        if way == 'all':
            self.flags(existing_instances='all', group='serials')
        elif way != 'adopt unrecorded':
            server.hard_reboot()
            self.assertEqual({None}, set(server.serials.values()))
            self.reboot_as_released(server)
            released_record.forget_later_keys(server.instance)

        if way == 'rebuild':
            server.rebuild()
        elif way == 'released adopt':
            server.store_record(
                {
                    key: value.replace('=held', '=shown')
                    for key, value in server.record.items()
                }
            )
        elif way != 'all':
            disk_command.run(server, 'adopt', server.id)
            # With no domain, only what the command stored can tell.
            server.lose_domain()
        server.hard_reboot()

        self.assert_shows(server, 20)

    def test_a_revert_does_not_keep_what_a_released_host_showed(self):
        self.start_hosts(OLD_QEMU, OLD_QEMU)
        server = self.boot()
        self.reboot_as_released(server)
        server.migrate()
        server.revert()
        self.assert_shows(server, 20)

    def test_a_trip_through_a_released_host(self):
        self.start_hosts(OLD_QEMU, NEW_QEMU)
        server = self.boot()
        self.reboot_as_released(server)
        self.assert_shows(server, 36)
        self.assertEqual({'pending'}, disk_command.statuses(server))
        server.attempt(server.live_migrate)
        self.assertIn('cannot take the running guest', self.log.output)

        server.hard_reboot()

        self.assert_shows(server, 20)


@ddt.ddt
class ShownWholeTest(_UsbCloud):
    @pytest.mark.slow
    def test_it_keeps_36_characters_while_qemu_allows(self):
        self.start_hosts(OLD_QEMU, OLD_QEMU)
        server = self.boot_released()
        self.check_a_life(server, 36)
        self.rescue(server, hw_disk_bus='usb')
        self.assertEqual(
            {'disk': 36, 'disk.rescue': 20},
            {name: len(serial) for name, serial in server.serials.items()},
        )

    @pytest.mark.slow
    def test_it_starts_with_20_on_a_new_qemu_and_keeps_them(self):
        self.start_hosts(OLD_QEMU, OLD_QEMU)
        for before, start in (
            (None, 'hard_reboot'),
            (None, 'rebuild'),
            (None, 'evacuate'),
            ('shelve', 'unshelve'),
            (None, 'migrate'),
            ('rescue', 'unrescue'),
            ('lose_domain', 'hard_reboot'),
        ):
            server = self.boot_released()
            if before:
                getattr(server, before)()
            for host in self.computes:
                self.set_qemu(NEW_QEMU, host)
            getattr(server, start)()
            self.assert_shows(server, 20)

            for host in self.computes:
                self.set_qemu(OLD_QEMU, host)
            if start == 'migrate':
                server.confirm()
            server.lose_domain()
            server.hard_reboot()
            self.assert_shows(server, 20)
            self._delete_server(server.show())
        self.assertIn('change from 36 characters', self.log.output)

    def test_a_rescue_on_a_new_qemu(self):
        self.start_hosts(OLD_QEMU)
        server = self.boot_released()
        self.set_qemu(NEW_QEMU)
        self.rescue(server, hw_rescue_bus='usb')
        self.assert_shows(server, 20)
        server.unrescue()
        self.assert_shows(server, 20)

    def test_a_revert_to_the_old_qemu_brings_36_back(self):
        self.start_hosts(OLD_QEMU, NEW_QEMU)
        server = self.boot_released()
        server.migrate()
        self.assert_shows(server, 20)
        server.revert()
        self.assert_shows(server, 36)
        server.hard_reboot()
        self.assert_shows(server, 36)

    def test_a_revert_by_a_released_host_keeps_36_after_its_upgrade(self):
        self.start_hosts(OLD_QEMU)
        server = self.boot_released()
        self.set_qemu(NEW_QEMU)
        server.hard_reboot()
        self.assert_shows(server, 20)
        self.set_qemu(OLD_QEMU)
        self.reboot_as_released(server)

        server.hard_reboot()

        self.assert_shows(server, 36)

    @ddt.data('boot_released', 'boot_untagged_released')
    def test_a_live_migration_to_a_new_qemu_is_refused_early(self, boot):
        self.start_hosts(OLD_QEMU, NEW_QEMU)
        server = getattr(self, boot)()
        domain = server.domain

        server.attempt(server.live_migrate)

        self.assertIn('migrate the server cold', self.log.output)
        self.assertIs(domain, server.domain)
        self.assertEqual([], self.connection('host2').listAllDomains())
        server.settle('ACTIVE')
        self.assert_shows(server, 36)

    def test_saved_memory_is_neither_made_nor_lost(self):
        self.start_hosts(OLD_QEMU)
        running, suspended = self.boot_released(), self.boot_released()
        suspended.suspend()
        self.set_qemu(NEW_QEMU)

        for server, operation, status in (
            (running, running.suspend, 'ACTIVE'),
            (suspended, suspended.resume, 'SUSPENDED'),
        ):
            self.assertIn('Hard-reboot the server', server.attempt(operation))
            server.settle(status)
            server.hard_reboot()
            self.assert_shows(server, 20)

    def test_the_commands_warn_and_foretell(self):
        self.start_hosts(OLD_QEMU)
        server = self.boot_released()
        whole = server.serials['disk']

        def root(*arguments):
            return disk_command.run(server, *arguments)['disk']

        def listed(*arguments):
            row = root('list', server.id, *arguments)
            self.assertEqual(
                f'/dev/disk/by-id/usb-QEMU_QEMU_HARDDISK_{row["serial"]}-0:0',
                row['by_id'],
            )
            return row['serial']

        row = root('audit')
        self.assertEqual(('ok', whole), (row['status'], row['next_serial']))
        self.assertIn('QEMU 9.1', row['detail'])
        self.assertEqual(whole, listed())

        self.set_qemu(NEW_QEMU)
        row = root('audit')
        self.assertEqual(
            ('pending', whole[:20]), (row['status'], row['next_serial'])
        )
        self.assertEqual(whole[:20], listed('--libvirt-uri=faked'))

        server.hard_reboot()
        row = root('audit')
        self.assertEqual(('ok', None), (row['status'], row['detail']))
        self.assertEqual(whole[:20], listed())
        for text in whole, f'usb-QEMU_QEMU_HARDDISK_{whole[:20]}-0:0':
            self.assertEqual(whole[:20], root('find', text)['serial'])


@ddt.ddt
class LostRecordTest(_UsbCloud):
    def boot_with(self, length):
        self.start_hosts(OLD_QEMU)
        return self.boot() if length == 20 else self.boot_released()

    @ddt.data(20, 36)
    def test_the_length_comes_back(self, length):
        server = self.boot_with(length)
        serials = server.serials

        # From the domain, and then from the device metadata.
        for before, after in (
            (lambda: None, server.hard_reboot),
            (server.shelve, server.unshelve),
        ):
            before()
            self.lose_record(server)
            after()
            self.assert_shows(server, length)
            self.assertEqual(serials, server.serials)

    def test_a_disk_that_is_not_plugged_in_keeps_its_length(self):
        server = self.boot_with(20)
        server.resize(swap=0)
        server.confirm()
        self.lose_record(server)
        server.resize()
        self.assert_shows(server, 20)

    def test_a_stale_save_does_not_bring_36_back(self):
        server = self.boot_with(36)
        stale = server.instance
        self.set_qemu(NEW_QEMU)
        server.hard_reboot()
        self.set_qemu(OLD_QEMU)

        stale.system_metadata['unrelated'] = 'change'
        stale.save()
        self.assertEqual({'mismatched'}, disk_command.statuses(server))
        server.hard_reboot()

        self.assert_shows(server, 20)

    @ddt.data(20, 36)
    def test_a_repair_keeps_the_length(self, length):
        server = self.boot_with(length)
        sound = server.instance.system_metadata

        for arguments in (), ('--no-domain',):
            server.store_record(server.record | {'nova_serials:disk': 'bad'})
            if not arguments:
                released_record.forget_later_keys(server.instance)
            disk_command.run(server, 'repair', server.id, *arguments)
            self.assertEqual(sound, server.instance.system_metadata)


class VolumeTest(_UsbCloud):
    def test_it_is_left_to_nova_and_warned_of(self):
        self.start_hosts(OLD_QEMU, NEW_QEMU)
        volume_id = str(uuid.uuid4())
        image = self.image()
        server = self.boot(
            imageRef=image,
            bdms=[
                fake_server.root(image),
                fake_server.volume(volume_id, disk_bus='usb', boot_index=-1),
            ],
        )
        self.assertIn(volume_id, server.serials.values())

        row = disk_command.run(server, 'audit')['/dev/sda']
        self.assertEqual('ok', row['status'])
        self.assertIn('volume on USB', row['detail'])
        server.attempt(server.live_migrate)
        self.assertIn('Detach the USB volumes', self.log.output)
        self.assertEqual('host1', server.host)
