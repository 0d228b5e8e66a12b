"""The record: stored first, obeyed, recovered when lost, refused when bad."""

import threading
from unittest import mock
import uuid

import ddt
import fixtures
from nova import objects
from nova.db.main import api as db
from nova.tests import fixtures as nova_fixtures
from nova.tests.fixtures import libvirt as fakelibvirt
import pytest
import sqlalchemy

from tests.functional import bdm_order
from tests.functional import contract
from tests.rigs.databases import databases
from tests.rigs.nova import fake_cloud
from tests.rigs.nova import fake_server
from tests.rigs.nova.fake_server import Server

ALL = set(contract.TAGS)
KEY = 'nova_serials:disk.eph0'


class _TwoHosts(fake_cloud.FakeCloud):
    def setUp(self):
        super().setUp()
        self.start_host('host1')
        self.start_host('host2')


@ddt.ddt
class RecordTest(_TwoHosts):
    def test_serials_are_bdm_uuids_and_are_saved_before_the_domain(self):
        stock = fakelibvirt.Connection.defineXML
        saved = []

        def define(connection, xml):
            (listed,) = self.api.get_servers()
            saved.append(Server(self, listed['id']).record)
            return stock(connection, xml)

        with mock.patch.object(fakelibvirt.Connection, 'defineXML', define):
            server = Server.boot(self)

        by_tag = {bdm.tag: bdm.uuid for bdm in server.bdms}
        self.assertEqual(
            {name: by_tag[tag] for name, tag in contract.TAGS.items()},
            server.serials,
        )
        self.assertEqual([server.record], saved)
        self.assertEqual(
            f'v=1;serial={by_tag["data"]};bdm={by_tag["data"]};state=shown',
            server.record[KEY],
        )

    def test_the_record_outlives_changed_bdm_uuids(self):
        server = Server.boot(self)
        before = server.disks
        for bdm in server.bdms:
            bdm.uuid = str(uuid.uuid4())
            bdm.save()
        self.useFixture(bdm_order.reversed_ids())

        server.hard_reboot()

        self.assertEqual(before, server.disks)

    def test_a_serial_that_is_edited_in_the_record_is_logged(self):
        server = Server.boot(self)
        old, new = server.serials['disk.eph0'], str(uuid.uuid4())
        edited = server.record[KEY].replace(f'serial={old}', f'serial={new}')
        server.store_record(server.record | {KEY: edited})

        server.hard_reboot()

        self.assertEqual(new, server.serials['disk.eph0'])
        self.assertIn(f'disk.eph0 changes from {old}', self.log.output)

    def test_a_recorded_instance_costs_no_query_beyond_stock(self):
        server = Server.boot(self)
        context = self.cell_context(server.id)
        statements = []
        this_thread = threading.get_ident()

        def count(connection, cursor, statement, *args):
            # The services' heartbeats come from other threads.
            if threading.get_ident() == this_thread:
                statements.append(statement)

        def queries_of_a_hard_reboot():
            compute = self.computes[server.host]
            instance = objects.Instance.get_by_uuid(
                context, server.id, expected_attrs=['system_metadata']
            )
            info = compute.manager._get_instance_block_device_info(
                context, instance
            )
            server.domain.destroy()
            statements.clear()
            compute.driver.power_on(
                context, instance, [], info, None, objects.ShareMappingList()
            )
            return [s for s in statements if s.split()[0] != 'SELECT'], len(
                [s for s in statements if 'FROM' in s]
            )

        engine = sqlalchemy.engine.Engine
        sqlalchemy.event.listen(engine, 'before_cursor_execute', count)
        self.addCleanup(
            sqlalchemy.event.remove, engine, 'before_cursor_execute', count
        )
        ours = queries_of_a_hard_reboot()
        self.restart_host(server.host, fake_cloud.STOCK)
        self.assertEqual(queries_of_a_hard_reboot(), ours)
        self.assertGreater(ours[1], 0)

    @pytest.mark.slow
    def test_a_lost_record_comes_back_from_the_domain(self):
        server = Server.boot(self, 'scsi')
        promise = contract.Contract(server)
        # Now swap's serial is no BDM's uuid: only the domain knows it.
        server.resize(swap=0)
        server.revert()
        record = server.record
        self.useFixture(bdm_order.reversed_ids())

        for operation in (
            [server.hard_reboot],
            [server.suspend, server.resume],
            [server.shelve, server.unshelve],
            [server.migrate, server.confirm],
            [server.rebuild],
            [server.rescue, lambda: server.store_record({}), server.unrescue],
        ):
            server.store_record({})
            for step in operation:
                step()
            promise.check(ALL)
            self.assertEqual(record, server.record)
        self.assertIn('Recovered the record', self.log.output)

    def test_a_stale_save_loses_the_record(self):
        self.restart_host('host1', fake_cloud.STOCK)
        server = Server.boot(self, host='host1')
        stale = server.instance
        self.restart_host('host1')
        server.hard_reboot()
        promise = contract.Contract(server)
        record = server.record

        stale.system_metadata['unrelated'] = 'change'
        stale.save()
        self.assertEqual({}, server.record)
        server.hard_reboot()

        promise.check(ALL)
        self.assertEqual(record, server.record)

    @ddt.data('virtio', 'scsi')
    def test_with_no_domain_a_lost_record_is_derived(self, bus):
        server = Server.boot(self, bus)
        promise = contract.Contract(server)
        server.shelve()
        server.store_record({})
        self.useFixture(bdm_order.reversed_ids())

        server.unshelve()

        promise.check(ALL)
        self.assertIn('in id order', self.log.output)


