"""Opening a volume's device without being root."""

from collections.abc import Callable
from collections.abc import Iterator
import contextlib
import os
from typing import TypeVar

from nova_serials.host import process
from nova_serials.host import retry
from nova_serials.host import sysfs
from nova_serials.host import threads
from nova_serials.host.devices import blockio
from nova_serials.host.qemu.access import Access
from nova_serials.volumes import api
from nova_serials.volumes import gate
from nova_serials.volumes import layers

_T = TypeVar('_T')
# QEMU gives a guest such sectors, whatever the drive has.
_GUEST_SECTOR = 512
# The loop devices that this process keeps open, by volume.
_views: dict[str, tuple[str, int]] = {}


def as_owner(
    volumes: api.Volumes, name: str, run: Callable[[Access], _T]
) -> _T:
    """Own a device for one call. Whoever has it open is not disturbed."""

    def attempt() -> _T:
        with contextlib.ExitStack() as stack:
            (access,) = stack.enter_context(volumes.held_open([name]))
            if uid := os.geteuid():
                before = _set_owner(volumes, name, uid)
                stack.callback(_set_owner, volumes, name, before)
            return run(access)

    # udev takes a device back when it is new, or has just been written.
    return retry.call(
        attempt, when=lambda error: 'Permission denied' in str(error)
    )


@contextlib.contextmanager
def opened(
    volumes: api.Volumes, name: str, flags: int
) -> Iterator[tuple[Access, int]]:
    """Open a volume that nothing has mounted or assembled."""
    with process.as_host_error():
        access, descriptor = as_owner(
            volumes, name, lambda a: (a, os.open(a.place, flags | os.O_EXCL))
        )
    try:
        yield access, descriptor
    finally:
        os.close(descriptor)


@gate.privileged
def _set_owner(volumes: api.Volumes, name: str, uid: int) -> int:
    device = _views[name][0] if name in _views else volumes.device_of(name)
    before = os.stat(device).st_uid
    os.chown(device, uid, -1)
    return before


@gate.privileged
def wipe_unformatted(volumes: api.Volumes, name: str) -> None:
    """Take the header of a half made file system off a recreated volume."""
    with volumes.held_open([name]) as (access,):
        if access.unformatted:
            with blockio.opened(access.place, os.O_RDWR) as descriptor:
                blockio.write_zeros(descriptor, 0, layers.HEAD)


@contextlib.contextmanager
def as_guest_sees_it(volumes: api.Volumes, name: str) -> Iterator[str]:
    """Yield a volume's device with a guest's sector size, for mkfs.

    NTFS and FAT record the size, and Windows refuses them under another.
    Meanwhile, this is the device that ``as_owner`` lends.
    """
    with volumes.held_open([name]):
        device = _open_view(volumes, name)
        try:
            yield device
        finally:
            _close_view(volumes, name)


@gate.privileged
def _open_view(volumes: api.Volumes, name: str) -> str:
    device = volumes.device_of(name)
    if sysfs.sector_size(sysfs.kernel_name(device)) == _GUEST_SECTOR:
        return device
    _views[name] = blockio.looped(device, _GUEST_SECTOR)
    return _views[name][0]


@gate.privileged
def _close_view(volumes: api.Volumes, name: str) -> None:
    if name in _views:
        _, descriptor = _views.pop(name)
        try:
            threads.offload(os.fsync, descriptor)
        finally:
            os.close(descriptor)
