"""Reading, changing and storing one set's record, under a short lock.

Nothing here looks at the disk groups, so the watcher can record a failure
while a slow change holds the set's other lock.
"""

from collections.abc import Callable
from collections.abc import Collection
from collections.abc import Iterable
from collections.abc import Mapping
import contextlib
import dataclasses
import logging
import time

from nova_serials.groups import model as groups_model
from nova_serials.groups import naming
from nova_serials.host import process
from nova_serials.host import sysfs
from nova_serials.host.devices import mdadm
from nova_serials.host.locking import locks
from nova_serials.replicas.record import checks
from nova_serials.replicas.record import copies
from nova_serials.replicas.record import stops
from nova_serials.replicas.rules import assembly
from nova_serials.replicas.rules import model
from nova_serials.replicas.rules import status
from nova_serials.replicas.rules import steps

LOG = logging.getLogger(__name__)

_LOCK_SECONDS = 120

Change = Callable[[model.ReplicaSet], model.ReplicaSet]
#: By the path of each replica's device.
Headers = Mapping[str, copies.Header]


@dataclasses.dataclass(frozen=True)
class SetSettings:
    """All that an operation on a set needs to know."""

    groups: groups_model.Settings
    state_path: str
    pause: bool
    #: A start after a crash does not wait for a missing replica.
    start_degraded: bool = False
    check_interval_days: int = 0


def read_headers(devices: Iterable[str]) -> Headers:
    headers = {device: copies.read_header(device) for device in devices}
    return {device: header for device, header in headers.items() if header}


def member_headers(
    array: mdadm.Array, unresponsive: Collection[str] = ()
) -> Headers:
    """Read the working members, except those on ``unresponsive`` disks."""
    return read_headers(
        sysfs.node(member.name)
        for member in array.members
        if member.present
        and not member.faulty
        and not (unresponsive and sysfs.lies_on(member.name, unresponsive))
    )


def newest(
    on_host: copies.Copy | None, headers: Headers
) -> model.ReplicaSet | None:
    """Return the newest record. The host's copy says which set is meant."""
    uid = on_host.record().uid if on_host else None
    copies = [on_host] + [
        header.copy for header in headers.values() if uid in (None, header.uid)
    ]
    # Of two that are equal, max() takes the first.
    best = max(filter(None, copies), key=lambda c: c.version, default=None)
    return best.record() if best else None


