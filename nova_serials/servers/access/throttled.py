"""Endpoints that keep to a throttle, and serving one to QEMU's tools.

A tool's own limit could not follow a change, and its requests are large.
"""

from collections.abc import Iterator
import contextlib
import dataclasses
import functools
import mmap

from nova_serials.host import throttle
from nova_serials.host.qemu import nbd_sink
from nova_serials.host.qemu import qemu_images
from nova_serials.servers.access import endpoints

_WINDOW = 4 << 20


def endpoint(
    disk: endpoints.Endpoint, allowed: throttle.Throttle
) -> endpoints.Endpoint:
    def in_pieces(call: endpoints.Read, data: memoryview, offset: int) -> None:
        for piece in allowed.pieces(len(data)):
            call(data[piece], offset + piece.start)

    @contextlib.contextmanager
    def opened() -> Iterator[endpoints.Read]:
        with disk.opened() as read:
            yield functools.partial(in_pieces, read)

    write = functools.partial(in_pieces, disk.write)
    return dataclasses.replace(
        disk, opened=opened, write=write, allowed=allowed
    )


class _Blank:
    """A disk of zeros, which joins the writes that lie close together.

    An image has many small holes, and each request counts against the limit.
    """

    def __init__(self, disk: endpoints.Endpoint) -> None:
        self._disk, self.size = disk, disk.size
        self._window = memoryview(mmap.mmap(-1, _WINDOW))
        self._start = self._length = 0
        # Nothing is written behind this.
        self._end = 0

    def write(self, offset: int, data: memoryview) -> None:
        limit, gap = self._disk.allowed.limit, offset - self._end
        end = offset + len(data)
        if not (
            self._start + self._length == self._end
            and 0 <= gap < (limit.request if limit else 1)
            and end - self._start <= _WINDOW
        ):
            self.flush()
            self._start, gap = offset, 0
        at = self._length + gap
        self._window[self._length : at] = bytes(gap)
        self._window[at : at + len(data)] = data
        self._length, self._end = at + len(data), max(self._end, end)

    def zero(self, offset: int, size: int) -> None:
        """The tool writes no byte twice, so these are zeros already."""

    def flush(self) -> None:
        if self._length:
            self._disk.write(self._window[: self._length], self._start)
        self._length = 0


@contextlib.contextmanager
def as_target(disk: endpoints.Endpoint) -> Iterator[qemu_images.Image]:
    """Yield a blank disk for a tool to fill. It is stored afterwards."""
    blank = _Blank(disk)
    with nbd_sink.serving(blank) as image:
        yield image
    blank.flush()
    with disk.opened():
        pass


@contextlib.contextmanager
def as_source(disk: endpoints.Endpoint) -> Iterator[qemu_images.Image]:
    with disk.opened() as read, nbd_sink.serving(_Blank(disk), read) as image:
        yield image
