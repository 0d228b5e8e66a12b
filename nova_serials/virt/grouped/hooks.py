"""The driver's overrides that concern only disk groups."""

import copy
import functools
from typing import Any

from nova.compute import power_state
import nova.conf
from nova.virt.libvirt import driver as libvirt_driver

from nova_serials.flavors import room
from nova_serials.identity import names
from nova_serials.servers import links
from nova_serials.virt import errors
from nova_serials.virt.grouped import backups
from nova_serials.virt.grouped import cleanup as group_cleanup
from nova_serials.virt.grouped import disks as group_disks
from nova_serials.virt.grouped import growing
from nova_serials.virt.grouped import inventory as group_inventory
from nova_serials.virt.grouped import io_shares
from nova_serials.virt.grouped import leftovers
from nova_serials.virt.grouped import named_servers
from nova_serials.virt.grouped import room_guard
from nova_serials.virt.grouped.cold import cold_journal
from nova_serials.virt.grouped.cold import cold_recovery
from nova_serials.virt.grouped.cold import moves as group_moves
from nova_serials.virt.grouped.cold import reception
from nova_serials.virt.grouped.images import file_disks
from nova_serials.virt.grouped.images import image as group_image
from nova_serials.virt.grouped.images import live_copy
from nova_serials.virt.grouped.images import snapshots as group_snapshots
from nova_serials.virt.grouped.live import copy_rates
from nova_serials.virt.grouped.live import live_migration
from nova_serials.virt.grouped.live import zeros
from nova_serials.virt.grouped.moving import current_copy
from nova_serials.virt.grouped.moving import recovering
from nova_serials.virt.grouped.moving import shared_moves
from nova_serials.volumes import api

CONF = nova.conf.CONF


