"""Zeroing retired volumes and free space, outside the host's lock.

The work is done in turns. Each zeroes for a while, in short steps, and then
records on the drive how far it has come. Between two steps it gives way to a
create that wants the volume or the drive.
"""

from collections.abc import Callable
from collections.abc import Iterator
import contextlib
import dataclasses
import enum
import logging
import math
import threading
import time

from nova_serials.groups import extents
from nova_serials.groups import model
from nova_serials.groups import names
from nova_serials.groups import pool as pools
from nova_serials.groups import progress
from nova_serials.groups import space
from nova_serials.groups import survey
from nova_serials.host import blockio
from nova_serials.host import locks

LOG = logging.getLogger(__name__)

# A guest's read may have to wait for one step.
_STEP_SECONDS = 0.1
_BUSY_SECONDS = 2
_LARGEST_STEP = 4 << 30
# So much free space is held by a stand-in at a time.
_LARGEST_PIECE = 64 << 30


class Outcome(enum.Enum):
    NOTHING_LEFT = enum.auto()
    #: Somebody else has the drive or the volume for now.
    BUSY = enum.auto()
    ADVANCED = enum.auto()
    #: A volume is gone.
    FREED = enum.auto()


def turn_length(worked: float) -> float:
    """A kill loses one turn: a tenth of the work, or two minutes at most."""
    return min(max(worked / 10, 3), 120)


@dataclasses.dataclass
class Erase:
    """The zeroing of one ``ERASING`` volume, whose name the caller holds."""

    host: survey.Survey
    pool: pools.Pool
    volume: model.Volume
    #: The parts that read as zeros, whether recorded or not.
    done: tuple[extents.Extent, ...] = ()
    #: Lets all other users of the drive go first.
    idle: bool = False
    #: Gets the size of each step.
    on_step: Callable[[int], object] = int

    @property
    def is_complete(self) -> bool:
        return not extents.subtract(self.volume.parts, self.done)

    def zero(
        self, stop: Callable[[str], bool], seconds: float = math.inf
    ) -> None:
        """Take a step at least, and go on unless told to leave a drive."""
        with contextlib.ExitStack() as stack:
            with self.host.locked(self.volume.name):
                self.volume = self.pool.current(self.volume)
                self.done = extents.merge([*self.done, *self.volume.erased])
                descriptor = stack.enter_context(
                    self.pool.open_for_erasing(self.volume)
                )
            # The wait for the lock must not use the time up.
            deadline, first = time.monotonic() + seconds, True
            for offset, part in extents.offsets_outside(
                self.volume.parts, self.done
            ):
                meter = stack.enter_context(self._metering(part.drive))
                start = part.start
                while size := min(meter.step, part.end - start):
                    late = time.monotonic() > deadline
                    if not first and (late or stop(part.drive)):
                        return
                    at = offset + start - part.start
                    blockio.zero(descriptor, at, size, self.idle)
                    step = extents.Extent(part.drive, start, size)
                    self.done = extents.merge([*self.done, step])
                    meter.add(size)
                    self.on_step(size)
                    start, first = step.end, False

    def take_turn(self, seconds: float, stop: Callable[[str], bool]) -> bool:
        """Zero for a while, and tell whether the volume is gone."""
        name = self.volume.name

        def must_stop(drive: str) -> bool:
            return stop(drive) or self.host.names.is_marked(names.WANTED, name)

        while True:
            self.zero(must_stop, seconds)
            with self.host.locked(name):
                if self.is_complete:
                    self.pool.remove(self.volume, erased=True)
                    return True
                recorded = self.pool.record_erased(self.volume, self.done)
            if recorded or any(map(must_stop, self.volume.drives)):
                return False
            # The next turn would begin anew, so this one must not end.
            seconds = math.inf

    @contextlib.contextmanager
    def _metering(self, drive: str) -> Iterator['_Meter']:
        meter = _Meter(self.host.settings.lock_path, drive)
        try:
            yield meter
        finally:
            meter.publish(unrecorded=0)


class _Meter:
    """Times the steps on one drive, to size the next and to tell the rate."""

    def __init__(self, lock_path: str, drive: str) -> None:
        self.step = model.MIB
        self._place = (lock_path, drive)
        self._bytes = 0
        self._rate = 0
        self._began = self._published = time.monotonic()

    def add(self, size: int) -> None:
        now = time.monotonic()
        self._bytes += size
        self._rate = int(self._bytes / max(now - self._began, 1e-6))
        fitting = int(self._rate * _STEP_SECONDS) // model.MIB * model.MIB
        self.step = max(min(fitting, 2 * self.step, _LARGEST_STEP), model.MIB)
        if now - self._published > 1:
            self._published = now
            self.publish(self._bytes)

    def publish(self, unrecorded: int) -> None:
        # The first second says more of the drive's cache than of the drive.
        if self._published > self._began:
            figures = progress.Progress(self._rate, unrecorded)
            progress.publish(*self._place, figures)


