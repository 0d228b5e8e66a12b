"""The driver's overrides that concern only serials, and its steps for them."""

from typing import Any

from nova import block_device
from nova import exception
from nova.virt.libvirt import driver as libvirt_driver
from oslo_log import log as logging

from nova_serials.identity import domain as domains
from nova_serials.identity import serial
from nova_serials.virt.serials import device_metadata
from nova_serials.virt.serials import flavor_tags
from nova_serials.virt.serials import guest_disks

LOG = logging.getLogger(__name__)


# The key, in a disk's entry of Nova's disk mapping, of what has its serial.
_HOLDER = 'serial_holder'


class SerialHooks(libvirt_driver.LibvirtDriver):
    """Nova's libvirt driver, with a serial on every local disk."""

    def _get_existing_domain_xml(
        self,
        instance: Any,
        network_info: Any,
        block_device_info: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if domain_of(self, instance) is None:
            # Nova makes the XML up, and for a rescue passes no devices.
            block_device_info = prepare(self, instance, block_device_info)
        return super()._get_existing_domain_xml(
            instance, network_info, block_device_info, *args, **kwargs
        )

    # Checks that must come before the guest is touched.

    def attach_volume(
        self,
        context: Any,
        connection_info: Any,
        instance: Any,
        mountpoint: str,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        domain = domain_of(self, instance)
        guest_disks.check_volume(instance, domain, connection_info, mountpoint)
        super().attach_volume(
            context, connection_info, instance, mountpoint, *args, **kwargs
        )

    def swap_volume(
        self,
        context: Any,
        old_connection_info: Any,
        new_connection_info: Any,
        instance: Any,
        mountpoint: str,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        domain = domain_of(self, instance)
        guest_disks.check_volume(
            instance, domain, new_connection_info, mountpoint
        )
        super().swap_volume(
            context,
            old_connection_info,
            new_connection_info,
            instance,
            mountpoint,
            *args,
            **kwargs,
        )

    # The guest's XML and metadata.

    def _get_guest_disk_config(
        self,
        instance: Any,
        name: str,
        disk_mapping: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        disk = super()._get_guest_disk_config(
            instance, name, disk_mapping, *args, **kwargs
        )
        holder = disk_mapping[name].get(_HOLDER)
        if holder is not None and disk.target_bus in serial.BUSES:
            disk.serial = holder.serial
        return disk

    def detach_volume(
        self,
        context: Any,
        connection_info: Any,
        instance: Any,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().detach_volume(
            context, connection_info, instance, *args, **kwargs
        )
        # A rebuild or a migration that detaches a volume still owns it.
        if not instance.task_state and flavor_tags.in_use(instance):
            _show_freed_tags(self, context, instance)

    def _build_device_metadata(self, context: Any, instance: Any) -> Any:
        metadata = super()._build_device_metadata(context, instance)
        if not flavor_tags.in_use(instance):
            return metadata
        guest = self._host.get_guest(instance)
        domain = domains.parse(guest.get_xml_desc())
        return device_metadata.with_tags(
            metadata,
            instance.uuid,
            flavor_tags.for_guest(instance, domain),
            guest.get_all_disks(),
            self._prepare_device_bus,
        )

    def _build_disk_metadata(self, dev: Any, tagged_bdms: Any) -> Any:
        name = device_metadata.local_disk_name(dev, tagged_bdms)
        if name is None:
            return super()._build_disk_metadata(dev, tagged_bdms)
        return device_metadata.local_disk_entry(
            name, dev, self._prepare_device_bus(dev), tagged_bdms
        )


def domain_of(driver: SerialHooks, instance: Any) -> domains.Domain | None:
    try:
        return domains.parse(driver._host.get_guest(instance).get_xml_desc())
    except exception.InstanceNotFound:
        return None


def prepare(driver: SerialHooks, instance: Any, block_device_info: Any) -> Any:
    info = block_device_info or guest_disks.load_block_device_info(instance)
    guest_disks.prepare(
        instance, info, domain_of(driver, instance), driver._host.get_version
    )
    return info


def mark(
    driver: SerialHooks, instance: Any, block_device_info: Any, mapping: Any
) -> dict[str, Any]:
    """Put the local serials in a disk mapping; return volumes by target."""
    holders = guest_disks.for_guest(
        instance, block_device_info, mapping, driver._host.get_version
    )
    volumes = {}
    for name, holder in holders.items():
        # Nova's mapping has each volume under its device name.
        if name.startswith('/dev/'):
            volumes[block_device.strip_dev(name)] = holder
        else:
            mapping[name][_HOLDER] = holder
    return volumes


def refresh_metadata(driver: SerialHooks, context: Any, instance: Any) -> None:
    """Do what Nova forgets. The compute manager saves the instance."""
    instance.device_metadata = driver._build_device_metadata(context, instance)


def _show_freed_tags(driver: SerialHooks, context: Any, instance: Any) -> None:
    """Give a local disk back the tag that a detached volume had taken."""
    try:
        # Nova then searches the metadata, which must not become None.
        if metadata := driver._build_device_metadata(context, instance):
            instance.device_metadata = metadata
            instance.save()
    except Exception:
        # The volume is gone. Nova would take an error for a failed detach.
        LOG.exception(
            'Could not update the device metadata after a detach.',
            instance=instance,
        )
