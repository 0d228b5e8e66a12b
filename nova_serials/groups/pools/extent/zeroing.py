"""Zeroing retired volumes and free space, outside the host's lock.

The work is done in turns. Each zeroes for a while, in short steps, and then
records on the drive how far it has come. Between two steps it gives way to a
create that wants the volume or the drive.
"""

from collections.abc import Iterator
import contextlib
import dataclasses
import math
import os
import time

from nova_serials.groups import backend
from nova_serials.groups import extents
from nova_serials.groups import model
from nova_serials.groups.pools import audit
from nova_serials.groups.pools import host_work
from nova_serials.groups.pools import pool as pools
from nova_serials.groups.pools import space
from nova_serials.groups.pools import write_faults
from nova_serials.groups.reading import progress
from nova_serials.host import threads
from nova_serials.host.devices import blockio
from nova_serials.host.locking import locks

# A guest's read may have to wait for one step.
_IDLE_STEP_SECONDS = 0.1
_STEP_SECONDS = 0.5
_LARGEST_STEP = 4 << 30


@dataclasses.dataclass
class Erase:
    """The zeroing of one ``ERASING`` volume, whose name the caller holds."""

    pool: pools.Pool[backend.Backend]
    volume: model.Volume
    #: The parts that read as zeros, whether recorded or not.
    done: tuple[extents.Extent, ...] = ()
    turn: pools.Turn = pools.Turn(math.inf)  # noqa: RUF009

    @property
    def is_complete(self) -> bool:
        return not extents.subtract(self.volume.parts, self.done)

    def zero(self, stop: pools.Stop, seconds: float = math.inf) -> None:
        """Take a step at least, and continue unless told to leave a drive."""
        with contextlib.ExitStack() as stack:
            with self.pool.view.locked(self.volume.name):
                self.volume = self.pool.current(self.volume)
                write_faults.refuse(self.pool.group, self.volume.drives)
                self.done = extents.merge([*self.done, *self.volume.erased])
                driver = self.pool.driver(self.volume.drives)
                descriptor = stack.enter_context(
                    driver.open_for_erasing(self.volume)
                )
            suspects = set(self.volume.drives)
            stack.enter_context(
                write_faults.watching(self.pool.view, suspects)
            )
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
                start, view = part.start, self.pool.view
                with host_work.throttled(
                    view.settings, part.drive, view=view
                ) as allowed:
                    while size := min(meter.step, part.end - start):
                        late = time.monotonic() > deadline
                        if not first and (late or stop(part.drive)):
                            return
                        at = offset + start - part.start
                        size = allowed.take(size)
                        blockio.zero_step(descriptor, at, size, self.turn.idle)
                        step = extents.Extent(part.drive, start, size)
                        self.done = extents.merge([*self.done, step])
                        meter.add(size)
                        self.turn.on_step(size)
                        start, first = step.end, False

    def _flush(self, descriptor: int, suspects: set[str]) -> None:
        try:
            threads.offload(os.fsync, descriptor)
        except OSError:
            # A flush goes to all the volume's drives, written or not.
            suspects.update(self.volume.drives)
            raise

    def complete(self, stop: pools.Stop) -> None:
        """Zero all of it unless told to stop, and keep the volume."""
        began = time.monotonic()
        while True:
            self.zero(stop, pools.turn_length(time.monotonic() - began))
            if self.is_complete or any(map(stop, self.volume.drives)):
                return
            with self.pool.view.locked(self.volume.name):
                self._record()

    def take_turn(self) -> bool:
        """Zero for a while, and tell whether the volume is gone."""
        name, turn, flags = self.volume.name, self.turn, self.pool.view.names

        def must_stop(drive: str) -> bool:
            return turn.stop(drive) or flags.is_flagged(locks.WANTED, name)

        self.zero(
            lambda d: turn.only not in (None, d) or must_stop(d), turn.seconds
        )
        while True:
            with self.pool.view.locked(name):
                if self.is_complete:
                    if not space.is_free_space(self.volume):
                        self.pool.log(self.volume, audit.Method.ZEROS)
                    self.pool.remove(self.volume, erased=True)
                    return True
                recorded = self._record()
            if recorded or any(map(must_stop, self.volume.drives)):
                return False
            # The next turn would repeat the work, so this one must not end.
            self.zero(must_stop)

    def _record(self) -> bool:
        """Store the progress, and tell whether that has worked."""
        volume = self.volume

        def record(driver: backend.Backend) -> None:
            # Were the record lost, such a volume could be used again.
            if not volume.unwanted:
                driver.record_erased(volume, self.done)

        self.pool.change(volume.drives, record)
        return not extents.subtract(
            self.done, self.pool.current(volume).erased
        )

    @contextlib.contextmanager
    def _metering(self, drive: str) -> Iterator['_Meter']:
        meter = _Meter(
            self.pool.view.settings.lock_path, drive, self.turn.idle
        )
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
