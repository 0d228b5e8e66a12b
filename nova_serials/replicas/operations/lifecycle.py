"""Creating, finding, starting, extending and retiring sets. Needs root."""

from collections.abc import Callable
from collections.abc import Iterator
import contextlib
import dataclasses
import logging
import time
import uuid

from nova_serials import exceptions
from nova_serials.groups import errors
from nova_serials.groups import model as groups_model
from nova_serials.groups import naming
from nova_serials.groups import spec as specs
from nova_serials.host.locking import locks
from nova_serials.replicas.operations import bad_blocks
from nova_serials.replicas.operations import checking
from nova_serials.replicas.operations import placing
from nova_serials.replicas.operations import reconciler
from nova_serials.replicas.record import inventory
from nova_serials.replicas.record import records
from nova_serials.replicas.rules import model

LOG = logging.getLogger(__name__)


def _locked(
    view: inventory.Inventory, name: str, timeout: float | None = None
) -> contextlib.AbstractContextManager[None]:
    naming.check(name)
    return locks.held(
        view.settings.groups.lock_path, locks.MIRROR.of(name), timeout=timeout
    )


@contextlib.contextmanager
def opened(
    view: inventory.Inventory, name: str, timeout: float | None = None
) -> Iterator[reconciler.Reconciler]:
    """Lock a set against other changes."""
    with _locked(view, name, timeout):
        view.look_again(name)
        stored = view.get(name)
        if stored.record.status.phase == model.DELETING:
            # A killed run had begun to delete it.
            view.retire(name, stored.record.states)
            stored.forget()
            raise inventory.not_found(name)
        yield reconciler.Reconciler(view, stored)


def roll_forward(work: reconciler.Reconciler) -> None:
    """Finish an earlier change, whose failure is not the caller's."""
    try:
        work.run()
    except (exceptions.Error, OSError) as error:
        if work.record.status.phase == model.INIT:
            raise
        LOG.warning(
            'Cannot finish a change of %s: %s', work.record.name, error
        )


def advance(view: inventory.Inventory, name: str) -> model.ReplicaSet:
    """Finish what can be finished now, and describe the set."""
    # Whoever holds the lock is rolling it forward already.
    with (
        contextlib.suppress(locks.Timeout),
        opened(view, name, timeout=0) as work,
    ):
        if work.record.status.phase != model.INIT:
            roll_forward(work)
        return work.describe()
    return view.describe(view.get(name))


def activate(
    view: inventory.Inventory, name: str, force: bool = False
) -> model.ReplicaSet:
    with opened(view, name) as work:
        work.start(force)
        roll_forward(work)
        if force:
            work.stored.refresh(_waive)
        elif work.record.status.waived and not reconciler.user_of(work.record):
            # The waiver was for the last user, and this call is for the next.
            work.stored.refresh(lambda r: r.with_status(waived=False))
        return work.describe()


def _waive(record: model.ReplicaSet) -> model.ReplicaSet:
    return record.with_status(waived=record.status.phase == model.DEGRADED)


def resume(view: inventory.Inventory, name: str) -> None:
    """Let writes continue until the quorum is back, if it is lost."""
    stored = view.get(name)
    if stored.array:
        stored.refresh(_waive)


def stop(view: inventory.Inventory, name: str) -> None:
    with opened(view, name) as work:
        work.stop()


def zero_lost(view: inventory.Inventory, name: str) -> list[range]:
    """Write zeros over the sectors that no replica can read."""
    with opened(view, name) as work:
        work.start()
        roll_forward(work)
        parts = bad_blocks.zero(work)
        if parts:
            message = (
                f'Wrote zeros over {sum(map(len, parts))} bytes that no '
                f'replica could read, from byte {parts[0].start}'
            )
            work.stored.note_event(model.WARNING, 'Zeroed', message)
        return parts


def check(
    view: inventory.Inventory,
    name: str,
    is_swap: bool,
    on_step: Callable[[int], object],
) -> model.Check:
    stored = view.get(name)
    lock_path = view.settings.groups.lock_path
    drives = checking.drives_of(stored.record)
    with checking.occupying(lock_path, drives, alone=False):
        return checking.run(stored, is_swap, on_step)


