"""Work that must not hold up its caller, with or without eventlet."""

import collections
from collections.abc import Callable
from concurrent import futures
import logging
import sys
import threading
from typing import Any
from typing import TypeVar

from nova_serials import exceptions
from nova_serials.host import retry

LOG = logging.getLogger(__name__)

_T = TypeVar('_T')


def offload(function: Callable[..., _T], *args: Any) -> _T:
    """Make a blocking call without stopping the green threads, if any."""
    # Importing eventlet to ask it would slow every command down.
    patcher = sys.modules.get('eventlet.patcher')
    if patcher and patcher.is_monkey_patched('thread'):
        from eventlet import tpool

        result: _T = tpool.execute(function, *args)
        return result
    return function(*args)


def later(function: Callable[[], _T]) -> futures.Future[_T]:
    """Call it in a thread. A pool's thread would be waited for at the exit."""
    answer: futures.Future[_T] = futures.Future()

    def run() -> None:
        try:
            answer.set_result(function())
        except BaseException as error:
            answer.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return answer


class Jobs:
    """Runs each job in a thread of its own, so a hung drive stops no other.

    A job that is asked for while it runs is run once more afterwards.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._requests: collections.Counter[str] = collections.Counter()

    def request(self, what: str, job: Callable[[], None]) -> None:
        with self._lock:
            self._requests[what] += 1
            if self._requests[what] > 1:
                return
        threading.Thread(
            target=self._run, args=(what, job), daemon=True
        ).start()

    def wait(self, seconds: float) -> bool:
        """Tell whether every job has ended within this time."""
        return retry.until(lambda: not self._requests, seconds)

    def _run(self, what: str, job: Callable[[], None]) -> None:
        while True:
            with self._lock:
                served = self._requests[what]
            try:
                job()
            except (exceptions.Error, OSError) as error:
                LOG.warning('Cannot %s: %s', what, error)
            except Exception:
                LOG.exception('Cannot %s', what)
            with self._lock:
                if self._requests[what] == served:
                    del self._requests[what]
                    return
