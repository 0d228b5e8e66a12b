"""Opening a volume's device without being root."""

from collections.abc import Iterator
import contextlib
import os

from nova_serials import exceptions
from nova_serials.groups import naming
from nova_serials.host import process
from nova_serials.host import retry
from nova_serials.host import sysfs
from nova_serials.host import threads
from nova_serials.host.devices import blockio
from nova_serials.host.qemu import qemu_images
from nova_serials.volumes import api
from nova_serials.volumes import gate

# QEMU gives a guest such sectors, whatever the drive has.
_GUEST_SECTOR = 512
_HEAD = 1 << 20
# The loop devices that this process keeps open, by volume.
_views: dict[str, tuple[str, int]] = {}


@contextlib.contextmanager
def borrowed(volumes: api.Volumes, name: str) -> Iterator[None]:
    """Own a device for a while. Whoever has it open is not disturbed."""
    with volumes.held_open([name]):
        if os.geteuid() == 0:
            yield
            return
        owner = _set_owner(volumes, name, os.geteuid())
        try:
            yield
        finally:
            _set_owner(volumes, name, owner)


@contextlib.contextmanager
def opened(volumes: api.Volumes, name: str, flags: int) -> Iterator[int]:
    """Open a volume that nothing has mounted or assembled."""

    def attempt() -> int:
        with borrowed(volumes, name):
            return os.open(volumes.device_of(name), flags | os.O_EXCL)

    with process.as_host_error():
        # udev takes a new device back when it gets to its event.
        descriptor = retry.call(attempt, PermissionError)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@gate.privileged
def _set_owner(volumes: api.Volumes, name: str, uid: int) -> int:
    device = _views[name][0] if name in _views else volumes.device_of(name)
    before = os.stat(device).st_uid
    os.chown(device, uid, -1)
    return before


@gate.privileged
def starts_blank(volumes: api.Volumes, name: str) -> bool:
    """Tell whether a recreated volume has zeros for a file system's header."""
    with volumes.held_open([name]):
        (volume,) = volumes.activate([name])
        device = str(volume.device)
        if volume.unformatted and naming.is_encrypted(name):
            # A record from a backup does not know that a guest has had it.
            with (
                contextlib.suppress(exceptions.Error),
                qemu_images.encrypted(
                    device, volumes.passphrase(name)
                ) as disk,
            ):
                return not qemu_images.holds_data(disk)
            # A kill has left it half made.
            volumes.give_new_key(name, volume.size, device)
            return True
        with blockio.opened(device) as descriptor:
            return blockio.read(descriptor, 0, _HEAD) == bytes(_HEAD)


@gate.privileged
def wipe_unformatted(volumes: api.Volumes, name: str) -> None:
    """Take the header of a half made file system off a recreated volume."""
    with volumes.held_open([name]):
        (volume,) = volumes.activate([name])
        if volume.unformatted:
            with blockio.opened(str(volume.device), os.O_RDWR) as descriptor:
                blockio.write_zeros(descriptor, 0, _HEAD)


@contextlib.contextmanager
def as_guest_sees_it(volumes: api.Volumes, name: str) -> Iterator[str]:
    """Yield a volume's device with a guest's sector size, for mkfs.

    NTFS and FAT record the size, and Windows refuses them under another.
    Meanwhile, this is the device that ``borrowed`` lends.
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
    size = f'--sector-size={_GUEST_SECTOR}'
    loop = process.run(['losetup', '--find', '--show', size, device]).strip()
    try:
        _views[name] = loop, os.open(loop, os.O_RDONLY)
    finally:
        # It goes at its last close, even if we are killed.
        process.run(['losetup', '--detach', loop])
    return loop


@gate.privileged
def _close_view(volumes: api.Volumes, name: str) -> None:
    if name in _views:
        _, descriptor = _views.pop(name)
        try:
            threads.offload(os.fsync, descriptor)
        finally:
            os.close(descriptor)
