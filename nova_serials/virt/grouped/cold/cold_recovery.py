"""Taking the steps that finish or undo a cold move.

``cold_plans`` decides on them. Each can be repeated after a kill or an error.
"""

from collections.abc import Iterator
import contextlib
import threading
import time
from typing import Any

from nova import context as nova_context
from nova import objects
from nova import utils
from nova.compute import task_states
from nova.compute import utils as compute_utils
from nova.compute import vm_states
from oslo_log import log as logging

from nova_serials import exceptions
from nova_serials.moves.hosts import cold_plans
from nova_serials.moves.hosts import questions
from nova_serials.moves.hosts.cold_plans import Facts
from nova_serials.moves.hosts.cold_plans import Mark
from nova_serials.moves.hosts.cold_plans import Place
from nova_serials.moves.hosts.cold_plans import Request
from nova_serials.moves.hosts.cold_plans import Step
from nova_serials.moves.hosts.journal import Entry
from nova_serials.moves.hosts.journal import Kind
from nova_serials.moves.hosts.journal import Role
from nova_serials.servers import disk_lists
from nova_serials.servers.access import disk_files
from nova_serials.virt.grouped import disks as group_disks
from nova_serials.virt.grouped.cold import cold_facts
from nova_serials.virt.grouped.cold import cold_journal
from nova_serials.virt.grouped.cold import cold_records
from nova_serials.virt.grouped.cold import precopy
from nova_serials.virt.grouped.cold import reception
from nova_serials.virt.grouped.moving import remains

LOG = logging.getLogger(__name__)

# What keeps a guest from starting. The source counts less, since the server
# has nowhere else to go.
_ATTEMPTS_AT_SOURCE = (Step.RESTORE, Step.START)
_ATTEMPTS = (Step.HOLD_NEW, Step.FOLLOW, Step.FINISH, Step.START)


class ColdRecovery:
    unlocked = (Step.TELL, Step.REVERT)

    def __init__(self, driver: Any, journal: cold_journal.ColdJournal) -> None:
        self._driver = driver
        self._journal = journal
        self._observer = cold_facts.Observer(driver, journal)
        self.facts = self._observer.facts
        self.decide = cold_plans.decide
        driver._recoverer.register(Kind.COLD, self)

    def examine(self) -> None:
        try:
            self._observer.examine(
                self._driver._grouped.volumes.groups.enabled
            )
        except Exception:
            LOG.exception('Cannot look for moves that have broken off.')

    def answer(
        self, question: questions.Question, entry: Entry | None, driven: bool
    ) -> dict[str, Any]:
        if entry is None or cold_plans.is_over(entry):
            return {'able': False}
        failures = self._journal.failures.get(entry.server, ())
        return {'able': len(failures) < cold_plans.ATTEMPTS}

    def act(self, step: Step, entry: Entry, facts: Facts) -> None:
        if step in (Step.REST, Step.WATCH):
            self._journal.mark(entry.migration, resting=step is Step.REST)
            return
        work = _Work(self._driver, self._journal, entry, facts)
        counted = _ATTEMPTS_AT_SOURCE if work.goes_back else _ATTEMPTS
        failures = self._journal.failures
        if step is Step.RESTART:
            # Even if it works, or a guest could keep crashing for ever.
            failures.setdefault(entry.server, []).append(time.monotonic())
        try:
            with self._acting():
                getattr(work, step.name.lower())()
        except Exception as error:
            if step in counted:
                failures.setdefault(entry.server, []).append(time.monotonic())
                if len(failures[entry.server]) == cold_plans.ATTEMPTS:
                    work.record_fault(error)
            raise
        if step in (Step.START, Step.RESIGN, Step.REMOVE):
            failures.pop(entry.server, None)

    @contextlib.contextmanager
    def _acting(self) -> Iterator[None]:
        self._journal.acting.add(threading.get_ident())
        try:
            yield
        finally:
            self._journal.acting.discard(threading.get_ident())

    def discard_for_evacuation(self, instance: Any) -> None:
        """Nova would build the guest on the files that a move has sent."""
        if instance.host == self._driver.virtapi._compute.host:
            return
        for entry in self._journal.entries(instance.uuid):
            if entry.role is Role.DESTINATION and not entry.damage:
                with self._driver._recoverer.driving(instance.uuid):
                    facts = Facts(Place.ELSEWHERE)
                    self.act(Step.REMOVE, entry, facts)
                    self._journal.mark(entry.migration, Mark.NEW_UNWANTED)


