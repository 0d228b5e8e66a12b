"""What a cold move journals, as Nova takes it through the driver.

Each mark is written before the step that it announces. ``cold_recovery`` goes
by them, and the guards here keep users from a copy that is not in its place.
"""

from collections.abc import Callable
from collections.abc import Iterator
import contextlib
import dataclasses
import json
import os
import threading
from typing import Any

from nova import exception
from nova import objects
from nova.compute import task_states
from nova.compute import vm_states
import nova.conf

from nova_serials import exceptions
from nova_serials.host import files
from nova_serials.host import process
from nova_serials.host import retry
from nova_serials.host import threads
from nova_serials.identity import names
from nova_serials.moves.hosts import cold_plans
from nova_serials.moves.hosts import recoverer
from nova_serials.moves.hosts.cold_plans import Mark
from nova_serials.moves.hosts.journal import Entry
from nova_serials.moves.hosts.journal import Kind
from nova_serials.moves.hosts.journal import Role
from nova_serials.moves.move import State
from nova_serials.servers import disk_lists
from nova_serials.virt import errors
from nova_serials.virt.grouped import disks as group_disks
from nova_serials.virt.grouped import nova_records
from nova_serials.virt.grouped.cold import cold_records
from nova_serials.virt.grouped.images import ceph_disks
from nova_serials.virt.grouped.moving.arrival import Arrival

CONF = nova.conf.CONF

# How long a new move waits for the last steps of the one before.
_EARLIER_SECONDS = 30


