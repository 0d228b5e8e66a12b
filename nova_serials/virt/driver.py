"""The compute driver that Nova loads as ``serials.LibvirtDriver``.

Each of Nova's methods is overridden once, and only delegates. Arguments that
an override does not read pass through untouched, because they differ between
releases. ``compat.check_hooks`` checks the rest.
"""

import functools
import os
from typing import Any

from nova import utils
from nova.compute import task_states
from nova.compute import utils as compute_utils
import nova.conf
from nova.virt.libvirt import utils as libvirt_utils
from oslo_log import log as logging

from nova_serials import conf
from nova_serials.identity import domain_xml
from nova_serials.identity import record as records
from nova_serials.identity import usb
from nova_serials.moves.drives.server_lock import Need
from nova_serials.moves.hosts.cold_plans import Mark
from nova_serials.virt import compat
from nova_serials.virt import errors
from nova_serials.virt.grouped import backup_restore
from nova_serials.virt.grouped import backup_upkeep
from nova_serials.virt.grouped import events
from nova_serials.virt.grouped import hooks as group_hooks
from nova_serials.virt.grouped import preserving
from nova_serials.virt.grouped import restores
from nova_serials.virt.serials import flavor_tags
from nova_serials.virt.serials import guest_disks
from nova_serials.virt.serials import hooks as serials
from nova_serials.virt.serials import usb_disks

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)

conf.register_opts(CONF)

# Nova powers the guest off for these before the driver hears of them, and
# then replaces or removes the domain.
_TASKS_THAT_LOSE_THE_DOMAIN = (
    task_states.RESCUING,
    task_states.RESIZE_MIGRATING,
    task_states.SHELVING,
    task_states.SHELVING_IMAGE_PENDING_UPLOAD,
    task_states.SHELVING_OFFLOADING,
)


