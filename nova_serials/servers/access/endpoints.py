"""``Endpoint``: either end of a copy, whatever holds its bytes."""

from collections.abc import Callable
from collections.abc import Iterator
import contextlib
import dataclasses
import errno
import fcntl
import functools
import mmap
import os

from nova_serials.host import throttle
from nova_serials.host.qemu import nbd
from nova_serials.host.qemu import qemu_images
from nova_serials.host.threads import offload

# The page cache would take gigabytes, and the last flush minutes.
_MOST_UNFLUSHED = 64 << 20
# A small write may cost the drive a seek, so it counts as so many bytes.
_LEAST_WRITE = 256 << 10

#: Fills a buffer with a disk's bytes from an offset on, or raises ``OSError``.
Read = Callable[[memoryview, int], None]


def _read_only(data: memoryview, offset: int) -> None:
    raise OSError(errno.EROFS, os.strerror(errno.EROFS))


@dataclasses.dataclass(frozen=True)
class Endpoint:
    """A disk as its guest sees it."""

    size: int
    #: Stores what was written. Reads then come from the drive, not a cache.
    opened: Callable[[], contextlib.AbstractContextManager[Read]]
    write: Callable[[memoryview, int], None] = _read_only
    #: While it is open: whether so many bytes at an offset are known to be
    #: zeros, and need no read. Ask in rising order.
    is_hole: Callable[[int, int], bool] = lambda offset, count: False
    #: What its reads and writes keep to.
    allowed: throttle.Throttle = throttle.NONE
    #: Gives the throttle for a copy that QEMU makes under the running guest.
    in_use: Callable[
        [], contextlib.AbstractContextManager[throttle.Throttle]
    ] = lambda: contextlib.nullcontext(throttle.NONE)


def direct(descriptor: int, size: int) -> Endpoint:
    """Return the bytes of an open device or file, just as they are."""

    @contextlib.contextmanager
    def opened() -> Iterator[Read]:
        offload(os.fsync, descriptor)
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
        yield functools.partial(offload, _whole, os.preadv, descriptor)

    def write(data: memoryview, offset: int) -> None:
        # The page cache would put the drive's work off until the end.
        flags = 0 if (offset | len(data)) % mmap.PAGESIZE else os.O_DIRECT
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
        offload(_whole, os.pwritev, descriptor, data, offset)

    return Endpoint(size, opened, write)


def served(client: nbd.Client, descriptor: int, size: int) -> Endpoint:
    """Return the disk that qemu-nbd serves from an open device or file."""

    @contextlib.contextmanager
    def opened() -> Iterator[Read]:
        client.flush()
        offload(os.posix_fadvise, descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        yield client.read

    return Endpoint(size, opened, _flushing(client))


def remote(client: nbd.Client, image: qemu_images.Image) -> Endpoint:
    """Return the disk that qemu-nbd serves from Ceph."""
    holes: Iterator[range] = iter(())
    hole = range(0)

    @contextlib.contextmanager
    def opened() -> Iterator[Read]:
        nonlocal holes, hole
        client.flush()
        hole = range(0)
        with (
            contextlib.closing(qemu_images.holes(image)) as holes,
            client.reading_ahead() as read,
        ):
            yield read

    def is_hole(offset: int, count: int) -> bool:
        nonlocal hole
        while hole.stop < offset + count and (later := next(holes, None)):
            hole = later
        return hole.start <= offset and offset + count <= hole.stop

    return Endpoint(client.size, opened, _flushing(client), is_hole)


def _flushing(client: nbd.Client) -> Callable[[memoryview, int], None]:
    unflushed = 0

    def write(data: memoryview, offset: int) -> None:
        nonlocal unflushed
        client.write(data, offset)
        unflushed += max(len(data), _LEAST_WRITE)
        if unflushed >= _MOST_UNFLUSHED:
            client.flush()
            unflushed = 0

    return write


def padded(read: Read, end: int) -> Read:
    """Return a reader that gives zeros from ``end`` on."""

    def read_padded(buffer: memoryview, offset: int) -> None:
        count = max(min(end - offset, len(buffer)), 0)
        buffer[count:] = bytes(len(buffer) - count)
        if count:
            read(buffer[:count], offset)

    return read_padded


def _whole(
    call: Callable[[int, list[memoryview], int], int],
    descriptor: int,
    data: memoryview,
    offset: int,
) -> None:
    if (count := call(descriptor, [data], offset)) != len(data):
        raise OSError(f'it ends or fails at byte {offset + count}')
