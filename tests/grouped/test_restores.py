"""Getting a server's data back, from a real restic repository."""

import contextlib
import datetime
import mmap
import os
import pathlib
import shutil
import subprocess
import threading
from unittest import mock

from nova.compute import claims
from nova.compute import manager
import nova.conf
import oslo_messaging
import pytest

from nova_serials.backups import record
from nova_serials.backups import replacing
from nova_serials.backups import repository
from nova_serials.backups import requests
from nova_serials.backups import schedule
from nova_serials.backups import settings
from nova_serials.backups import taking
from nova_serials.servers.access import contents
from nova_serials.virt.grouped import backup_restore
from nova_serials.virt.grouped import backups
from nova_serials.virt.grouped import disks as group_disks
from nova_serials.virt.grouped import restores
from tests.rigs import restic
from tests.rigs.drives import loop_devices
from tests.rigs.nova import ceph_cloud
from tests.rigs.nova import fake_server
from tests.rigs.nova import grouped_cloud
from tests.rigs.nova.live_cloud import Killed

CONF = nova.conf.CONF
EPHEMERAL = 'disk.eph0'
AFTER_THE_SWITCH = 'nova_serials.virt.grouped.restores.tell'
SCHEDULE = backups.Backups._schedule
MANAGER = manager.ComputeManager
KILLABLE = [
    f'{each}_instance' for each in ('shelve', 'unshelve', 'rebuild', 'start')
]
periodic = pytest.mark.periodic


class _Backups:
    def set_up_backups(self):
        place = restic.directory(self.directory)
        self.place = pathlib.Path(place.place)
        self.flags(
            repository=place.place,
            password_file=place.password_file,
            group='backups',
        )
        # The fake QEMU is too old, and no backup is to come unasked.
        for name in ('obstacle', '_schedule'):
            patch = mock.patch.object(backups.Backups, name, return_value=None)
            patch.start()
            self.addCleanup(patch.stop)

    def boot_with(self, **roles):
        has_ephemeral = 'ephemeral_in' in roles
        flavor = self.grouped_flavor(1, int(has_ephemeral), **roles)
        image = self.image()
        bdms = [fake_server.root(image)]
        bdms += [fake_server.ephemeral()] * has_ephemeral
        self.server = self.boot(flavor, bdms, imageRef=image, host='host1')
        return self.server

    def back_up(self):
        self.server.stop()
        backup = requests.ask(
            CONF.instances_path, self.server.host, self.server.id, print
        )
        self.finish_jobs()
        return backup

    def restore(self, backup=None, progress=lambda done, total: None):
        given = (CONF.instances_path, self.server.host, self.server.id)
        return requests.ask_restore(*given, backup, progress)

    def finish_jobs(self):
        driver = self.computes[self.server.host].driver
        self.assertTrue(driver._backup_upkeep.jobs.wait(60))
        self.assertTrue(driver._backups.jobs.wait(60))

    def lose_host(self):
        (service,) = self.api.get_services(binary='nova-compute', host='host1')
        self.api.put_service(service['id'], {'forced_down': True})

    def evacuate(self):
        self.lose_host()
        self.server.act('evacuate', {}, None)

    def told(self):
        actions = self.api.get_instance_actions(self.server.id)
        return [a['action'] for a in actions[::-1] if 'backup' in a['action']]

    def restored(self, backup, disks):
        when = datetime.datetime.fromtimestamp(
            int(backup.time), datetime.timezone.utc
        )
        return f'restore from backup of {when:%Y-%m-%dT%H:%M:%S}Z: {disks}'

    @contextlib.contextmanager
    def unmounted(self):
        away = self.place.rename(self.place.with_name('away'))
        try:
            yield
        finally:
            away.rename(self.place)

    def breaking_off(self, error):
        """Let a restore write some of a disk, where it should have zeros."""

        def read(*_):
            yield b'half' * (4 << 20)
            raise error

        return mock.patch.object(repository.Repository, 'read', read)

    @contextlib.contextmanager
    def killed_in(self, owner, name):
        """Nothing cleans up, and then the host is ready for its restart."""
        reached = []

        def die(*args, **kwargs):
            reached.append(True)
            raise Killed

        def cast(stock):
            def run(*args, **kwargs):
                with contextlib.suppress(Killed):
                    stock(*args, **kwargs)
                ended.append(True)

            return run

        ended = []
        with contextlib.ExitStack() as stack:
            for patch in (
                mock.patch.object(owner, name, die),
                mock.patch.object(claims.Claim, 'abort'),
                mock.patch.object(claims.MoveClaim, 'abort'),
                mock.patch.object(group_disks.GroupedDisks, 'retire'),
                *(
                    mock.patch.object(MANAGER, each, cast(vars(MANAGER)[each]))
                    for each in KILLABLE
                ),
            ):
                stack.enter_context(patch)
            yield
            self.wait(lambda: reached and ended, 'the kill')

    def ask(self, action, body=None):
        self.api.post_server_action(self.server.id, {action: body})

    def assert_zeros(self, disk='disk'):
        found = loop_devices.read(self.server.paths[disk], 12 << 20, 4)
        self.assertEqual(bytes(4), found)


