"""The real driver does what ``nova-serials disk`` foretells and records."""

import ddt
import pytest

from nova_serials.identity import serial as serials
from tests.functional import contract
from tests.functional import disk_command
from tests.rigs.nova import fake_cloud
from tests.rigs.nova import fake_server


@ddt.ddt
class DiskCommandsTest(fake_cloud.FakeCloud):
    def old_server(self, bus, **request):
        self.start_host(driver=fake_cloud.STOCK)
        return fake_server.Server.boot(self, bus, **request)

    @pytest.mark.slow
    @ddt.data(
        ('virtio', 'safe', 'pending'),
        ('scsi', 'safe', 'held'),
        ('sata', 'all', 'pending'),
        ('virtio', 'none', 'held'),
    )
    @ddt.unpack
    def test_audit_and_list_foretell_the_hard_reboot(self, bus, mode, status):
        server = self.old_server(bus)
        audit = disk_command.run(server, 'audit', '--existing-instances', mode)
        listing = disk_command.run(
            server, 'list', server.id, '--existing-instances', mode
        )

        self.flags(existing_instances=mode, group='serials')
        self.restart_host()
        server.hard_reboot()

        self.assertEqual({status}, {row['status'] for row in audit.values()})
        self.assertEqual(
            server.serials,
            {name: audit[name]['next_serial'] for name in audit},
        )
        self.assertEqual(
            {
                name: disk.serial and serials.by_id_path(disk.serial, disk.bus)
                for name, disk in server.disks.items()
            },
            {name: row['by_id'] for name, row in listing.items()},
        )
        self.assertEqual(
            {'held' if status == 'held' else 'ok'},
            disk_command.statuses(server),
        )

    @ddt.data(True, False)
    def test_adopted_disks_gain_serials_at_the_hard_reboot(self, recorded):
        server = self.old_server('scsi')
        self.restart_host()
        if recorded:
            server.hard_reboot()
        self.assertEqual({'held'}, disk_command.statuses(server))

        changes = disk_command.run(server, 'adopt', server.id)
        self.assertEqual({'pending'}, disk_command.statuses(server))
        server.hard_reboot()

        contract.Contract(server)
        self.assertEqual(
            server.serials,
            {name: changes[name]['serial'] for name in contract.TAGS},
        )
        self.assertEqual({'ok'}, disk_command.statuses(server))

    def test_disks_with_no_mapping_are_adopted_and_found(self):
        flavor = self.flavor(ephemeral=0, swap=0)
        server = self.old_server('scsi', bdms=[], flavorRef=flavor)
        server.resize(ephemeral=1, swap=64)
        server.confirm()
        for bdm in server.bdms:
            bdm.destroy()
        self.restart_host()

        disk_command.run(server, 'adopt', server.id)
        server.hard_reboot()

        self.assertEqual(
            {'disk', 'disk.local', 'disk.swap'}, set(server.disks)
        )
        for name, serial in server.serials.items():
            self.assertEqual(
                [name], list(disk_command.run(server, 'find', serial))
            )

    def test_a_repaired_server_reboots_with_the_serials_that_it_had(self):
        self.start_host()
        server = fake_server.Server.boot(self)
        # Now the swap's serial is in no mapping.
        server.resize(swap=0)
        server.revert()
        promise = contract.Contract(server)
        sound = server.record
        server.store_record(dict.fromkeys(sound, 'rubbish'))
        self.assertIn('damaged', server.attempt(server.hard_reboot))
        self.assertEqual({'mismatched'}, disk_command.statuses(server))

        disk_command.run(server, 'repair', server.id)
        server.hard_reboot()

        promise.check()
        self.assertEqual(sound, server.record)
        self.assertEqual({'ok'}, disk_command.statuses(server))
