"""Keeping md's rebuilds and resyncs to what no guest was promised.

md makes the requests, so its limit is set again whenever ours changes: by the
move that waits for a rebuild, or else by the watcher.
"""

from collections.abc import Callable
from collections.abc import Iterator
import contextlib
import dataclasses
import threading

from nova_serials.groups import model as groups_model
from nova_serials.groups.pools import host_work
from nova_serials.host import process
from nova_serials.host import throttle
from nova_serials.host.devices import mdadm
from nova_serials.host.locking import locks
from nova_serials.replicas.rules import model


@dataclasses.dataclass
class _Limit:
    """It leaves md's settings alone for as long as it has none to make."""

    array: str
    allowed: throttle.Throttle
    #: The operator's, which takes the place of the system's.
    rate: int | None = None

    def __post_init__(self) -> None:
        # Another process may have left one.
        self._now = mdadm.rebuild_limit(self.array)

    def update(self) -> None:
        if left := self.allowed.rate:
            self.set(throttle.lowest(left, self.rate or mdadm.system_limit()))
        else:
            self.set(self.rate)

    def set(self, rate: int | None) -> None:
        if rate != self._now:
            # The array may have been stopped meanwhile.
            with contextlib.suppress(process.HostError):
                mdadm.limit_rebuild(self.array, rate)
                self._now = rate


@contextlib.contextmanager
def steering(
    settings: groups_model.Settings, record: model.ReplicaSet, rate: int | None
) -> Iterator[Callable[[], None]]:
    """Yield what a move calls often. Meanwhile nobody else sets the limit."""
    flag = locks.STEERED.of(record.array)
    with (
        locks.held(settings.lock_path, flag, shared=True),
        host_work.throttled(settings, record.name) as allowed,
    ):
        mdadm.limit_rebuild(record.array, None)
        limit = _Limit(record.array, allowed, rate)
        limit.update()
        yield limit.update


def begin(settings: groups_model.Settings, record: model.ReplicaSet) -> None:
    """Set a first limit, which stays if no watcher runs."""
    if not _is_steered(settings, record):
        with host_work.throttled(settings, record.name) as allowed:
            _Limit(record.array, allowed).update()


def follow(
    settings: groups_model.Settings,
    record: model.ReplicaSet,
    stop: threading.Event,
) -> None:
    """Keep the limit right for as long as md works."""
    with host_work.throttled(settings, record.name) as allowed:
        limit = _Limit(record.array, allowed)
        while not (stop.is_set() or _is_steered(settings, record)):
            if not mdadm.is_busy(record.array):
                return limit.set(None)
            limit.update()
            stop.wait(throttle.ASK_SECONDS / 2)


def _is_steered(
    settings: groups_model.Settings, record: model.ReplicaSet
) -> bool:
    return locks.is_held(settings.lock_path, locks.STEERED.of(record.array))
