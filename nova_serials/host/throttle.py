"""Keeping one job of the host to a limit that may change while it runs.

``groups/pools/host_work.py`` decides the limit. A job that makes its own
requests takes them from ``pieces``. One that has QEMU or md make them passes
``limit`` on, and looks at it again several times a minute.
"""

from collections.abc import Callable
from collections.abc import Iterator
import contextlib
import dataclasses
import threading
import time

from nova_serials import exceptions

#: How often a job that is at work asks for its limit.
ASK_SECONDS = 1.0
# A sleep ends late, and the next is shorter by up to so much.
_SLACK_SECONDS = 0.02


@dataclasses.dataclass(frozen=True)
class Limit:
    #: In bytes a second.
    rate: int
    #: The largest request, for which a guest's may have to wait.
    request: int
    #: What a request costs at least, however small it is.
    least_seconds: float = 0.0

    @property
    def least_size(self) -> int:
        """A smaller request costs as much as one of this size."""
        return min(int(self.rate * self.least_seconds), self.request)

    def seconds(self, size: int) -> float:
        return max(size / self.rate, self.least_seconds)


def lowest(*rates: int | None) -> int | None:
    """None is no limit."""
    return min(filter(None, rates), default=None)


class Throttle:
    """It is for one thread at a time.

    :param ask: returns the limit, or None for none. Only its first call keeps
        the job waiting, since it may have to read a drive that hangs.
    """

    def __init__(self, ask: Callable[[], Limit | None] | None = None) -> None:
        self._ask = ask
        self._limit: Limit | None = None
        self._asked: float | None = None
        self._asking = False
        self._due = 0.0

    @property
    def limit(self) -> Limit | None:
        if self._ask is None or self._asking:
            return self._limit
        if self._asked is None:
            self._limit, self._asked = self._ask(), time.monotonic()
        elif time.monotonic() - self._asked > ASK_SECONDS:
            self._asking = True
            threading.Thread(target=self._ask_again, daemon=True).start()
        return self._limit

    @property
    def rate(self) -> int | None:
        return limit.rate if (limit := self.limit) else None

    def lift(self) -> None:
        """Let the job go at full speed from now on."""
        self._ask = self._limit = None

    def take(self, size: int) -> int:
        """Wait for a request's turn, and return how large it may be."""
        if not (limit := self.limit):
            return size
        size, now = min(size, limit.request), time.monotonic()
        start = max(self._due, now - _SLACK_SECONDS)
        self._due = start + limit.seconds(size)
        if start > now:
            time.sleep(start - now)
        return size

    def pieces(self, size: int) -> Iterator[slice]:
        """Yield the requests for so many bytes, each in its turn."""
        done = 0
        while done < size:
            start, done = done, done + self.take(size - done)
            yield slice(start, done)

    def _ask_again(self) -> None:
        try:
            # The last limit stays. The job itself meets a drive that fails.
            with contextlib.suppress(exceptions.Error, OSError):
                limit = self._ask() if self._ask else None
                self._limit = limit if self._ask else None
        finally:
            self._asked, self._asking = time.monotonic(), False


#: For work that is not on a group's drive.
NONE = Throttle()
