"""Who works on which volume.

Whoever changes or erases a volume holds the lock of its name. A flag is a
shared lock by which one operation tells the others something. A kill takes
both away, so none is ever left behind.
"""

from collections.abc import Iterable
from collections.abc import Iterator
import contextlib

from nova_serials.host import retry
from nova_serials.host.locking import locks

#: On a volume: its room is for a create, so nobody else may take it.
RESERVED = 'reserved'
#: On a volume: whoever is erasing it should let go.
WANTED = 'wanted'
#: On a volume: it is being deleted, so its create or move should give up.
CANCELLED = 'cancelled'
#: On a drive: a create waits for zeros, so the eraser should pause.
URGENT = 'urgent'
# The first release takes this lock too.
_LOCK = 'volume'


class Names:
    """The locks and flags of one operation."""

    def __init__(self, lock_path: str) -> None:
        self._path = lock_path
        self._own: list[str] = []

    @contextlib.contextmanager
    def holding(self, names: Iterable[str]) -> Iterator[None]:
        """Lock these names, and have any eraser let go of them."""
        with contextlib.ExitStack() as stack:
            for name in sorted(names):
                # The flag is needed only until we have the lock.
                with locks.opened(self._path) as file:
                    file.take(locks.byte_of(f'{WANTED} {name}'), shared=True)
                    stack.enter_context(self._taking(_LOCK, name))
            yield

    @contextlib.contextmanager
    def erasing(self, name: str, wait: bool) -> Iterator[None]:
        """Lock a name once nobody else wants it, or raise ``Timeout``."""
        timeout = None if wait else 0
        if not retry.until(lambda: not self.is_flagged(WANTED, name), timeout):
            raise locks.timed_out(self._path, name, timeout)
        with self._taking(_LOCK, name, timeout=timeout):
            yield

    @contextlib.contextmanager
    def flagging(self, flag: str, names: Iterable[str]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name in names:
                stack.enter_context(self._taking(flag, name, shared=True))
            yield

    def is_flagged(self, flag: str, name: str) -> bool:
        """Tell whether another operation has set a flag, and we have not."""
        lock = f'{flag} {name}'
        return lock not in self._own and locks.is_held(self._path, lock)

    def has_set(self, flag: str, name: str) -> bool:
        return f'{flag} {name}' in self._own

    def is_locked(self, name: str) -> bool:
        return self.is_flagged(_LOCK, name)

    @contextlib.contextmanager
    def _taking(
        self,
        kind: str,
        name: str,
        shared: bool = False,
        timeout: float | None = None,
    ) -> Iterator[None]:
        lock = f'{kind} {name}'
        if lock in self._own:
            yield
            return
        with locks.named(self._path, lock, shared=shared, timeout=timeout):
            self._own.append(lock)
            try:
                yield
            finally:
                self._own.remove(lock)
