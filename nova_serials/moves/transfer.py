"""Copying disks into new volumes, and proving that the copies are right."""

import collections
from collections.abc import Callable
from collections.abc import Iterator
from collections.abc import Mapping
from concurrent.futures import Future
from concurrent.futures import ThreadPoolExecutor
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import mmap
import os
import threading
from typing import Any
from typing import Protocol
import zlib

from nova_serials import exceptions
from nova_serials.groups import model
from nova_serials.groups import spec as specs
from nova_serials.host.threads import offload
from nova_serials.servers import admission
from nova_serials.servers import disk_lists
from nova_serials.servers.access import contents
from nova_serials.servers.access import disk_files
from nova_serials.servers.access import endpoints
from nova_serials.volumes import api

CHUNK = 4 << 20
_ZEROS = bytes(CHUNK)
_AHEAD = 2


class CopyFailed(exceptions.Error):
    """A disk did not arrive whole."""


#: Gives what stands for a chunk in its disk's SHA-256 sum.
Summary = Callable[[memoryview], memoryview | bytes]


def every_byte(chunk: memoryview) -> memoryview:
    """This is the sum that hosts tell each other."""
    return chunk


def crc(chunk: memoryview) -> bytes:
    """This finds a drive's errors too, and keeps up with a fast drive."""
    return zlib.crc32(chunk).to_bytes(4, 'big')


class Destination(Protocol):
    """Blank volumes that are erased again unless they are kept."""

    def write(self, disk: str, offset: int, data: memoryview) -> None: ...

    def zero(self, disk: str, offset: int, size: int) -> None:
        """Write at most a chunk of zeros over earlier writes."""

    def verify(self, disk: str, size: int, digest: str) -> None:
        """Compare the first ``size`` bytes on the drives with a digest."""

    def flush(self, disk: str) -> None:
        """Store each write, for a caller that proves its copy otherwise."""

    def keep(self) -> None: ...

    def interrupt(self) -> None:
        """Give up on a call that hangs in another thread."""


@dataclasses.dataclass
class Stream:
    """The copier of idle disks. It leaves out the chunks that are zeros."""

    sources: Mapping[str, endpoints.Endpoint]
    destination: Destination
    summary: Summary = every_byte
    _digests: dict[str, str] = dataclasses.field(default_factory=dict)

    def copy(self, check: Callable[[], None]) -> None:
        for disk in self.sources:
            self.send(disk, check, self.destination.write)

    def send(
        self,
        disk: str,
        check: Callable[[], None],
        write: Callable[[str, int, memoryview], None],
    ) -> None:
        source = self.sources[disk]
        self._digests[disk] = _read(disk, source, self.summary, check, write)

    def verify(self, check: Callable[[], None]) -> None:
        for disk, source in self.sources.items():
            self.destination.verify(disk, source.size, self._digests[disk])
            check()
        self.destination.keep()