class _Local(_Backups, grouped_cloud.GroupedCloud):
    def setUp(self):
        super().setUp()
        self.set_up_backups()


class EvacuationTest(_Local):
    def setUp(self):
        super().setUp()
        self.add_host(fast=[2200])
        self.add_host('host2', fast=[2200])

    def test_the_data_comes_back_or_the_server_fails(self):
        server = self.boot_with(root_in='fast', backup='6h')
        serials = server.block_serials
        server.write(b'saved')
        backup = self.back_up()
        server.write(b'too late')

        with self.unmounted():
            fault = server.attempt(self.evacuate)
        self.assertIn('Cannot use the backups in', fault)
        self.assertEqual('ERROR', server.show()['status'])
        self.assertEqual([], self.volumes('host2'))
        self.assertEqual([], self.told())

        self.evacuate()

        self.assertEqual(('host2', b'saved'), (server.host, server.read()))
        self.assertEqual('ACTIVE', server.show()['status'])
        self.assertEqual(serials, server.block_serials)
        self.assertEqual([self.restored(backup, 'disk')], self.told())

    @periodic
    def test_damage_fails_it_and_a_backup_needs_no_extra_spec(self):
        server = self.boot_with(root_in='fast')
        server.write(b'saved')
        self.back_up()
        whole = shutil.copytree(self.place, self.directory / 'whole')

        for part in ('snapshots/*', 'data/*/*'):
            for path in (self.place / server.id).glob(part):
                path.write_bytes(bytes(path.stat().st_size))
            fault = server.attempt(self.evacuate)
            self.assertIn('Cannot use the backups in', fault)
            self.assertEqual([], self.volumes('host2'))
            shutil.copytree(whole, self.place, dirs_exist_ok=True)
        self.flags(repository=None, group='backups')
        fault = server.attempt(self.evacuate)
        self.assertIn('this host cannot read them', fault)
        self.flags(repository=str(self.place), group='backups')

        self.evacuate()
        self.assertEqual(b'saved', server.read())

    @periodic
    def test_what_a_rebuild_has_erased_stays_erased(self):
        server = self.boot_with(root_in='fast', backup='6h')
        server.write(b'erased')
        self.back_up()
        server.start()
        server.rebuild()

        self.evacuate()

        self.assertEqual(b'', server.read())
        self.assertEqual(['no backup to restore: disk'], self.told())

    @periodic
    def test_it_brings_what_the_operator_last_restored(self):
        server = self.boot_with(root_in='fast')
        server.write(b'good')
        good = self.back_up()
        server.start()
        server.write(b'spoiled')
        self.back_up()
        self.restore(good.id)
        self.glance.delete(None, server.show()['image']['id'])

        self.evacuate()

        self.assertEqual(b'good', server.read())
        self.assertEqual([self.restored(good, 'disk')] * 2, self.told())

    @periodic
    def test_a_restart_of_the_destination_fails_it(self):
        server = self.boot_with(root_in='fast', backup='6h')
        server.write(b'saved')
        self.back_up()
        allocations = self._get_allocations_by_server_uuid(server.id)
        self.lose_host()
        with self.killed_in(repository.Repository, 'read'):
            self.ask('evacuate', {})
        self.assertEqual(1, len(self.volumes('host2')))

        self.restart_host('host2')
        server.settle('ERROR')

        self.assertIn('evacuate it again', server.fault)
        self.assertEqual([], self.volumes('host2'))
        self.assertEqual(
            allocations.keys(),
            self._get_allocations_by_server_uuid(server.id).keys(),
        )
        (migration,) = self.api.get_migrations()
        self.assertEqual('failed', migration['status'])
        self.report('host2')
        self.evacuate()
        self.assertEqual(('host2', b'saved'), (server.host, server.read()))

    @periodic
    def test_a_server_never_gets_the_backup_of_another(self):
        owner = self.boot_with(root_in='fast', backup='6h')
        owner.write(b'private')
        backup = self.back_up()
        server = self.boot_with(root_in='fast', backup='6h')
        shutil.copytree(self.place / owner.id, self.place / server.id)
        server.stop()

        with pytest.raises(settings.BackupError, match='has no backup'):
            self.restore(backup.id)
        self.evacuate()

        self.assertEqual(b'', server.read())


