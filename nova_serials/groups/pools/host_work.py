"""How fast a job of the host may go: an erase, a copy, a rebuild, a check.

The jobs on a drive divide evenly what ``shares`` leaves to the host. They
count each other through the lock file, in which each holds one byte that also
tells when it last asked. So a job that is killed, or waits for something else,
soon takes nothing from the others.
"""

import collections
from collections.abc import Collection
from collections.abc import Iterator
from collections.abc import Mapping
from collections.abc import Sequence
import contextlib
import secrets
import threading
import time
from typing import NamedTuple

from nova_serials.groups import model
from nova_serials.groups import naming
from nova_serials.groups import shares
from nova_serials.groups.ownership import drive_record
from nova_serials.groups.reading import survey
from nova_serials.host import throttle
from nova_serials.host.locking import locks

# A request takes the drive this long, unless one of any size takes longer.
_REQUEST_SECONDS = 0.002
_BLOCK = 4096
_LARGEST_REQUEST = 4 << 20
# For so long after it has asked, a job counts.
_COUNTED_SECONDS = 5
_BYTES_A_SECOND = 1 << 20
# Only a directory's room changes with no trace in the host's record.
_READ_SECONDS = 60


class Use(NamedTuple):
    """One stream of a job's requests to a drive."""

    drive: shares.Drive
    #: What the jobs on that drive divide, as this one sees it.
    left: shares.Share


def uses(
    groups: Sequence[model.Group],
    moving: Mapping[str, str],
    places: Collection[str],
    idle: Collection[str] = (),
) -> list[Use]:
    """Return where a job could be in a volume's way. Pure.

    :param places: names of volumes and mirrors, and ids of drives.
    :param idle: those of the names that no guest uses, and whose shares the
        job may therefore have.
    """
    division = shares.divide(shares.drives_of(groups, moving))
    found: list[tuple[str, list[str]]] = [(place, []) for place in places]
    for volume in (volume for group in groups for volume in group.volumes):
        name = naming.mirror_of(volume.name) or volume.name
        if name in places and volume.state != model.ERASING:
            own = [moving.get(name, name)] * (name in idle)
            found += [(member, own) for member in volume.drives]
    return [
        Use(drive, division.left(drive, own))
        for member, own in found
        if (drive := division.drive(member)) and drive.volumes.keys() - {*own}
    ]


def limit_of(parts: Collection[tuple[Use, int]]) -> throttle.Limit | None:
    """Return the limit for some uses, each with its drive's jobs. Pure."""
    if not parts:
        return None
    request = min(_request(use.drive) for use, _ in parts)
    return throttle.Limit(
        min(max(_rate(use.left, request) // jobs, 1) for use, jobs in parts),
        request,
        max(use.left.iops and jobs / use.left.iops for use, jobs in parts)
        + 0.0,
    )


def _request(drive: shares.Drive) -> int:
    brief = int(drive.speed.bandwidth * _REQUEST_SECONDS)
    size = max(brief, drive.request_size or shares.REQUEST_SIZE)
    return min(size + -size % _BLOCK, _LARGEST_REQUEST)


def _rate(left: shares.Share, request: int) -> int:
    counted = left.iops * min(left.request_size, request)
    return throttle.lowest(left.bandwidth, counted) or 1


class Job(contextlib.AbstractContextManager['Job']):
    """It needs root, and its caller must not hold the host's lock.

    :param view: has just read the job's drives, which saves doing so again.
    """

    def __init__(
        self,
        settings: model.Settings,
        places: Collection[str],
        idle: Collection[str] = (),
        view: survey.Survey | None = None,
    ) -> None:
        self._settings, self._places, self._idle = settings, places, idle
        self._known = view.known if view else survey.Known()
        self._uses: list[Use] = []
        self._read_at: object = None
        self._marks = contextlib.ExitStack()
        self._lock = threading.Lock()
        self._ended = False
        if view and any(spec.speed for spec in settings.groups):
            self._take_in(view)

    def __exit__(self, *exc_info: object) -> None:
        with self._lock, self._marks:
            self._ended = True

    def limit(self) -> throttle.Limit | None:
        settings = self._settings.now()
        if not any(spec.speed for spec in settings.groups):
            self._uses, self._read_at = [], None
        elif self._read_at != _moment(settings):
            view = survey.Survey(settings, self._known)
            near = (m for use in self._uses for m in use.drive.members)
            with view.locked(*near, shared=True):
                self._take_in(view)
        with self._lock:
            jobs = self._count([_key(use.drive) for use in self._uses])
        return limit_of([(u, jobs[_key(u.drive)]) for u in self._uses])

    def _take_in(self, view: survey.Survey) -> None:
        moving = {move.copy: move.name for move in view.record.moves}
        self._uses = uses(view.groups, moving, self._places, self._idle)
        self._known = view.known
        self._read_at = _moment(view.settings, view.known.stamp)

    def _count(self, drives: Sequence[str]) -> Mapping[str, int]:
        """Mark this job on its drives, and count the marks on each."""
        jobs, now = collections.Counter(drives), int(time.monotonic())
        with self._marks.pop_all():
            if self._ended or not drives:
                return jobs
            lock_path = self._settings.lock_path
            file = self._marks.enter_context(locks.opened(lock_path))
            for drive in drives:
                span = _span(drive, now, now + 1)
                at = span.start + secrets.randbelow(len(span))
                file.take(range(at, at + 1), shared=True)
        for drive in jobs:
            lately = _span(drive, max(now - _COUNTED_SECONDS, 0), now + 2)
            jobs[drive] += _rivals(file, lately)
        return jobs


def _moment(settings: model.Settings, stamp: object = None) -> object:
    """Return what changes when the shares may have."""
    return (
        [spec for spec in settings.groups if not spec.shared],
        stamp or drive_record.stamp(settings.state_path),
        time.monotonic() // _READ_SECONDS,
    )


def _key(drive: shares.Drive) -> str:
    return min(drive.members)


def _span(drive: str, since: int, until: int) -> range:
    """Return a drive's bytes of the lock file, for these seconds."""
    base = locks.WORKING.of(drive).byte.start
    return range(
        base + since * _BYTES_A_SECOND, base + until * _BYTES_A_SECOND
    )


def _rivals(file: locks.LockFile, span: range) -> int:
    if not span or (at := file.rival(span)) is None:
        return 0
    sides = range(span.start, at), range(at + 1, span.stop)
    return 1 + sum(_rivals(file, side) for side in sides)


@contextlib.contextmanager
def throttled(
    settings: model.Settings,
    *places: str,
    view: survey.Survey | None = None,
) -> Iterator[throttle.Throttle]:
    """For a job of root's. ``volumes/throttles.py`` serves any user."""
    with Job(settings, places, view=view) as job:
        yield throttle.Throttle(job.limit)
