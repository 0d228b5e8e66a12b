"""Deciding how to make a block copy gain on its guest. No I/O."""

import dataclasses

#: The lowest limit of a guest's writes, in bytes a second.
FLOOR = 16 << 10
#: The guest's writes are held only for so much work of the copy, in seconds.
LITTLE_SECONDS = 0.5
# Slowing the guest does nothing for a copy that has stood still so long.
_STALL_SECONDS = 5.0
_STEP_SECONDS = 1.0


@dataclasses.dataclass(frozen=True)
class Sample:
    """A disk's counters at one moment, in bytes."""

    at: float
    copied: int
    left: int
    #: By the guest.
    written: int
    #: The copy has caught up at least once.
    ready: bool


@dataclasses.dataclass(frozen=True)
class Pace:
    """In bytes a second. None is no limit."""

    #: The limit of the guest's writes.
    guest: int | None = None
    #: The limit of the copy.
    copy: int | None = None
    #: What the copy has lately done.
    achieved: float = 0.0
    #: What the guest has lately added to the copy's work.
    dirtied: float = 0.0

    @property
    def extra(self) -> int:
        """What the copy may do beyond the host's share, or it would not end.

        A guest that cannot be slowed further leaves most of its own unused.
        """
        return int(self.dirtied) if self.guest == FLOOR else 0

    def is_little(self, now: Sample) -> bool:
        return now.ready and now.left <= self.achieved * LITTLE_SECONDS


def step(
    pace: Pace, then: Sample, now: Sample, rate: int | None
) -> Pace | None:
    """Return the next pace, or None if it is too early to tell.

    :param rate: what the operator allows for the disk's old data. The guest's
        new writes come on top, so a low rate slows no guest.
    """
    seconds = now.at - then.at
    copied = now.copied - then.copied
    if not copied:
        if seconds < _STALL_SECONDS:
            return None
        return dataclasses.replace(pace, guest=None, achieved=0.0)
    if seconds < _STEP_SECONDS:
        return None
    achieved = copied / seconds
    if not then.copied:
        # QEMU had not sized the job up yet.
        return dataclasses.replace(pace, achieved=achieved)
    gain = (then.left - now.left) / seconds
    writes = (now.written - then.written) / seconds
    guest, copy = pace.guest, None if now.ready else pace.copy
    wanted = min(achieved / 4, rate / 2 if rate else achieved)
    if Pace(achieved=achieved).is_little(now):
        pass
    elif gain < wanted:
        if copy and achieved > 0.7 * copy:
            copy *= 2
        elif writes:
            # A small write makes a whole chunk dirty, so the copy's own speed
            # is only an upper bound.
            guest = max(int(min(writes, achieved, guest or writes) / 2), FLOOR)
    elif gain - pace.extra > 3 * wanted and now.left > 10 * gain:
        # A burst must not cost the guest its speed for the rest of the copy.
        if guest:
            guest = None if guest > 4 * achieved else guest * 2
        elif copy and rate:
            copy = max(copy * 3 // 4, rate)
    return Pace(guest, copy, achieved, max(achieved - gain, 0))
