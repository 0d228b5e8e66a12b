"""Creating, finding, starting, extending and deleting sets. Needs root."""

from collections.abc import Iterator
import contextlib
import dataclasses
import logging
import time
import uuid

from nova_serials import exceptions
from nova_serials.groups import errors
from nova_serials.groups import model as groups_model
from nova_serials.host import locks
from nova_serials.replicas import inventory
from nova_serials.replicas import model
from nova_serials.replicas import placing
from nova_serials.replicas import reconciler
from nova_serials.replicas import records

LOG = logging.getLogger(__name__)


@contextlib.contextmanager
def _changing(
    settings: records.SetSettings, name: str, timeout: float | None = None
) -> Iterator[inventory.Inventory]:
    with locks.named(
        settings.groups.lock_path, f'replica set {name}', timeout=timeout
    ):
        yield inventory.Inventory(settings)


def _find(host: inventory.Inventory, name: str) -> records.StoredSet | None:
    """Return a set, unless a killed run had begun to delete it."""
    stored = host.find(name)
    if stored and stored.record.status.phase == model.DELETING:
        host.delete(name, stored.record.states)
        stored.forget()
        return None
    return stored


@contextlib.contextmanager
def opened(
    settings: records.SetSettings, name: str, timeout: float | None = None
) -> Iterator[reconciler.Reconciler]:
    """Lock a set against other changes."""
    with _changing(settings, name, timeout) as host:
        stored = _find(host, name)
        if stored is None:
            raise inventory.not_found(name)
        yield reconciler.Reconciler(host, stored)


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


def get(settings: records.SetSettings, name: str) -> model.ReplicaSet:
    # Whoever holds the lock is rolling it forward already.
    with (
        contextlib.suppress(locks.Timeout),
        opened(settings, name, timeout=0) as work,
    ):
        if work.record.status.phase != model.INIT:
            roll_forward(work)
        return work.host.describe(work.stored)
    host = inventory.Inventory(settings)
    return host.describe(host.get(name))


def sets(settings: records.SetSettings) -> tuple[model.ReplicaSet, ...]:
    host = inventory.Inventory(settings)
    found = []
    for name in host.names():
        try:
            found.append(host.find(name))
        except (exceptions.Error, OSError) as error:
            LOG.warning('Cannot read the replica set %s: %s', name, error)
    return tuple(host.describe(stored) for stored in found if stored)


def activate(
    settings: records.SetSettings, name: str, force: bool
) -> model.ReplicaSet:
    with opened(settings, name) as work:
        work.start(force)
        roll_forward(work)
        if force:
            work.stored.refresh(_waive)
        elif work.record.status.waived and not reconciler.user_of(work.record):
            # The waiver was for the last user, and this call is for the next.
            work.stored.refresh(lambda r: r.with_status(waived=False))
        return work.host.describe(work.stored)


def _waive(record: model.ReplicaSet) -> model.ReplicaSet:
    return record.with_status(waived=record.status.phase == model.DEGRADED)


def resume(settings: records.SetSettings, name: str) -> None:
    stored = inventory.Inventory(settings).get(name)
    if stored.array:
        stored.refresh(_waive)


def in_use(settings: records.SetSettings, name: str) -> str | None:
    return reconciler.user_of(inventory.Inventory(settings).get(name).record)


def create(
    settings: records.SetSettings,
    name: str,
    group: str,
    size: int,
    replicas: int,
    exclusive: bool,
) -> model.ReplicaSet:
    reconciler.require_md()
    with _changing(settings, name) as host:
        stored = _find(host, name)
        wanted = _blank(
            name, host.group(group).name, size, replicas, exclusive
        )
        if stored:
            _check_same(stored.record, wanted)
        else:
            _check_free(host, wanted)
            stored = records.StoredSet(settings, wanted)
            stored.commit(wanted, {})
        work = reconciler.Reconciler(host, stored)
        work.start()
        try:
            roll_forward(work)
        except (exceptions.Error, OSError):
            _destroy(host, stored)
            raise
        return host.describe(stored)


