"""Links to volumes' devices, and opening them without being root."""

from collections.abc import Iterator
from collections.abc import Mapping
import contextlib
import os
import re
import stat

from nova_serials.host import privsep
from nova_serials.host import process
from nova_serials.identity import names
from nova_serials.identity import serial

_ATTEMPTS = 5


def set_links(
    directory: str, instance_uuid: str, devices: Mapping[str, str]
) -> None:
    """Make these an instance's only links."""
    if devices or os.path.lexists(os.path.join(directory, instance_uuid)):
        with _as_host_error():
            _set_links(directory, instance_uuid, dict(devices))


@contextlib.contextmanager
def borrowed(device: str) -> Iterator[None]:
    """Own a device for a while. Whoever has it open is not disturbed."""
    if os.geteuid() == 0:
        yield
        return
    with _as_host_error():
        owner = _set_owner(device, os.geteuid())
    try:
        yield
    finally:
        with _as_host_error():
            _set_owner(device, owner)


@contextlib.contextmanager
def opened(device: str, flags: int) -> Iterator[int]:
    """Open a device that nothing has mounted or assembled."""
    with _as_host_error():
        descriptor = _open(device, flags | os.O_EXCL)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _open(device: str, flags: int) -> int:
    # udev takes a new device back when it gets to its event.
    for _ in range(_ATTEMPTS - 1):
        with contextlib.suppress(PermissionError), borrowed(device):
            return os.open(device, flags)
    with borrowed(device):
        return os.open(device, flags)


@contextlib.contextmanager
def _as_host_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise process.HostError(
            f'Cannot use {error.filename or "the privsep helper"}: '
            f'{error.strerror or error}; run "nova-serials doctor"'
        ) from error


def _require_block_device(path: str) -> os.stat_result:
    status = os.stat(path)
    if not stat.S_ISBLK(status.st_mode):
        raise process.HostError(f'{path} is not a block device')
    return status


@privsep.CONTEXT.entrypoint  # type: ignore[untyped-decorator,unused-ignore]
def _set_owner(device: str, uid: int) -> int:
    before = _require_block_device(device).st_uid
    os.chown(device, uid, -1)
    return before


@privsep.CONTEXT.entrypoint  # type: ignore[untyped-decorator,unused-ignore]
def _set_links(
    directory: str, instance_uuid: str, devices: dict[str, str]
) -> None:
    if not re.fullmatch(serial.PATTERN, instance_uuid) or not all(
        map(names.takes_serial, devices)
    ):
        raise process.HostError('Only the disks of an instance get links')
    home = os.path.join(directory, instance_uuid)
    for each in (directory, home):
        os.makedirs(each, exist_ok=True)
        # QEMU's user must get through, whatever the umask is.
        os.chmod(each, 0o755)
    for name in os.listdir(home):
        if os.readlink(os.path.join(home, name)) != devices.get(name):
            os.unlink(os.path.join(home, name))
    for name, device in devices.items():
        _require_block_device(device)
        with contextlib.suppress(FileExistsError):
            os.symlink(device, os.path.join(home, name))
    if not devices:
        os.rmdir(home)
