"""Passing the writes of QEMU's block copies to a move's destination.

Zeros are left out, and no caller waits for a destination beyond reason.
"""

import collections
from collections.abc import Callable
from concurrent import futures
import contextlib
import itertools
import threading

from nova_serials.moves import transfer

_BLOCK = 64 << 10
_ZEROS = bytes(_BLOCK)
#: However large a disk is, its map has at most so many regions.
_REGIONS = 1 << 18
_POLL_SECONDS = 0.1

#: How long the destination may leave one request unanswered.
RUNNING_SECONDS = 120.0
STOPPED_SECONDS = 10.0
#: QEMU may freeze its guest until its open requests are answered.
FROZEN_SECONDS = 4.0


def gives_up(waited: float, unpolled: float, stopped: bool) -> bool:
    """Tell whether a request has waited too long for the destination.

    :param unpolled: how long requests have waited since QEMU last answered.
    :param stopped: the guest is off, or on its way down.
    """
    if stopped:
        return waited > STOPPED_SECONDS
    return unpolled > FROZEN_SECONDS or waited > RUNNING_SECONDS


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
        # By thread: how often it has waited since QEMU last answered.
        self._unpolled: collections.Counter[int] = collections.Counter()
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
        self._unpolled = collections.Counter()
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
        # Not by the clock, or a stall of this process would end the move.
        waits, thread = 0, threading.get_ident()
        self._last = future = self._worker.submit(work)
        while futures.wait([future], _POLL_SECONDS).not_done:
            meanwhile()
            waits += 1
            self._unpolled[thread] += 1
            unpolled = self._unpolled[thread] * _POLL_SECONDS
            if gives_up(waits * _POLL_SECONDS, unpolled, self.stopped):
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
            first, last = -(-offset // region), stop // region
            self._marked[first:last] = bytes(max(last - first, 0))
            offset = stop

    def _send(self, offset: int, data: memoryview) -> None:
        feed, end = self._feed, offset + len(data)
        first, last = offset // self._region, (end - 1) // self._region + 1
        self._marked[first:last] = b'\1' * (last - first)
        self._end = max(self._end, end)
        feed.call(feed.destination.write, self._name, offset, data)