class _Work:
    """One step. Each has the method of its name."""

    def __init__(
        self,
        driver: Any,
        journal: cold_journal.ColdJournal,
        entry: Entry,
        facts: Facts,
    ) -> None:
        self._driver = driver
        self._compute = driver.virtapi._compute
        self._disks: group_disks.GroupedDisks = driver._grouped
        self._journal = journal
        self._entry = entry
        self._facts = facts
        self._marks = cold_plans.marks_of(entry)
        found = cold_facts.read(entry) or _unknown(entry, facts)
        self._instance, self._migration = found.instance, found.migration
        self._context = self._instance.obj_context
        self._directory = group_disks.directory_of(self._instance)
        self._records = cold_records.Records(
            self._compute, entry, self._instance, self._migration
        )

    @property
    def goes_back(self) -> bool:
        if self._entry.role is Role.BOTH:
            return Mark.RETURNING in self._marks or (
                self._instance.task_state == task_states.RESIZE_REVERTING
            )
        return self._entry.role is Role.SOURCE

    def record_fault(self, error: Exception) -> None:
        compute_utils.add_instance_fault_from_exc(
            self._context, self._instance, error
        )

    # Nova's records.

    def hold_new(self) -> None:
        self._keep_stopped()
        self._records.hold_new(self._facts.task, task_states.RESIZE_FINISH)

    def hold_old(self) -> None:
        self._keep_stopped()
        self._records.hold_old(self._facts.task)

    def _keep_stopped(self) -> None:
        """A user may have stopped the server since the move broke off."""
        if self._instance.vm_state == vm_states.STOPPED:
            self._journal.mark(self._entry.migration, ran=False)

    def follow(self) -> None:
        new = not self.goes_back
        done = (Mark.READY if new else Mark.RESTORED) in self._marks
        self._records.swap_here(new)
        self._records.ports_here(new)
        self._records.volumes_here(connected=done)

    def verify(self) -> None:
        self._records.finished()

    def give_up(self) -> None:
        self._records.failed(self._facts.task)

    def close_confirmed(self) -> None:
        self._records.confirmed(self._facts.overtaken)

    def close_undone(self) -> None:
        asked = self._facts.request is Request.REVERT or (
            self._migration.status == 'reverting'
        )
        self._records.undone(self._facts.overtaken, asked)

    def write_off(self) -> None:
        self._records.write_off(self._facts.awaited)

    # The other host.

    def resign(self) -> None:
        self._journal.mark(self._entry.migration, Mark.RETURNING)

    def tell(self) -> None:
        """A question wakes its recoverer."""
        self._driver._recoverer.ask(self._entry)

    def revert(self) -> None:
        self._records.hold_new(self._facts.task, task_states.RESIZE_REVERTING)
        self._compute.revert_resize(
            self._context, self._instance, self._migration, None
        )

    # The guest.

    def repair(self) -> None:
        precopy.restore(self._driver, self._instance)

    def shut_down(self) -> None:
        instance = self._instance
        if self._driver._copy.is_open(instance):
            limits = self._compute._get_power_off_values(instance, True)
            self._driver.power_off(instance, *limits)
        self._journal.unmark(self._entry.migration, Mark.STOPPING)

    def stop(self) -> None:
        """Leave the disks, as a hard reboot does."""
        instance, guest = self._instance, self._driver._copy.guest
        one_host = self._entry.role is Role.BOTH
        if guest(instance) and (not one_host or guest(instance).is_active()):
            with self._driver._group_cleanup.rebooting(instance):
                self._driver.destroy(
                    *(self._context, instance, *self._devices()),
                    destroy_disks=False,
                    destroy_secrets=False,
                )
        self._disks.unlink(instance)

    def finish(self) -> None:
        network_info, block_device_info = self._devices()
        self._driver.finish_migration(
            *(self._context, self._migration, self._instance),
            cold_journal.unconverted(self._entry, self._directory),
            *(network_info, self._instance.image_meta, True),
            *(self._entry.data['allocations'][1], block_device_info),
            power_on=False,
        )
        self._instance.save()

    def restore(self) -> None:
        network_info, block_device_info = self._devices()
        self._driver.finish_revert_migration(
            *(self._context, self._instance, network_info, self._migration),
            block_device_info,
            power_on=False,
        )
        self._instance.save()

    def start(self) -> None:
        instance = self._instance
        wanted = instance.vm_state in ('active', 'resized', 'error')
        if (
            self._entry.ran
            and wanted
            and not self._driver._copy.is_running(instance)
        ):
            self._compute._power_on(self._context, instance)
            instance.save()

    def restart(self) -> None:
        instance = self._instance
        self.start()
        # A confirm goes by this.
        instance.power_state = self._compute._get_power_state(instance)
        instance.save()

    def _devices(self) -> tuple[Any, Any]:
        return (
            self._instance.get_network_info(),
            self._compute._get_instance_block_device_info(
                self._context, self._instance
            ),
        )

    # The copy that is not current.

    def confirm(self) -> None:
        instance = self._instance
        old, new = cold_records.flavors(self._entry)
        with utils.temporary_mutation(
            instance, old_flavor=old, new_flavor=new
        ):
            self._driver.confirm_migration(
                self._context, self._migration, instance, self._devices()[0]
            )

    def remove(self) -> None:
        instance, role = self._instance, self._entry.role
        set_aside = self._directory + disk_lists.SET_ASIDE
        kept = set(self._entry.data.get('kept', ()))
        if instance.deleted:
            remains.remove(set_aside)
            self._remove_deleted()
            return
        # Hosts may share the directory, and a later move may have made one.
        if role is not Role.DESTINATION and (
            not self._facts.overtaken or _listed(set_aside) == kept
        ):
            remains.remove(set_aside)
        if instance.host == self._compute.host or self._facts.awaited:
            return
        self.stop()
        self._driver._undefine_domain(instance)
        listed = _listed(self._directory)
        if listed and listed <= kept.union(self._entry.volumes):
            # After an evacuation, a shared one has the other host's list.
            if not self._entry.data.get('shared'):
                remains.remove(self._directory)
        elif role is Role.DESTINATION and not self._entry.data['shared']:
            remains.remove(self._directory)

    def _remove_deleted(self) -> None:
        instance = self._instance
        if 'flavor' in instance and self._driver._copy.guest(instance):
            self._driver.destroy(self._context, instance, *self._devices())
        elif guest := self._driver._copy.guest(instance):
            if guest.is_active():
                guest.poweroff()
            self._driver._undefine_domain(instance)
        self._disks.unlink(instance)
        # Nova's delete stops at the second name if it finds both copies.
        for directory in self._directory, f'{self._directory}_del':
            remains.remove(directory)

    def retire_old(self) -> None:
        self._retire(Mark.OLD_UNWANTED)

    def retire_new(self) -> None:
        self._retire(Mark.NEW_UNWANTED)

    def retire_both(self) -> None:
        self._retire(Mark.OLD_UNWANTED, Mark.NEW_UNWANTED)

    def _retire(self, *marks: Mark) -> None:
        entry, instance = self._entry, self._instance
        self._journal.mark(entry.migration, *marks, resting=False)
        names: set[str] = set()
        if Mark.OLD_UNWANTED in marks:
            names.update(entry.data.get('kept', ()))
        if Mark.NEW_UNWANTED in marks:
            names.update(entry.volumes)
            if incoming := entry.data.get('files'):
                with contextlib.suppress(disk_files.NoFiles):
                    reception.storage().discard(
                        disk_files.Incoming(**incoming)
                    )
        if instance.host == self._compute.host and not instance.deleted:
            names -= _listed(self._directory)
        if names:
            self._disks.retire(instance, names.__contains__, unlink=False)
            self._disks.keys.take_back(names)
        undone = Mark.NEW_UNWANTED in marks
        self._driver._shared_moves.end(instance, entry, names, undone)


def _unknown(entry: Entry, facts: Facts) -> cold_facts.Found:
    """Only what was decided without the database may go on without it."""
    if not (facts.place is Place.UNKNOWN or cold_plans.is_over(entry)):
        raise exceptions.Error("Nova's database no longer knows the move")
    context = nova_context.get_admin_context()
    return cold_facts.Found(
        objects.Instance(context, uuid=entry.server, deleted=True, host=None)
    )


def _listed(directory: str) -> set[str]:
    return disk_lists.volumes(disk_lists.load(directory))
