"""Gathering the facts of a live migration that no thread is driving."""

import dataclasses
import time
from typing import Any

from nova import context as nova_context
from nova import exception
from nova import objects
from nova.compute import task_states
from nova.compute import vm_states

from nova_serials.moves.hosts import live_plans
from nova_serials.moves.hosts import plans
from nova_serials.moves.hosts import questions
from nova_serials.moves.hosts.journal import Entry
from nova_serials.moves.hosts.journal import Role
from nova_serials.moves.hosts.live_plans import Guest
from nova_serials.moves.hosts.live_plans import Side
from nova_serials.moves.hosts.live_plans import Since
from nova_serials.moves.hosts.live_plans import Status
from nova_serials.moves.move import State
from nova_serials.virt.grouped import nova_records
from nova_serials.virt.grouped.live import live_guest

#: A healthy migration shows progress every five seconds, so nobody is asked.
QUIET_SECONDS = 12.0
OVERDUE_SECONDS = 60.0

_STATUSES = {
    'error': Status.BROKE_OFF,
    'completed': Status.COMPLETED,
    'failed': Status.ROLLED_BACK,
    'cancelled': Status.ROLLED_BACK,
}
_FAILED = ('error', 'failed', 'cancelled')
_ARRIVED = ('completed', 'done', 'finished', 'confirmed', 'reverted')
_ATTRIBUTES = ['flavor', 'info_cache', 'migration_context', 'system_metadata']


@dataclasses.dataclass(frozen=True)
class Records:
    """Nova's objects. A deleted server has none."""

    context: Any
    instance: Any = None
    migration: Any = None
    #: The server's later migrations that have not failed.
    later: tuple[Any, ...] = ()
    evacuation_failed: bool = False

    @classmethod
    def load(cls, entry: Entry) -> 'Records':
        context = nova_context.get_admin_context()
        try:
            instance = objects.Instance.get_by_uuid(
                context, entry.server, _ATTRIBUTES
            )
        except exception.InstanceNotFound:
            return cls(context)
        found = nova_records.migrations_of(context, entry.server)
        own = next((m for m in found if m.uuid == entry.migration), None)
        if own is None:
            return cls(context)
        since = sorted((m for m in found if m.id > own.id), key=lambda m: m.id)
        later = tuple(m for m in since if m.status not in _FAILED)
        failed = {m.migration_type for m in since if m.status in _FAILED}
        return cls(context, instance, own, later, 'evacuation' in failed)

    @property
    def status(self) -> Status:
        if self.migration is None:
            return Status.BROKE_OFF
        return _STATUSES.get(self.migration.status, Status.RUNNING)


@dataclasses.dataclass(frozen=True)
class Gathered:
    facts: live_plans.Facts
    records: Records
    #: The ``vm_state`` that the server is to end in.
    wanted: str


class Gatherer:
    def __init__(self, driver: Any) -> None:
        self._driver = driver
        # By migration: what was last seen of it, and since when.
        self._seen: dict[str, tuple[object, float]] = {}

    def gather(self, entry: Entry, ask: plans.Ask) -> Gathered:
        host = self._driver.virtapi._compute.host
        arriving = entry.role is Role.DESTINATION
        seen = live_guest.look(self._driver, entry.server, arriving)
        records = Records.load(entry)
        quiet = self._quiet(entry, seen, records)
        answer = None
        # First things first: an answer may take long.
        exposed = _is_exposed(entry, records, host, seen)
        if not exposed and _needs_answer(entry, records, host, quiet):
            answer = ask()
            if arriving:
                seen = live_guest.look(self._driver, entry.server, arriving)
            records = Records.load(entry)
            quiet = self._quiet(entry, seen, records)
        instance = records.instance
        destination = host if arriving else entry.other_host
        wanted = wanted_state(entry, instance, seen)
        silence = answer if isinstance(answer, questions.Silence) else None
        facts = live_plans.Facts(
            arriving=arriving,
            own=Side(entry.state, standing(entry, seen)),
            other=_side(answer),
            status=records.status,
            on_destination=bool(instance and instance.host == destination),
            since=_since(entry, records, host),
            active=seen.guest not in (Guest.ABSENT, Guest.STOPPED),
            needs_start=needs_start(wanted, seen) or 'held' in entry.data,
            exposed=_is_exposed(entry, records, host, seen),
            held=_is_held(entry, records, host, seen),
            overdue=quiet >= OVERDUE_SECONDS
            and not (silence and seen.receives),
            other_is_up=bool(
                silence
                and nova_records.is_up(records.context, entry.other_host)
            ),
            is_older=bool(silence and silence.is_older),
            silence=silence.reason if silence else '',
            shared='staying' in entry.data,
        )
        return Gathered(facts, records, wanted)

    def _quiet(
        self, entry: Entry, seen: live_guest.Seen, records: Records
    ) -> float:
        """Return for how long nothing has changed, by this host's clock."""
        migration, now = records.migration, time.monotonic()
        mark = seen, migration and (migration.status, migration.updated_at)
        known = self._seen.get(entry.migration)
        if known is None or known[0] != mark:
            known = self._seen[entry.migration] = mark, now
            self._forget_ended()
        return now - known[1]

    def _forget_ended(self) -> None:
        left = {entry.migration for entry in self._driver._journal.entries()}
        for migration in self._seen.keys() - left:
            self._seen.pop(migration, None)


