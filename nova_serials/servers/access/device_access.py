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

_T = TypeVar('_T')
# QEMU gives a guest such sectors, whatever the drive has.
_GUEST_SECTOR = 512
# The loop devices that this process keeps open, by volume.
_views: dict[str, str] = {}


def as_owner(
    volumes: api.Volumes, name: str, run: Callable[[Access], _T]
) -> _T:
    """Own a device for one call. Whoever has it open is not disturbed."""

    def attempt() -> _T:
        with contextlib.ExitStack() as stack:
            (access,) = stack.enter_context(volumes.held_open([name]))
            if (uid := os.geteuid()) and not access.shared:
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
    device = _views.get(name) or volumes.device_of(name)
    before = os.stat(device).st_uid
    os.chown(device, uid, -1)
    return before


@contextlib.contextmanager
def as_guest_sees_it(volumes: api.Volumes, name: str) -> Iterator[str]:
    """Yield a volume's device with a guest's sector size, for mkfs.

    NTFS and FAT record the size, and Windows refuses them under another.
    Meanwhile, this is the device that ``as_owner`` lends.
    """
    ticket, device = _open_view(volumes, name)
    try:
        yield device
    finally:
        volumes.let_go(ticket)


@gate.privileged
def _open_view(volumes: api.Volumes, name: str) -> tuple[int, str]:
    with contextlib.ExitStack() as stack:
        device = stack.enter_context(volumes.held_open([name]))[0].place
        if sysfs.sector_size(sysfs.kernel_name(device)) != _GUEST_SECTOR:
            device, descriptor = blockio.looped(device, _GUEST_SECTOR)
            stack.callback(os.close, descriptor)
            stack.callback(threads.offload, os.fsync, descriptor)
            _views[name] = device
            stack.callback(_views.pop, name)
        return volumes.hold(stack.pop_all()), device
