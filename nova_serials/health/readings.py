"""Reading the drives for a scrape, which must answer even if they do not.

A read from a hung drive cannot be interrupted, and its process cannot even
exit. So a child reads, and the scrape waits only for a while. The child goes
on alone, and leaves its reading for the next scrape that has no better one.
"""

from collections.abc import Iterator
import contextlib
import dataclasses
import gc
import logging
from logging import handlers
from multiprocessing import connection
import os
import sys
import time
from typing import NoReturn

from nova_serials import exceptions
from nova_serials.backups import watching
from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.health import metrics
from nova_serials.health import move_checks
from nova_serials.host import documents
from nova_serials.host import files
from nova_serials.host import mounts
from nova_serials.host import process
from nova_serials.host import retry
from nova_serials.host import sysfs
from nova_serials.host.devices import smart
from nova_serials.host.locking import locks
from nova_serials.moves.hosts import offers
from nova_serials.servers import disk_lists
from nova_serials.servers import orphans
from nova_serials.volumes import api
from nova_serials.volumes import group_keys
from nova_serials.volumes import keys
from nova_serials.volumes import overview as overviews
from nova_serials.volumes import relocation

LOG = logging.getLogger(__name__)

_VERSION = 1
_DAY = 24 * 3600
# If a drive hangs in the middle of one reading, the next can still name it.
_READERS = 2
# For nova-compute to say whether it works on a move.
_STATUS_SECONDS = 2


@dataclasses.dataclass(frozen=True)
class Reading:
    #: Seconds since 1970, or 0 if the drives were never read.
    began: float = 0
    samples: tuple[metrics.Sample, ...] = ()


class Late(exceptions.Error):
    """The drives were not read in the time that a scrape has."""


class Reader:
    """It forks, so its process should have no other threads."""

    def __init__(
        self, volumes: api.Volumes, instances_path: str, host: str = ''
    ) -> None:
        self._backups = watching.Folder(instances_path, host)
        self._compute = offers.Client(instances_path, host)
        self._volumes = volumes
        self._instances_path = instances_path
        groups = volumes.groups
        self._lock_path = groups.lock_path
        # Compute services may share their locks, and never their records.
        self._service = locks.digest(groups.state_path)
        self._path = os.path.join(self._lock_path, f'metrics-{self._service}')

    def last(self) -> Reading:
        """Return the newest reading that any process has finished."""
        with (
            contextlib.suppress(
                OSError, documents.Damaged, documents.UnknownVersion
            ),
            open(self._path, 'rb') as file,
        ):
            return documents.decode(file.read(), Reading, [_VERSION])
        return Reading()

    @process.as_host_error()
    def read(self, seconds: float) -> Reading:
        """Return a new reading, or raise ``Late`` after so many seconds."""
        deadline = time.monotonic() + seconds
        late = Late(
            f'The drives were not read within {seconds:g} seconds, so the '
            'metrics are old or absent; look for a hung drive, or raise '
            '--timeout'
        )
        places = [
            locks.READER.of(self._service, n).byte for n in range(_READERS)
        ]
        with locks.opened(self._lock_path) as file:
            if not retry.until(lambda: any(map(file.take, places)), seconds):
                raise late
            ours, theirs = connection.Pipe(duplex=False)
            with theirs:
                if not (child := os.fork()):
                    self._be_the_child(theirs, file.descriptor)
        with ours:
            if not ours.poll(max(deadline - time.monotonic(), 0)):
                raise late
            try:
                outcome, warnings = ours.recv()
            except EOFError:
                outcome, warnings = 'The reader was killed; see dmesg', []
        os.waitpid(child, 0)
        for warning in warnings:
            LOG.warning('%s', warning)
        if not isinstance(outcome, Reading):
            raise exceptions.Error(outcome)
        return outcome

    def _be_the_child(
        self, parent: connection.Connection, lock: int
    ) -> NoReturn:
        try:
            # Or the garbage collector would copy all the parent's pages.
            gc.freeze()
            _detach(parent.fileno(), lock)
            log = handlers.BufferingHandler(sys.maxsize)
            log.setLevel(logging.WARNING)
            logging.getLogger().handlers = [log]
            outcome: Reading | str
            try:
                outcome = self._take()
                self._keep(outcome)
            except exceptions.Error as error:
                outcome = str(error)
            except Exception as error:
                outcome = f'Cannot read the drives: {error!r}'
            parent.send((outcome, [line.getMessage() for line in log.buffer]))
        finally:
            os._exit(0)

    def _take(self) -> Reading:
        began, start = time.time(), time.monotonic()
        # Or a listener would keep an old groups file, and tell nobody.
        settings = self._volumes.groups.settings(strict=True)
        overview = self._volumes.overview()
        moving = [
            move.name
            for move in overview.moves
            if relocation.is_running(self._lock_path, move)
        ]
        interval = self._volumes.mirrors.settings().check_interval_days * _DAY
        facts = metrics.Facts(
            overview, (), moving, interval, _devices(overview)
        )
        # A host without servers need not have Nova's directory.
        if disk_lists.owned(overview):
            try:
                found = orphans.observe(overview, self._instances_path)
            except exceptions.Error as error:
                LOG.warning('Cannot count the orphans: %s', error)
                found = None
            facts = dataclasses.replace(facts, orphans=found)
        facts = dataclasses.replace(
            facts,
            backups=self._backups.servers(),
            health=_health(self._lock_path, overview),
            secrets=dict(_secrets(settings, overview)),
            rotating=keys.is_rotating(settings.state_path),
            host_moves=self._host_moves(),
        )
        samples = tuple(metrics.samples(facts))
        took = time.monotonic() - start
        return Reading(
            began, (('reading_duration_seconds', {}, took), *samples)
        )

    def _host_moves(self) -> list[move_checks.Move] | None:
        try:
            return list(move_checks.find(self._compute, _STATUS_SECONDS))
        except exceptions.Error as error:
            LOG.warning('%s', error)
            return None

    def _keep(self, reading: Reading) -> None:
        # A reader that has hung for long must not bring old values back.
        if reading.began < self.last().began <= time.time():
            return
        stored = documents.encode(_VERSION, vars(reading))
        # A full file system must not stop the metrics.
        with contextlib.suppress(OSError):
            files.replace(self._path, stored, 0o600)


