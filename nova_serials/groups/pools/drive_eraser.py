"""Choosing what to erase next on one drive."""

from collections.abc import Callable
import contextlib
import dataclasses
import enum
import functools
import logging
import math
import threading
import time
from typing import Any

from nova_serials import exceptions
from nova_serials.groups import model
from nova_serials.groups import naming
from nova_serials.groups.pools import keys
from nova_serials.groups.pools import kinds
from nova_serials.groups.pools import pool as pools
from nova_serials.groups.pools import space
from nova_serials.groups.reading import survey
from nova_serials.host.locking import locks

LOG = logging.getLogger(__name__)

_BUSY_SECONDS = 2
_RETRY_SECONDS = 600


class Outcome(enum.Enum):
    NOTHING_LEFT = enum.auto()
    #: Somebody else has the drive or the volume for now.
    BUSY = enum.auto()
    ADVANCED = enum.auto()
    #: A volume is gone.
    FREED = enum.auto()


def take_turns(
    take_turn: Callable[[float], Outcome],
    stop: threading.Event | None = None,
) -> None:
    """Continue until nothing is left, or until stopped."""
    stop = stop or threading.Event()
    began = time.monotonic()
    while not stop.is_set():
        outcome = take_turn(pools.turn_length(time.monotonic() - began))
        if outcome is Outcome.NOTHING_LEFT:
            return
        if outcome is Outcome.BUSY:
            stop.wait(_BUSY_SECONDS)


@dataclasses.dataclass
class DriveEraser:
    """Erases one drive: its retired volumes first, then its free space."""

    drive: str
    idle: bool = True
    stopping: Callable[[], bool] = bool
    # Free space that a policy would not record as clean, and so would be
    # zeroed again and again.
    _futile: tuple[model.Volume, ...] = ()
    # When the erase of each volume last failed.
    _failed: dict[str, float] = dataclasses.field(default_factory=dict)

    def take_turn(self, view: survey.Survey, seconds: float) -> Outcome:
        if self._must_stop(view, self.drive):
            return Outcome.BUSY
        with view.locked(self.drive, shared=True):
            pool = self._pool(view)
        if pool is None:
            return Outcome.NOTHING_LEFT
        if self._is_owed(pool):
            with view.locked(self.drive):
                pool.hold_owed(self.drive)
        waiting = [
            volume
            for volume in pool.volumes
            if volume.state == model.ERASING
            and pool.has_drives_of(volume)
            and not volume.unerasable
            and self._is_next_for(volume)
            and not self._has_failed(volume.name)
        ]
        waiting.sort(key=_rank)
        for volume in waiting:
            with contextlib.ExitStack() as stack:
                if volume.reserved or not _lock(stack, view, volume.name):
                    continue
                try:
                    return self._erase(view, pool, volume, seconds)
                except pools.Changed:
                    return Outcome.BUSY
                except (exceptions.Error, OSError) as error:
                    # It must not keep the other volumes from being erased.
                    LOG.error('Cannot erase volume %s: %s', volume.name, error)
                    self._failed[volume.name] = time.monotonic()
                    return Outcome.ADVANCED
        if waiting:
            return Outcome.BUSY
        return self._erase_ahead(view, pool, seconds)

    def _erase_ahead(
        self, view: survey.Survey, pool: pools.Pool[Any], seconds: float
    ) -> Outcome:
        name = naming.placeholder(naming.FREE_SPACE, self.drive)
        if self._has_failed(name) or not (
            view.settings.erase_ahead
            and space.unzeroed(pool.group, self.drive, self._futile)
        ):
            return Outcome.NOTHING_LEFT
        with contextlib.ExitStack() as stack:
            if not _lock(stack, view, name):
                return Outcome.BUSY
            with view.locked(self.drive):
                volume = pool.hold_free(self.drive, name, self._futile)
            if volume is None:
                return Outcome.NOTHING_LEFT
            return self._erase(view, pool, volume, seconds)

    def _erase(
        self,
        view: survey.Survey,
        pool: pools.Pool[Any],
        volume: model.Volume,
        seconds: float,
    ) -> Outcome:
        keys.before_erase(
            view, volume, lambda: (pool.group, pool.current(volume))
        )
        stop = functools.partial(self._must_stop, view)
        freed = pool.reclaim(
            volume, pools.Turn(seconds, stop, self.drive, self.idle)
        )
        if not space.is_free_space(volume):
            return Outcome.FREED if freed else Outcome.ADVANCED
        if freed:
            zeroed = dataclasses.replace(volume, erased=pool.group.clean)
            if space.unerased(zeroed):
                self._futile += (zeroed,)
        else:
            with view.locked(volume.name):
                pool.remove(volume, erased=False)
        return Outcome.ADVANCED

    def _must_stop(self, view: survey.Survey, drive: str) -> bool:
        return self.stopping() or view.names.is_flagged(locks.URGENT, drive)

    def _pool(self, view: survey.Survey) -> pools.Pool[Any] | None:
        for group in view.groups:
            usable = (d.id for d in group.drives if d.disk and not d.problem)
            if self.drive in usable and not group.broken:
                return kinds.pool(view, group)
        return None

    def _is_owed(self, pool: pools.Pool[Any]) -> bool:
        return any(self.drive == p.drive for p in pool.group.owed) or any(
            v.unerasable and self.drive in v.drives for v in pool.volumes
        )

    def _has_failed(self, name: str) -> bool:
        since = time.monotonic() - self._failed.get(name, -math.inf)
        return since < _RETRY_SECONDS

    def _is_next_for(self, volume: model.Volume) -> bool:
        """A volume on several drives passes from one eraser to the next."""
        drive, _ = (space.left_to_erase(volume) or volume.pieces)[0]
        return drive == self.drive


def _rank(volume: model.Volume) -> tuple[bool, int]:
    """A key that a kill has left comes first, then what frees room soonest."""
    left = sum(size for _, size in space.left_to_erase(volume))
    return not space.has_key(volume), left


def _lock(stack: contextlib.ExitStack, view: survey.Survey, name: str) -> bool:
    try:
        stack.enter_context(view.names.erasing(name, wait=False))
    except locks.Timeout:
        return False
    return True