def in_use(view: inventory.Inventory, name: str) -> str | None:
    return reconciler.user_of(view.get(name).record)


@contextlib.contextmanager
def blank(
    view: inventory.Inventory, spec: specs.VolumeSpec
) -> Iterator[reconciler.Reconciler]:
    """Yield a new set, of which nothing is stored yet."""
    if len(spec.name) > model.MAX_NAME_LENGTH or naming.mirror_of(spec.name):
        raise errors.InvalidRequest(
            f'The name of a mirrored volume has up to {model.MAX_NAME_LENGTH} '
            "characters, and is no replica's; choose another"
        )
    placing.require_drives(view.settings.groups, spec.group)
    reconciler.require_md()
    count = spec.replicas or 1
    ids = sorted(placing.new_id() for _ in range(count))
    record = model.ReplicaSet(
        *(spec.name, uuid.uuid4().hex, spec.group, spec.size, spec.exclusive),
        count,
        model.Spec(count, count, model.majority(count)),
        model.Status(model.INIT, replicas=tuple(map(model.Replica, ids))),
        # It outranks what a deleted set of this name left on a missing drive.
        epoch=int(time.time()),
        revision=0,
    )
    with _locked(view, spec.name):
        stored = records.StoredSet(view.settings, record)
        yield reconciler.Reconciler(view, stored)


def reuse(
    view: inventory.Inventory, spec: specs.VolumeSpec
) -> model.ReplicaSet:
    """Return the set of this name, running, if it is as the spec says."""
    if view.find(spec.name) is None:
        for volume in view.volumes(spec.name).values():
            raise errors.Conflict(
                f'{volume.name} is a replica whose record cannot be read; '
                'check its drive, or run "nova-serials volume delete '
                f'{spec.name}"'
            )
    with opened(view, spec.name) as work:
        _check_same(work.record, spec)
        work.start()
        roll_forward(work)
        return work.describe()


def _check_same(record: model.ReplicaSet, wanted: specs.VolumeSpec) -> None:
    if (
        record.group.lower() != wanted.group.lower()
        or (record.size, record.exclusive) != (wanted.size, wanted.exclusive)
        or wanted.replicas
        not in (record.initial_replicas, record.spec.desired)
    ):
        kind = 'an exclusive' if record.exclusive else 'a shared'
        raise errors.Conflict(
            f'{record.name} already exists, as {kind} volume of '
            f'{groups_model.format_size(record.size)} with '
            f'{record.spec.desired} replicas in group {record.group}; choose '
            'another name'
        )


def extend(
    view: inventory.Inventory, name: str, size: int
) -> model.ReplicaSet:
    with opened(view, name) as work:
        work.start()
        roll_forward(work)
        if size != work.record.size:
            _check_extend(work, size)
            work.stored.refresh(lambda r: dataclasses.replace(r, size=size))
            work.run()
        described = work.describe()
        if described.size != size:
            raise errors.Busy(
                f'Volume {name} will grow when md has finished a resync; try '
                'again then'
            )
        return described


def _check_extend(work: reconciler.Reconciler, size: int) -> None:
    record, kernel = work.record, work.stored.kernel
    specs.refuse_shrinking(record.name, record.size, size)
    if kernel is None or kernel.syncing or record.newcomers:
        raise errors.Busy(
            f'Volume {record.name} is rebuilding or resyncing; extend it '
            'afterwards'
        )
    found = work.view.volumes(record.name)
    live = [volume for i, volume in found.items() if kernel.leg(i)]
    placing.check_growth(work.view.survey.group(record.group), live, size)


def retire(view: inventory.Inventory, name: str) -> None:
    """Mark the replicas of a set that is not in use for erasing."""
    with _locked(view, name):
        view.look_again(name)
        if stored := view.find(name):
            reconciler.Reconciler(view, stored).discard()
        elif view.volumes(name):
            view.retire(name, view.volumes(name))
        else:
            raise inventory.not_found(name)