class GroupHooks(libvirt_driver.LibvirtDriver):
    """Nova's libvirt driver, with local disks on disk groups."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        with errors.as_fault():
            volumes = api.Volumes(CONF)
        self._reporter = group_inventory.Reporter(self, volumes)
        self._grouped = group_disks.GroupedDisks(
            self, volumes, self._reporter.changed
        )
        self._locks = self._grouped.locks
        self._io_shares = io_shares.IoShares(self, volumes)
        self._reception = reception.Reception(self, self._grouped)
        self._recoverer = recovering.NovaRecoverer(
            self, self._reception.handlers
        )
        self._named_servers = named_servers.NamedServers(
            CONF.host, self._reception.handlers
        )
        self._journal = self._recoverer.journal
        self._shared_moves = shared_moves.SharedMoves(self, self._grouped)
        self._growing = growing.Growing(self, self._grouped)
        self._group_cleanup = group_cleanup.Cleanup(self._grouped)
        self._leftovers = leftovers.Leftovers(self._grouped)
        self._cold_journal = cold_journal.ColdJournal(self)
        self._cold_recovery = cold_recovery.ColdRecovery(
            self, self._cold_journal
        )
        self._cold_moves = group_moves.ColdMoves(self, self._grouped)
        self._copy = current_copy.CurrentCopy(self)
        self._live_moves = live_migration.LiveMoves(
            self, self._grouped, self._copy
        )
        self._snapshots = group_snapshots.Snapshots(self, volumes)
        self._backups = backups.Backups(self, self._grouped)
        self.image_backend = group_image.Backend(
            CONF.use_cow_images, volumes, self._snapshots
        )

    def init_host(self, host: str) -> None:
        super().init_host(host)
        if self._grouped.volumes.groups.enabled:
            live_copy.put_limits_back(self._host)
            self._io_shares.start()
            self._live_moves.adopt_queued(host)
        self._recoverer.start()
        self._reception.start()
        self._backups.start()

    def cleanup_host(self, host: str) -> None:
        self._reception.stop()
        self._backups.stop()
        self._io_shares.stop()
        self._recoverer.stop()
        self._reporter.sweeper.stop()
        self._reporter.eraser.stop()
        super().cleanup_host(host)

    # Placement and the scheduler.

    def update_provider_tree(
        self, provider_tree: Any, nodename: str, *args: Any, **kwargs: Any
    ) -> None:
        before = provider_tree.data(nodename).inventory
        super().update_provider_tree(provider_tree, nodename, *args, **kwargs)
        self._reporter.add_inventories(provider_tree, nodename, before)
        self._grouped.keys.report(provider_tree, nodename)
        self._backups.report(provider_tree, nodename)

    # Making disks.

    def _create_image(
        self,
        context: Any,
        instance: Any,
        disk_mapping: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        with self._grouped.filling(instance, disk_mapping):
            return super()._create_image(
                context, instance, disk_mapping, *args, **kwargs
            )

    def instance_on_disk(self, instance: Any) -> Any:
        with errors.as_fault():
            asked = room.disks_of(instance.flavor)
        if asked is None:
            return super().instance_on_disk(instance)
        # No other host has what an evacuated instance had on local groups.
        used = {asked.groups.get(r) for r in asked.sizes if asked.sizes[r]}
        return used - {None} <= asked.shared.keys() and (
            None not in used or super().instance_on_disk(instance)
        )

    # Using them.

    def _get_guest_xml(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> Any:
        xml = super()._get_guest_xml(context, instance, *args, **kwargs)
        xml = self._grouped.guarded(instance, xml)
        return self._io_shares.bounded(instance, xml)

    def _suspend_guest_for_snapshot(
        self,
        context: Any,
        live_snapshot: bool,
        current_power_state: Any,
        instance: Any,
    ) -> None:
        if live_snapshot and names.ROOT in self._grouped.shared.listed(
            instance
        ):
            self._snapshots.keep_live(context, instance)
        live = live_snapshot or self._snapshots.is_live(instance)
        super()._suspend_guest_for_snapshot(
            context, live, current_power_state, instance
        )

    def _resume_guest_after_snapshot(
        self,
        context: Any,
        live_snapshot: bool,
        original_power_state: Any,
        instance: Any,
        guest: Any,
    ) -> None:
        # libvirtd may have restarted during the copy.
        self._grouped.unlock(instance)
        live = live_snapshot or self._snapshots.is_live(instance)
        paused = original_power_state == power_state.PAUSED
        guest = self._grouped.shared.launching(instance, guest, paused)
        super()._resume_guest_after_snapshot(
            context, live, original_power_state, instance, guest
        )
        self._io_shares.launched()

    def _create_snapshot_metadata(
        self, image_meta: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> Any:
        metadata = super()._create_snapshot_metadata(
            image_meta, instance, *args, **kwargs
        )
        self._snapshots.described(instance, metadata)
        return metadata

    def _live_snapshot(
        self,
        context: Any,
        instance: Any,
        guest: Any,
        disk_path: str,
        out_path: str,
        source_format: str,
        image_format: str,
        image_meta: Any,
    ) -> None:
        given = (context, instance, guest, disk_path, out_path)
        if links.is_link(self._grouped.links_path, disk_path):
            self._snapshots.extract_live(*given, image_meta)
        else:
            super()._live_snapshot(
                *given, source_format, image_format, image_meta
            )

    def _get_instance_disk_info_from_config(
        self, guest_config: Any, block_device_info: Any
    ) -> Any:
        # Nova would copy, convert and recreate them as files of its own.
        files_only = copy.copy(guest_config)
        files_only.devices = self._cold_moves.without_copied(
            guest_config.uuid,
            self._grouped.without_grouped(guest_config.devices),
        )
        return super()._get_instance_disk_info_from_config(
            files_only, block_device_info
        )

    # Retiring them.

    def _destroy(self, instance: Any) -> None:
        self._grouped.let_writes_end(instance)
        super()._destroy(instance)
        self._grouped.shared.let_go(instance)

    def cleanup(
        self,
        context: Any,
        instance: Any,
        network_info: Any,
        block_device_info: Any = None,
        destroy_disks: bool = True,
        migrate_data: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        # First, so that a failure leaves the domain for Nova to find again.
        if not self._live_moves.keeps_disks(instance):
            self._group_cleanup.domain_destroyed(instance, destroy_disks)
        return super().cleanup(
            *(context, instance, network_info, block_device_info),
            *(destroy_disks, migrate_data),
            *args,
            **kwargs,
        )

    def delete_instance_files(self, instance: Any) -> Any:
        if self._live_moves.keeps_disks(instance):
            return True
        if not self._group_cleanup.files_deleted(instance):
            return False
        with self._group_cleanup.keeping_list(instance):
            return super().delete_instance_files(instance)

    def _cleanup_resize(
        self, context: Any, instance: Any, network_info: Any
    ) -> None:
        self._group_cleanup.move_confirmed(instance)
        super()._cleanup_resize(context, instance, network_info)

    # Cold moves.

    def _try_fetch_image_cache(
        self,
        image: Any,
        fetch_func: Any,
        context: Any,
        filename: str,
        image_id: str,
        instance: Any,
        size: int | None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if self._cold_journal.is_recovering():
            fetch_func = file_disks.or_from_the_source(fetch_func)
        given = (image, fetch_func, context, filename, image_id, instance)
        with file_disks.needing_no_image(image, instance, size):
            super()._try_fetch_image_cache(*given, size, *args, **kwargs)

    @staticmethod
    def _is_booted_from_volume(block_device_info: Any) -> Any:
        stock = libvirt_driver.LibvirtDriver._is_booted_from_volume
        has_no_files = group_moves.NO_FILES in (block_device_info or ())
        return has_no_files or stock(block_device_info)

    def confirm_migration(
        self,
        context: Any,
        migration: Any,
        instance: Any,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        given = (context, migration, instance)
        with self._cold_moves.confirming(instance):
            super().confirm_migration(*given, *args, **kwargs)
            self._growing.confirmed(instance)

    # Live migration.

    def check_can_live_migrate_source(
        self,
        context: Any,
        instance: Any,
        dest_check_data: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        with self._live_moves.checking_source(instance, dest_check_data):
            return super().check_can_live_migrate_source(
                context, instance, dest_check_data, *args, **kwargs
            )

    def _is_shared_block_storage(
        self, instance: Any, *args: Any, **kwargs: Any
    ) -> Any:
        # Nova says yes for a server on a volume that it sees no disk of.
        return not self._grouped.disk_list(
            instance
        ) and super()._is_shared_block_storage(instance, *args, **kwargs)

    def get_instance_disk_info(
        self, instance: Any, block_device_info: Any = None
    ) -> Any:
        self._live_moves.begin(instance, block_device_info)
        disk_info = super().get_instance_disk_info(instance, block_device_info)
        return self._live_moves.announce(instance, disk_info)

    def pre_live_migration(
        self,
        context: Any,
        instance: Any,
        block_device_info: Any,
        network_info: Any,
        disk_info: Any,
        migrate_data: Any,
    ) -> Any:
        given = (context, instance, block_device_info, network_info)
        with self._live_moves.receiving(
            context, instance, disk_info, block_device_info, migrate_data
        ) as files:
            data = super().pre_live_migration(*given, files, migrate_data)
        self._io_shares.offer(instance, data)
        return data

    def rollback_live_migration_at_destination(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        with self._live_moves.turned_back(instance):
            super().rollback_live_migration_at_destination(
                context, instance, *args, **kwargs
            )

    def _disconnect_volume(
        self,
        context: Any,
        connection_info: Any,
        instance: Any,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        given = (context, connection_info, instance)
        super()._disconnect_volume(*given, *args, **kwargs)
        self._live_moves.disconnected(instance, connection_info)

    def _live_migration_monitor(
        self, context: Any, instance: Any, guest: Any, *args: Any
    ) -> None:
        monitor = super()._live_migration_monitor
        self._live_moves.watch(
            instance,
            guest,
            lambda watched: monitor(context, instance, watched, *args),
        )

    def _live_migration_operation(
        self,
        context: Any,
        instance: Any,
        dest: str,
        block_migration: bool,
        migrate_data: Any,
        guest: Any,
        device_names: Any,
    ) -> None:
        guest = zeros.migrating(self._host, self._grouped.links_path, guest)
        guest = room_guard.migrating(self, instance, guest)
        guest = self._shared_moves.migrating(instance, guest)
        offer = io_shares.Offer.of(migrate_data)
        guest = self._io_shares.migrating(instance, offer, guest)
        start_qemu = functools.partial(
            super()._live_migration_operation,
            *(context, instance, dest, block_migration),
            *(migrate_data, guest, device_names),
        )

        def migrate() -> None:
            with copy_rates.limited(
                self._grouped, instance, guest, offer.rates
            ):
                start_qemu()

        self._live_moves.run(
            context, instance, migrate_data, guest, device_names, migrate
        )

    def _live_migration_data_gb(self, instance: Any, disk_paths: Any) -> Any:
        # It sets the time-out, and would take a device for an empty file.
        directory = self._grouped.links_path
        own = [p for p in disk_paths if not links.is_link(directory, p)]
        files = super()._live_migration_data_gb(instance, own)
        return files + self._live_moves.gigabytes(instance)