def _read(
    disk: str,
    source: endpoints.Endpoint,
    summary: Summary,
    check: Callable[[], None],
    send: Callable[[str, int, memoryview], None] | None = None,
) -> str:
    """Return a disk's digest. ``check`` is called once for each chunk."""
    size = source.size
    digest = hashlib.sha256(f'{size}'.encode())
    # While one is summed up and sent, the drive always has a request waiting.
    buffers = [_buffer() for _ in range(_AHEAD + 1)]

    def fill(offset: int) -> memoryview | None:
        chunk = buffers[offset // CHUNK % len(buffers)][: size - offset]
        if source.is_hole(offset, len(chunk)):
            return None
        read(chunk, offset)
        return None if _ZEROS.startswith(chunk) else chunk

    def add(data: memoryview) -> None:
        digest.update(summary(data))

    with (
        as_copy_failure(f'read {disk}'),
        source.opened() as read,
        ThreadPoolExecutor(1) as reader,
        ThreadPoolExecutor(1) as summer,
    ):
        offsets = range(0, size, CHUNK)
        reads = (reader.submit(fill, offset) for offset in offsets)
        waiting = collections.deque(itertools.islice(reads, _AHEAD))
        for offset in offsets:
            data = waiting.popleft().result()
            check()
            waiting.extend(itertools.islice(reads, 1))
            if data is not None:
                digest.update(offset.to_bytes(8, 'big'))
                summing = summer.submit(offload, add, data)
                if send:
                    send(disk, offset, data)
                summing.result()
    return digest.hexdigest()


class Blank(contextlib.ExitStack):
    """A destination of blank volumes that exist. Enter it to open them.

    :param check: called for each chunk that is verified.
    """

    def __init__(
        self,
        volumes: api.Volumes,
        disks: Mapping[str, specs.VolumeSpec | model.Volume],
        check: Callable[[], None] = lambda: None,
        summary: Summary = every_byte,
    ) -> None:
        super().__init__()
        self._summary = summary
        self._volumes = volumes
        self._disks = disks
        self._check = check
        self._targets: dict[str, endpoints.Endpoint] = {}
        self._buffers = itertools.cycle([_buffer(), _buffer()])
        self._writer = ThreadPoolExecutor(1)
        self._writes: list[Future[object]] = []
        self._unverified: set[str] = set()
        self._kept = self._hangs = False

    def __enter__(self) -> 'Blank':
        with contextlib.ExitStack() as stack:
            self._open(stack)
            # The last write must end before its device is closed or erased.
            stack.enter_context(self._writer)
            self.push(functools.partial(self._close, stack.pop_all()))
        return self

    def _close(self, stack: contextlib.ExitStack, *failure: Any) -> None:
        if self._hangs:
            # The volumes are retired when their drive answers.
            threading.Thread(
                target=stack.__exit__, args=failure, daemon=True
            ).start()
        else:
            stack.__exit__(*failure)

    def interrupt(self) -> None:
        self._hangs = True

    def _open(self, stack: contextlib.ExitStack) -> None:
        # Open devices also tell "volume orphans" that a move is under way.
        for name, disk in self._disks.items():
            self._targets[name] = stack.enter_context(
                contents.opened(self._volumes, disk.name, disk.size, os.O_RDWR)
            )

    def write(self, disk: str, offset: int, data: memoryview) -> None:
        """Start a write. If it fails, the next write or verify says so."""
        # The last write is still using the other buffer.
        chunk = next(self._buffers)[: len(data)]
        chunk[:] = data
        target = self._ready(disk, offset, len(data))
        self._unverified.add(disk)

        def write() -> None:
            with as_copy_failure(f'write {disk}'):
                target.write(chunk, offset)

        self._writes.append(self._writer.submit(write))

    def zero(self, disk: str, offset: int, size: int) -> None:
        self.write(disk, offset, memoryview(_ZEROS)[:size])

    def flush(self, disk: str) -> None:
        target = self._ready(disk, 0, 0)
        # Only a running guest's last writes follow, and its stop waits for
        # them. A limit here would hide seconds of work in the pipe.
        target.allowed.lift()
        with as_copy_failure(f'write {disk}'), target.opened():
            self._unverified.discard(disk)

    def verify(self, disk: str, size: int, digest: str) -> None:
        copied = dataclasses.replace(self._ready(disk, 0, size), size=size)
        if _read(disk, copied, self._summary, self._check) != digest:
            raise CopyFailed(
                f'The copy of {disk} differs from the original; check the '
                "destination's drives and the network"
            )
        self._unverified.discard(disk)

    def keep(self) -> None:
        for disk in sorted(self._unverified):
            raise CopyFailed(f'The copy of {disk} was not verified')
        self._kept = True

    def _ready(self, disk: str, offset: int, size: int) -> endpoints.Endpoint:
        """Return the target for a range, once the last write is done."""
        if self._writes:
            self._writes.pop().result()
        if self._kept or disk not in self._targets:
            raise CopyFailed(f'No volume is waiting for {disk!r}')
        if not 0 <= offset <= offset + size <= self._targets[disk].size:
            raise CopyFailed(f'The data is larger than the volume of {disk}')
        return self._targets[disk]


class Intake(Blank):
    """A server's destination on this host. Enter it to make the disks.

    Once they are kept, only a failure of the block erases them.
    """

    def __init__(
        self,
        volumes: api.Volumes,
        disk_list: disk_lists.DiskList,
        files: disk_files.Incoming | None = None,
        storage: Callable[[], disk_files.Storage] | None = None,
    ) -> None:
        super().__init__(volumes, disk_list)
        self._disk_list = disk_list
        self._files = (files, storage()) if files and storage else None

    def _open(self, stack: contextlib.ExitStack) -> None:
        if self._files:
            files, storage = self._files
            self._unless_kept(stack, lambda: storage.discard(files))
            self._targets |= stack.enter_context(storage.made(files))
        if self._disk_list:
            admission.create(self._volumes, self._disk_list)
            names = disk_lists.volumes(self._disk_list)
            self._unless_kept(stack, lambda: self._volumes.retire(names))
        super()._open(stack)

    def _unless_kept(
        self, stack: contextlib.ExitStack, undo: Callable[[], None]
    ) -> None:
        def end(failure: object, *_: object) -> None:
            if failure or not self._kept:
                # It has logged its own error, which must not hide the first.
                with contextlib.suppress(exceptions.Error):
                    undo()

        stack.push(end)


def _buffer() -> memoryview:
    # Direct I/O needs whole pages.
    return memoryview(mmap.mmap(-1, CHUNK))


@contextlib.contextmanager
def as_copy_failure(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CopyFailed(
            f'Cannot {action}: {error.strerror or error}; check the drive'
        ) from error
