"""Copying disks into new volumes, and proving that the copies are right."""

from collections.abc import Callable
from collections.abc import Iterator
import contextlib
import fcntl
import hashlib
import mmap
import os
from typing import Any
from typing import Protocol

from nova_serials import exceptions
from nova_serials.servers import device_access
from nova_serials.servers import disk_lists
from nova_serials.servers import store as stores

CHUNK = 4 << 20
DELETED = 'The server was deleted during the copy'
_ZEROS = bytes(CHUNK)

#: Calls a function that blocks, where that stops nothing else.
Offload = Callable[..., Any]


class CopyFailed(exceptions.Error):
    """A disk did not arrive whole."""


class Destination(Protocol):
    """Blank volumes that are erased again unless they are kept."""

    def write(self, disk: str, offset: int, data: bytes) -> None: ...

    def verify(self, disk: str, size: int, digest: str) -> None:
        """Compare the first ``size`` bytes on the drives with a digest."""

    def keep(self) -> None: ...


def directly(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


class _Reader:
    """Reads the chunks of a device that are not zeros, and sums them up."""

    def __init__(self, disk: str, descriptor: int, size: int) -> None:
        self._disk = disk
        self._descriptor = descriptor
        self._size = size
        # Direct reads need whole pages.
        self._buffer = memoryview(mmap.mmap(-1, CHUNK))
        self.digest = hashlib.sha256(f'{size}'.encode())

    def chunks(self, offload: Offload) -> Iterator[tuple[int, bytes]]:
        """Yield every offset, with no data where there are only zeros."""
        with _io(f'read {self._disk}'):
            # The drives are to be read, not the page cache.
            offload(os.fsync, self._descriptor)
            flags = fcntl.fcntl(self._descriptor, fcntl.F_GETFL)
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
            for offset in range(0, self._size, CHUNK):
                yield offset, offload(self._read, offset)
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, flags)

    def _read(self, offset: int) -> bytes:
        data = self._buffer[: self._size - offset]
        count = os.preadv(self._descriptor, [data], offset)
        if count != len(data):
            raise OSError(f'it ends or fails at byte {offset + count}')
        if _ZEROS.startswith(data):
            return b''
        self.digest.update(offset.to_bytes(8, 'big'))
        self.digest.update(data)
        return bytes(data)


def copy(
    disk: str,
    device: str,
    size: int,
    destination: Destination,
    offload: Offload = directly,
    cancelled: Callable[[], bool] = bool,
) -> None:
    with device_access.opened(device, os.O_RDONLY) as descriptor:
        reader = _Reader(disk, descriptor, size)
        for offset, data in reader.chunks(offload):
            if cancelled():
                raise CopyFailed(DELETED)
            if data:
                destination.write(disk, offset, data)
    destination.verify(disk, size, reader.digest.hexdigest())


class Intake:
    """A destination on this host. Enter it to reserve the volumes.

    Once they are kept, only a failure of the block erases them.
    """

    def __init__(
        self,
        store: stores.Store,
        disk_list: disk_lists.DiskList,
        offload: Offload = directly,
    ) -> None:
        self._store = store
        self._disk_list = disk_list
        self._offload = offload
        self._descriptors: dict[str, int] = {}
        self._open = contextlib.ExitStack()
        self._unverified: set[str] = set()
        self._kept = False

    def __enter__(self) -> 'Intake':
        # Open devices also tell "volume orphans" that a move is under way.
        with self._store.creating(self._disk_list), self._open as stack:
            for name, disk in self._disk_list.items():
                device, _ = self._store.activate(disk)
                self._descriptors[name] = stack.enter_context(
                    device_access.opened(device, os.O_RDWR)
                )
            self._open = stack.pop_all()
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._open.close()
        if failure or not self._kept:
            self._store.discard(self._disk_list)

    def write(self, disk: str, offset: int, data: bytes) -> None:
        descriptor = self._descriptor(disk, offset, len(data))
        self._unverified.add(disk)
        with _io(f'write {disk}'):
            written = self._offload(os.pwrite, descriptor, data, offset)
            if written != len(data):
                raise OSError(f'it fails at byte {offset + written}')

    def verify(self, disk: str, size: int, digest: str) -> None:
        reader = _Reader(disk, self._descriptor(disk, 0, size), size)
        for _ in reader.chunks(self._offload):
            pass
        if reader.digest.hexdigest() != digest:
            raise CopyFailed(
                f'The copy of {disk} differs from the original; check the '
                "destination's drives and the network"
            )
        self._unverified.discard(disk)

    def keep(self) -> None:
        for disk in sorted(self._unverified):
            raise CopyFailed(f'The copy of {disk} was not verified')
        self._kept = True

    def _descriptor(self, disk: str, offset: int, size: int) -> int:
        if self._kept or disk not in self._disk_list:
            raise CopyFailed(f'No volume is waiting for {disk!r}')
        if not 0 <= offset <= offset + size <= self._disk_list[disk].size:
            raise CopyFailed(f'The data is larger than the volume of {disk}')
        return self._descriptors[disk]


@contextlib.contextmanager
def _io(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CopyFailed(
            f'Cannot {action}: {error.strerror or error}; check the drive'
        ) from error
