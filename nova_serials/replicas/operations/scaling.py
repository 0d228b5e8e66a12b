"""Adding, removing and deleting replicas. Needs root."""

from collections.abc import Iterator
from collections.abc import Sequence
import contextlib
import os
import time

from nova_serials import exceptions
from nova_serials.groups import errors as groups_errors
from nova_serials.groups import naming
from nova_serials.groups.pools import erasing
from nova_serials.groups.pools import write_faults
from nova_serials.replicas.operations import lifecycle
from nova_serials.replicas.operations import placing
from nova_serials.replicas.operations import reconciler
from nova_serials.replicas.record import inventory
from nova_serials.replicas.rules import edits
from nova_serials.replicas.rules import errors
from nova_serials.replicas.rules import model
from nova_serials.replicas.rules import status


@contextlib.contextmanager
def _editing(
    view: inventory.Inventory, name: str
) -> Iterator[reconciler.Reconciler]:
    """Yield a running set, and record a refusal as an event."""
    with lifecycle.opened(view, name) as work:
        try:
            work.start()
            lifecycle.roll_forward(work)
            yield work
        except exceptions.Error as error:
            why = str(error)
            # The reconciler reports what it had to undo by itself.
            if not _reported(work.record, why):
                work.stored.refresh(
                    lambda r: edits.refuse(r, why, time.time())
                )
            raise


def _reported(record: model.ReplicaSet, why: str) -> bool:
    return any(e.message.endswith(f': {why}') for e in record.events[-1:])


def _apply(
    work: reconciler.Reconciler,
    edit: model.Edit,
    drive: str | None = None,
    newcomers: Sequence[model.Replica] = (),
) -> model.ReplicaSet:
    edits.check(work.record, edit)
    more = edit.spec.desired - work.record.spec.desired
    dropped = model.ids(work.record.spec.known) - model.ids(edit.spec.known)
    if more > 0:
        group = work.view.survey.group(work.record.group)
        described = work.describe()
        if described.differs:
            raise errors.Refused(
                f'The replicas of {described.name} differ, and a new one '
                'would be copied from any of them; remove the wrong one first'
            )
        if not newcomers:
            newcomers = placing.newcomers(group, described, more, drive)
    # Checked again, in the one step that saves it.
    work.stored.refresh(
        lambda r: edits.accept(r, edit, newcomers, time.time())
    )
    work.run()
    if dropped & work.record.states.keys():
        raise errors.Refused(
            'A remaining replica failed meanwhile, so none was removed; see '
            f'"nova-serials replica show {work.record.name}"'
        )
    return work.view.drop_released(work.describe())


def apply(
    view: inventory.Inventory, name: str, edit: model.Edit
) -> model.ReplicaSet:
    with _editing(view, name) as work:
        return _apply(work, edit)


def add(
    view: inventory.Inventory, name: str, drive: str | None
) -> model.ReplicaSet:
    def attempt() -> model.ReplicaSet:
        with _editing(view, name) as work:
            return _apply(work, edits.addition(work.record), drive)

    return attempt() if drive else write_faults.elsewhere(attempt)


def take_in(
    view: inventory.Inventory, name: str, newcomer: model.Replica
) -> model.ReplicaSet:
    """Add a replica whose volume is made already."""
    with _editing(view, name) as work:
        return _apply(work, edits.addition(work.record), None, [newcomer])


def remove(
    view: inventory.Inventory, name: str, replica: str
) -> model.ReplicaSet:
    with _editing(view, name) as work:
        replica_id = _resolve(work, replica, removed=False)
        return _apply(work, edits.removal(work.record, replica_id))


def remove_failed(view: inventory.Inventory, name: str) -> model.ReplicaSet:
    with _editing(view, name) as work:
        work.stored.refresh(lambda r: edits.drop_failed(r, time.time()))
        work.run()
        return work.view.drop_released(work.describe())


def cancel(view: inventory.Inventory, name: str) -> model.ReplicaSet:
    """Discard the newcomers that are not rebuilt yet."""

    def discard(record: model.ReplicaSet) -> model.ReplicaSet:
        if not record.newcomers:
            raise errors.Refused(f'No scale-up of {name} is under way')
        if not {model.HEALTHY, model.DEGRADED} & set(record.states.values()):
            raise errors.Refused(
                f'No other replica of {name} can be read; check the drives'
            )
        for newcomer in record.newcomers:
            record = status.discard(record, newcomer, 'cancelled', time.time())
        return record

    with _editing(view, name) as work:
        work.stored.refresh(discard)
        work.run()
        return work.describe()


def drop_newcomer(
    view: inventory.Inventory, name: str, replica_id: str
) -> model.ReplicaSet:
    """Discard one newcomer, unless it is rebuilt by now."""
    why = 'its move has ended'
    with _editing(view, name) as work:
        work.stored.refresh(
            lambda r: status.discard(r, replica_id, why, time.time())
        )
        work.run()
        return work.describe()


def delete_replica(view: inventory.Inventory, name: str, replica: str) -> None:
    with _editing(view, name) as work:
        replica_id = _resolve(work, replica, removed=True)
        if replica_id in work.record.states:
            raise errors.Refused(
                f'Replica {replica_id} is still known to {name}; run '
                f'"nova-serials replica remove {name} {replica_id}" first'
            )
        if replica_id not in work.view.removed(work.record):
            raise groups_errors.VolumeNotFound(
                f'No drive that is present has a replica {replica_id[:64]} '
                f'of {name}; see "nova-serials replica list {name}"'
            )
        work.view.retire(name, [replica_id])
        message = f'Deleted replica {replica_id}'
        work.stored.note_event(model.NORMAL, 'Deleted', message)
    # Outside the set's lock, which the start of a server needs.
    erasing.finish(view.survey, naming.replica(name, replica_id))


def _resolve(work: reconciler.Reconciler, text: str, removed: bool) -> str:
    """Return the id of a replica that is named by its id or by its disk."""
    if not text.startswith('/'):
        return text.upper()
    replicas = work.describe().status.replicas
    there = [r for r in replicas if r.disk == os.path.realpath(text)]
    there.sort(key=lambda replica: (replica.state == model.REMOVED) != removed)
    return there[0].id if there else text