def _health(
    lock_path: str, overview: overviews.Overview
) -> dict[str, smart.Health]:
    """Only a drive that has just been read is asked."""
    drives = [d for g in overview.groups for d in g.devices if d.disk]
    return smart.latest(lock_path, {d.id: d.hardware.disk for d in drives})


def _secrets(
    settings: model.Settings, overview: overviews.Overview
) -> Iterator[tuple[str, bool]]:
    """Tell whether each is usable, where there is one or should be."""
    state_path = settings.state_path
    if keys.encrypted(overview) or os.path.lexists(keys.path_of(state_path)):
        try:
            # A volume is opened only if the check value leaves a doubt.
            if not keys.load(state_path).is_noted():
                keys.examine(state_path, overview)
        except (keys.NoKey, OSError):
            yield '', False
        else:
            yield '', True
    for group in settings.shared:
        if overview.group(group.name).broken:
            continue
        try:
            path = group_keys.path_of(settings, group)
            if os.path.lexists(path) or group_keys.is_chosen(settings, group):
                group_keys.checked(settings, group)
                yield group.name, True
        except (keys.NoKey, OSError):
            yield group.name, False
        except errors.Unavailable as error:
            LOG.warning('Cannot check the secret of %s: %s', group.name, error)


def _devices(overview: overviews.Overview) -> dict[str, str]:
    """A file has the device of its file system, if that has one."""
    names = {}
    for volume in overview.volumes:
        if (path := volume.device) and not volume.shared:
            is_file = volume.medium == model.FILE
            with contextlib.suppress(OSError):
                names[path] = sysfs.kernel_name(
                    mounts.mount_of(path).source if is_file else path
                )
    return names


def _detach(*kept: int) -> None:
    """Let go of the parent's pipes and sockets, on which others may wait."""
    os.setsid()
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir('/proc/self/fd')):
        # Closing them would free numbers that Python's objects still use.
        if descriptor not in (null, *kept):
            os.dup2(null, descriptor, inheritable=False)
