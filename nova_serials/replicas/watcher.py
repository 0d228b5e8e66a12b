"""``replica watch``: noticing failures, and finishing what is under way."""

from collections.abc import Callable
import contextlib
import functools
import itertools
import logging
import select
import threading
import time

from nova_serials import exceptions
from nova_serials.groups import errors
from nova_serials.groups import naming
from nova_serials.host import process
from nova_serials.host import sysfs
from nova_serials.host import threads
from nova_serials.host.devices import mdadm
from nova_serials.host.locking import locks
from nova_serials.replicas.operations import checking
from nova_serials.replicas.operations import lifecycle
from nova_serials.replicas.operations import rebuilding
from nova_serials.replicas.operations import reconciler

# Imported now, or the first failure would wait for it.
from nova_serials.replicas.record import codec  # noqa: F401
from nova_serials.replicas.record import copies
from nova_serials.replicas.record import inventory
from nova_serials.replicas.record import records
from nova_serials.replicas.rules import model
from nova_serials.replicas.rules import steps

LOG = logging.getLogger(__name__)

# md wakes us for a failure, but not for a bad block, nor for a drive that is
# pulled from an idle array.
_TICK_MS = 250
_SWEEP_SECONDS = 60
_STAGGER_SECONDS = 1
_STOP_SECONDS = 120


def arrays_in(mdstat: str) -> dict[str, str]:
    """Return what /proc/mdstat says of each of our arrays, less progress."""
    lines = mdstat.splitlines()
    return {
        line.split()[0]: line + following
        for line, following in itertools.pairwise(lines)
        if line.startswith(model.ARRAY_PREFIX)
    }


def _states(mdstat: str) -> dict[str, str]:
    return {
        array: said + mdadm.bad_blocks(array)
        for array, said in arrays_in(mdstat).items()
    }


def _is_shutting_down() -> bool:
    try:
        state = process.run(['systemctl', 'show', '--property=SystemState'])
    except process.HostError:
        return False
    return state.strip() == 'SystemState=stopping'