def _blank(
    name: str, group: str, size: int, count: int, exclusive: bool
) -> model.ReplicaSet:
    replicas = sorted(placing.new_id() for _ in range(count))
    return model.ReplicaSet(
        name,
        uuid.uuid4().hex,
        group,
        size,
        exclusive,
        count,
        model.Spec(count, count, model.majority(count)),
        model.Status(model.INIT, replicas=tuple(map(model.Replica, replicas))),
        # It outranks what a deleted set of this name left on a missing drive.
        epoch=int(time.time()),
        revision=0,
    )


def _check_same(record: model.ReplicaSet, wanted: model.ReplicaSet) -> None:
    if (
        record.group.lower() != wanted.group.lower()
        or (record.size, record.exclusive) != (wanted.size, wanted.exclusive)
        or wanted.spec.desired
        not in (record.initial_replicas, record.spec.desired)
    ):
        kind = 'an exclusive' if record.exclusive else 'a shared'
        raise errors.Conflict(
            f'{record.name} already exists, as {kind} volume of '
            f'{groups_model.format_size(record.size)} with '
            f'{record.spec.desired} replicas in group {record.group}; choose '
            'another name'
        )


def _check_free(host: inventory.Inventory, wanted: model.ReplicaSet) -> None:
    name = wanted.name
    for volume in host.all_volumes():
        if volume.state == groups_model.ERASING:
            continue
        if volume.name == name:
            raise errors.Conflict(
                f'{name} already exists, without replicas; choose another name'
            )
        if model.owner_of(volume.name) == name:
            raise errors.Conflict(
                f'{volume.name} is a replica whose record cannot be read; '
                f'check its drive, or run "nova-serials volume delete {name}"'
            )
    placing.drives_for(host.group(wanted.group), wanted, wanted.spec.desired)


def extend(
    settings: records.SetSettings, name: str, size: int
) -> model.ReplicaSet:
    with opened(settings, name) as work:
        work.start()
        roll_forward(work)
        if size != work.record.size:
            _check_extend(work, size)
            work.stored.refresh(lambda r: dataclasses.replace(r, size=size))
            work.run()
        described = work.host.describe(work.stored)
        if described.size != size:
            raise errors.Busy(
                f'Volume {name} will grow when md has finished a resync; try '
                'again then'
            )
        return described


def _check_extend(work: reconciler.Reconciler, size: int) -> None:
    record, mirror = work.record, work.stored.mirror
    if size < record.size:
        has = groups_model.format_size(record.size)
        raise errors.InvalidRequest(
            f'Volume {record.name} has {has} and cannot shrink; give the new '
            'size, not the increase'
        )
    if mirror is None or mirror.syncing or record.newcomers:
        raise errors.Busy(
            f'Volume {record.name} is rebuilding or resyncing; extend it '
            'afterwards'
        )
    found = work.host.volumes(record.name)
    live = [volume for i, volume in found.items() if mirror.leg(i)]
    placing.check_growth(work.host.group(record.group), live, size)


def delete(settings: records.SetSettings, name: str) -> None:
    with _changing(settings, name) as host:
        stored = host.find(name)
        if stored:
            _destroy(host, stored)
        elif host.volumes(name):
            host.delete(name, host.volumes(name))
        else:
            raise inventory.not_found(name)
    LOG.info('Deleted volume %s and its replicas', name)


def _destroy(host: inventory.Inventory, stored: records.StoredSet) -> None:
    record = stored.record
    reconciler.stop(record, 'stop using it first')
    host.outdate()
    doomed = host.removed(record) | record.states.keys()
    replicas = tuple(model.Replica(i, model.REMOVED) for i in sorted(doomed))
    stored.commit(
        record.with_status(phase=model.DELETING, replicas=replicas),
        {
            d: h
            for d, h in host.headers(record.name).items()
            if h.uid == record.uid
        },
    )
    host.delete(record.name, doomed)
    stored.forget()
