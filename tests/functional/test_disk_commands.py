"""The real driver does what ``nova-serials disk`` foretells and records."""

import io
import json
import logging
from unittest import mock

import ddt
import fixtures
from nova.db.main import api as nova_db

from nova_serials.cmd import main
from nova_serials.db import cells
from nova_serials.disks import hypervisor
from nova_serials.identity import domain as domains
from nova_serials.identity import serial as serials
from tests.functional import contract
from tests.rigs import fake_cloud
from tests.rigs import fake_server


@ddt.ddt
class DiskCommandsTest(fake_cloud.FakeCloud):
    def disk(self, server, *arguments):
        """Run a command on this cloud's database and the server's domain."""
        cell = cells.from_url('sqlite://')
        context = self.cell_context(server.id)
        cell.engine = nova_db.get_engine(context=context)
        domain = domains.parse(server.domain.XMLDesc(0))
        guests = {server.id: hypervisor.Guest(domain, True, server.host)}
        with (
            mock.patch('nova_serials.cmd.cells.find', return_value=[cell]),
            mock.patch.object(hypervisor, 'read', return_value=guests),
            mock.patch.object(logging.getLogger(), 'handlers', []),
            fixtures.MonkeyPatch('sys.stdout', out := io.StringIO()),
        ):
            argv = ['disk', *arguments, '-f', 'json']
            main.main([*argv, '--config-file', '/dev/null'])
        return {row['disk']: row for row in json.loads(out.getvalue())}

    def statuses(self, server):
        return {row['status'] for row in self.disk(server, 'audit').values()}

    def old_server(self, bus, **request):
        self.start_host(driver=fake_cloud.STOCK)
        return fake_server.Server.boot(self, bus, **request)

    @ddt.data(
        ('virtio', 'safe', 'pending'),
        ('scsi', 'safe', 'held'),
        ('sata', 'all', 'pending'),
        ('virtio', 'none', 'held'),
    )
    @ddt.unpack
    def test_audit_and_list_foretell_the_hard_reboot(self, bus, mode, status):
        server = self.old_server(bus)
        audit = self.disk(server, 'audit', '--existing-instances', mode)
        listing = self.disk(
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
            {'held' if status == 'held' else 'ok'}, self.statuses(server)
        )

    @ddt.data(True, False)
    def test_adopted_disks_gain_serials_at_the_hard_reboot(self, recorded):
        server = self.old_server('scsi')
        self.restart_host()
        if recorded:
            server.hard_reboot()
        self.assertEqual({'held'}, self.statuses(server))

        changes = self.disk(server, 'adopt', server.id)
        self.assertEqual({'pending'}, self.statuses(server))
        server.hard_reboot()

        contract.Contract(server)
        self.assertEqual(
            server.serials,
            {name: changes[name]['serial'] for name in contract.TAGS},
        )
        self.assertEqual({'ok'}, self.statuses(server))

    def test_disks_with_no_mapping_are_adopted_and_found(self):
        flavor = self.flavor(ephemeral=0, swap=0)
        server = self.old_server('scsi', bdms=[], flavorRef=flavor)
        server.resize(ephemeral=1, swap=64)
        server.confirm()
        for bdm in server.bdms:
            bdm.destroy()
        self.restart_host()

        self.disk(server, 'adopt', server.id)
        server.hard_reboot()

        self.assertEqual(
            {'disk', 'disk.local', 'disk.swap'}, set(server.disks)
        )
        for name, serial in server.serials.items():
            self.assertEqual([name], list(self.disk(server, 'find', serial)))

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
        self.assertEqual({'mismatched'}, self.statuses(server))

        self.disk(server, 'repair', server.id)
        server.hard_reboot()

        promise.check()
        self.assertEqual(sound, server.record)
        self.assertEqual({'ok'}, self.statuses(server))