class ShelveTest(_Local):
    def setUp(self):
        super().setUp()
        self.add_host(fast=[2200])

    @periodic
    def test_the_ephemeral_survives_and_a_failure_loses_nothing(self):
        server = self.boot_with(
            root_in='fast', ephemeral_in='fast', backup='6h'
        )
        server.write(b'data', EPHEMERAL)
        volumes, serials = self.volumes(), server.block_serials

        with self.unmounted():
            self.assertIn('Cannot use the', server.attempt(server.shelve))
        self.assertTrue(server.domain.isActive())
        full = settings.BackupError('It is full')
        with mock.patch.object(repository, 'save', side_effect=full):
            self.assertEqual('It is full', server.attempt(server.shelve))
        self.assertEqual(volumes, self.volumes())
        server.hard_reboot()

        server.shelve()
        self.assertEqual([], self.volumes())
        self.report()
        with self.unmounted():
            self.assertIn('Cannot use the', server.attempt(server.unshelve))
        self.assertEqual('SHELVED_OFFLOADED', server.show()['status'])
        server.unshelve()

        self.assertEqual(b'data', server.read(EPHEMERAL))
        self.assertEqual(serials, server.block_serials)
        place = repository.Repository(settings.require(CONF), server.id)
        (backup,) = place.backups()
        self.assertEqual([self.restored(backup, EPHEMERAL)], self.told())


class LongShelveTest(_Local):
    """The backup and the restore of a large disk take hours."""

    CAST_AS_CALL = False

    def setUp(self):
        super().setUp()
        self.add_host(fast=[2200])
        self.boot_with(root_in='fast', ephemeral_in='fast', backup='6h')
        self.server.write(b'data', EPHEMERAL)

    @periodic
    def test_a_restart_ends_the_shelve(self):
        with self.killed_in(repository.Repository, 'store'):
            self.ask('shelve')

        self.restart_host()

        self.assertIsNone(self.server.instance.task_state)
        self.assertIn('shelve it again', self.server.fault)
        self.server.hard_reboot()
        self.assertEqual(b'data', self.server.read(EPHEMERAL))

    @periodic
    def test_a_delete_does_not_wait_for_the_backup(self):
        def store(place, *args, **kwargs):
            begun.append(True)
            self.wait(lambda: not place._restic.check(), 'the delete')

        begun = []
        with (
            mock.patch.object(repository.Repository, 'store', store),
            mock.patch.object(restores, '_CHECK_SECONDS', 0.1),
        ):
            self.ask('shelve')
            self.wait(lambda: begun, 'the backup')
            self.server.delete()

        self.assertIn('is being deleted', self.stdlog.logger.output)
        self.assertEqual([], self.volumes())

    @periodic
    def test_the_rebuild_after_a_killed_unshelve_keeps_the_ephemeral(self):
        server = self.server
        server.shelve()
        self.report()
        with self.killed_in(repository.Repository, 'read'):
            self.ask('unshelve')
        self.restart_host()
        self.assertIn('rebuild it', server.attempt(server.hard_reboot))

        server.act('rebuild', {'imageRef': self.image()})
        self.assertEqual(b'data', server.read(EPHEMERAL))

        server.rebuild()
        self.assertEqual(b'', server.read(EPHEMERAL))


