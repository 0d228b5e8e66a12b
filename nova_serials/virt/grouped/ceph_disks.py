"""A server's Ceph images, on their way onto a group or off it.

Every host sees the same image. So the copy that a resize leaves behind is not
set aside with the server's directory, and must be removed by name.
"""

from collections.abc import Callable
from collections.abc import Container
from collections.abc import Iterator
import contextlib
import dataclasses
from typing import Any

from nova.compute import task_states
import nova.conf
from nova.storage import rbd_utils
from nova.virt.libvirt import utils as libvirt_utils
from oslo_log import log as logging

from nova_serials.flavors import allocator
from nova_serials.flavors import room
from nova_serials.host import process
from nova_serials.identity import names
from nova_serials.servers import disk_files
from nova_serials.servers import disk_lists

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


@dataclasses.dataclass(frozen=True)
class Image:
    """It reads as zeros from its end up to ``size``."""

    name: str
    size: int

    @classmethod
    def of(cls, uuid: str, disk: str) -> 'Image':
        with process.as_host_error(), _as_os_error():
            size = rbd_utils.RBDDriver().size(_name(uuid, disk))
        return cls(_name(uuid, disk), size + -size % allocator.MIB)

    @contextlib.contextmanager
    def opened(self) -> Iterator[disk_files.Read]:
        """A new handle has no cache, so this reads what the cluster has."""

        def read(buffer: memoryview, offset: int) -> None:
            count = max(min(end - offset, len(buffer)), 0)
            with _as_os_error():
                data = image.read(offset, count) if count else b''
            buffer[:] = data + bytes(len(buffer) - count)

        with (
            _as_os_error(),
            rbd_utils.RBDVolumeProxy(
                rbd_utils.RBDDriver(), self.name, read_only=True
            ) as image,
        ):
            end = image.size()
            yield read


@dataclasses.dataclass(frozen=True)
class _NewImage(Image):
    handle: Any

    def write(self, data: memoryview, offset: int) -> None:
        with _as_os_error():
            self.handle.write(bytes(data), offset)

    @contextlib.contextmanager
    def opened(self) -> Iterator[disk_files.Read]:
        with _as_os_error():
            self.handle.flush()
        with super().opened() as read:
            yield read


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
    ) -> Iterator[dict[str, disk_files.Target]]:
        driver = rbd_utils.RBDDriver()
        with _logged():
            _remove_stale(incoming.instance)
        with contextlib.ExitStack() as stack:
            new: dict[str, disk_files.Target] = {}
            with (
                process.as_host_error(),
                _as_os_error(),
                rbd_utils.RADOSClient(driver) as client,
            ):
                for disk, size in incoming.sizes.items():
                    name = self._waiting(incoming, disk)
                    rbd_utils.RbdProxy().create(client.ioctx, name, size)
                    handle = rbd_utils.RBDVolumeProxy(driver, name)
                    new[disk] = _NewImage(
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
        # These disks were on groups, so an earlier move has left any images.
        _make_stale(incoming.instance, incoming.sizes.__contains__)
        with rbd_utils.RADOSClient(rbd_utils.RBDDriver()) as client:
            for disk in incoming.sizes:
                rbd_utils.RbdProxy().rename(
                    client.ioctx,
                    self._waiting(incoming, disk),
                    _name(incoming.instance, disk),
                )


def confirmed(instance: Any) -> None:
    """Remove the images of the disks that the new flavor has on groups."""
    asked = room.disks_of(instance.flavor)

    def has_left(disk: str) -> bool:
        return bool(
            asked
            and names.takes_serial(disk)
            and disk != names.RESCUE
            and disk_lists.role_of(disk) in asked.groups
        )

    with _logged():
        _make_stale(instance.uuid, has_left)
        # A delete waits only a minute for this, and removes them itself.
        if instance.task_state != task_states.DELETING:
            _remove_stale(instance.uuid)


@process.as_host_error()
@_as_os_error()
def reverted(uuid: str, back_on_groups: Container[str]) -> None:
    _make_stale(uuid, back_on_groups.__contains__)
    with _logged():
        _remove_stale(uuid)
    # Nova rolls a root back to this snapshot. It has made none if the root was
    # to go onto a group, or if a restart has cut the copy short.
    driver, root = rbd_utils.RBDDriver(), _name(uuid, names.ROOT)
    if driver.exists(root):
        with contextlib.suppress(rbd_utils.rbd.ImageExists):
            driver.create_snap(root, libvirt_utils.RESIZE_SNAPSHOT_NAME)


def _disks(uuid: str) -> list[str]:
    prefix = _name(uuid, '')
    with rbd_utils.RADOSClient(rbd_utils.RBDDriver()) as client:
        images = rbd_utils.RbdProxy().list(client.ioctx)
    return [i.removeprefix(prefix) for i in images if i.startswith(prefix)]


def _make_stale(uuid: str, chosen: Callable[[str], bool]) -> None:
    """Free some names. Unlike a removal, this works despite snapshots."""
    stale = f'{_STALE}{disk_lists.new_generation()}-'
    with rbd_utils.RADOSClient(rbd_utils.RBDDriver()) as client:
        for disk in filter(chosen, _disks(uuid)):
            rbd_utils.RbdProxy().rename(
                client.ioctx, _name(uuid, disk), _name(uuid, stale + disk)
            )


def _remove_stale(uuid: str) -> None:
    """Also remove what a move that broke off has left."""
    prefixes = (_name(uuid, _STALE), _name(uuid, _INCOMING))
    rbd_utils.RBDDriver().cleanup_volumes(lambda i: i.startswith(prefixes))
    # Nova gives up in silence.
    for disk in _disks(uuid):
        if disk.startswith((_STALE, _INCOMING)):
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
