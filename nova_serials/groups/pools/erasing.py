"""Zeroing retired volumes and free space, outside the host's lock.

The work is done in turns. Each zeroes for a while, in short steps, and then
records on the drive how far it has come. Between two steps it gives way to a
create that wants the volume or the drive.
"""

from collections.abc import Callable
from collections.abc import Iterator
import contextlib
import dataclasses
import logging
import math
import os
import time

from nova_serials.groups import extents
from nova_serials.groups import model
from nova_serials.groups.pools import pool as pools
from nova_serials.groups.pools import write_faults
from nova_serials.groups.reading import progress
from nova_serials.groups.reading import survey
from nova_serials.host import threads
from nova_serials.host.devices import blockio
from nova_serials.host.locking import locks

LOG = logging.getLogger(__name__)

# A guest's read may have to wait for one step.
_IDLE_STEP_SECONDS = 0.1
_STEP_SECONDS = 0.5
_LARGEST_STEP = 4 << 30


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
                self.pool.refuse_failing(self.volume.parts)
                self.done = extents.merge([*self.done, *self.volume.erased])
                descriptor = stack.enter_context(
                    self.pool.open_for_erasing(self.volume)
                )
            suspects = set(self.volume.drives)
            stack.enter_context(write_faults.watching(self.host, suspects))
            # Nothing counts as zeroed before the drive's cache is written.
            stack.callback(self._flush, descriptor, suspects)
            # The wait for the lock must not use the time up.
            deadline, first = time.monotonic() + seconds, True
            for offset, part in extents.offsets_outside(
                self.volume.parts, self.done
            ):
                meter = stack.enter_context(self._metering(part.drive))
                suspects.clear()
                suspects.add(part.drive)
                start = part.start
                while size := min(meter.step, part.end - start):
                    late = time.monotonic() > deadline
                    if not first and (late or stop(part.drive)):
                        return
                    at = offset + start - part.start
                    blockio.zero_step(descriptor, at, size, self.idle)
                    step = extents.Extent(part.drive, start, size)
                    self.done = extents.merge([*self.done, step])
                    meter.add(size)
                    self.on_step(size)
                    start, first = step.end, False

    def _flush(self, descriptor: int, suspects: set[str]) -> None:
        try:
            threads.offload(os.fsync, descriptor)
        except OSError:
            # A flush goes to all the volume's drives, written or not.
            suspects.update(self.volume.drives)
            raise

    def complete(self, stop: Callable[[str], bool]) -> None:
        """Zero all of it unless told to stop, and keep the volume."""
        began = time.monotonic()
        while True:
            self.zero(stop, turn_length(time.monotonic() - began))
            if self.is_complete or any(map(stop, self.volume.drives)):
                return
            with self.host.locked(self.volume.name):
                self.pool.record_erased(self.volume, self.done)

    def take_turn(
        self,
        seconds: float,
        stop: Callable[[str], bool] = lambda drive: False,
        only: str | None = None,
    ) -> bool:
        """Zero for a while, and tell whether the volume is gone."""
        name = self.volume.name

        def must_stop(drive: str) -> bool:
            return stop(drive) or self.host.names.is_flagged(
                locks.WANTED, name
            )

        self.zero(lambda d: only not in (None, d) or must_stop(d), seconds)
        while True:
            with self.host.locked(name):
                if self.is_complete:
                    self.pool.remove(self.volume, erased=True)
                    return True
                recorded = self.pool.record_erased(self.volume, self.done)
            if recorded or any(map(must_stop, self.volume.drives)):
                return False
            # The next turn would begin anew, so this one must not end.
            self.zero(must_stop)

    @contextlib.contextmanager
    def _metering(self, drive: str) -> Iterator['_Meter']:
        meter = _Meter(self.host.settings.lock_path, drive, self.idle)
        try:
            yield meter
        finally:
            meter.publish(unrecorded=0)


class _Meter:
    """Times the steps on one drive, to size the next and to tell the rate."""

    def __init__(self, lock_path: str, drive: str, idle: bool) -> None:
        self.step = model.MIB
        self._seconds = _IDLE_STEP_SECONDS if idle else _STEP_SECONDS
        self._place = (lock_path, drive)
        self._bytes = 0
        self._rate = 0
        self._began = self._published = time.monotonic()

    def add(self, size: int) -> None:
        now = time.monotonic()
        self._bytes += size
        self._rate = int(self._bytes / max(now - self._began, 1e-6))
        # Rounded up, or the time of a seek would keep the steps small.
        fitting = (
            int(self._rate * self._seconds) // model.MIB + 1
        ) * model.MIB
        self.step = min(fitting, 2 * self.step, _LARGEST_STEP)
        if now - self._published > 1:
            self._published = now
            self.publish(self._bytes)

    def publish(self, unrecorded: int) -> None:
        # The first second says more of the drive's cache than of the drive.
        if self._published > self._began:
            figures = progress.Progress(self._rate, unrecorded)
            progress.publish(*self._place, figures)


def finish(
    host: survey.Survey,
    name: str,
    wait: bool = True,
    on_step: Callable[[int], object] = int,
) -> None:
    """Erase and free all that is retired under a name.

    Without ``wait``, it is left to whoever else is at it. What is on a failing
    drive stays.
    """
    if not wait and host.names.is_locked(name):
        LOG.info('Another process is erasing volume %s', name)
        return
    began = time.monotonic()
    while True:
        with host.names.erasing(name, wait=True):
            with host.locked(name):
                erase = _next_of(host, name)
            if erase is None:
                return
            erase.on_step = on_step
            try:
                freed = erase.take_turn(turn_length(time.monotonic() - began))
            except write_faults.WriteFailed:
                erase.pool.warn_if_unerasable(erase.volume)
                continue
            if freed and not _erasing(host, name):
                return


def _erasing(
    host: survey.Survey, name: str
) -> list[tuple[model.Group, model.Volume]]:
    return [f for f in host.named(name) if f[1].state == model.ERASING]


def _next_of(host: survey.Survey, name: str) -> Erase | None:
    for group, volume in _erasing(host, name):
        pool = pools.Pool(host, group)
        if not pool.has_drives_of(volume):
            pool.dissolve(volume)
        elif not volume.unerasable:
            return Erase(host, pool, volume)
    return None