class ColdJournal:
    def __init__(self, driver: Any) -> None:
        self._driver = driver
        self._host = CONF.host
        self._recoverer = driver._recoverer
        self._journal = driver._journal
        #: The threads that are taking a step of recovery.
        self.acting: set[int] = set()
        #: The threads that are ending an earlier move, for a new one.
        self.clearing: set[int] = set()
        #: By server: when each attempt to start its guest has failed.
        self.failures: dict[str, list[float]] = {}
        # By server: the migration that is in migrate_disk_and_power_off.
        self._leaving: dict[str, str] = {}
        # By server: the migration, and the mark that its next domain earns.
        self._making: dict[str, tuple[str, Mark]] = {}

    def entries(self, server: str) -> list[Entry]:
        with errors.as_fault():
            return [
                entry
                for entry in self._journal.entries(server)
                if entry.kind is Kind.COLD and not cold_plans.is_over(entry)
            ]

    def is_recovering(self) -> bool:
        return threading.get_ident() in self.acting

    def mark(self, migration: str, *marks: Mark, **fields: Any) -> None:
        self._change(migration, lambda old: old.union(marks), **fields)

    def unmark(self, migration: str, mark: Mark) -> None:
        self._change(migration, lambda old: old - {mark})

    def _change(
        self,
        migration: str,
        change: Callable[[frozenset[Mark]], frozenset[Mark]],
        **fields: Any,
    ) -> None:
        def changed(entry: Entry) -> Entry:
            marks = sorted(m.value for m in change(cold_plans.marks_of(entry)))
            return dataclasses.replace(entry.with_data(marks=marks), **fields)

        with errors.as_fault():
            self._journal.update(migration, changed)

    def open(
        self, instance: Any, migration: Any, role: Role, **data: Any
    ) -> Entry:
        """Record what Nova forgets when a step fails."""
        self.failures.pop(instance.uuid, None)
        here = role is Role.DESTINATION
        address = migration.dest_host or ''
        if here:
            address = cold_records.source_address(migration)
        entry = Entry(
            *(instance.uuid, migration.uuid, Kind.COLD, role),
            migration.source_compute if here else migration.dest_compute,
            address,
            ran=instance.system_metadata.get('old_vm_state')
            != vm_states.STOPPED,
            data=cold_records.remembered(self._driver, instance, migration)
            | {'id': migration.id, **data},
        )
        if Mark.BEGUN in cold_plans.marks_of(entry):
            # One that was found in the database may name another host.
            self._journal.remove(migration.uuid)
        opened: Entry = self._journal.open(entry)
        return opened

    # The source.

    @contextlib.contextmanager
    def leaving(self, instance: Any, flavor: Any) -> Iterator[None]:
        directory = group_disks.directory_of(instance)
        with errors.as_rollback(), errors.as_fault():
            self._driver._copy.require_ended(instance)
            migration = None
            grouped = nova_records.names_groups(instance.flavor, flavor)
            if grouped or disk_lists.exists(directory):
                migration = cold_records.claimed_by(instance)
            self._end_earlier(instance, migration)
        if migration is None:
            yield
            return
        with self._recoverer.driving(instance.uuid):
            one_host = migration.dest_compute == self._host
            with errors.as_rollback(), errors.as_fault():
                self.open(
                    *(instance, migration),
                    Role.BOTH if one_host else Role.SOURCE,
                    marks=[Mark.BEGUN.value],
                )
            self._leaving[instance.uuid] = migration.uuid
            try:
                yield
            finally:
                del self._leaving[instance.uuid]

    def states(self, instance: Any) -> Callable[[State], None]:
        """Return the ``journal`` of the source's ``Move``."""
        migration = self._leaving.get(instance.uuid)
        return self._journal.states(migration) if migration else lambda _: None

    def reserving(self, instance: Any, flavor: Any, arrival: Arrival) -> None:
        if migration := self._leaving.get(instance.uuid):
            directory = group_disks.directory_of(instance)
            kept = sorted(disk_lists.volumes(disk_lists.load(directory)))
            self._journal.note(migration, kept=kept)
            self._note_shared(migration, instance, flavor, arrival)
            if ceph_disks.is_default_storage():
                ceph_disks.drop_resize_snapshot(instance.uuid)
            if self._journal.get(migration).role is Role.BOTH:
                self._expect(migration, arrival)

    @contextlib.contextmanager
    def stopping(self, instance: Any) -> Iterator[None]:
        """A guest that has had the button may still run, and then stop."""
        migration = self._leaving.get(instance.uuid)
        if not (migration and self._driver._copy.is_open(instance)):
            yield
            return
        self.mark(migration, Mark.STOPPING)
        yield
        self.unmark(migration, Mark.STOPPING)

    def stopped(self, instance: Any) -> None:
        if migration := self._leaving.get(instance.uuid):
            self.mark(migration, Mark.STOPPED)

    def hand_over(
        self,
        instance: Any,
        disk_info: str,
        send: Callable[[str, bool], None] | None,
    ) -> None:
        """Nova may commit once the destination can do without the source.

        :param send: has another host call ``handed_over``.
        """
        migration = self._leaving.get(instance.uuid)
        if not migration:
            return
        entry = self._journal.get(migration)
        if entry.role is Role.BOTH:
            self.handed_over(instance, migration, disk_info, True)
            return
        with process.as_host_error():
            files.sync_directory(CONF.instances_path)
        self.mark(migration, Mark.HANDED_OVER)
        try:
            if send:
                shared = os.path.isdir(group_disks.directory_of(instance))
                send(disk_info, shared)
        except exceptions.Error:
            # An older release hangs up, and keeps the disks.
            if not getattr(self._recoverer.ask(entry), 'is_older', False):
                raise

    @contextlib.contextmanager
    def confirming(self, instance: Any) -> Iterator[None]:
        entry = next(reversed(self.entries(instance.uuid)), None)
        if entry is None:
            yield
            return
        with self._recoverer.driving(instance.uuid):
            if entry.role is Role.SOURCE and instance.host == self._host:
                raise errors.Refused(reason='The move has been undone already')
            self.mark(entry.migration, Mark.CONFIRMING, resting=False)
            yield

    def is_left_to_recovery(self, instance: Any, migration: Any) -> bool:
        """Nova's own undo, at start-up, knows nothing of Cinder or copies."""
        entry = self._journal.get(migration.uuid)
        return bool(
            entry
            and instance.task_state == task_states.RESIZE_MIGRATING
            and (entry.damage or Mark.BEGUN in cold_plans.marks_of(entry))
        )

    def restoring(
        self, instance: Any, migration: Any
    ) -> contextlib.AbstractContextManager[None]:
        if self._journal.get(migration.uuid) is None:
            return contextlib.nullcontext()
        return self._making_domain(instance, migration, Mark.RESTORED)

    # The destination.

    @contextlib.contextmanager
    def arriving(self, migration: Any, arrival: Arrival) -> Iterator[None]:
        instance = migration.instance
        self._end_earlier(instance, migration)
        with self._recoverer.driving(instance.uuid):
            directory = group_disks.directory_of(instance)
            # The source will say. Until then, keep what may be its files.
            shared = os.path.isdir(directory) and bool(os.listdir(directory))
            self.open(instance, migration, Role.DESTINATION, shared=shared)
            flavor = instance.new_flavor or instance.flavor
            self._note_shared(migration.uuid, instance, flavor, arrival)
            self._expect(migration.uuid, arrival)
            # For the operator's word, if an older source never says more.
            swap = list(arrival.new.keys() & {names.SWAP})
            guess = arrival._replace(blank=swap).announce('[]')
            self._journal.note(migration.uuid, disk_info=guess, inodes={})
            try:
                yield
            except BaseException:
                self.unmark(migration.uuid, Mark.HANDED_OVER)
                raise

    def _note_shared(
        self, migration: str, instance: Any, flavor: Any, arrival: Arrival
    ) -> None:
        data = self._driver._shared_moves.journaled(instance, flavor, arrival)
        self._journal.note(migration, **data)

    def _expect(self, migration: str, arrival: Arrival) -> None:
        volumes = tuple(sorted(disk_lists.volumes(arrival.disk_list)))
        incoming = arrival.files and dataclasses.asdict(arrival.files)
        self._journal.update(
            migration,
            lambda entry: dataclasses.replace(
                entry.with_data(files=incoming), volumes=volumes
            ),
        )

    def handed_over(
        self, instance: Any, migration: str, disk_info: str, shared: bool
    ) -> None:
        """Nova sends its own files with no sync."""
        directory = group_disks.directory_of(instance)
        _sync(directory)
        self._journal.note(
            migration,
            disk_info=disk_info,
            shared=shared,
            inodes=_inodes(directory, disk_info),
        )
        self.mark(migration, Mark.HANDED_OVER, state=State.VERIFIED)

    @contextlib.contextmanager
    def finishing(
        self, instance: Any, migration: Any, disk_info: str
    ) -> Iterator[None]:
        entry = self._journal.get(migration.uuid)
        # With no entry, no volume was sent, or an older release received it.
        if not entry and (
            migration.source_compute == self._host
            or not nova_records.names_groups(
                instance.old_flavor, instance.flavor
            )
        ):
            yield
            return
        with self._making_domain(instance, migration, Mark.READY):
            with errors.as_fault():
                entry = entry or self.open(
                    instance, migration, Role.DESTINATION, shared=True
                )
                marks = cold_plans.marks_of(entry)
                if not marks & {Mark.HANDED_OVER, Mark.TAKEN}:
                    directory = group_disks.directory_of(instance)
                    inodes = _inodes(directory, disk_info)
                    self._expect(migration.uuid, Arrival.announced(disk_info))
                    self._journal.note(
                        migration.uuid, disk_info=disk_info, inodes=inodes
                    )
            if marks & {Mark.STARTED, Mark.RETURNING}:
                raise errors.Refused(reason='The move is past this step')
            self.mark(migration.uuid, Mark.TAKEN, state=State.SWITCHED)
            yield

    @contextlib.contextmanager
    def destroying(self, instance: Any) -> Iterator[None]:
        """The first half of a revert erases the new copy."""
        if (
            instance.task_state != task_states.RESIZE_REVERTING
            or not nova_records.names_groups(
                instance.old_flavor, instance.flavor
            )
            or self.is_recovering()
        ):
            yield
            return
        with self._recoverer.driving(instance.uuid):
            # The request may be so late that recovery has done its work.
            now = objects.Instance.get_by_uuid(
                instance.obj_context, instance.uuid, ['migration_context']
            )
            migration = cold_records.claimed_by(now)
            directory = group_disks.directory_of(instance)
            if (
                not migration
                or now.host != self._host
                or (
                    migration.source_compute == self._host
                    and not os.path.isdir(directory + disk_lists.SET_ASIDE)
                )
            ):
                done = errors.Refused(
                    reason='The move has been undone already'
                )
                if now.task_state:
                    raise done
                raise exception.InstanceFaultRollback(done)
            if self._journal.get(migration.uuid):
                if not cold_records.source_is_up(migration):
                    raise errors.Refused(
                        reason="The source's nova-compute is down. The revert "
                        'continues when it is back'
                    )
                self.mark(migration.uuid, Mark.RETURNING, resting=False)
            yield

    # Starting a guest.

    @contextlib.contextmanager
    def _making_domain(
        self, instance: Any, migration: Any, mark: Mark
    ) -> Iterator[None]:
        with self._recoverer.driving(instance.uuid):
            self._making[instance.uuid] = migration.uuid, mark
            try:
                yield
            finally:
                del self._making[instance.uuid]

    def describing(self, instance: Any) -> None:
        """Nova makes a domain's XML once the disks are in their place."""
        if making := self._making.get(instance.uuid):
            with errors.as_fault():
                _sync(group_disks.directory_of(instance))
            self.mark(*making)

    def require_unless_making(self, instance: Any) -> None:
        if instance.uuid not in self._making:
            self.require(instance)

    def create(
        self, instance: Any, create: Callable[..., Any], **options: Any
    ) -> Any:
        """Make a domain. On a new copy, its first start is journaled.

        QEMU starts paused, so no failure up to the mark has run the guest.
        """
        first = [
            entry
            for entry in self.entries(instance.uuid)
            if Mark.READY in (marks := cold_plans.marks_of(entry))
            and not marks & {Mark.STARTED, Mark.RETURNING}
        ]
        if not (first and options.get('power_on', True)):
            return create(**options)
        guest = create(**options | {'pause': True})
        self.mark(first[-1].migration, Mark.STARTED)
        if not options.get('pause'):
            guest.resume()
        return guest

    def is_moving(self, instance: Any) -> bool:
        if instance.task_state in cold_plans.MOVING:
            return bool(self.entries(instance.uuid))
        return not self._is_usable(instance, Mark.READY)

    def _is_usable(self, instance: Any, needs: Mark) -> bool:
        """Tell whether the server's directory has its current disks.

        :param needs: how far a new copy must have come.
        """
        return all(
            _is_usable(entry, instance, needs)
            for entry in self.entries(instance.uuid)
        )

    def require(self, instance: Any, needs: Mark = Mark.READY) -> None:
        if not self._is_usable(instance, needs):
            # Whoever asks may have fixed the cause.
            self.failures.pop(instance.uuid, None)
            self._recoverer.wake(instance.uuid)
            raise errors.Refused(
                reason='A resize or migration of this server broke off, and '
                'is being recovered. If that does not end, an operator must '
                'run "nova-serials disk recover" on the server\'s host'
            )

    def _end_earlier(self, instance: Any, migration: Any) -> None:
        def ended() -> bool:
            earlier = [
                entry
                for entry in self.entries(instance.uuid)
                if not (migration and entry.migration == migration.uuid)
            ]
            for entry in earlier:
                with contextlib.suppress(recoverer.Busy):
                    plan = self._recoverer.recover(entry)
                    if plan and plan.waits:
                        raise _unfinished(entry)
            return not earlier

        self.clearing.add(threading.get_ident())
        try:
            if not retry.until(ended, _EARLIER_SECONDS):
                raise _unfinished(self.entries(instance.uuid)[0])
        finally:
            self.clearing.discard(threading.get_ident())


