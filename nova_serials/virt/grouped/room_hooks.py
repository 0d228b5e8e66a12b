"""The driver's overrides that keep each grouped disk inside its room."""

from collections.abc import Iterator
import contextlib
import copy
import os
from typing import Any

from nova import exception
from nova.virt.libvirt import driver as libvirt_driver
from oslo_log import log as logging

from nova_serials import exceptions
from nova_serials.host import mounts
from nova_serials.servers import disk_lists
from nova_serials.servers import links
from nova_serials.virt import errors
from nova_serials.virt.grouped import disks as group_disks
from nova_serials.virt.grouped import room_guard

LOG = logging.getLogger(__name__)

# libvirt's VIR_MIGRATE_NON_SHARED_SYNCHRONOUS_WRITES.
_SYNCHRONOUS_WRITES = 1 << 18


class RoomHooks(libvirt_driver.LibvirtDriver):
    """Nova's libvirt driver, with what ``room_guard`` asks for."""

    _grouped: group_disks.GroupedDisks

    def _get_guest_xml(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> Any:
        xml = super()._get_guest_xml(context, instance, *args, **kwargs)
        grouped = self._grouped
        if grouped.links_path not in xml:
            return xml

        def is_on_btrfs(link: str) -> bool:
            # The link may be yet to come. The start reports a missing disk.
            with contextlib.suppress(exceptions.Error):
                disk = grouped.disk_list(instance)[os.path.basename(link)]
                link = grouped.volumes.device_of(disk.name)
            return mounts.file_system_of(link) == 'btrfs'

        return room_guard.guarded(
            xml,
            self._host.has_min_version(hv_ver=room_guard.FIRM_QEMU),
            lambda path: links.is_link(grouped.links_path, path),
            is_on_btrfs,
        )

    def _live_migration_operation(
        self,
        context: Any,
        instance: Any,
        dest: str,
        block_migration: bool,
        migrate_data: Any,
        guest: Any,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        def migrate(*args: Any, flags: int, **kwargs: Any) -> None:
            disks = self._grouped.disk_list(instance).values()
            if (
                # libvirt refuses the flag if it has no disk to copy.
                kwargs['migrate_disks']
                and any(disk.encrypted for disk in disks)
                and not self._host.has_min_version(hv_ver=room_guard.FIRM_QEMU)
            ):
                # A copy in the background would free each range that the
                # guest zeroes, and leave gaps in the new images.
                flags |= _SYNCHRONOUS_WRITES
            guest.migrate(*args, flags=flags, **kwargs)

        ours = copy.copy(guest)
        ours.migrate = migrate
        super()._live_migration_operation(
            *(context, instance, dest, block_migration, migrate_data, ours),
            *args,
            **kwargs,
        )

    def post_live_migration_at_destination(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        super().post_live_migration_at_destination(
            context, instance, *args, **kwargs
        )
        # QEMU has made holes in the files, and this allocates them again.
        try:
            listed = disk_lists.load(group_disks.directory_of(instance))
            if listed:
                self._grouped.volumes.activate(disk_lists.volumes(listed))
        except exceptions.Error as error:
            LOG.warning('%s', error, instance=instance)

    # These refuse disks that could not be kept in their room.

    def spawn(
        self,
        context: Any,
        instance: Any,
        image_meta: Any,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        with _refused_as(exception.ComputeResourcesUnavailable):
            room_guard.check(self, instance, instance.flavor, image_meta)
        super().spawn(context, instance, image_meta, *args, **kwargs)

    def rebuild(
        self,
        context: Any,
        instance: Any,
        image_meta: Any,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        with errors.as_fault():
            room_guard.check(self, instance, instance.flavor, image_meta)
        super().rebuild(context, instance, image_meta, *args, **kwargs)

    def migrate_disk_and_power_off(
        self,
        context: Any,
        instance: Any,
        dest: str,
        flavor: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        # Another host checks when the disks are offered to it.
        if dest == self.get_host_ip_addr():
            with errors.as_rollback(), errors.as_fault():
                room_guard.check(self, instance, flavor, instance.image_meta)
        return super().migrate_disk_and_power_off(
            context, instance, dest, flavor, *args, **kwargs
        )

    def check_can_live_migrate_destination(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> Any:
        with _refused_as(exception.MigrationPreCheckError):
            room_guard.check(
                self, instance, instance.flavor, instance.image_meta, live=True
            )
        return super().check_can_live_migrate_destination(
            context, instance, *args, **kwargs
        )


@contextlib.contextmanager
def _refused_as(fault: Any) -> Iterator[None]:
    try:
        yield
    except room_guard.Unguarded as error:
        raise fault(reason=str(error)) from error
