"""The driver's overrides for serials. Each one only delegates.

Arguments that an override does not read pass through untouched, because they
differ between releases. ``compat.check_hooks`` checks the rest.
"""

import os
from typing import Any

from nova import block_device
from nova import exception
from nova.compute import task_states
from nova.virt.libvirt import driver as libvirt_driver
from nova.virt.libvirt import utils as libvirt_utils
from oslo_log import log as logging

from nova_serials.identity import domain as domains
from nova_serials.identity import domain_xml
from nova_serials.identity import record as records
from nova_serials.identity import serial
from nova_serials.identity import usb
from nova_serials.virt import errors
from nova_serials.virt.serials import device_metadata
from nova_serials.virt.serials import flavor_tags
from nova_serials.virt.serials import guest_disks
from nova_serials.virt.serials import usb_disks

LOG = logging.getLogger(__name__)

# Nova powers the guest off for these before the driver hears of them, and
# then replaces or removes the domain.
_TASKS_THAT_LOSE_THE_DOMAIN = (
    task_states.RESCUING,
    task_states.RESIZE_MIGRATING,
    task_states.SHELVING,
    task_states.SHELVING_IMAGE_PENDING_UPLOAD,
    task_states.SHELVING_OFFLOADING,
)

# The key, in a disk's entry of Nova's disk mapping, of what has its serial.
_HOLDER = 'serial_holder'


class SerialHooks(libvirt_driver.LibvirtDriver):
    """Nova's libvirt driver, with a serial on every local disk."""

    # Operations that lay out the guest's disks again.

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
        info = _prepare(self, instance, block_device_info)
        super().spawn(
            context,
            instance,
            image_meta,
            injected_files,
            admin_password,
            allocations,
            network_info,
            info,
            *args,
            **kwargs,
        )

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
        info = _prepare(self, instance, block_device_info)
        super()._hard_reboot(
            context, instance, network_info, share_info, info, *args, **kwargs
        )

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
        info = _prepare(self, instance, block_device_info)
        super().rescue(
            context,
            instance,
            network_info,
            image_meta,
            rescue_password,
            info,
            *args,
            **kwargs,
        )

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
        info = _prepare(self, instance, block_device_info)
        flavor_tags.store(instance, migration.uuid)
        super().finish_migration(
            context,
            migration,
            instance,
            disk_info,
            network_info,
            image_meta,
            resize_instance,
            allocations,
            info,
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
        guest_disks.revert(instance, _domain(self, instance))
        flavor_tags.revert(instance, migration.uuid)
        info = _prepare(self, instance, block_device_info)
        super().finish_revert_migration(
            context, instance, network_info, migration, info, *args, **kwargs
        )
        _refresh_metadata(self, context, instance)

    def _get_existing_domain_xml(
        self,
        instance: Any,
        network_info: Any,
        block_device_info: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if _domain(self, instance) is None:
            # Nova makes the XML up, and for a rescue passes no devices.
            block_device_info = _prepare(self, instance, block_device_info)
        return super()._get_existing_domain_xml(
            instance, network_info, block_device_info, *args, **kwargs
        )

    # Operations that start the guest from XML that exists.

    def resume(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        domain = _domain(self, instance)
        guest_disks.restore(instance, domain)
        with errors.as_rollback():
            usb_disks.check_saved_memory(domain, self._host.get_version)
        super().resume(context, instance, *args, **kwargs)
        if domain is None:
            _refresh_metadata(self, context, instance)

    def unrescue(self, context: Any, instance: Any) -> None:
        guest_disks.update_saved_xml(
            instance,
            os.path.join(
                libvirt_utils.get_instance_path(instance), 'unrescue.xml'
            ),
            _domain(self, instance),
            self._host.get_version,
        )
        super().unrescue(context, instance)
        _refresh_metadata(self, context, instance)

    def resume_state_on_host_boot(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        super().resume_state_on_host_boot(context, instance, *args, **kwargs)
        # Nova rebuilds the metadata here, and does not save it.
        if 'device_metadata' in instance.obj_what_changed():
            instance.save()

    # Checks that must come before the guest is touched.

    def rebuild(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        with guest_disks.rebuilding(
            instance,
            _domain(self, instance),
            evacuate=kwargs.get('evacuate', False),
            preserve_ephemeral=kwargs.get('preserve_ephemeral', False),
        ):
            super().rebuild(context, instance, *args, **kwargs)

    def migrate_disk_and_power_off(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> Any:
        with errors.as_rollback():
            guest_disks.secure(instance, _domain(self, instance))
        # This is the last moment at which the instance has its old flavor.
        flavor_tags.store(instance)
        return super().migrate_disk_and_power_off(
            context, instance, *args, **kwargs
        )

    def suspend(self, context: Any, instance: Any) -> None:
        # Nova also suspends a guest for a snapshot that is not live.
        with errors.as_rollback():
            usb_disks.check_saved_memory(
                _domain(self, instance), self._host.get_version
            )
        super().suspend(context, instance)

    def check_can_live_migrate_destination(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if usb.refuses_whole_serials(self._host.get_version()):
            info = guest_disks.load_block_device_info(instance)
            usb_disks.check_live_arrival(instance, info)
        return super().check_can_live_migrate_destination(
            context, instance, *args, **kwargs
        )

    def power_off(self, instance: Any, *args: Any, **kwargs: Any) -> None:
        if instance.task_state in _TASKS_THAT_LOSE_THE_DOMAIN:
            guest_disks.secure(instance, _domain(self, instance))
        super().power_off(instance, *args, **kwargs)

    def attach_volume(
        self,
        context: Any,
        connection_info: Any,
        instance: Any,
        mountpoint: str,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        domain = _domain(self, instance)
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
        domain = _domain(self, instance)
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
        mapping = disk_info['mapping']
        holders = guest_disks.for_guest(
            instance, block_device_info, mapping, self._host.get_version
        )
        volumes = {}
        for name, holder in holders.items():
            # Nova's mapping has each volume under its device name.
            if name.startswith('/dev/'):
                volumes[block_device.strip_dev(name)] = holder
            else:
                mapping[name][_HOLDER] = holder
        configs = super()._get_guest_storage_config(
            context,
            instance,
            image_meta,
            disk_info,
            rescue,
            block_device_info,
            *args,
            **kwargs,
        )
        for disk in configs if volumes else ():
            if getattr(disk, 'target_dev', None) in volumes:
                disk.serial = volumes[disk.target_dev].serial
        return configs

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

    def _create_guest(
        self, context: Any, xml: str, instance: Any, *args: Any, **kwargs: Any
    ) -> Any:
        # Here and not where the XML is made, so that saved XML gets it too.
        xml = domain_xml.with_copy(
            xml,
            records.stored_values(instance.system_metadata),
            records.short_on_usb(instance.system_metadata),
        )
        return super()._create_guest(context, xml, instance, *args, **kwargs)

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


def _domain(driver: SerialHooks, instance: Any) -> domains.Domain | None:
    try:
        return domains.parse(driver._host.get_guest(instance).get_xml_desc())
    except exception.InstanceNotFound:
        return None


def _prepare(
    driver: SerialHooks, instance: Any, block_device_info: Any
) -> Any:
    info = block_device_info or guest_disks.load_block_device_info(instance)
    guest_disks.prepare(
        instance, info, _domain(driver, instance), driver._host.get_version
    )
    return info


def _refresh_metadata(
    driver: SerialHooks, context: Any, instance: Any
) -> None:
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