class StoredSet:
    def __init__(
        self, settings: SetSettings, record: model.ReplicaSet
    ) -> None:
        self.settings = settings
        self.record = record
        #: These two are None while the set is not running.
        self.array: mdadm.Array | None = None
        self.kernel: model.KernelState | None = None
        self._headers: Headers = {}
        self._on_host = copies.HostCopies(settings.state_path)

    def _locked(self) -> contextlib.AbstractContextManager[None]:
        return locks.held(
            self.settings.groups.lock_path,
            locks.MIRROR_RECORD.of(self.record.name),
            timeout=_LOCK_SECONDS,
        )

    def observe(self, unresponsive: Collection[str]) -> None:
        """Bring the record up to date in memory only."""
        self._look(unresponsive)
        self.record = status.observe(self.record, self.kernel, time.time())

    def _look(self, unresponsive: Collection[str] = ()) -> None:
        self.array = mdadm.read(self.record.array)
        headers = (
            member_headers(self.array, unresponsive) if self.array else {}
        )
        self._headers = {
            device: header
            for device, header in headers.items()
            if header.uid == self.record.uid
        }
        self.kernel = (
            _kernel_state(self.array, self._headers) if self.array else None
        )
        latest = newest(self._on_host.read(self.record.name), self._headers)
        if (
            latest
            and latest.uid == self.record.uid
            and latest.version >= self.record.version
        ):
            self.record = latest

    def refresh(self, change: Change | None = None) -> None:
        """Observe the array, make a change, and store what is new."""
        with self._locked():
            self._refresh(change)

    def note_event(self, kind: str, reason: str, message: str) -> None:
        self.refresh(
            lambda r: r.with_event(time.time(), kind, reason, message)
        )

    def _refresh(self, change: Change | None = None) -> None:
        self._look()
        now = time.time()
        if self.kernel is None:
            # These replicas may be stale, so their record must not advance.
            if change:
                self.record = change(self.record)
                self._save_on_host(required=False)
            return
        # Whoever has started it, no earlier stop proves anything now.
        stops.forget(self.settings.state_path, self.record.name)
        record = status.observe(self.record, self.kernel, now)
        if self._fail_intruders(record, self.kernel):
            self._refresh(change)
            return
        if change:
            record = status.observe(change(record), self.kernel, now)
        record = status.apply_policy(record, self.settings.pause, now)
        # Before the record, which a sick drive may be slow to take.
        if record.status.paused != self.kernel.writes_held:
            mdadm.hold_writes(record.array, record.status.paused)
        self._advance(record)
        self._save_on_host(required=False)
        dead = self._save_on_replicas(self._headers)
        if any(self._fail(sysfs.kernel_name(device)) for device in dead):
            self._refresh()

    def _fail_intruders(
        self, record: model.ReplicaSet, kernel: model.KernelState
    ) -> bool:
        if record.status.phase == model.INIT:
            return False
        legs = [x for x in steps.intruders(record, kernel) if not x.faulty]
        for leg in legs:
            mdadm.fail(record.array, leg.member)
        return bool(legs)

    def fail(self, member: str) -> bool:
        """Fail a member, unless the data would not be whole without it."""
        with self._locked():
            return self._fail(member)

    def _fail(self, member: str) -> bool:
        self._look()
        if self.kernel is None:
            return False
        record = status.observe(self.record, self.kernel, time.time())
        for leg in self.kernel.legs:
            if leg.member == member and not leg.faulty:
                if not steps.can_spare(record, self.kernel, leg):
                    return False
                mdadm.fail(record.array, member)
        return True

    def commit(self, record: model.ReplicaSet, headers: Headers) -> None:
        """Store a decision about a stopped set, on the host without fail."""
        with self._locked():
            before = self.record
            self._advance(record)
            try:
                self._save_on_host(required=True)
            except process.HostError:
                self.record = before
                raise
            self._save_on_replicas(headers)

    def note_stop(self, current: assembly.Found) -> None:
        with self._locked():
            stops.note(self.settings.state_path, self.record, current)

    def forget(self) -> None:
        with self._locked():
            stops.forget(self.settings.state_path, self.record.name)
            checks.forget(self.settings.state_path, self.record.name)
            self._on_host.remove(self.record.name)

    def _advance(self, record: model.ReplicaSet) -> None:
        if record == self.record:
            return
        for event in record.events:
            if event not in self.record.events:
                LOG.info(
                    '%s: %s: %s', record.name, event.reason, event.message
                )
        generation = self.record.generation + 1
        self.record = dataclasses.replace(record, generation=generation)

    def _save_on_host(self, required: bool) -> None:
        old = self._on_host.read(self.record.name)
        try:
            if old is None or old.record() != self.record:
                self._on_host.write(
                    self.record.name, copies.Copy.of(self.record)
                )
        except OSError as error:
            trouble = (
                f'Cannot write in {self.settings.state_path}: '
                f'{error.strerror}; repair it, or set [replicas] state_path'
            )
            if required:
                raise process.HostError(trouble) from error
            # A full root file system must not hold up a repair.
            LOG.warning('%s', trouble)

    def _save_on_replicas(self, headers: Headers) -> list[str]:
        """Update the replicas that are behind; return those that are dead."""
        # Whoever found Init on a stale replica would recreate the set.
        if self.record.status.phase == model.INIT:
            return []
        dead = []
        for device, header in headers.items():
            if header.copy and header.copy.version >= self.record.version:
                continue
            try:
                copies.write_copy(device, header, copies.Copy.of(self.record))
            except OSError as error:
                if not copies.is_dead(error):
                    raise
                dead.append(device)
        return dead


def _kernel_state(array: mdadm.Array, headers: Headers) -> model.KernelState:
    legs = []
    for member in array.members:
        header = headers.get(sysfs.node(member.name))
        block = header.superblock if header else None
        legs.append(
            model.Leg(
                member.name,
                naming.parse(header.volume).id if header else None,
                assembly.guid_of(block) if block else '',
                member.in_sync,
                member.faulty,
                member.bad_blocks,
            )
        )
    return model.KernelState(
        array.size, array.slots, tuple(legs), array.syncing, array.writes_held
    )
