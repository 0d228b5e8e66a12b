"""A server's Ceph images, on their way onto a group or off it.

Every host sees the same image. So the copy that a resize leaves behind is not
set aside with the server's directory, and must be removed by name.
"""

from collections.abc import Callable
from collections.abc import Container
from collections.abc import Iterator
import contextlib
from typing import Any

from nova import exception
from nova.compute import task_states
from nova.compute import utils as compute_utils
import nova.conf
from nova.storage import rbd_utils
from nova.virt.libvirt import imagebackend
from nova.virt.libvirt import utils as libvirt_utils
from oslo_log import log as logging

from nova_serials.flavors import allocator
from nova_serials.flavors import flavor_specs
from nova_serials.flavors import room
from nova_serials.groups import naming
from nova_serials.host import process
from nova_serials.identity import names
from nova_serials.servers.access import disk_files
from nova_serials.servers.access import endpoints
from nova_serials.virt.grouped import nova_records

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)

# After the server's uuid, in the names of images that are not its disks.
_INCOMING, _STALE = 'incoming-', 'stale-'


def is_default_storage() -> bool:
    return bool(CONF.libvirt.images_type == 'rbd')


def _name(uuid: str, disk: str) -> str:
    return f'{uuid}_{disk}'


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except (rbd_utils.rbd.Error, rbd_utils.rados.Error) as error:
        raise OSError(0, str(error), 'Ceph') from error


def source(uuid: str, disk: str) -> endpoints.Endpoint:
    name = _name(uuid, disk)
    with process.as_host_error(), _as_os_error():
        size = rbd_utils.RBDDriver().size(name)
    size += -size % allocator.MIB
    return endpoints.Endpoint(size, lambda: _reading(name))


def _target(name: str, size: int, handle: Any) -> endpoints.Endpoint:
    @_as_os_error()
    def opened() -> contextlib.AbstractContextManager[endpoints.Read]:
        handle.flush()
        return _reading(name)

    @_as_os_error()
    def write(data: memoryview, offset: int) -> None:
        handle.write(bytes(data), offset)

    return endpoints.Endpoint(size, opened, write)


@contextlib.contextmanager
def _reading(name: str) -> Iterator[endpoints.Read]:
    """A new handle has no cache, so this reads what the cluster has."""

    @_as_os_error()
    def read(buffer: memoryview, offset: int) -> None:
        buffer[:] = image.read(offset, len(buffer))

    with (
        _as_os_error(),
        rbd_utils.RBDVolumeProxy(
            rbd_utils.RBDDriver(), name, read_only=True
        ) as image,
    ):
        yield endpoints.padded(read, image.size())


class Pool:
    """The default storage, for disks that leave their groups.

    They wait under names that begin with the server's uuid, so that Nova
    deletes them with the server.
    """

    @staticmethod
    def _waiting(incoming: disk_files.Incoming, disk: str) -> str:
        return _name(
            incoming.instance, f'{_INCOMING}{incoming.generation}-{disk}'
        )

    @contextlib.contextmanager
    def made(
        self, incoming: disk_files.Incoming
    ) -> Iterator[dict[str, endpoints.Endpoint]]:
        driver = rbd_utils.RBDDriver()
        with _logged():
            _remove_stale(incoming.instance, _disks(incoming.instance))
        with contextlib.ExitStack() as stack:
            new: dict[str, endpoints.Endpoint] = {}
            with (
                process.as_host_error(),
                _as_os_error(),
                rbd_utils.RADOSClient(driver) as client,
            ):
                for disk, size in incoming.sizes.items():
                    name = self._waiting(incoming, disk)
                    rbd_utils.RbdProxy().create(client.ioctx, name, size)
                    handle = rbd_utils.RBDVolumeProxy(driver, name)
                    new[disk] = _target(
                        name, size, stack.enter_context(handle)
                    )
            yield new

    def discard(self, incoming: disk_files.Incoming) -> None:
        waiting = {self._waiting(incoming, disk) for disk in incoming.sizes}
        with _logged():
            rbd_utils.RBDDriver().cleanup_volumes(waiting.__contains__)

    @process.as_host_error()
    @_as_os_error()
    def take_up(self, incoming: disk_files.Incoming) -> None:
        uuid, disks = incoming.instance, _disks(incoming.instance)
        images = {_name(uuid, disk) for disk in disks}
        # An earlier try may have taken some up.
        left = [
            disk
            for disk in incoming.sizes
            if self._waiting(incoming, disk) in images or disk not in disks
        ]
        # These disks were on groups, so an earlier move has left any images.
        _make_stale(uuid, left.__contains__)
        with rbd_utils.RADOSClient(rbd_utils.RBDDriver()) as client:
            for disk in left:
                rbd_utils.RbdProxy().rename(
                    client.ioctx,
                    self._waiting(incoming, disk),
                    _name(incoming.instance, disk),
                )