def standing(entry: Entry | None, seen: live_guest.Seen) -> Guest:
    """libvirt forgets that it resumed a guest, once that is paused or off."""
    idle = seen.guest in (Guest.PAUSED, Guest.STOPPED)
    resumed = entry and entry.data.get('resumed')
    return Guest.RESUMED if idle and resumed else seen.guest


def wanted_state(entry: Entry, instance: Any, seen: live_guest.Seen) -> str:
    state = instance.vm_state if instance else vm_states.DELETED
    if state == vm_states.ERROR:
        state = vm_states.ACTIVE if entry.ran else vm_states.PAUSED
    if seen.powered_off and state == vm_states.ACTIVE:
        state = vm_states.STOPPED
    return str(state)


def needs_start(wanted: str, seen: live_guest.Seen) -> bool:
    if wanted == vm_states.PAUSED:
        return seen.guest is not Guest.PAUSED
    return wanted == vm_states.ACTIVE and not seen.is_running


def _needs_answer(
    entry: Entry, records: Records, host: str, quiet: float
) -> bool:
    if _since(entry, records, host) not in (Since.NOTHING, Since.BUSY):
        return False
    if entry.role is Role.SOURCE:
        return records.status is not Status.COMPLETED
    if records.status is Status.RUNNING:
        return entry.examined or quiet >= QUIET_SECONDS
    return records.status is Status.BROKE_OFF


def _side(answer: questions.Answer | questions.Silence | None) -> Side | None:
    if not isinstance(answer, questions.Answer):
        return None
    guest = Guest.__members__.get(str(answer.data.get('guest')), Guest.UNKNOWN)
    state = State(answer.state) if answer.state else None
    return Side(state, guest, answer.driven)


def _since(entry: Entry, records: Records, host: str) -> Since:
    instance = records.instance
    if instance is None or instance.vm_state == vm_states.DELETED:
        return Since.GONE
    moved = [m for m in records.later if m.status in _ARRIVED]
    replaced = entry.data.get('replaced')
    if moved or instance.host not in (host, entry.other_host):
        # A cold move keeps its source's disks, and removes them itself.
        left = any(
            m.source_compute == host and m.migration_type != 'evacuation'
            for m in records.later
        )
        came = moved and moved[-1].dest_compute == host
        here = left or came or instance.host == host
        return Since.MOVED_AGAIN if here else Since.GONE
    if replaced and instance.host == host:
        return Since.MOVED_AGAIN
    for move in records.later:
        coming = move.dest_compute == host and not move.is_live_migration
        # An evacuation ends its task before it records the new host.
        if move.migration_type == 'evacuation':
            return Since.RETURNING if coming else Since.EVACUATING
        # Any other that was killed may never get another status.
        if coming and (instance.task_state or replaced):
            return Since.RETURNING
    own_task = instance.task_state in (None, task_states.MIGRATING)
    idle = own_task and not (records.later and instance.task_state)
    return Since.NOTHING if idle else Since.BUSY


def _is_exposed(
    entry: Entry, records: Records, host: str, seen: live_guest.Seen
) -> bool:
    instance = records.instance
    return bool(
        instance
        and (instance.host, instance.task_state) == (host, None)
        and seen.guest is Guest.STOPPED
        and needs_start(wanted_state(entry, instance, seen), seen)
    )


def _is_held(
    entry: Entry, records: Records, host: str, seen: live_guest.Seen
) -> bool:
    instance = records.instance
    if instance and instance.host == host and instance.task_state is None:
        return False
    unrecorded = seen.guest is Guest.RESUMED and not entry.data.get('resumed')
    watched = records.status is Status.RUNNING
    return entry.role is Role.DESTINATION or not (unrecorded or watched)
