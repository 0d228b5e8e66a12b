"""``server rebuild --preserve-ephemeral``.

Nova's own rebuild refuses that, so it is run as if nobody had asked. Its
destroy and its build pass by the volumes that ``servers/preserved.py`` notes.
"""

from collections.abc import Iterator
from collections.abc import Mapping
import contextlib
from typing import Any

from nova import exception
from nova import utils

from nova_serials.moves.drives.server_lock import Need
from nova_serials.servers import disk_lists
from nova_serials.servers import preserved
from nova_serials.virt import compat
from nova_serials.virt import errors
from nova_serials.virt.grouped import disks as group_disks
from nova_serials.virt.serials import guest_disks

# What the API copies from the image's properties, and its value without one.
_FROM_THE_IMAGE = {
    'os_type': None,
    'architecture': None,
    'vm_mode': None,
    'kernel_id': '',
    'ramdisk_id': '',
}


@contextlib.contextmanager
def rebuilding(
    driver: Any,
    context: Any,
    instance: Any,
    image_meta: Any,
    request: Mapping[str, Any],
) -> Iterator[None]:
    """Surround the checks of a rebuild, which end in NotImplementedError."""
    if not request.get('preserve_ephemeral'):
        yield
        return
    try:
        with contextlib.suppress(NotImplementedError):
            yield
    except errors.Refused as error:
        _put_image_back(instance)
        reason = f'The rebuild preserving ephemeral disks is refused. {error}'
        raise exception.InstanceFaultRollback(
            errors.Refused(reason=reason)
        ) from error
    plain = {**request, 'preserve_ephemeral': False}
    compat.rebuild_by_default(driver, context, instance, image_meta, **plain)


@errors.as_fault()
def find(driver: Any, instance: Any) -> disk_lists.DiskList:
    """Return the ephemeral disks, if the new guest could open them all."""
    disks: group_disks.GroupedDisks = driver._grouped
    directory = group_disks.directory_of(instance)
    info = guest_disks.load_block_device_info(instance)
    kept = preserved.choose(
        disk_lists.load(directory)
        or preserved.load(directory)
        or disks.disk_list(instance),
        group_disks.mappings_of(driver, info),
        instance.flavor.ephemeral_gb,
    )
    if kept:
        # Only the old domain can tell how a move that broke off has ended.
        with disks.locks.cancelling(instance, Need.ENDED):
            with disks.naming_the_missing(kept):
                found = disks.volumes.activate([d.name for d in kept.values()])
            # The note of a restore that broke off goes with the directory.
            for name, access in zip(kept, found, strict=True):
                if access.unformatted:
                    driver._restores.fill_recreated(instance, name, kept[name])
            disks.keys.give(disk_lists.volumes(kept))
    return kept


def _put_image_back(instance: Any) -> None:
    """The API has saved the new image, which a hard reboot would go by."""
    image, before = compat.before_rebuild()
    if not before:
        return
    prefix = utils.SM_IMAGE_PROP_PREFIX
    instance.system_metadata = {
        key: value
        for key, value in instance.system_metadata.items()
        if not key.startswith(prefix)
    } | {key: before[key] for key in before if key.startswith(prefix)}
    # A server on a volume names none.
    instance.image_ref = instance.image_ref and image
    for field, default in _FROM_THE_IMAGE.items():
        setattr(instance, field, before.get(prefix + field, default))
    instance.save()