def unconverted(entry: Entry, directory: str) -> str:
    """Return the ``disk_info`` for another try of ``finish_migration``.

    Nova replaces each raw file with a qcow2 one. To convert that again would
    give the guest the qcow2 file's own bytes, and no file may be probed.
    """
    disk_info: str = entry.data['disk_info']
    now = _inodes(directory, disk_info)
    done = {n for n, i in entry.data['inodes'].items() if now.get(n) != i}
    return json.dumps(
        [
            disk
            for disk in json.loads(disk_info)
            if os.path.basename(disk.get('path', '')) not in done
        ]
    )


def _inodes(directory: str, disk_info: str) -> dict[str, int]:
    raw = (d['path'] for d in json.loads(disk_info) if d.get('type') == 'raw')
    return {
        name: os.stat(path).st_ino
        for name in map(os.path.basename, raw)
        if os.path.exists(path := os.path.join(directory, name))
    }


def _is_usable(entry: Entry, instance: Any, needs: Mark) -> bool:
    claim = instance.migration_context
    if entry.damage:
        return not claim
    marks = cold_plans.marks_of(entry)
    new_copy = entry.role is Role.DESTINATION or (
        Mark.TAKEN in marks and Mark.RETURNING not in marks
    )
    if not new_copy:
        return Mark.CONFIRMING in marks or not cold_plans.is_set_aside(entry)
    if not (claim and claim.migration_id == entry.data['id']):
        return True
    # After a failure, Nova shows the old flavor.
    new_flavor: objects.Flavor = cold_records.flavors(entry)[1]
    return bool(
        needs in marks
        and Mark.RETURNING not in marks
        and instance.flavor.id == new_flavor.id
    )


def _unfinished(entry: Entry) -> exceptions.Error:
    return exceptions.Error(
        f'An earlier {entry.title} has not ended; an operator must run '
        '"nova-serials disk recover"'
    )


@process.as_host_error()
def _sync(directory: str) -> None:
    def sync() -> None:
        for parent, _, found in os.walk(directory):
            for path in (os.path.join(parent, name) for name in found):
                # libvirt keeps some, such as the console's log, to itself.
                with contextlib.suppress(PermissionError, FileNotFoundError):
                    if os.path.isfile(path):
                        with open(path, 'rb') as file:
                            os.fsync(file.fileno())
            files.sync_directory(parent)
        files.sync_directory(os.path.dirname(directory))

    threads.offload(sync)