class LibvirtDriver(serials.SerialHooks, group_hooks.GroupHooks):
    """Nova's libvirt driver, with serials and disk groups.

    The bases have the overrides that concern only serials, or only groups.
    Each operation here takes the steps that it needs in this order:

    1. The server's lock, before anything reads its domain. While a disk moves,
       ``waiting`` refuses the operation, and ``cancelling`` cancels the move.
       Whatever makes or removes a server's links takes it too, in ``disks``.
    2. The guards of ``_copy``, before anything changes. They keep Nova from
       disks that a guest has open or that may have been superseded, on groups
       or not. Nova makes several of these calls when nova-compute starts, for
       a task that a restart cut short.
    3. The serials, which decide which ephemeral disk is which.
    4. The groups.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with errors.as_fault():
            compat.check_hooks(type(self))
        if not compat.is_supported_release():
            LOG.warning(
                'Nova %s is untested: nova-serials supports %s.',
                compat.nova_version(),
                compat.SUPPORTED,
            )
        LOG.info(
            'Local disks get serials; existing_instances is %s.',
            CONF.serials.existing_instances,
        )
        compat.patch_ceph_live_migration()
        compat.keep_allocation_after_failed_rebuild()
        super().__init__(*args, **kwargs)
        compat.load_libvirt()
        compat.survive_lost_connection(self._host)
        self._backup_upkeep = backup_upkeep.Upkeep()
        self._events = events.DiskEvents(self._grouped.volumes)
        self._restores = restores.Restores(self, self._grouped)
        self._restore = backup_restore.BackupRestore(self, self._grouped)

    def get_available_resource(self, nodename: str) -> Any:
        self._cold_recovery.examine()
        self._backups.examine()
        self._backup_upkeep.examine()
        self._restore.examine()
        resources = super().get_available_resource(nodename)

        def tidy(overview: Any, rescanned: bool) -> None:
            self._events.examine(overview)
            self._leftovers.examine(overview, rescanned)
            self._growing.examine(overview)
            self._grouped.keys.examine()

        if stats := self._reporter.periodic_stats(tidy):
            resources['stats'] = (resources.get('stats') or {}) | stats
        return resources

    # Building and destroying.

    def spawn(
        self,
        context: Any,
        instance: Any,
        image_meta: Any,
        injected_files: Any,
        admin_password: Any,
        allocations: Any,
        network_info: Any = None,
        block_device_info: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self._live_moves.replace(instance, erase=True)
        self._cold_recovery.discard_for_evacuation(instance)
        info = serials.prepare(self, instance, block_device_info)
        given = (injected_files, admin_password, allocations, network_info)
        with self._grouped.building(instance, image_meta, info):
            super().spawn(
                context, instance, image_meta, *given, info, *args, **kwargs
            )

    def rebuild(
        self,
        context: Any,
        instance: Any,
        image_meta: Any,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        evacuate = kwargs.get('evacuate', False)
        given = (context, instance, image_meta)
        with preserving.rebuilding(self, *given, kwargs):
            # A guest on the other host would have the same ports and volumes.
            if not evacuate:
                self._copy.require(instance)
                self._cold_journal.require(instance, Mark.STARTED)
            domain = serials.domain_of(self, instance)
            with guest_disks.rebuilding(instance, domain, evacuate=evacuate):
                if not evacuate:
                    self._growing.keep(instance)
                preserve = kwargs.get('preserve_ephemeral')
                kept = preserving.find(self, instance) if preserve else {}
                self._grouped.check_rebuild(instance, image_meta, kept)
                super().rebuild(*given, *args, **kwargs)

    def destroy(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        with (
            self._cold_journal.destroying(instance),
            self._locks.cancelling(instance, Need.NOTHING),
        ):
            self._cold_moves.cancel(instance)
            self._live_moves.cancel(instance)
            self._backup_upkeep.destroying(instance)
            super().destroy(context, instance, *args, **kwargs)

    # Starting and stopping.

    def _get_guest_storage_config(
        self,
        context: Any,
        instance: Any,
        image_meta: Any,
        disk_info: Any,
        rescue: Any,
        block_device_info: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        # Before Nova connects volumes, whose keys only a user's token gets.
        self._cold_journal.describing(instance)
        mapping = disk_info['mapping']
        volumes = serials.mark(self, instance, block_device_info, mapping)
        self._grouped.route(instance, mapping)
        given = (context, instance, image_meta, disk_info, rescue)
        configs = super()._get_guest_storage_config(
            *given, block_device_info, *args, **kwargs
        )
        for disk in configs if volumes else ():
            if getattr(disk, 'target_dev', None) in volumes:
                disk.serial = volumes[disk.target_dev].serial
        return configs

    def _create_guest_with_network(
        self, context: Any, xml: str, instance: Any, *args: Any, **kwargs: Any
    ) -> Any:
        # After a failure in here, Nova unplugs the ports and the volumes.
        self._copy.require_closed(instance)
        return super()._create_guest_with_network(
            context, xml, instance, *args, **kwargs
        )

    def _create_guest(
        self, context: Any, xml: str, instance: Any, *args: Any, **kwargs: Any
    ) -> Any:
        with self._locks.cancelling(instance):
            self._copy.require_closed(instance)
            # Not where the XML is made, so that saved XML gets it too.
            xml = domain_xml.with_copy(
                xml,
                records.stored_values(instance.system_metadata),
                records.short_on_usb(instance.system_metadata),
            )
            self._cold_journal.require_unless_making(instance)
            with (
                self._grouped.starting(instance, xml) as xml,
                self._io_shares.starting(instance, xml) as xml,
            ):
                stock = functools.partial(
                    super()._create_guest, context, xml, instance, *args
                )
                create = functools.partial(
                    self._grouped.shared.create, instance, stock
                )
                return self._cold_journal.create(instance, create, **kwargs)

    def power_on(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        with self._locks.waiting(instance):
            # Nova repeats a start that it had not recorded, as a hard reboot.
            if not self._copy.is_running(instance):
                super().power_on(context, instance, *args, **kwargs)

    def power_off(
        self,
        instance: Any,
        timeout: int = 0,
        retry_interval: int = 0,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        # A rescue and a rebuild begin here, and any failure ends in ERROR.
        with self._locks.cancelling(instance, Need.NOTHING):
            if instance.task_state in _TASKS_THAT_LOSE_THE_DOMAIN:
                guest_disks.secure(instance, serials.domain_of(self, instance))
            self._shared_moves.refuse_other_cell(instance)
            self._grouped.stopping(instance)
            self._growing.stopping(instance)
            self._restores.stopping(instance)
            self._cold_moves.powering_off(instance, timeout, retry_interval)
            with self._cold_journal.stopping(instance):
                super().power_off(
                    instance, timeout, retry_interval, *args, **kwargs
                )
            # The one point after Nova's own refusals, and before it unplugs
            # the guest and sets its directory aside.
            self._cold_moves.powered_off(instance)
            self._cold_journal.stopped(instance)
            self._restores.stopped(instance)

    def reboot(
        self,
        context: Any,
        instance: Any,
        network_info: Any,
        reboot_type: str,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        with (
            errors.sparing_the_service(context, instance),
            self._locks.rebooting(instance, hard=reboot_type == 'HARD'),
        ):
            if reboot_type == 'SOFT' and self._grouped.shared.listed(instance):
                # Nova would start QEMU from the old XML, and not paused.
                self._copy.require(instance)
                self._grouped.require(instance)
                seconds = CONF.libvirt.wait_soft_reboot_seconds
                self._clean_shutdown(instance, seconds, retry_interval=seconds)
                reboot_type = 'HARD'
            given = (context, instance, network_info, reboot_type)
            return super().reboot(*given, *args, **kwargs)

    def _soft_reboot(self, instance: Any) -> Any:
        self._copy.require(instance)
        self._grouped.unlock(instance)
        return super()._soft_reboot(instance)

    def _hard_reboot(
        self,
        context: Any,
        instance: Any,
        network_info: Any,
        share_info: Any,
        block_device_info: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        given = (context, instance, network_info, share_info)
        with self._locks.cancelling(instance):
            self._copy.require(instance)
            self._cold_journal.require(instance)
            info = serials.prepare(self, instance, block_device_info)
            self._grouped.require(instance)
            with self._group_cleanup.rebooting(instance):
                super()._hard_reboot(*given, info, *args, **kwargs)

    def resume_state_on_host_boot(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        moving = self._cold_journal.is_moving(instance)
        if moving or self._copy.live_entries(instance):
            return  # The recoverer starts the guest where its disks are.
        try:
            super().resume_state_on_host_boot(
                context, instance, *args, **kwargs
            )
        except errors.Refused as error:
            # Nova sets ERROR, and records no reason.
            compute_utils.add_instance_fault_from_exc(context, instance, error)
            raise
        # Nova rebuilds the metadata here, and does not save it.
        if 'device_metadata' in instance.obj_what_changed():
            instance.save()

    # Interrupting a guest.

    def pause(self, instance: Any) -> None:
        with self._locks.waiting(instance):
            self._copy.require(instance)
            self._grouped.shared.require(instance)
            super().pause(instance)

    def unpause(self, instance: Any) -> None:
        with self._locks.waiting(instance, Need.ENDED):
            self._copy.require(instance)
            super().unpause(instance)

    def quiesce(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        with self._backups.ended(instance):
            super().quiesce(context, instance, *args, **kwargs)

    def suspend(self, context: Any, instance: Any) -> None:
        with self._locks.waiting_or_rolling_back(instance):
            with errors.as_rollback():
                self._copy.require(instance)
                self._grouped.shared.require(instance)
                self._grouped.keys.require_in_qemu(instance)
                # Nova also suspends a guest for a snapshot that is not live.
                usb_disks.check_saved_memory(
                    serials.domain_of(self, instance), self._host.get_version
                )
            self._grouped.unlock(instance)
            super().suspend(context, instance)

    def resume(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        with self._locks.waiting_or_rolling_back(instance):
            domain = serials.domain_of(self, instance)
            guest_disks.restore(instance, domain)
            with errors.as_rollback():
                usb_disks.check_saved_memory(domain, self._host.get_version)
                # A start that fails would take the saved memory with it.
                self._grouped.shared.require(instance)
            super().resume(context, instance, *args, **kwargs)
            self._growing.resumed(instance)
            if domain is None:
                serials.refresh_metadata(self, context, instance)

    def snapshot(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        with self._locks.waiting(instance, Need.ENDED):
            self._copy.require(instance)
            self._cold_journal.require(instance)
            self._grouped.attach(instance, self._grouped.disk_list(instance))
            self._grouped.shared.require(instance)
            with self._snapshots.taking(instance):
                super().snapshot(context, instance, *args, **kwargs)

    def rescue(
        self,
        context: Any,
        instance: Any,
        network_info: Any,
        image_meta: Any,
        rescue_password: Any,
        block_device_info: Any,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        given = (context, instance, network_info, image_meta, rescue_password)
        with self._locks.cancelling(instance):
            info = serials.prepare(self, instance, block_device_info)
            super().rescue(*given, info, *args, **kwargs)

    def unrescue(self, context: Any, instance: Any) -> None:
        directory = libvirt_utils.get_instance_path(instance)
        with self._locks.cancelling(instance):
            self._grouped.shared.take(instance)
            guest_disks.update_saved_xml(
                instance,
                os.path.join(directory, 'unrescue.xml'),
                serials.domain_of(self, instance),
                self._host.get_version,
            )
            super().unrescue(context, instance)
            serials.refresh_metadata(self, context, instance)

    # Cold moves.

    def migrate_disk_and_power_off(
        self,
        context: Any,
        instance: Any,
        dest: str,
        flavor: Any,
        network_info: Any,
        block_device_info: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        move = (context, instance, dest, flavor)
        with (
            self._cold_journal.leaving(instance, flavor),
            self._locks.waiting_or_rolling_back(instance),
        ):
            with errors.as_rollback():
                guest_disks.secure(instance, serials.domain_of(self, instance))
            # This is the last moment at which the instance has its old flavor.
            flavor_tags.store(instance)
            self._growing.leaving(instance, block_device_info)
            with self._cold_moves.leaving(*move, block_device_info) as arrival:
                info = self._cold_moves.past_lvm(
                    instance, flavor, arrival, block_device_info
                )
                disk_info = super().migrate_disk_and_power_off(
                    *move, network_info, info, *args, **kwargs
                )
                disk_info = arrival.announce(disk_info)
                self._cold_moves.hand_over(instance, disk_info)
            self._growing.left(instance, flavor, arrival.disk_list)
            return disk_info

    def finish_migration(
        self,
        context: Any,
        migration: Any,
        instance: Any,
        disk_info: Any,
        network_info: Any,
        image_meta: Any,
        resize_instance: Any,
        allocations: Any,
        block_device_info: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self._live_moves.replace(instance, erase=False)
        with self._cold_journal.finishing(instance, migration, disk_info):
            info = serials.prepare(self, instance, block_device_info)
            flavor_tags.store(instance, migration.uuid)
            given = (network_info, image_meta, resize_instance, allocations)
            moved = (instance, migration, disk_info)
            with self._cold_moves.finishing(*moved) as files:
                super().finish_migration(
                    *(context, migration, instance, files, *given, info),
                    *args,
                    **kwargs,
                )

    def finish_revert_migration(
        self,
        context: Any,
        instance: Any,
        network_info: Any,
        migration: Any,
        block_device_info: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if self._cold_journal.is_left_to_recovery(instance, migration):
            return
        interrupted = instance.task_state == task_states.RESIZE_MIGRATING
        if interrupted and self._copy.is_open(instance):
            LOG.info(
                'The move had not stopped the guest, which continues.',
                instance=instance,
            )
            return
        self._copy.require_closed(instance)
        self._copy.require_own_set_aside(instance)
        given = (context, instance, network_info, migration)
        # Nova's revert fails without it, and only the destination sets it.
        old_flavor = instance.old_flavor or instance.flavor
        with (
            self._cold_journal.restoring(instance, migration),
            utils.temporary_mutation(instance, old_flavor=old_flavor),
        ):
            guest_disks.revert(instance, serials.domain_of(self, instance))
            flavor_tags.revert(instance, migration.uuid)
            info = serials.prepare(self, instance, block_device_info)
            self._cold_moves.reverting(instance, migration)
            super().finish_revert_migration(*given, info, *args, **kwargs)
            self._growing.keep(instance)
            serials.refresh_metadata(self, context, instance)

    # Live migration.

    def check_can_live_migrate_destination(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if usb.refuses_whole_serials(self._host.get_version()):
            info = guest_disks.load_block_device_info(instance)
            usb_disks.check_live_arrival(instance, info)
        self._live_moves.check_destination(instance)
        return super().check_can_live_migrate_destination(
            context, instance, *args, **kwargs
        )

    def live_migration(
        self,
        context: Any,
        instance: Any,
        dest: str,
        post_method: Any,
        recover_method: Any,
        block_migration: bool = False,
        migrate_data: Any = None,
    ) -> None:
        with (
            # Its check has refused any move that began earlier.
            self._locks.cancelling(instance, Need.ENDED),
            self._live_moves.leaving(
                context, instance, migrate_data, post_method, recover_method
            ) as ends,
        ):
            super().live_migration(
                context, instance, dest, *ends, block_migration, migrate_data
            )

    def post_live_migration_at_destination(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        with self._live_moves.arrived(instance):
            super().post_live_migration_at_destination(
                context, instance, *args, **kwargs
            )
        self._io_shares.launched()
        self._grouped.reallocate(instance)
