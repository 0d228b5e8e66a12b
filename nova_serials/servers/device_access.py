"""Opening a volume's device without being root."""

from collections.abc import Iterator
import contextlib
import os

from nova_serials.host import process
from nova_serials.host import retry
from nova_serials.volumes import api
from nova_serials.volumes import gate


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
    device = volumes.device_of(name)
    before = os.stat(device).st_uid
    os.chown(device, uid, -1)
    return before