def take_turns(
    take_turn: Callable[[float], Outcome],
    stop: threading.Event | None = None,
) -> None:
    """Go on until nothing is left, or until stopped."""
    stop = stop or threading.Event()
    began = time.monotonic()
    while not stop.is_set():
        outcome = take_turn(turn_length(time.monotonic() - began))
        if outcome is Outcome.NOTHING_LEFT:
            return
        if outcome is Outcome.BUSY:
            stop.wait(_BUSY_SECONDS)


def finish(
    host: survey.Survey,
    name: str,
    wait: bool = True,
    on_step: Callable[[int], object] = int,
) -> None:
    """Erase and free all that is retired under a name.

    Without ``wait``, it is left to whoever else is at it.
    """
    began = time.monotonic()
    with contextlib.suppress(*() if wait else [locks.Timeout]):
        while True:
            with host.names.erasing(name, wait):
                with host.locked(name):
                    erase = _next_of(host, name)
                if erase is None:
                    return
                erase.on_step = on_step
                seconds = turn_length(time.monotonic() - began)
                freed = erase.take_turn(seconds, lambda drive: False)
                if freed and not _erasing(host, name):
                    return


def _erasing(
    host: survey.Survey, name: str
) -> list[tuple[model.Group, model.Volume]]:
    return [f for f in host.named(name) if f[1].state == model.ERASING]


def _next_of(host: survey.Survey, name: str) -> Erase | None:
    for group, volume in _erasing(host, name):
        pool = pools.Pool(host, group)
        if pool.has_drives_of(volume):
            return Erase(host, pool, volume)
        pool.remove(volume, erased=False)
    return None


@dataclasses.dataclass
class DriveEraser:
    """Erases one drive: its retired volumes first, then its free space."""

    drive: str
    idle: bool = True
    stopping: Callable[[], bool] = bool
    # Free space that a policy would not record as clean, and so would be
    # zeroed again and again.
    _futile: tuple[extents.Extent, ...] = ()

    def take_turn(self, host: survey.Survey, seconds: float) -> Outcome:
        if self._must_stop(host, self.drive):
            return Outcome.BUSY
        with host.locked(self.drive, shared=True):
            pool = self._pool(host)
        if pool is None:
            return Outcome.NOTHING_LEFT
        waiting = [
            volume
            for volume in pool.group.volumes
            if volume.state == model.ERASING
            and pool.has_drives_of(volume)
            and self._is_next_for(volume)
        ]
        # The smallest first, since it frees its room soonest.
        waiting.sort(key=lambda volume: extents.total(space.unerased(volume)))
        with contextlib.ExitStack() as stack:
            for volume in waiting:
                if not volume.reserved and _lock(stack, host, volume.name):
                    return self._erase(host, pool, volume, seconds)
            if waiting:
                return Outcome.BUSY
            if not (host.settings.erase_ahead and self._unzeroed(pool)):
                return Outcome.NOTHING_LEFT
            name = f'{space.FREE_SPACE}.{locks.byte_of(self.drive).start:x}'
            if not _lock(stack, host, name):
                return Outcome.BUSY
            with host.locked(self.drive):
                pieces = self._unzeroed(pool)[:1]
                if not pieces:
                    return Outcome.NOTHING_LEFT
                size = min(pieces[0].size, _LARGEST_PIECE)
                piece = dataclasses.replace(pieces[0], size=size)
                volume = pool.add_stand_in(model.Blueprint(name, (piece,)))
            return self._erase(host, pool, volume, seconds)

    def _erase(
        self,
        host: survey.Survey,
        pool: pools.Pool,
        volume: model.Volume,
        seconds: float,
    ) -> Outcome:
        erase = Erase(host, pool, volume, idle=self.idle)
        freed = erase.take_turn(
            seconds, lambda d: d != self.drive or self._must_stop(host, d)
        )
        if not space.is_free_space(volume):
            if freed:
                LOG.info('Erased volume %s', volume.name)
            return Outcome.FREED if freed else Outcome.ADVANCED
        if freed:
            lost = extents.subtract(volume.parts, pool.group.clean)
            self._futile = extents.merge([*self._futile, *lost])
        else:
            with host.locked(volume.name):
                pool.remove(volume, erased=False)
        return Outcome.ADVANCED

    def _must_stop(self, host: survey.Survey, drive: str) -> bool:
        return self.stopping() or host.names.is_marked(names.URGENT, drive)

    def _pool(self, host: survey.Survey) -> pools.Pool | None:
        for group in host.groups:
            usable = (d.id for d in group.drives if d.disk and not d.problem)
            if self.drive in usable and not group.broken:
                return pools.Pool(host, group)
        return None

    def _is_next_for(self, volume: model.Volume) -> bool:
        """A volume on several drives passes from one eraser to the next."""
        return (space.unerased(volume) or volume.parts)[0].drive == self.drive

    def _unzeroed(self, pool: pools.Pool) -> tuple[extents.Extent, ...]:
        unzeroed = space.unzeroed(pool.group, self.drive)
        return extents.subtract(unzeroed, self._futile)


def _lock(stack: contextlib.ExitStack, host: survey.Survey, name: str) -> bool:
    try:
        stack.enter_context(host.names.erasing(name, wait=False))
    except locks.Timeout:
        return False
    return True
