"""Recording, listing and deleting backups, with real restic."""

import contextlib
import dataclasses
import json
import os
import subprocess
import time
from unittest import mock

from nova import objects
import nova.conf
from nova.db.main import api as nova_db
import pytest

from nova_serials.backups import deleted
from nova_serials.backups import record
from nova_serials.backups import repository
from nova_serials.backups import settings
from nova_serials.backups import taking
from nova_serials.backups import watching
from nova_serials.db import cells
from tests.rigs import restic
from tests.rigs.drives import scrapes
from tests.rigs.nova import grouped_cloud
from tests.rigs.nova.grouped_cloud import ONE_GIB
from tests.unit.surface import command_line

CONF = nova.conf.CONF
DAY = 86400


class BackupUpkeepTest(grouped_cloud.GroupedCloud):
    def setUp(self):
        super().setUp()
        self.place = restic.directory(self.directory)
        self.options = {
            'repository': self.place.place,
            'password_file': self.place.password_file,
        }
        self.flags(**self.options, group='backups')
        self.stub_out(
            'nova_serials.virt.grouped.backups.Backups._schedule', mock.Mock()
        )
        # The fake libvirt names an older one.
        self.stub_out('nova_serials.host.qemu.instant.LEAST_QEMU', (6, 0, 0))
        self.add_host(fast=[ONE_GIB])
        self.server = self.boot(
            self.grouped_flavor(root_in='fast', backup='1d'), name='db 1'
        )
        self.cell = self.cell_context(self.server.id)

    def store(self, age=0):
        """Store a small backup, as nova-compute would a real one."""
        backup = repository.Repository(self.place, self.server.id).store(
            [repository.Source('disk', None, 4, [b'data'])],
            time=time.time() - age,
            frozen=True,
            host='host1',
        )
        record.note(os.path.join(CONF.instances_path, self.server.id), backup)
        return backup

    def upkeep(self, host='host1', days_later=0):
        upkeep = self.computes[host].driver._backup_upkeep
        later = time.time() + days_later * DAY
        upkeep._next_sweep = 0 if days_later else float('inf')
        with mock.patch.object(deleted, 'time', mock.Mock(time=lambda: later)):
            upkeep.examine()
            self.assertTrue(upkeep.jobs.wait(120))

    def config(self):
        lines = (f'{key} = {value}\n' for key, value in self.options.items())
        path = self.directory / 'backups.conf'
        path.write_text(
            f'[DEFAULT]\nhost = host1\ninstances_path = {CONF.instances_path}'
            f'\n[backups]\n{"".join(lines)}'
        )
        files = (self.drives['host1'].config_file, path)
        return [f'--config-file={file}' for file in files]

    def cli(self, *argv, code=0):
        argv = (*argv, *self.config())
        ended, out, err = command_line.run('nova-serials', *argv)
        self.assertEqual(code, ended, err)
        return err if code else out

    @contextlib.contextmanager
    def with_database(self, finder):
        cell = cells.from_url('sqlite://')
        cell.engine = nova_db.get_engine(context=self.cell)
        with (
            mock.patch(f'nova_serials.cmd.{finder}', return_value=[cell]),
            # The database is in the memory of this one connection.
            mock.patch.object(cell, 'close'),
        ):
            yield

    def fleet(self):
        with self.with_database('cells.find'):
            out = self.cli('backup', 'list', '--all-hosts', '-f', 'json')
        (row,) = json.loads(out)
        return row['name'], row['age'] and row['age'] // DAY, row['overdue']

    def has_repository(self):
        return os.path.exists(self.place.location(self.server.id))

    def test_backups_are_shown_and_outlive_their_server_for_the_set_time(self):
        backup = self.store(age=3 * DAY)
        self.upkeep()

        self.assertEqual(('db 1', 3, True), self.fleet())
        listed = json.loads(self.cli('backup', 'list', 'db 1', '-f', 'json'))
        self.assertEqual([backup.id], [row['id'] for row in listed])

        self.server.delete()
        nova_db.archive_deleted_rows(self.cell, max_rows=1000)
        self.upkeep()
        self.upkeep(days_later=6)
        self.assertTrue(self.has_repository())
        self.upkeep(days_later=8)
        self.assertFalse(self.has_repository())
        self.assertEqual([], deleted.Deleted(self.place).entries())

    @pytest.mark.periodic
    def test_another_host_removes_those_of_a_lost_hosts_server(self):
        self.store()
        self.upkeep()
        self.add_host('host2', fast=[ONE_GIB])
        self.upkeep('host2', days_later=8)
        self.assertTrue(self.has_repository())
        service = objects.Service.get_by_compute_host(self.cell, 'host1')
        service.forced_down = True
        service.save()

        self.server.delete()
        watching.Folder(CONF.instances_path, 'host2').save(watching.State())
        self.upkeep('host2')
        self.assertTrue(self.has_repository())
        self.upkeep('host2', days_later=8)

        self.assertFalse(self.has_repository())

    @pytest.mark.periodic
    def test_a_host_that_cannot_back_up_says_so_and_gets_no_server(self):
        self.server.delete()
        self.wait_for_eraser()
        os.unlink(self.place.password_file)
        self.report()
        self.report()

        flavor = self.grouped_flavor(root_in='fast', backup='1d')
        server = self.boot(flavor, status='ERROR')

        self.assertIn('No valid host', server.fault)
        self.assertEqual(1, self.log.output.count('cannot take backups'))

    @pytest.mark.periodic
    def test_a_first_backup_that_broke_off_goes_with_its_server(self):
        self.server.delete()
        self.wait_for_eraser()
        self.server = self.boot(self.grouped_flavor(root_in='fast'))
        broken = settings.BackupError('It broke off')
        with mock.patch.object(taking, '_store', side_effect=broken):
            said = self.cli('backup', 'create', self.server.id, code=1)
        self.assertIn('It broke off', said)
        self.assertTrue(self.has_repository())

        self.server.delete()
        self.upkeep()
        self.upkeep(days_later=8)

        self.assertFalse(self.has_repository())

    @pytest.mark.periodic
    def test_an_empty_mount_point_does_not_pass_for_no_backups(self):
        argv = ('backup', 'list', self.server.id, *self.config())

        self.assertIn('mount it', command_line.run('nova-serials', *argv)[2])
        deleted.Deleted(self.place).open()
        self.assertNotIn('mount', command_line.run('nova-serials', *argv)[2])

    def look_again(self, host):
        folder = watching.Folder(CONF.instances_path, host)
        state = folder.load()
        folder.save(dataclasses.replace(state, scanned=state.scanned - 601))
        self.upkeep(host)

    def delete_unseen(self, host):
        self.server.delete()
        nova_db.archive_deleted_rows(self.cell, max_rows=1000)
        self.look_again(host)
        self.upkeep(host, days_later=8)

    @pytest.mark.periodic
    def test_a_lost_hosts_server_is_archived_at_once(self):
        self.store()
        self.add_host('host2', fast=[ONE_GIB])
        self.upkeep('host2')
        service = objects.Service.get_by_compute_host(self.cell, 'host1')
        service.forced_down = True
        service.save()

        self.delete_unseen('host2')

        self.assertFalse(self.has_repository())

    @pytest.mark.periodic
    def test_a_shelved_server_is_archived_at_once(self):
        self.upkeep()
        self.server.shelve()
        self.upkeep()
        self.look_again('host1')
        self.upkeep(days_later=8)
        self.assertTrue(self.has_repository())

        self.delete_unseen('host1')

        self.assertFalse(self.has_repository())

    @pytest.mark.periodic
    def test_a_server_that_leaves_the_cell_keeps_them(self):
        self.store()
        self.add_host('host2', fast=[ONE_GIB])
        self.upkeep('host2')

        # As the confirm of a resize to another cell does.
        nova_db.instance_destroy(self.cell, self.server.id, hard_delete=True)
        self.look_again('host2')
        self.upkeep('host2', days_later=8)

        self.assertTrue(self.has_repository())

    @pytest.mark.periodic
    def test_a_delete_reaches_the_metrics_and_the_database(self):
        old, new = self.store(age=3 * DAY), self.store()
        self.upkeep()
        self.assertEqual(('db 1', 0, False), self.fleet())
        delete = ('backup', 'delete', 'db 1')
        self.assertIn('no backup', self.cli(*delete, 'wrong', code=1))
        self.assertIn('--yes', self.cli(*delete, '--all', code=1))

        self.cli(*delete, new.id)

        argv = [scrapes.COMMAND, 'metrics', '--timeout=120', *self.config()]
        scrape = scrapes.Scrape(subprocess.check_output(argv, text=True))
        self.assertAlmostEqual(
            old.time + DAY, scrape('backup_due_timestamp_seconds'), places=2
        )
        self.cli(*delete, '--all', '--yes')
        self.upkeep()
        self.assertEqual(('db 1', None, False), self.fleet())

    @pytest.mark.periodic
    def test_a_backup_is_given_up_away_from_its_host(self):
        old, lost, newest = self.store(age=2), self.store(age=1), self.store()
        delete = ('backup', 'delete', self.server.id)
        self.assertIn('needs the id', self.cli(*delete, 'x', '--lost', code=1))
        self.assertIn('--yes', self.cli(*delete, lost.id, '--lost', code=1))

        with (
            mock.patch('nova_serials.cmd.backup._is_here', return_value=False),
            mock.patch('nova_serials.cmd.backup._is_gone', return_value=False),
        ):
            self.cli(*delete, lost.id, '--lost', '--yes')
            self.cli(*delete, newest.id)

        known = record.Record(newest.id, newest.time, 0)
        place = repository.Repository(self.place, self.server.id)
        self.assertEqual(old, place.newest(known))

    @pytest.mark.periodic
    def test_away_from_its_host_only_a_gone_servers_backups_are_deleted(self):
        backup = self.store()
        delete = ('backup', 'delete', self.server.id, '--all', '--yes')
        with mock.patch(
            'nova_serials.cmd.backup._is_here', return_value=False
        ):
            self.assertIn('not on this host', self.cli(*delete, code=1))
            with self.with_database('backup._cells'):
                self.assertIn(backup.id, self.cli('backup', 'list', 'db 1'))
                self.assertIn('is on host1', self.cli(*delete, code=1))
                self.server.delete()
                self.cli(*delete)

        self.assertFalse(self.has_repository())