class TakingTest(_Local):
    def setUp(self):
        super().setUp()
        self.add_host(fast=[1100])
        self.boot_with(root_in='fast', backup='6h').stop()
        self.backups = self.computes['host1'].driver._backups

    def snapshots(self):
        return len(os.listdir(self.place / self.server.id / 'snapshots'))

    @periodic
    def test_a_failed_backup_keeps_what_it_sent_but_not_for_ever(self):
        def fail(failures):
            self.backups._failures[self.server.id] = schedule.Failures(
                failures, 0
            )
            with (
                mock.patch.object(
                    repository.Repository, '_save', side_effect=error
                ),
                pytest.raises(settings.BackupError, match='It broke off'),
            ):
                requests.ask(CONF.instances_path, 'host1', self.server.id, max)

        error = settings.BackupError('It broke off')
        fail(1)
        self.assertEqual(1, self.snapshots())
        fail(taking.TRIES - 1)
        self.assertEqual(0, self.snapshots())

    @periodic
    def test_a_host_that_is_cut_off_ends_none_during_the_evacuation(self):
        def store(*args, **kwargs):
            instance = self.server.instance
            instance.task_state = 'rebuild_spawning'
            instance.save()
            return stock(*args, **kwargs)

        stock = repository.Repository.store
        with (
            mock.patch.object(repository.Repository, 'store', store),
            pytest.raises(settings.BackupError, match='has given way'),
        ):
            requests.ask(CONF.instances_path, 'host1', self.server.id, max)

    @periodic
    def test_the_schedule_takes_one_through_a_lost_answer(self):
        def store(*args, **kwargs):
            lost = [oslo_messaging.MessagingTimeout(), self.server.instance]
            with mock.patch.object(self.backups, '_load', side_effect=lost):
                return stock(*args, **kwargs)

        stock = repository.Repository.store
        with (
            mock.patch.object(repository.Repository, 'store', store),
            mock.patch.object(schedule, 'FIRST_SECONDS', 1),
        ):
            for _ in range(2):
                SCHEDULE(self.backups)
                self.assertTrue(self.backups.jobs.wait(240))
        self.finish_jobs()

        self.assertEqual(2, self.snapshots())
        self.assertTrue(record.stored(self.server.instance.system_metadata).id)


class _Recreating(_Local):
    def lose(self, write, **roles):
        """Back up a server's one grouped disk, and replace its drive."""
        self.add_host(fast=[])
        host = self.drives['host1']
        self.plug(first := host.add_mortal_disk(2300))
        self.report()
        self.boot_with(**roles, backup='6h')
        (self.name,) = self.volumes()
        write()
        self.backup = self.back_up()
        host.kill(first)
        self.plug(host.add_disk(2300), first)

    def plug(self, *disks):
        self.write_groups('host1', {'fast': disks})
        self.restart_host()
        self.wait_for_eraser()

    def recreate(self):
        config = self.directory / 'instances.conf'
        subprocess.run(
            [
                *(grouped_cloud._NOVA_SERIALS, 'volume', 'recreate'),
                f'--config-file={self.drives["host1"].config_file}',
                *(f'--config-file={config}', self.name),
            ],
            check=True,
        )


class RecreatedEphemeralTest(_Recreating):
    @contextlib.contextmanager
    def opened(self):
        """Yield the disk as its guest sees it, and a buffer."""
        door = self.drives['host1'].door
        with contents.opened(door, self.name, 1 << 30, os.O_RDWR) as disk:
            yield disk, memoryview(mmap.mmap(-1, 4096))

    def write(self):
        with self.opened() as (disk, buffer):
            buffer[:5] = b'saved'
            disk.write(buffer, 4 << 20)

    @periodic
    def test_a_preserving_rebuild_does_not_keep_half_an_encrypted_disk(self):
        self.lose(self.write, ephemeral_in='fast', encrypted='true')
        self.recreate()
        with self.breaking_off(settings.BackupError('It broke off')):
            self.server.attempt(self.server.hard_reboot)
        image = self.server.show()['image']['id']

        request = {'imageRef': image, 'preserve_ephemeral': True}
        self.server.act('rebuild', request, None)

        with self.opened() as (disk, buffer), disk.opened() as read:
            for offset, data in (4 << 20, b'saved'), (8 << 20, bytes(5)):
                read(buffer, offset)
                self.assertEqual(data, buffer[:5])


class RecreateTest(_Recreating):
    def setUp(self):
        super().setUp()
        self.lose(lambda: self.server.write(b'saved'), root_in='fast')

    @periodic
    def test_the_service_does_not_wait_for_a_restore_when_it_starts(self):
        self.recreate()
        with self.killed_in(repository.Repository, 'read'):
            self.ask('os-start')

        with mock.patch.object(repository.Repository, 'read') as read:
            self.restart_host()

        read.assert_not_called()
        self.assertIn('start or hard reboot', self.server.fault)
        self.server.start()
        self.assertEqual(b'saved', self.server.read())

    @periodic
    def test_a_recreated_root_is_whole_before_it_starts(self):
        self.recreate()

        with pytest.raises(settings.BackupError, match='not filled yet'):
            requests.ask(CONF.instances_path, 'host1', self.server.id, print)
        with self.breaking_off(settings.BackupError('It broke off')):
            fault = self.server.attempt(self.server.hard_reboot)
        self.assertEqual('It broke off', fault)
        self.assertFalse(self.server.domain.isActive())
        self.server.hard_reboot()

        self.assertEqual(b'saved', self.server.read())
        self.assert_zeros()
        self.server.write(b'newer')
        self.server.hard_reboot()
        self.assertEqual(b'newer', self.server.read())
        self.assertEqual([self.restored(self.backup, 'disk')], self.told())

    @periodic
    def test_a_restore_replaces_a_lost_disk(self):
        self.server.attempt(self.server.hard_reboot)

        self.restore()
        self.server.hard_reboot()

        self.assertEqual(b'saved', self.server.read())
        self.assertNotIn(self.name, self.volumes())


