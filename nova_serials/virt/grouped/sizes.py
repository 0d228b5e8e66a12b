"""What Nova's database says of the sizes of a server's grouped disks.

``servers/growth.py`` has the rules.
"""

import dataclasses
import functools
from typing import Any

from nova import context as nova_context
from nova import objects
from nova.compute import task_states
from nova.virt import driver as virt_driver
from oslo_log import log as logging

from nova_serials.flavors import flavor_specs
from nova_serials.identity import size_record
from nova_serials.identity.size_record import Sizes
from nova_serials.servers import disk_lists
from nova_serials.servers import growth
from nova_serials.servers import layouts
from nova_serials.virt import compat

LOG = logging.getLogger(__name__)

# A resize to another cell builds the server again, in one of these states.
RESIZING = (task_states.RESIZE_MIGRATED, task_states.RESIZE_FINISH)


def recorded(instance: Any) -> Sizes:
    return size_record.load(instance.system_metadata)


def of_list(disk_list: disk_lists.DiskList) -> Sizes:
    return {name: disk.size for name, disk in disk_list.items()}


def as_grown(
    instance: Any, disk_list: disk_lists.DiskList
) -> disk_lists.DiskList:
    """A disk list keeps the sizes with which its volumes were made."""
    sizes = layouts.at_least(of_list(disk_list), recorded(instance))
    return {
        name: dataclasses.replace(disk, size=sizes[name])
        for name, disk in disk_list.items()
    }


def floors_to_build(
    instance: Any, asked: flavor_specs.FlavorDisks, mappings: layouts.Mappings
) -> Sizes:
    if instance.task_state in RESIZING and instance.old_flavor:
        return floors_to_resize(instance, instance.old_flavor, asked, mappings)
    return recorded(instance)


def floors_to_resize(
    instance: Any,
    old_flavor: Any,
    asked: flavor_specs.FlavorDisks | None,
    mappings: layouts.Mappings,
) -> Sizes:
    first = functools.partial(_first_ephemeral_gb, instance, old_flavor)
    return growth.floors_after_resize(
        recorded(instance), asked, mappings, first
    )


def note(
    instance: Any,
    held: Sizes,
    asked: flavor_specs.FlavorDisks | None,
    mappings: layouts.Mappings,
) -> bool:
    """Change the record in memory, and tell whether it must be saved."""
    sizes = growth.to_record(held, recorded(instance), asked, mappings)
    return size_record.store(instance.system_metadata, sizes)


def update_mapping(
    instance: Any, info: Any, mappings: layouts.Mappings
) -> None:
    """Let the ephemeral's mapping follow, once no revert can come."""
    flavor_gb = instance.flavor.ephemeral_gb
    if growth.mapping_lags(recorded(instance), mappings, flavor_gb):
        (device,) = virt_driver.block_device_info_get_ephemerals(info)
        # The device's own save() leaves the size out.
        bdm = compat.bdm_of(device)
        bdm.volume_size = device['size'] = flavor_gb
        bdm.save()


def _first_ephemeral_gb(instance: Any, old_flavor: Any) -> int:
    """Ask the flavor that the server was booted with, if that still exists."""
    context = nova_context.get_admin_context()
    resizes = [
        migration
        for migration in objects.MigrationList.get_by_filters(
            context, {'instance_uuid': instance.uuid, 'status': 'confirmed'}
        )
        if migration.old_instance_type_id != migration.new_instance_type_id
    ]
    flavor = old_flavor
    if resizes:
        first = min(resizes, key=lambda m: (m.created_at, m.id))
        try:
            flavor = objects.Flavor.get_by_id(
                context, first.old_instance_type_id
            )
        except Exception as error:
            # It is deleted, or the cell has no way to the API's database.
            LOG.info(
                'Going by the present flavor, since the first one cannot be '
                'read: %s',
                error,
                instance=instance,
            )
    return int(flavor.ephemeral_gb)
