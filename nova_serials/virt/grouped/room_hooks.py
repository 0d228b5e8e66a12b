"""The driver's overrides that keep each grouped disk inside its room."""

from typing import Any

from nova.virt.libvirt import driver as libvirt_driver
from oslo_log import log as logging

from nova_serials import exceptions
from nova_serials.servers import disk_lists
from nova_serials.virt.grouped import disks as group_disks
from nova_serials.virt.grouped import room_guard

LOG = logging.getLogger(__name__)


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
        accesses = grouped.accesses(grouped.disk_list(instance))
        paths = grouped.paths(instance, accesses)
        return room_guard.guarded(
            xml,
            self._host.has_min_version(hv_ver=room_guard.FIRM_QEMU),
            {paths[name]: accesses[name] for name in accesses},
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
