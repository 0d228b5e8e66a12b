"""Which copy of a server's disks is kept, however a live migration ends.

The hosts of this rig share their instances directory, so Nova would choose
no block migration. The driver of the source is called here as Nova calls it.
The cloud suite has the main paths with real guests.
"""

import errno
import os
import re
import threading
from unittest import mock

from nova import objects
import nova.conf
from nova.tests.fixtures import libvirt as fakelibvirt
from nova.virt.libvirt import driver as libvirt_driver

from nova_serials.health import doctor
from nova_serials.host import files
from nova_serials.moves.hosts import migration_notes
from nova_serials.virt.grouped import uncopied
from tests.rigs.nova import fake_cloud
from tests.rigs.nova import fake_libvirt
from tests.rigs.nova import fake_server

CONF = nova.conf.CONF
BROKE_OFF = 'A live migration of this server broke off'


class Killed(BaseException):
    """It passes the handlers of failures, as a kill does."""


def fail():
    raise fakelibvirt.make_libvirtError(fakelibvirt.libvirtError, 'It failed')


class LiveMigrationTest(fake_cloud.FakeCloud):
    def setUp(self):
        super().setUp()
        self.start_host()
        self.server = fake_server.Server.boot(self, bdms=[])
        self.domain = self.server.domain
        # Nova 31's fake domain has a job from the start.
        self.domain._job_type = fakelibvirt.VIR_DOMAIN_JOB_NONE
        self.migration = objects.Migration(status='running')
        self.ends = mock.Mock()

    def migrate(self, qemu):
        """Return which of its two ends Nova was told to take."""
        data = objects.LibvirtLiveMigrateData(
            block_migration=True, serial_listen_addr='', bdms=[]
        )
        data.migration = self.migration
        with (
            mock.patch.object(
                fake_libvirt.Domain, 'migrateToURI3', lambda *_, **__: qemu()
            ),
            mock.patch('nova.virt.libvirt.migration.get_updated_guest_xml'),
        ):
            try:
                self.computes['host1'].driver.live_migration(
                    *(self.context, self.server.instance, 'host2'),
                    *(self.ends.post, self.ends.recover, True, data),
                )
            except Exception as error:
                self.error = error
        return [name for name, _, _ in self.ends.mock_calls]

    def leave(self):
        self.domain.destroy()
        self.domain.undefine()

    def break_off(self):
        """End nova-compute while libvirt continues with the job."""
        self.domain._job_type = fakelibvirt.VIR_DOMAIN_JOB_UNBOUNDED
        with mock.patch.object(
            libvirt_driver.LibvirtDriver, '_live_migration', side_effect=Killed
        ):
            self.assertRaises(Killed, self.migrate, None)
        instance = self.server.instance
        instance.task_state = 'migrating'
        instance.save()

    def doubts(self):
        # Nova's tests forbid the import of the real libvirt.
        ok = ('libvirt', 'ok', '')
        with mock.patch.object(doctor, '_libvirt_bindings', return_value=ok):
            found = list(doctor.examine(CONF))
        return [text for check, _, text in found if check == 'live migration']

    def states(self):
        pattern = rf'The move of server {self.server.id} is (\w+)'
        return ' '.join(re.findall(pattern, self.log.output))

    def test_the_source_is_released_after_a_success(self):
        self.assertEqual(['post'], self.migrate(self.leave))
        self.assertEqual('copying verified switched released', self.states())

    def test_and_kept_after_a_failure(self):
        self.assertEqual(['recover'], self.migrate(fail))
        self.assertEqual('copying abandoned', self.states())
        self.assertEqual([], self.doubts())

    def test_a_guest_that_stops_during_the_copy_has_not_moved(self):
        def crash():
            self.domain.destroy()
            fail()

        self.assertEqual(['recover'], self.migrate(crash))
        self.server.hard_reboot()

    def test_a_success_is_not_rolled_back_if_libvirt_fails_afterwards(self):
        def leave_unseen():
            self.leave()
            self.domain.fail_job()

        self.assertEqual(['post'], self.migrate(leave_unseen))

    def test_a_failure_in_post_copy_keeps_both_copies(self):
        def switch_and_fail():
            self.migration.status = 'running (post-copy)'
            self.domain.suspend()
            fail()

        self.assertEqual([], self.migrate(switch_and_fail))
        self.assertIn(BROKE_OFF, self.server.attempt(self.server.hard_reboot))

    def test_so_does_a_guest_that_stops_in_what_nova_calls_post_copy(self):
        """QEMU may accept the request while it is still copying the disks."""

        def ask_and_crash():
            self.migration.status = 'running (post-copy)'
            self.domain.destroy()
            fail()

        self.assertEqual([], self.migrate(ask_and_crash))
        self.assertIn(BROKE_OFF, self.server.attempt(self.server.hard_reboot))

    def test_a_host_whose_file_system_is_full_can_be_emptied(self):
        def leave():
            notes.extend(migration_notes.find(CONF.instances_path))
            self.leave()

        notes = []
        full = OSError(errno.ENOSPC, 'No space left on device')
        with mock.patch.object(files, 'replace', side_effect=full):
            self.assertEqual(['post'], self.migrate(leave))

        self.assertEqual([self.server.id], notes)

    def test_a_copy_that_no_guest_has_followed_is_not_started(self):
        """Stock Nova reports a success if the guest stops during the copy."""
        driver, instance = self.computes['host1'].driver, self.server.instance
        self.leave()
        driver._copy.arriving(instance)

        with mock.patch.object(
            libvirt_driver.LibvirtDriver, 'post_live_migration_at_destination'
        ):
            driver.post_live_migration_at_destination(
                self.context, instance, []
            )

        self.assertIn(BROKE_OFF, self.server.attempt(self.server.hard_reboot))

    def test_qemu_does_not_begin_once_nova_has_stopped_watching(self):
        qemu = mock.Mock()
        copy = self.computes['host1'].driver._copy
        sending, abandoned = threading.Event(), threading.Event()
        departures = []

        def send(*args):
            departures.extend(copy.departures.values())
            sending.set()
            abandoned.wait(60)

        def monitor(*args):
            sending.wait(60)
            fail()

        with (
            mock.patch.object(uncopied, 'send', send),
            mock.patch.multiple(
                libvirt_driver.LibvirtDriver,
                _live_migration_monitor=monitor,
                _live_migration_operation=qemu,
            ),
        ):
            self.migrate(qemu)
            abandoned.set()
            departures[0].ended.wait(60)

        self.assertEqual([], self.doubts())
        qemu.assert_not_called()

    def test_a_writable_disk_that_is_not_on_novas_list_is_refused(self):
        qemu = mock.Mock()
        with mock.patch.object(
            libvirt_driver.LibvirtDriver,
            '_live_migration_copy_disk_paths',
            return_value=([], ['vda', 'vdc']),
        ):
            self.assertEqual(['recover'], self.migrate(qemu))

        qemu.assert_not_called()
        self.assertIn('QEMU would not copy disk.eph0', self.server.fault)

    def test_nothing_starts_from_a_source_that_libvirt_may_have_left(self):
        self.break_off()
        self.leave()

        self.restart_host()

        self.assertEqual('ERROR', self.server.show()['status'])
        self.assertIn(BROKE_OFF, self.server.fault)
        self.assertIn(BROKE_OFF, self.server.attempt(self.server.hard_reboot))
        self.assertEqual([], self.connection('host1').listAllDomains(3))
        (doubt,) = self.doubts()
        self.assertIn(f'server {self.server.id} to host2', doubt)
        # The manual's step, once the operator has checked.
        os.unlink(f'{CONF.instances_path}/{self.server.id}/disk.migrating')
        self.server.hard_reboot()

    def test_nor_is_it_copied_after_a_power_cut(self):
        self.break_off()
        self.domain.destroy()
        self.flags(resume_guests_state_on_host_boot=False)
        self.restart_host()
        instance = self.server.instance
        driver = self.computes['host1'].driver

        for call in (
            lambda: driver.snapshot(self.context, instance, 'id', None),
            lambda: driver.migrate_disk_and_power_off(
                self.context, instance, 'host2', instance.flavor, []
            ),
            lambda: driver.check_can_live_migrate_source(
                self.context, instance, None
            ),
            lambda: driver.resume(self.context, instance, []),
        ):
            self.assertRaisesRegex(Exception, BROKE_OFF, call)
        self.assertFalse(self.server.domain.isActive())

    def test_nor_is_it_rebuilt_beside_the_guest_that_has_its_volumes(self):
        self.break_off()
        self.leave()
        self.restart_host()

        self.server.attempt(self.server.rebuild)

        self.assertEqual([], self.connection('host1').listAllDomains(3))
        self.assertEqual(1, len(self.doubts()))

    def test_a_tenants_pause_does_not_pass_for_a_proof(self):
        """libvirt leaves the source paused if it misses the outcome."""
        self.break_off()
        self.domain.suspend()
        self.domain._job_type = fakelibvirt.VIR_DOMAIN_JOB_NONE
        self.restart_host()

        self.server.attempt(lambda: self.server.act('pause', status='PAUSED'))
        self._run_periodics()

        self.assertEqual(1, len(self.doubts()))

    def test_a_guest_that_does_not_answer_holds_up_no_other_server(self):
        other = fake_server.Server.boot(self, bdms=[]).instance
        copy = self.computes['host1'].driver._copy
        self.break_off()
        proved = []

        def stuck():
            thread = threading.Thread(
                target=lambda: proved.append(copy.prove(other))
            )
            thread.start()
            thread.join(20)
            meanwhile.extend(proved)
            return {}

        meanwhile = []
        with mock.patch.object(self.domain, 'jobStats', stuck):
            copy.prove(self.server.instance)

        self.assertEqual([True], meanwhile)

    def test_a_guest_that_still_runs_here_proves_its_copy(self):
        self.break_off()
        self.restart_host()
        self.assertEqual(1, len(self.doubts()), 'the job has not ended')

        self.domain._job_type = fakelibvirt.VIR_DOMAIN_JOB_NONE
        self._run_periodics()

        self.assertEqual([], self.doubts())
        self.server.reboot_host()
