"""The host's lock: first come, first served, and never held for ever.

It is made of ranges of the lock file, in which an offset is a time. A waiter
locks the moment at which it came, and waits until no earlier one is locked.
The holder locks the next ``TURN_SECONDS``, so the kernel lets the next one in
once that time is over, even if the holder hangs on a drive. A holder also
names what it is changing, and that alone stays closed while it hangs.
"""

from collections.abc import Iterator
import contextlib
import time

from nova_serials.host import process
from nova_serials.host import retry
from nova_serials.host.locking import locks

#: Nothing slow is done under the lock, so a longer turn means a hung drive.
TURN_SECONDS = 120.0
_WAIT_SECONDS = 600
# A waiter that does not take its turn in this time may have been stopped.
_PATIENCE_SECONDS = 1

# The only lock that the first release knows.
_RELEASED = 'drives'
_QUEUE = 1 << 60
_TURNS = 2 << 60
_CHANGES = range(3 << 60, 4 << 60)


class Turn:
    def __init__(self, file: locks.LockFile, shared: bool) -> None:
        self._file = file
        self._shared = shared
        self._length = int(TURN_SECONDS * 1e9)
        self._began = self._last_seen_taken = time.monotonic_ns()
        self._hung: set[int] = set()
        self._has_released_lock = True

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
        """Name what is about to change, and begin the turn's time anew."""
        self._file.drop(_CHANGES)
        named = self._file.take(locks.byte_of(name, _CHANGES.start))
        now = time.monotonic_ns()
        # If the time ran out, others may have changed what we have read.
        if not (
            named
            and (self._has_released_lock or self._has_hung_holder(now))
            and self._file.take(self._span(now), self._shared)
            and time.monotonic_ns() < self._began + self._length
        ):
            raise locks.Timeout(
                f'The drives took over {TURN_SECONDS:g} seconds to answer; '
                'look for a hung drive, and try again'
            )
        self._file.drop(range(_TURNS, _TURNS + now))
        self._began = now

    def _span(self, now: int) -> range:
        return range(_TURNS + now, _TURNS + now + self._length)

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
        if not self._file.take(self._span(now), self._shared):
            return False
        released = locks.byte_of(_RELEASED)
        if self._file.take(released, self._shared):
            return True
        if self._has_hung_holder(now):
            # That holder has it, and so keeps the first release out.
            self._has_released_lock = self._file.take(released, shared=True)
            return True
        self._file.drop(self._span(now))
        return False

    def _has_hung_holder(self, now: int) -> bool:
        overdue = range(_TURNS, _TURNS + now - self._length + 1)
        return bool(overdue and self._file.rival(overdue))

    def _rivals(self, span: range) -> Iterator[int]:
        if span and (found := self._file.rival(span)):
            yield found
            yield from self._rivals(range(span.start, found))
            yield from self._rivals(range(found + 1, span.stop))


@contextlib.contextmanager
def taken(directory: str, shared: bool = False) -> Iterator[Turn]:
    with locks.opened(directory) as file:
        turn = Turn(file, shared)
        if not turn.wait():
            raise locks.timed_out(directory, _RELEASED, _WAIT_SECONDS)
        with process.inheriting(file.descriptor):
            yield turn