class Watcher:
    def __init__(
        self,
        settings: Callable[[], records.SetSettings],
        report: Callable[[str, model.Event], None],
        is_swap: Callable[[str], bool],
    ) -> None:
        self._read_settings = settings
        self._settings = settings()
        self._report = report
        self._is_swap = is_swap
        self._stop = threading.Event()
        self._choosing = threading.Lock()
        self._on_host = copies.HostCopies(self._settings.state_path)
        self._jobs = threads.Jobs()
        self._names: dict[str, str] = {}
        self._started: set[str] = set()
        self._since = time.time()
        self._reported: dict[str, float] = {}
        self._reporting = threading.Lock()

    def run(self, stop: threading.Event) -> None:
        reconciler.require_md()
        self._stop = stop
        arrays: dict[str, str] = {}
        disks: tuple[str, ...] = ()
        next_sweep = 0.0
        with open(mdadm.STATUS, 'rb', buffering=0) as mdstat:
            poller = select.poll()
            poller.register(mdstat, select.POLLPRI)
            while not stop.is_set():
                mdstat.seek(0)
                before, arrays = arrays, _states(mdstat.read().decode())
                had, disks = disks, sysfs.entries(sysfs.BLOCK)
                pulled = any(
                    not name.startswith(('md', 'dm-'))
                    for name in set(had) - set(disks)
                )
                for array, state in arrays.items():
                    if pulled or before.get(array) != state:
                        self._changed(array)
                for array in before.keys() - arrays.keys():
                    self._stopped(array)
                if time.monotonic() >= next_sweep:
                    next_sweep = time.monotonic() + _SWEEP_SECONDS
                    self._jobs.request('look for sets', self._sweep)
                poller.poll(_TICK_MS)
        if _is_shutting_down():
            self._stop_all()

    def _stop_all(self) -> None:
        """The guests are down by now, and a drive may not come up again."""
        view = self._inventory()
        names = view.names()
        # Each has a thread, so that a hung drive costs no other its note.
        stopping = threads.Jobs()

        def stop(name: str) -> None:
            own = inventory.Inventory(self._settings, view.survey.known)
            lifecycle.stop(own, name)

        for name in names:
            stopping.request(f'stop {name}', functools.partial(stop, name))
            stopping.wait(_STAGGER_SECONDS)
        stopping.wait(_STOP_SECONDS)

    def _stopped(self, array: str) -> None:
        """Note a stop that somebody else has made, such as with mdadm."""

        def note(name: str) -> None:
            with (
                contextlib.suppress(errors.VolumeNotFound),
                lifecycle.opened(self._inventory(), name) as work,
            ):
                if work.stored.array is None:
                    work.stop()

        if name := self._names.pop(array, None):
            self._jobs.request(f'note the stop of {name}', lambda: note(name))

    def _inventory(self) -> inventory.Inventory:
        return inventory.Inventory(self._settings)

    def _changed(self, array: str) -> None:
        self._jobs.request(f'look at {array}', lambda: self._notice(array))

    def _notice(self, array: str) -> None:
        """Record what has happened, without waiting for a scan or a change."""
        running = mdadm.read(array)
        if running is None:
            return
        headers = records.member_headers(running)
        for header in headers.values():
            self._names[array] = naming.mirror_of(header.volume) or ''
        name = self._names.get(array)
        record = name and records.newest(self._on_host.read(name), headers)
        if name and record:
            stored = records.StoredSet(self._settings, record)
            stored.refresh()
            self._tell(stored.record)
            self._started.add(name)
            self._follow_rebuild(stored.record)
            if stored.kernel and steps.next_step(stored.record, stored.kernel):
                self._jobs.request(
                    f'update {name}', lambda: self._update(name)
                )

    def _follow_rebuild(self, record: model.ReplicaSet) -> None:
        if mdadm.is_busy(record.array):
            self._jobs.request(
                f'limit the rebuild of {record.name}',
                lambda: rebuilding.follow(
                    self._settings.groups, record, self._stop
                ),
            )

    def _update(self, name: str) -> None:
        try:
            with lifecycle.opened(self._inventory(), name) as work:
                work.run()
                self._tell(work.record)
        except errors.VolumeNotFound:
            self._started.discard(name)

    def _sweep(self) -> None:
        self._settings = self._read_settings()
        view = self._inventory()
        for name in view.names():
            try:
                self._visit(view, name)
            except (locks.Timeout, errors.VolumeNotFound):
                continue
            except (exceptions.Error, OSError) as error:
                LOG.warning('%s: %s', name, error)

    def _visit(self, view: inventory.Inventory, name: str) -> None:
        stored = view.get(name)
        self._tell(stored.record)
        self._follow_rebuild(stored.record)
        if reconciler.Reconciler(view, stored).is_at_rest():
            if checking.is_due(stored, time.time()):
                self._jobs.request(
                    f'check {name}', lambda: self._check(stored)
                )
            return
        with lifecycle.opened(self._inventory(), name, timeout=0) as work:
            # One that was running has been stopped on purpose.
            if name not in self._started and not self._stop.is_set():
                work.start()
            work.run()
            self._tell(work.record)

    def _check(self, stored: records.StoredSet) -> None:
        lock_path, name = stored.settings.groups.lock_path, stored.record.name
        drives = checking.drives_of(stored.record)
        # Its drives are busy, so a later sweep will ask again.
        with (
            contextlib.suppress(locks.Timeout),
            contextlib.ExitStack() as stack,
        ):
            with self._choosing:
                stack.enter_context(
                    checking.occupying(lock_path, drives, alone=True)
                )
            if checking.is_due(stored, time.time()):
                checking.run(stored, self._is_swap(name), resume=True)
                self._tell(stored.record)

    def _tell(self, record: model.ReplicaSet) -> None:
        with self._reporting:
            since = self._reported.get(record.name, self._since)
            for event in record.events:
                if event.time > since:
                    self._report(record.name, event)
                    self._reported[record.name] = event.time