class _Killing(_Backups):
    def killed_at(self, step):
        """A kill leaves no time to clean up."""
        end = backup_restore.BackupRestore._end

        def unless_begun(restore, instance):
            home = f'{CONF.instances_path}/{instance.uuid}'
            if replacing.is_open(home):
                raise settings.BackupError('killed')
            end(restore, instance)

        with (
            mock.patch(step, side_effect=settings.BackupError('killed')),
            mock.patch.object(
                backup_restore.BackupRestore, '_end', unless_begun
            ),
            pytest.raises(settings.BackupError, match='killed'),
        ):
            self.restore()
        self.restart_host()
        self.finish_jobs()
        home = f'{CONF.instances_path}/{self.server.id}'
        self.assertFalse(replacing.is_open(home))


class CommandTest(_Killing, _Local):
    def setUp(self):
        super().setUp()
        self.add_host(fast=[2300])
        self.boot_with(root_in='fast', swap=4, swap_in='fast')
        self.server.write(b'first')
        self.first = self.back_up()
        self.server.write(b'present')
        self.old = self.volumes()

    def test_the_old_disks_stay_until_the_new_ones_are_whole(self):
        server, serials = self.server, self.server.block_serials
        with (
            self.breaking_off(settings.BackupError('It broke off')),
            pytest.raises(settings.BackupError, match='It broke off'),
        ):
            self.restore()
        self.assertEqual(self.old, self.volumes())
        server.start()
        self.assertEqual(b'present', server.read())
        with pytest.raises(settings.BackupError, match='is not stopped'):
            self.restore()
        server.stop()
        seen = []

        backup = self.restore(self.first.id, lambda *step: seen.append(step))
        server.start()

        self.assertEqual((self.first, b'first'), (backup, server.read()))
        self.assertEqual(serials, server.block_serials)
        self.assertIn(1 << 30, [total for _, total in seen])
        self.assertEqual(2, len(set(self.volumes()) - set(self.old)))
        self.assertEqual(2, len(self.volumes()))
        self.assertEqual([self.restored(backup, 'disk')], self.told())

    @periodic
    def test_a_kill_leaves_the_old_disks_or_the_new_ones(self):
        for step, data in (
            ('nova_serials.backups.restoring.fill', b'present'),
            ('nova_serials.servers.disk_lists.save', b'present'),
            (AFTER_THE_SWITCH, b'first'),
        ):
            self.killed_at(step)
            self.server.start()
            self.assertEqual(data, self.server.read())
            self.assertEqual(2, len(self.volumes()))
            self.server.stop()

    @periodic
    def test_a_start_cancels_it(self):
        def read(place, *_):
            yield b'half'
            starts.append(threading.Thread(target=self.server.start))
            starts[0].start()
            self.wait(lambda: place._restic.check(), 'the cancel')

        starts = []
        with (
            mock.patch.object(repository.Repository, 'read', read),
            pytest.raises(settings.BackupError, match='keeps its old disks'),
        ):
            self.restore()
        starts[0].join()

        self.assertEqual(b'present', self.server.read())
        self.assertEqual(self.old, self.volumes())


class CephTest(_Killing, ceph_cloud.CephCloud):
    @periodic
    def test_a_restore_replaces_an_image_and_an_evacuation_keeps_it(self):
        self.set_up_backups()
        self.add_host(fast=[2200])
        self.add_host('host2', fast=[1100])
        server = self.boot_with(root_in='ceph', ephemeral_in='fast')
        server.write(b'saved', EPHEMERAL)
        backup = self.back_up()

        def root():
            (entry,) = self.drives['host1'].door.shared.of_server(server.id)
            self.assertEqual('current', entry.state)
            return entry.image.place

        old = root()
        head = self.ceph.read(old, 0, 10)
        self.killed_at('nova_serials.servers.disk_lists.save')
        self.assertEqual(old, root())
        self.killed_at(AFTER_THE_SWITCH)
        new = root()
        self.assertNotEqual(old, new)
        self.assertEqual(head, self.ceph.read(new, 0, 10))
        server.start()

        self.evacuate()

        self.assertEqual((new, b'saved'), (root(), server.read(EPHEMERAL)))
        self.assertEqual([self.restored(backup, EPHEMERAL)], self.told())
