"""Passing the writes of QEMU's block copies to a move's destination.

Zeros are left out, and no caller waits for a destination beyond reason.
"""

from collections.abc import Callable
from concurrent import futures
import contextlib
import itertools
import time

from nova_serials.moves import transfer

_BLOCK = 64 << 10
_ZEROS = bytes(_BLOCK)
#: However large a disk is, its map has at most so many regions.
_REGIONS = 1 << 18
_POLL_SECONDS = 0.1

#: How long the destination may leave one request unanswered.
RUNNING_SECONDS = 120.0
STOPPED_SECONDS = 10.0
#: A QEMU that answers no poll for so long has frozen its guest.
FROZEN_SECONDS = 4.0
# QEMU has 16 requests open, and may freeze until all are answered.
_SLOW_SECONDS = FROZEN_SECONDS / 16


def gives_up(waited: float, unpolled: float, stopped: bool) -> bool:
    """Tell whether a request has waited too long for the destination.

    :param unpolled: for how long QEMU has answered no poll.
    :param stopped: the guest is off, and waits for the move.
    """
    if stopped:
        return waited > STOPPED_SECONDS
    frozen = unpolled > FROZEN_SECONDS and waited > _SLOW_SECONDS
    return frozen or waited > RUNNING_SECONDS


class Feed(contextlib.AbstractContextManager['Feed']):
    """Makes the calls of several threads in turn. One failure fails all.

    :param check: raises if the move is cancelled.
    """

    def __init__(
        self, destination: transfer.Destination, check: Callable[[], None]
    ) -> None:
        self.destination = destination
        self._check = check
        self._worker = futures.ThreadPoolExecutor(1)
        self._last: futures.Future[None] | None = None
        self._polled: float | None = None
        self.stopped = False
        self.failure: Exception | None = None

    def __exit__(self, *exc_info: object) -> None:
        self.fail(transfer.CopyFailed('The copy has ended'))
        self._worker.shutdown(wait=False)
        if self._last and futures.wait([self._last], 1).not_done:
            self.destination.interrupt()
            futures.wait([self._last], 1)

    def polled(self) -> None:
        """Note that QEMU has answered, and raise what has gone wrong."""
        self._polled = time.monotonic()
        self.check()

    def check(self) -> None:
        self._check()
        if self.failure:
            raise self.failure

    def fail(self, error: Exception) -> None:
        self.failure = self.failure or error

    def call(
        self,
        function: Callable[..., None],
        *args: object,
        meanwhile: Callable[[], object] = lambda: None,
    ) -> None:
        def work() -> None:
            self.check()
            function(*args)

        self.check()
        start = time.monotonic()
        self._last = future = self._worker.submit(work)
        while futures.wait([future], _POLL_SECONDS).not_done:
            meanwhile()
            now = time.monotonic()
            unpolled = now - (self._polled or now)
            if gives_up(now - start, unpolled, self.stopped):
                self.fail(
                    transfer.CopyFailed(
                        'The destination does not take the disks in time; '
                        'check its drives and the network'
                    )
                )
            self.check()
        future.result()


class Disk:
    """One disk of a feed. It begins blank, so most zeros need no write."""

    def __init__(self, feed: Feed, name: str, size: int) -> None:
        self._feed = feed
        self._name = name
        self.size = size
        self._region = _BLOCK * (size // (_BLOCK * _REGIONS) + 1)
        # A region that is marked may have data, but none lies behind the end.
        self._marked = bytearray(size // self._region + 1)
        self._end = 0

    @property
    def is_blank(self) -> bool:
        return not self._end

    def write(self, offset: int, data: memoryview) -> None:
        runs = itertools.groupby(
            range(0, len(data), _BLOCK),
            lambda at: _ZEROS.startswith(data[at : at + _BLOCK]),
        )
        for is_zero, blocks in runs:
            starts = list(blocks)
            run = data[starts[0] : starts[-1] + _BLOCK]
            if is_zero:
                self.zero(offset + starts[0], len(run))
            else:
                self._send(offset + starts[0], run)

    def zero(self, offset: int, size: int) -> None:
        feed, region = self._feed, self._region
        end = min(offset + size, self._end)
        while offset < end:
            last = (end - 1) // region + 1
            first = self._marked.find(1, offset // region, last)
            if first < 0:
                return
            offset = max(offset, first * region)
            blank = self._marked.find(0, first, last)
            stop = min(
                end if blank < 0 else blank * region, offset + transfer.CHUNK
            )
            feed.call(feed.destination.zero, self._name, offset, stop - offset)
            offset = stop

    def _send(self, offset: int, data: memoryview) -> None:
        feed, end = self._feed, offset + len(data)
        first, last = offset // self._region, (end - 1) // self._region + 1
        self._marked[first:last] = b'\1' * (last - first)
        self._end = max(self._end, end)
        feed.call(feed.destination.write, self._name, offset, data)