class Disk(imagebackend.Rbd):
    """Nova's disk on Ceph, which is rolled back over this resize only.

    Nova gives every resize's snapshot the same name, and one that has failed
    can leave its own behind. A revert ends by removing that snapshot.
    """

    def __init__(
        self, instance: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(instance, *args, **kwargs)
        self._instance = instance

    def create_snap(self, name: str) -> None:
        self.remove_snap(name, ignore_errors=True)
        super().create_snap(name)

    def rollback_to_snap(self, name: str) -> None:
        if not _destination_had_the_root(self._instance):
            return
        try:
            super().rollback_to_snap(name)
        except exception.SnapshotNotFound:
            # Recovery repeats a revert, and undoes moves that never arrived.
            if not has_groups(self._instance):
                raise


def has_groups(instance: Any) -> bool:
    """Tell whether the server's move has groups beside Ceph."""
    return is_default_storage() and nova_records.names_groups(
        instance.old_flavor, instance.flavor, instance.new_flavor
    )


@process.as_host_error()
@_as_os_error()
def drop_resize_snapshot(uuid: str) -> None:
    """A move that is undone must find none but its own."""
    driver, root = rbd_utils.RBDDriver(), _name(uuid, names.ROOT)
    if driver.exists(root):
        driver.remove_snap(
            root, libvirt_utils.RESIZE_SNAPSHOT_NAME, ignore_errors=True
        )


def _destination_had_the_root(instance: Any) -> bool:
    """Only then has it made a snapshot, and written to the image."""
    # Nova also reverts after a restart, if the source had not finished.
    if instance.task_state != task_states.RESIZE_REVERTING:
        return False
    move = instance.migration_context
    if move and move.is_cross_cell_move():
        return False
    asked = room.disks_of(instance.new_flavor)
    return not (asked and flavor_specs.ROOT in asked.groups)


def copy_image(
    context: Any,
    instance: Any,
    image_id: str,
    fill: Callable[[str, str], None],
    check_size: Callable[[int], None],
) -> bool:
    """Copy an image that Glance keeps in Ceph. False asks for a download.

    The last two arguments are those of ``cached_image.copy``.
    """
    may_download = not CONF.workarounds.never_download_image_if_on_rbd
    # Only a download checks a signature.
    signed = CONF.glance.verify_glance_signatures or instance.trusted_certs
    if not is_default_storage() or (signed and may_download):
        return False
    clone = imagebackend.Rbd(instance, f'{_INCOMING}image')

    def remove() -> None:
        with _logged():
            if clone.exists():
                clone.driver.destroy_volume(clone.rbd_name)

    # A kill may have left one.
    remove()
    try:
        clone.clone(context, image_id)
    except exception.ImageUnacceptable:
        if may_download:
            return False
        raise
    try:
        check_size(clone.get_disk_size(clone.rbd_name))
        with compute_utils.disk_ops_semaphore:
            fill(clone.path, 'raw')
    finally:
        remove()
    return True


def confirmed(instance: Any) -> None:
    """Remove the images of the disks that the new flavor has on groups."""
    asked = room.disks_of(instance.flavor)

    def has_left(disk: str) -> bool:
        return bool(
            asked
            and names.takes_serial(disk)
            and disk != names.RESCUE
            and flavor_specs.role_of(disk) in asked.groups
        )

    with _logged():
        disks = _make_stale(instance.uuid, has_left)
        # A delete waits only a minute for this, and removes them itself.
        if instance.task_state != task_states.DELETING:
            _remove_stale(instance.uuid, disks)


@process.as_host_error()
@_as_os_error()
def reverted(uuid: str, back_on_groups: Container[str]) -> None:
    disks = _make_stale(uuid, back_on_groups.__contains__)
    with _logged():
        _remove_stale(uuid, disks)


def _disks(uuid: str) -> list[str]:
    prefix = _name(uuid, '')
    with rbd_utils.RADOSClient(rbd_utils.RBDDriver()) as client:
        images = rbd_utils.RbdProxy().list(client.ioctx)
    return [i.removeprefix(prefix) for i in images if i.startswith(prefix)]


def _make_stale(uuid: str, chosen: Callable[[str], bool]) -> list[str]:
    """Free some names, and return the server's images as they now are.

    Unlike a removal, this works despite snapshots.
    """
    stale = f'{_STALE}{naming.new_generation()}-'
    disks = _disks(uuid)
    with rbd_utils.RADOSClient(rbd_utils.RBDDriver()) as client:
        for disk in filter(chosen, disks):
            rbd_utils.RbdProxy().rename(
                client.ioctx, _name(uuid, disk), _name(uuid, stale + disk)
            )
    return [stale + disk if chosen(disk) else disk for disk in disks]


def _remove_stale(uuid: str, disks: list[str]) -> None:
    """Also remove what an interrupted move has left."""
    driver = rbd_utils.RBDDriver()
    for disk in (d for d in disks if d.startswith((_STALE, _INCOMING))):
        driver.destroy_volume(_name(uuid, disk))
        # Nova stops trying, and logs nothing.
        if driver.exists(_name(uuid, disk)):
            LOG.error(
                'The Ceph image %s is no longer used, and stays. Remove its '
                'snapshots, and then the image.',
                _name(uuid, disk),
            )


@contextlib.contextmanager
def _logged() -> Iterator[None]:
    try:
        with _as_os_error():
            yield
    except OSError as error:
        LOG.error('Ceph images stay until their server is deleted: %s', error)
