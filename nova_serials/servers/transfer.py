"""Copying disks into new volumes, and proving that the copies are right."""

from collections.abc import Callable
from collections.abc import Iterator
from concurrent.futures import Future
from concurrent.futures import ThreadPoolExecutor
import contextlib
import dataclasses
import fcntl
import hashlib
import mmap
import os
from typing import Any
from typing import Protocol

from nova_serials import exceptions
from nova_serials.host.threads import offload
from nova_serials.servers import admission
from nova_serials.servers import device_access
from nova_serials.servers import disk_lists
from nova_serials.volumes import api
from nova_serials.volumes import snapshot

CHUNK = 4 << 20
_ZEROS = bytes(CHUNK)


class CopyFailed(exceptions.Error):
    """A disk did not arrive whole."""


class Destination(Protocol):
    """Blank volumes that are erased again unless they are kept."""

    def write(self, disk: str, offset: int, data: memoryview) -> None: ...

    def verify(self, disk: str, size: int, digest: str) -> None:
        """Compare the first ``size`` bytes on the drives with a digest."""

    def keep(self) -> None: ...


@dataclasses.dataclass
class Stream:
    """The copier of a cold move. It leaves out the chunks that are zeros."""

    volumes: api.Volumes
    sources: dict[str, snapshot.Volume]
    destination: Destination
    _digests: dict[str, str] = dataclasses.field(default_factory=dict)

    def copy(self, check: Callable[[], None]) -> None:
        for disk, source in self.sources.items():
            with device_access.opened(
                self.volumes, source.name, os.O_RDONLY
            ) as descriptor:
                self._digests[disk] = _read(
                    disk,
                    descriptor,
                    source.size,
                    check,
                    self.destination.write,
                )

    def verify(self, check: Callable[[], None]) -> None:
        for disk, source in self.sources.items():
            self.destination.verify(disk, source.size, self._digests[disk])
            check()
        self.destination.keep()


def _read(
    disk: str,
    descriptor: int,
    size: int,
    check: Callable[[], object] = bool,
    send: Callable[[str, int, memoryview], None] | None = None,
) -> str:
    """Return the digest of a disk, as its drives and not a cache have it."""
    digest = hashlib.sha256(f'{size}'.encode())
    # One is filled while the other is summed up and sent.
    buffers = [_buffer(), _buffer()]

    def chunk(offset: int) -> memoryview:
        return buffers[offset // CHUNK % 2][: size - offset]

    def fill(offset: int) -> bool:
        _whole(os.preadv, descriptor, chunk(offset), offset)
        return not _ZEROS.startswith(chunk(offset))

    with _io(f'read {disk}'), ThreadPoolExecutor(2) as pool:
        offload(os.fsync, descriptor)
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
        filling = pool.submit(offload, fill, 0)
        for offset in range(0, size, CHUNK):
            has_data, data = filling.result(), chunk(offset)
            check()
            if offset + CHUNK < size:
                filling = pool.submit(offload, fill, offset + CHUNK)
            if has_data:
                digest.update(offset.to_bytes(8, 'big'))
                summing = pool.submit(offload, digest.update, data)
                if send:
                    send(disk, offset, data)
                summing.result()
    return digest.hexdigest()


class Intake:
    """A destination on this host. Enter it to reserve the volumes.

    Once they are kept, only a failure of the block erases them.
    """

    def __init__(
        self, volumes: api.Volumes, disk_list: disk_lists.DiskList
    ) -> None:
        self._volumes = volumes
        self._disk_list = disk_list
        self._descriptors: dict[str, int] = {}
        self._buffer = _buffer()
        self._writer = ThreadPoolExecutor(1)
        self._writes: list[Future[object]] = []
        self._unverified: set[str] = set()
        self._kept = False

    def __enter__(self) -> 'Intake':
        admission.create(self._volumes, self._disk_list)
        with contextlib.ExitStack() as stack:
            stack.push(self._retire_unless_kept)
            # Open devices also tell "volume orphans" that a move is under way.
            for name, disk in self._disk_list.items():
                self._descriptors[name] = stack.enter_context(
                    device_access.opened(self._volumes, disk.name, os.O_RDWR)
                )
            # The last write must end before its device is closed or erased.
            stack.enter_context(self._writer)
            self._open = stack.pop_all()
        return self

    def __exit__(self, *failure: Any) -> None:
        self._open.__exit__(*failure)

    def _retire_unless_kept(self, failure: object, *_: object) -> None:
        if failure or not self._kept:
            # It has logged its own error, which must not hide the first.
            with contextlib.suppress(exceptions.Error):
                self._volumes.retire(disk_lists.volumes(self._disk_list))

    def write(self, disk: str, offset: int, data: memoryview) -> None:
        """Start a write. If it fails, the next write or verify says so."""
        descriptor = self._ready(disk, offset, len(data))
        self._unverified.add(disk)
        chunk = self._buffer[: len(data)]
        chunk[:] = data

        def write() -> None:
            # The page cache would put the drive's work off until the end.
            flags = 0 if (offset | len(chunk)) % mmap.PAGESIZE else os.O_DIRECT
            with _io(f'write {disk}'):
                fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
                _whole(os.pwritev, descriptor, chunk, offset)

        self._writes.append(self._writer.submit(offload, write))

    def verify(self, disk: str, size: int, digest: str) -> None:
        descriptor = self._ready(disk, 0, size)
        if _read(disk, descriptor, size) != digest:
            raise CopyFailed(
                f'The copy of {disk} differs from the original; check the '
                "destination's drives and the network"
            )
        self._unverified.discard(disk)

    def keep(self) -> None:
        for disk in sorted(self._unverified):
            raise CopyFailed(f'The copy of {disk} was not verified')
        self._kept = True

    def _ready(self, disk: str, offset: int, size: int) -> int:
        """Return the descriptor for a range, once the last write is done."""
        if self._writes:
            self._writes.pop().result()
        if self._kept or disk not in self._disk_list:
            raise CopyFailed(f'No volume is waiting for {disk!r}')
        if not 0 <= offset <= offset + size <= self._disk_list[disk].size:
            raise CopyFailed(f'The data is larger than the volume of {disk}')
        return self._descriptors[disk]


def _buffer() -> memoryview:
    # Direct I/O needs whole pages.
    return memoryview(mmap.mmap(-1, CHUNK))


def _whole(
    call: Callable[[int, list[memoryview], int], int],
    descriptor: int,
    data: memoryview,
    offset: int,
) -> None:
    if (count := call(descriptor, [data], offset)) != len(data):
        raise OSError(f'it ends or fails at byte {offset + count}')


@contextlib.contextmanager
def _io(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CopyFailed(
            f'Cannot {action}: {error.strerror or error}; check the drive'
        ) from error
