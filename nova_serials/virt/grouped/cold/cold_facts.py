"""Reading how a cold move stands, in Nova's database and in libvirt."""

import dataclasses
import os
import threading
import time
from typing import Any

from nova import context as nova_context
from nova import exception
from nova import objects
from nova.compute import instance_actions
from nova.compute import power_state
from nova.compute import task_states
from nova.compute import vm_states
import nova.conf
from oslo_utils import timeutils

from nova_serials.moves.hosts import cold_plans
from nova_serials.moves.hosts import plans
from nova_serials.moves.hosts import questions
from nova_serials.moves.hosts.cold_plans import Facts
from nova_serials.moves.hosts.cold_plans import Mark
from nova_serials.moves.hosts.cold_plans import Other
from nova_serials.moves.hosts.cold_plans import Place
from nova_serials.moves.hosts.cold_plans import Request
from nova_serials.moves.hosts.journal import Entry
from nova_serials.moves.hosts.journal import Role
from nova_serials.servers import disk_lists
from nova_serials.virt.grouped import disks as group_disks
from nova_serials.virt.grouped import nova_records
from nova_serials.virt.grouped.cold import cold_journal
from nova_serials.virt.grouped.cold import cold_records

CONF = nova.conf.CONF

#: A cast that has not come after so long is taken for lost.
CAST_SECONDS = 30.0
# Neutron and Cinder can keep a call from the driver for minutes.
_CALL_SECONDS = 600
# An older failure may have been repaired by hand.
_FAILURE_SECONDS = 3600
_RETRY_SECONDS = 120
_NEWEST = 50

# libvirt's state, and its reasons: shut down, destroyed and saved.
_SHUT_OFF, _MEANT = 5, (1, 2, 5)

_FIELDS = ['flavor', 'system_metadata', 'info_cache', 'migration_context']
_SUCCEEDED = ('completed', 'done')
_FAILED = ('error', 'failed', 'cancelled', 'reverted')
_REQUESTS = {
    instance_actions.RESIZE: None,
    instance_actions.MIGRATE: None,
    instance_actions.CONFIRM_RESIZE: Request.CONFIRM,
    instance_actions.REVERT_RESIZE: Request.REVERT,
}


@dataclasses.dataclass(frozen=True)
class Found:
    """The database's rows. A deleted server has no migrations."""

    instance: Any
    migration: Any = None
    later: tuple[Any, ...] = ()


def read(entry: Entry) -> Found | None:
    """Return None unless the database has the move, or proves a delete."""
    context = nova_context.get_admin_context()
    try:
        instance = objects.Instance.get_by_uuid(context, entry.server, _FIELDS)
    except exception.InstanceNotFound:
        return _deleted(context.elevated(read_deleted='yes'), entry.server)
    if instance.migration_context:
        # Only the trip from the conductor gives it one.
        instance.migration_context._context = context
    migrations = nova_records.migrations_of(context, entry.server)
    later = tuple(m for m in migrations if m.id > entry.data['id'])
    ours = (m for m in migrations if m.uuid == entry.migration)
    return next((Found(instance, each, later) for each in ours), None)


def _deleted(context: Any, uuid: str) -> Found | None:
    try:
        instance = objects.Instance.get_by_uuid(context, uuid, _FIELDS)
    except exception.InstanceNotFound:
        return None
    return Found(instance) if instance.deleted else None