@ddt.ddt
class UnreadableRecordTest(_TwoHosts):
    @pytest.mark.slow
    @ddt.data(
        ('v=1;serial=cut-off', 'is damaged'),
        ('v=2;anything', 'from a newer release'),
    )
    @ddt.unpack
    def test_operations_fail_before_the_guest_is_touched(self, value, cause):
        server = Server.boot(self)
        record = server.record | {KEY: value}
        server.store_record(record)
        domain, disks = server.domain, server.disks
        faults = set()

        for operation in (
            server.hard_reboot,
            server.rescue,
            server.rebuild,
            server.resize,
            server.migrate,
            server.shelve,
            server.attach,
        ):
            self.assertIn(cause, server.attempt(operation), operation)
            fault = objects.InstanceFault.get_latest_for_instance(
                self.cell_context(server.id), server.id
            )
            self.assertNotIn(fault.id, faults, operation)
            faults.add(fault.id)
            self.assertIs(domain, server.domain, operation)
            self.assertTrue(domain.isActive(), operation)
            self.assertEqual(disks, server.disks)
            self.assertEqual(record, server.record)
            server.act('os-resetState', {'state': 'active'})

        server.live_migrate()
        server.stop()
        connection = self.connection(server.host)
        self._delete_server(server.show())
        self.assertEqual([], connection.listAllDomains())


class _CellOnMariaDB(nova_fixtures.CellDatabases):
    url = None

    def add_cell_database(self, connection_str, default=False):
        super().add_cell_database(connection_str, default)
        if default:
            manager = db.create_context_manager(connection=self.url)
            self._ctxt_mgrs[connection_str] = manager
            self._default_ctxt_mgr = self._last_ctxt_mgr = manager


class MariaDBTest(_TwoHosts):
    def setUp(self):
        mariadb = databases.mariadb()
        server = mariadb.__enter__()
        self.addCleanup(mariadb.__exit__, None, None, None)
        self.url = server.create_database(schema='cell')
        cells = type('Cells', (_CellOnMariaDB,), {'url': self.url})
        self.useFixture(
            fixtures.MockPatchObject(nova_fixtures, 'CellDatabases', cells)
        )
        super().setUp()

    @pytest.mark.slow
    def test_twenty_disks(self):
        tags = {'disk': 'root', 'disk.swap': 'é;tag= ' * 8}
        tags |= {f'disk.eph{index}': f'e{index}' for index in range(18)}
        image = self.image()
        server = Server.boot(
            self,
            imageRef=image,
            flavorRef=self.flavor(ephemeral=18),
            bdms=[
                fake_server.root(image),
                *(fake_server.ephemeral(f'e{index}') for index in range(18)),
                fake_server.swap(tags['disk.swap']),
            ],
        )
        promise = contract.Contract(server, tags)
        self.useFixture(bdm_order.shuffled(seed=1))

        server.hard_reboot()
        promise.check(tags)
        server.resize(ephemeral=18, swap=0)
        server.revert()
        promise.check(tags)

        engine = sqlalchemy.create_engine(self.url)
        self.addCleanup(engine.dispose)
        with engine.connect() as connection:
            stored = connection.exec_driver_sql(
                'SELECT `key`, value FROM instance_system_metadata '
                "WHERE LEFT(`key`, 13) = 'nova_serials:'"
            )
            self.assertEqual(server.record, dict(stored.all()))
        self.assertEqual(21, len(server.record))
