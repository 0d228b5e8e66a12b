"""Nova's disk files, on their way onto a group or off it."""

from collections.abc import Callable
from collections.abc import Iterator
import contextlib
import functools
import os
from typing import Any

from nova import exception
from nova.compute import task_states
import nova.conf
from nova.virt import images
from nova.virt.libvirt import imagebackend
from oslo_concurrency import processutils

from nova_serials.flavors import allocator
from nova_serials.servers import layouts
from nova_serials.servers.access import disk_files
from nova_serials.servers.access import endpoints
from nova_serials.virt.grouped.images import cached_image
from nova_serials.virt.grouped.images import ceph_disks

CONF = nova.conf.CONF


def source(uuid: str, name: str, disk: Any) -> endpoints.Endpoint:
    """``disk`` is from the domain, which says how the guest saw the file."""
    if disk.source_protocol == 'rbd' and ceph_disks.is_default_storage():
        return ceph_disks.source(uuid, name)
    if disk.source_type != 'file' or disk.driver_format not in (
        'raw',
        'qcow2',
    ):
        raise layouts.CannotMove(
            f'A resize can move {name} onto a disk group only from Ceph or '
            'a file; make a snapshot, and boot a new server from it'
        )
    check = functools.partial(_checked, disk.source_path, disk.driver_format)
    _, size = check()
    size += -size % allocator.MIB
    return disk_files.flattened(lambda: check()[0], size)


@contextlib.contextmanager
def needing_no_image(
    image: Any, instance: Any, size: int | None
) -> Iterator[None]:
    """Let a resize continue with a whole root file whose image is gone.

    Nova asks Glance and then the source's cache, even for a file that has no
    backing file. That cache never had the image if the disk came off a group.
    """
    try:
        yield
    except processutils.ProcessExecutionError as error:
        if not (
            isinstance(error.__context__, exception.ImageNotFound)
            and instance.task_state == task_states.RESIZE_FINISH
            and isinstance(image, imagebackend.Qcow2 | imagebackend.Flat)
            and image.exists()
        ):
            raise
        info = images.qemu_img_info(image.path, image.driver_format)
        if info.backing_file:
            raise
        if size and size > info.virtual_size:
            image.resize_image(size)


def or_from_the_source(fetch: Callable[..., None]) -> Callable[..., None]:
    """Glance refuses recovery, which has no user's token.

    Nova copies an image that it cannot find from the source's cache.
    """

    def fetch_or_not_found(*args: Any, **kwargs: Any) -> None:
        try:
            fetch(*args, **kwargs)
        except Exception as error:
            image_id = kwargs.get('image_id')
            raise exception.ImageNotFound(image_id=image_id) from error

    return fetch_or_not_found


def _checked(path: str, image_format: str) -> tuple[dict[str, Any], int]:
    """Return QEMU's options for a file, and the size that a guest sees."""
    try:
        info = images.qemu_img_info(path, image_format)
        if 'data-file' in (info.format_specific or {}).get('data', {}):
            raise _refusal(path, 'refers to another file')
        backing = _backing(path, info) if info.backing_file else None
    except (exception.NovaException, OSError) as error:
        raise _refusal(path, f'cannot be copied: {error}') from error
    return disk_files.options(path, image_format, backing), info.virtual_size


def _backing(path: str, info: Any) -> dict[str, Any]:
    cache = os.path.join(
        CONF.instances_path, CONF.image_cache.subdirectory_name
    )
    base = os.path.join(os.path.dirname(path), info.backing_file)
    if os.path.realpath(os.path.dirname(base)) != os.path.realpath(cache):
        raise _refusal(path, "is backed by a file outside Nova's image cache")
    # Bytes that are read as raw name no file, whatever they look like.
    if info.backing_file_format == 'raw':
        return disk_files.options(base, 'raw')
    image_format, _ = cached_image.examine(base)
    if info.backing_file_format not in (None, image_format):
        raise _refusal(path, 'is wrong about the format of its backing file')
    return disk_files.options(base, image_format)


def _refusal(path: str, fault: str) -> layouts.CannotMove:
    return layouts.CannotMove(f'The file {os.path.basename(path)} {fault}')