class Observer:
    def __init__(self, driver: Any, journal: cold_journal.ColdJournal) -> None:
        self._driver = driver
        self._journal = journal
        self._host = CONF.host
        # By migration: how it stood at the last look, and since when.
        self._seen: dict[str, tuple[object, float]] = {}
        # The calls that an earlier process of this host has left unfinished.
        self._dead_calls: set[int] | None = None
        self._examined: set[object] = set()

    def facts(self, entry: Entry, ask: plans.Ask) -> Facts:
        if cold_plans.is_over(entry):
            return Facts(Place.ELSEWHERE)
        # Time without the database is time without the queue too.
        seen = self._seen.pop(entry.migration, None)
        found = read(entry)
        if found is None:
            return Facts(Place.UNKNOWN)
        instance, migration = found.instance, found.migration
        if instance.deleted:
            return Facts(Place.DELETED)
        state = migration.status, instance.task_state, instance.host
        since = seen[1] if seen and seen[0] == state else time.monotonic()
        self._seen[entry.migration] = state, since
        claim, copy = instance.migration_context, self._driver._copy
        later = [m for m in found.later if m.status not in _FAILED]
        failures = _failures(self._journal.failures.get(entry.server, []))
        request = _request(instance, migration)
        reverting = request is Request.REVERT or (
            instance.task_state == task_states.RESIZE_REVERTING
        )
        asks = entry.examined or failures >= cold_plans.ATTEMPTS
        return Facts(
            _place(instance, migration, later),
            *(migration.status, instance.vm_state, instance.task_state),
            request=request,
            claimed=bool(claim and claim.migration_id == migration.id),
            overtaken=bool(later),
            awaited=any(m.dest_compute == self._host for m in later)
            and threading.get_ident() not in self._journal.clearing,
            running=copy.is_running(instance),
            crashed=entry.ran and _has_crashed(copy.guest(instance)),
            patient=self._is_patient(
                entry, instance, time.monotonic() - since
            ),
            source_up=not (reverting and entry.role is Role.DESTINATION)
            or cold_records.source_is_up(migration),
            other=_other(ask()) if asks else Other.SILENT,
            failures=failures,
        )

    def _is_patient(self, entry: Entry, instance: Any, seconds: float) -> bool:
        if seconds < CAST_SECONDS:
            return True
        return (
            seconds < _CALL_SECONDS
            and not entry.resting
            and bool(self._calls(instance) - (self._dead_calls or set()))
        )

    def _calls(self, instance: Any) -> set[int]:
        """Return the steps of the move that Nova has begun on this host."""
        action = _action(instance)
        events = action and objects.InstanceActionEventList.get_by_action(
            instance.obj_context, action.id
        )
        return {
            event.id
            for event in events or ()
            if event.host == self._host
            and event.event.startswith('compute_')
            and not event.finish_time
        }

    def examine(self, adopts: bool) -> None:
        """Nova calls this before it serves requests, and then each minute."""
        context = nova_context.get_admin_context()
        if adopts:
            self._adopt(context)
        entries = self._driver._journal.entries()
        for migration in set(self._seen) - {e.migration for e in entries}:
            self._seen.pop(migration, None)
        if self._dead_calls is None:
            self._dead_calls = set()
            for entry in entries:
                stub = objects.Instance(context, uuid=entry.server)
                self._dead_calls |= self._calls(stub)

    def _adopt(self, context: Any) -> None:
        """Journal each move that has broken off outside the driver."""
        migrations = objects.MigrationList.get_by_filters(
            context,
            {
                'source_compute': self._host,
                'status': ['pre-migrating', 'migrating', 'error'],
            },
            sort_keys=['id'],
            sort_dirs=['desc'],
            limit=_NEWEST,
        )
        now = {
            (each.id, each.status, each.updated_at): each
            for each in migrations
            if each.migration_type in ('migration', 'resize')
            and each.dest_compute
            and not each.cross_cell_move
            and not self._driver._journal.entries(each.instance_uuid)
        }
        for key in now.keys() - self._examined:
            self._consider(context, now[key])
        self._examined = set(now)

    def _consider(self, context: Any, migration: Any) -> None:
        uuid = migration.instance_uuid
        try:
            instance = objects.Instance.get_by_uuid(context, uuid, _FIELDS)
        except exception.InstanceNotFound:
            return
        failed = instance.vm_state == vm_states.ERROR
        recent = migration.updated_at and not timeutils.is_older_than(
            migration.updated_at, _FAILURE_SECONDS
        )
        flavors = instance.old_flavor, instance.flavor, instance.new_flavor
        set_aside = group_disks.directory_of(instance) + disk_lists.SET_ASIDE
        if (
            nova_records.names_groups(*flavors)
            and (recent if failed else migration.status != 'error')
            and not os.path.exists(set_aside)
            and max(m.id for m in nova_records.migrations_of(context, uuid))
            == migration.id
            and (marks := self._marks(instance, migration)) is not None
            and not self._driver._recoverer.is_driven(uuid)
        ):
            # The entry names no volumes, so none is erased for it.
            ran = instance.power_state != power_state.SHUTDOWN
            with self._driver._recoverer.driving(uuid):
                self._journal.open(instance, migration, Role.SOURCE)
                self._journal.mark(migration.uuid, *marks, ran=ran)

    def _marks(self, instance: Any, migration: Any) -> list[Mark] | None:
        """Return None if Nova has left nothing that an entry would repair."""
        claim, task = instance.migration_context, instance.task_state
        at_home = instance.host == self._host
        # A cast can come after recovery has made up for it, and then fails.
        went_back = at_home and migration.dest_compute != self._host
        if went_back and task == task_states.RESIZE_FINISH:
            return [Mark.STOPPED, Mark.HANDED_OVER, Mark.RESTORED]
        if claim:
            ours = at_home and claim.migration_id == migration.id
            return [] if ours else None
        request = None if task else _request(instance, migration)
        if at_home:
            return (
                [] if request or task == task_states.RESIZE_MIGRATING else None
            )
        return [] if request is Request.CONFIRM else None


def _place(instance: Any, migration: Any, later: list[Any]) -> Place:
    # Nova completes an evacuation when its source returns, even a queued one.
    if any(
        each.status == 'confirmed'
        or (each.status in _SUCCEEDED and each.source_compute != instance.host)
        for each in later
    ):
        return Place.ELSEWHERE
    return {
        migration.dest_compute: Place.DESTINATION,
        migration.source_compute: Place.SOURCE,
    }.get(instance.host, Place.ELSEWHERE)


def _has_crashed(guest: Any) -> bool:
    if guest is None:
        return True
    state, reason = guest._domain.state()
    return state == _SHUT_OFF and reason not in _MEANT


def _action(instance: Any) -> Any:
    """Return the last request to move the server, confirm or revert."""
    actions = objects.InstanceActionList.get_by_instance_uuid(
        instance.obj_context, instance.uuid, limit=_NEWEST
    )
    return next((each for each in actions if each.action in _REQUESTS), None)


def _request(instance: Any, migration: Any) -> Request | None:
    if migration.status != 'error':
        return None
    request = _REQUESTS.get(getattr(_action(instance), 'action', None))
    # A user who has rebooted the server since then works on with it.
    standing = instance.vm_state == vm_states.ERROR or (
        instance.task_state == task_states.RESIZE_REVERTING
    )
    return request if standing or request is Request.CONFIRM else None


def _failures(times: list[float]) -> int:
    """After a power cut, Neutron or a volume's storage may come up late.

    So the attempts are repeated once more, with pauses that double.
    """
    more = len(times) - cold_plans.ATTEMPTS
    if 0 <= more < cold_plans.ATTEMPTS:
        due = time.monotonic() > times[-1] + _RETRY_SECONDS * 2**more
        return cold_plans.ATTEMPTS - int(due)
    return len(times)


def _other(answer: questions.Answer | questions.Silence) -> Other:
    if isinstance(answer, questions.Silence):
        return Other.OLDER if answer.is_older else Other.SILENT
    return Other.ABLE if answer.data.get('able') else Other.UNABLE
