"""What Nova does at nova-compute's start, to a server in each task state."""

import functools
import os
import pathlib
import shutil
from unittest import mock

import fixtures
from nova import objects
import nova.conf
from nova.objects import fields
from nova.virt.libvirt import driver as libvirt_driver
import pytest

from nova_serials.moves import transfer
from nova_serials.servers import disk_lists
from nova_serials.virt.grouped.images import guest_keys
from tests.rigs.nova import grouped_cloud

CONF = nova.conf.CONF
STOCK = libvirt_driver.LibvirtDriver

EVERY_STATE = [None, *fields.InstanceTaskState.ALL]
# The tenant has asked for the end of the guest that was running.
ENDS_THE_GUEST = {
    *('reboot_pending', 'reboot_pending_hard', 'powering-off', 'deleting'),
}
ENDS_IN_ERROR = {
    *('scheduling', 'block_device_mapping', 'networking', 'spawning'),
    *('rebuilding', 'rebuild_block_device_mapping', 'rebuild_spawning'),
}


class _Restarts(grouped_cloud.GroupedCloud):
    def setUp(self):
        super().setUp()
        self.add_host(fast=[2200])
        self.server = self.boot(self.grouped_flavor(root_in='fast'))
        self.server.write(b'mine')
        self.libvirt = self.connection('host1')
        self.directory_of = pathlib.Path(CONF.instances_path, self.server.id)

    def leave_in(self, task_state):
        instance = self.server.instance
        instance.vm_state, instance.task_state = 'active', task_state
        instance.power_state = 1
        if task_state == 'powering-on':
            instance.vm_state = 'stopped'
        if task_state == 'resize_migrating':
            migration = objects.Migration(
                instance.obj_context,
                instance_uuid=instance.uuid,
                migration_type='migration',
                status='migrating',
            )
            migration.create()
            instance.new_flavor = instance.flavor
            instance.migration_context = objects.MigrationContext(
                instance_uuid=instance.uuid, migration_id=migration.id
            )
        instance.save()

    def qemu(self):
        """Return what tells one run of the guest from the next, if it runs."""
        domains = self.libvirt.listAllDomains(3)
        return [(id(d), d.ID()) for d in domains if d.isActive()]


class EachStateTest(_Restarts):
    def restart_in_each_state(self, running):
        volumes = self.volumes()
        under_a_guest = []

        def watch(owner, name):
            step = getattr(owner, name)

            @functools.wraps(step)
            def watched(*args, **kwargs):
                under_a_guest.extend([name] * len(self.qemu()))
                return step(*args, **kwargs)

            self.useFixture(fixtures.MockPatchObject(owner, name, watched))

        # These repair, roll back, start and unplug.
        watch(guest_keys.GuestKeys, 'before_start')
        for name in ('finish_revert_migration', '_create_guest', '_cleanup'):
            watch(STOCK, name)
        for state in sorted(EVERY_STATE, key=_last):
            if not self.qemu():
                self.leave_in(None)
                self.restart_host()
            if not running:
                self.server.domain.destroy()
            before = self.qemu()
            self.leave_in(state)

            self.restart_host()

            self.assertEqual([], under_a_guest, state)
            if running and state not in ENDS_THE_GUEST:
                self.assertEqual(before, self.qemu(), state)
            stopped = {'powering-off', 'deleting'}
            stopped |= set() if running else ENDS_IN_ERROR
            self.assertEqual(state not in stopped, bool(self.qemu()), state)
            if state == 'deleting':
                self.assertEqual([], self.volumes())
            else:
                self.assertEqual(volumes, self.volumes(), state)
                self.assertEqual(b'mine', self.server.read(), state)

    def test_with_the_guest_running(self):
        self.restart_in_each_state(running=True)

    @pytest.mark.periodic
    def test_with_the_guest_gone(self):
        self.restart_in_each_state(running=False)


def _last(state):
    return state == 'deleting', state or ''


class ColdMoveTest(_Restarts):
    """Moves that have no entry in the journal."""

    def test_a_paused_guest_is_left_alone_too(self):
        self.server.act('pause', status='PAUSED')
        domain = self.server.domain
        self.leave_in('resize_migrating')

        self.restart_host()

        self.assertIs(domain, self.server.domain)
        self.assertIn('The move had not stopped the guest', self.log.output)

    def test_a_guest_that_the_move_had_shut_down_starts_again(self):
        self.flags(resume_guests_state_on_host_boot=False)
        self.server.domain.destroy()
        self.leave_in('resize_migrating')

        self.restart_host()

        self.assertTrue(self.qemu())
        self.assertNotIn('Failed to revert', self.log.output)

    def test_the_directory_that_this_move_set_aside_comes_back(self):
        self.server.domain.destroy()
        self.directory_of.rename(f'{self.directory_of}_resize')
        self.directory_of.mkdir()
        self.leave_in('resize_migrating')

        self.restart_host()

        self.assertTrue(self.qemu())
        self.assertEqual(b'mine', self.server.read())
        self.assertFalse(os.path.exists(f'{self.directory_of}_resize'))

    def test_that_of_an_earlier_move_does_not(self):
        """A resize fails, the guest runs from its copy, another begins."""
        flavor = self.grouped_flavor(root_in='fast')
        with (
            self.without_journal(),
            mock.patch.object(STOCK, '_create_guest', side_effect=OSError),
        ):
            self.server.attempt(lambda: self.server.resize_to(flavor))
        self.server.hard_reboot()
        self.server.write(b'newer')
        self.server.domain.destroy()
        self.leave_in('resize_migrating')

        self.restart_host()

        self.assertTrue(self.qemu())
        self.assertEqual(b'newer', self.server.read())

    def test_a_move_back_that_breaks_off_boots_no_copy_of_an_earlier_stay(
        self,
    ):
        self.add_host('host2', fast=[1100])
        earlier = disk_lists.load(self.directory_of)
        with (
            self.without_journal(),
            mock.patch.object(STOCK, '_create_guest', side_effect=OSError),
        ):
            self.server.attempt(self.server.migrate)
        self.server.hard_reboot()
        self.server.write(b'newer')
        shutil.rmtree(f'{self.directory_of}_resize')
        enter = transfer.Intake.__enter__
        seen = []

        # The hosts share one directory, so host1's own is there only briefly.
        def admitted(intake):
            seen.append(disk_lists.load(self.directory_of))
            return enter(intake)

        def stale_list(*args):
            disk_lists.save(self.directory_of, earlier)
            return migration(*args)

        reception = self.computes['host1'].driver._reception
        migration = reception._migration
        with (
            mock.patch.object(reception, '_migration', stale_list),
            mock.patch.object(transfer.Intake, '__enter__', admitted),
        ):
            self.server.migrate()

        self.assertEqual([{}], seen)
        self.assertEqual(b'newer', self.server.read())
