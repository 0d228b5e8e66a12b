"""Who works on which volume: the locks and flags of ``locks``, by name."""

from collections.abc import Iterable
from collections.abc import Iterator
import contextlib

from nova_serials.host import retry
from nova_serials.host.locking import locks


class Names:
    """The locks and flags of one operation."""

    def __init__(self, lock_path: str) -> None:
        self._path = lock_path
        self._own: list[locks.Lock] = []

    @contextlib.contextmanager
    def holding(self, names: Iterable[str]) -> Iterator[None]:
        """Lock these names, and have any eraser let go of them."""
        with contextlib.ExitStack() as stack:
            for name in sorted(names):
                # The flag is needed only until we have the lock.
                with locks.opened(self._path) as file:
                    file.take(locks.WANTED.of(name).byte, shared=True)
                    stack.enter_context(self._taking(locks.VOLUME.of(name)))
            yield

    @contextlib.contextmanager
    def erasing(self, name: str, wait: bool) -> Iterator[None]:
        """Lock a name once nobody else wants it, or raise ``Timeout``."""
        timeout = None if wait else 0
        if not retry.until(
            lambda: not self.is_flagged(locks.WANTED, name), timeout
        ):
            raise locks.timed_out(self._path, locks.VOLUME.of(name), timeout)
        with self._taking(locks.VOLUME.of(name), timeout=timeout):
            yield

    @contextlib.contextmanager
    def flagging(
        self, flag: locks.Lock, names: Iterable[str]
    ) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name in names:
                stack.enter_context(self._taking(flag.of(name), shared=True))
            yield

    def is_flagged(self, flag: locks.Lock, name: str) -> bool:
        """Tell whether another operation has set a flag, and we have not."""
        lock = flag.of(name)
        return lock not in self._own and locks.is_held(self._path, lock)

    def has_set(self, flag: locks.Lock, name: str) -> bool:
        return flag.of(name) in self._own

    def is_locked(self, name: str) -> bool:
        return self.is_flagged(locks.VOLUME, name)

    @contextlib.contextmanager
    def _taking(
        self,
        lock: locks.Lock,
        shared: bool = False,
        timeout: float | None = None,
    ) -> Iterator[None]:
        if lock in self._own:
            yield
            return
        with locks.held(self._path, lock, shared=shared, timeout=timeout):
            self._own.append(lock)
            try:
                yield
            finally:
                self._own.remove(lock)
