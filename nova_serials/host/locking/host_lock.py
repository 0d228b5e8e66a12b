"""The host's lock: first come, first served, and never held for ever.

It is held to read or change the drives, and never to zero them. Readers share
it. It is made of ranges of the lock file, in which an offset is a time. The
life of one ``Lease``:

1. Waiting. It locks the moment at which it came, and waits until no earlier
   one is locked. A waiter that leaves the lock idle has been stopped, and is
   passed.
2. Holding. It locks the next ``LEASE_SECONDS``, and leaves the queue. It notes
   what earlier holders are still changing, and only then are the drives read.
3. Changing. Before each change it locks the name of what is to change, and
   renews the lease. If the lease has run out, the change is refused: others
   may have changed what it has read.
4. Hanging. Once its time is over, the kernel lets the next one in, even if
   this holder hangs on a drive. Only what it has named stays closed.
5. The end. Closing the file drops every range, and so does a kill. A tool that
   the holder has started keeps them until it exits.
"""

from collections.abc import Iterator
import contextlib
import time

from nova_serials.host import process
from nova_serials.host import retry
from nova_serials.host.locking import locks

#: Nothing slow is done under the lock, so a longer hold means a hung drive.
LEASE_SECONDS = 120.0
_WAIT_SECONDS = 600
# A waiter that does not take the lock in this time may have been stopped.
_PATIENCE_SECONDS = 1

_QUEUE = 1 << 60
_LEASES = 2 << 60
_CHANGES = range(3 << 60, 4 << 60)


class Lease:
    def __init__(self, file: locks.LockFile, shared: bool) -> None:
        self._file = file
        self._shared = shared
        self._length = int(LEASE_SECONDS * 1e9)
        self._began = self._last_seen_taken = time.monotonic_ns()
        self._hung: set[int] = set()

    def wait(self) -> bool:
        came = _QUEUE + self._began
        self._file.take(range(came, came + 1), shared=True)
        if not (
            retry.until(lambda: self._is_next(came), _WAIT_SECONDS, 0.05)
            and retry.until(self._begin, _WAIT_SECONDS, 0.02)
        ):
            return False
        self._file.drop(range(came, came + 1))
        # Before the drives are read, since such a change may end at any time.
        self._hung = set(self._rivals(_CHANGES))
        return True

    def is_hung(self, name: str) -> bool:
        """Tell whether an earlier holder is still changing this thing."""
        return locks.byte_of(name, _CHANGES.start).start in self._hung

    def change(self, name: str) -> None:
        """Name what is about to change, and renew the lease."""
        self._file.drop(_CHANGES)
        named = self._file.take(locks.byte_of(name, _CHANGES.start))
        now = time.monotonic_ns()
        # If the time ran out, others may have changed what we have read.
        if not (
            named
            and self._file.take(self._span(now), self._shared)
            and time.monotonic_ns() < self._began + self._length
        ):
            raise locks.Timeout(
                f'The drives took over {LEASE_SECONDS:g} seconds to answer; '
                'look for a hung drive, and try again'
            )
        self._file.drop(range(_LEASES, _LEASES + now))
        self._began = now

    def _span(self, now: int) -> range:
        return range(_LEASES + now, _LEASES + now + self._length)

    def _is_next(self, came: int) -> bool:
        now = time.monotonic_ns()
        if self._file.rival(self._span(now)):
            self._last_seen_taken = now
        idle = (now - self._last_seen_taken) / 1e9
        return idle > _PATIENCE_SECONDS or not self._file.rival(
            range(_QUEUE, came)
        )

    def _begin(self) -> bool:
        now = self._began = time.monotonic_ns()
        return self._file.take(self._span(now), self._shared)

    def _rivals(self, span: range) -> Iterator[int]:
        if span and (found := self._file.rival(span)):
            yield found
            yield from self._rivals(range(span.start, found))
            yield from self._rivals(range(found + 1, span.stop))


@contextlib.contextmanager
def taken(directory: str, shared: bool = False) -> Iterator[Lease]:
    with locks.opened(directory) as file:
        file.rank(locks.HOST)
        lease = Lease(file, shared)
        if not lease.wait():
            raise locks.timed_out(directory, locks.HOST, _WAIT_SECONDS)
        with process.inheriting(file.descriptor):
            yield lease
