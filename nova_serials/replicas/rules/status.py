"""Bringing a record up to date with what the kernel is doing. Pure."""

import dataclasses

from nova_serials.replicas.rules import edits
from nova_serials.replicas.rules import model


def observe(
    record: model.ReplicaSet, kernel: model.KernelState | None, now: float
) -> model.ReplicaSet:
    """Note failures, finished rebuilds, a finished removal and the quorum."""
    if kernel is None or record.status.phase in (model.INIT, model.DELETING):
        return record
    for replica in record.status.replicas:
        record = _observe_replica(record, replica, kernel, now)
    return _observe_quorum(record, now)


def stopped(record: model.ReplicaSet) -> model.ReplicaSet:
    """Return how a set looks while it is not running."""
    if record.status.phase in (model.INIT, model.DELETING):
        return record
    for replica in record.status.replicas:
        if replica.state not in (model.FAILED, model.PENDING):
            record = record.with_replica(replica.id, state=model.OFFLINE)
    return record.with_status(phase=model.OFFLINE, paused=False)


def _state(replica: model.Replica, kernel: model.KernelState) -> str:
    if replica.state == model.FAILED:
        return model.FAILED
    leg = kernel.leg(replica.id)
    if leg and not leg.in_sync:
        return model.REBUILDING
    if leg:
        return model.DEGRADED if leg.bad_blocks else model.HEALTHY
    if replica.state == model.PENDING:
        return model.PENDING
    # md never fails its last member. If that one cannot be read, it may be
    # this replica, and the only current one.
    readable = all(leg.id for leg in kernel.legs if leg.in_sync)
    working = any(leg.in_sync for leg in kernel.legs)
    return model.FAILED if readable and working else model.OFFLINE


def _observe_replica(
    record: model.ReplicaSet,
    replica: model.Replica,
    kernel: model.KernelState,
    now: float,
) -> model.ReplicaSet:
    state = _state(replica, kernel)
    record = record.with_replica(replica.id, state=state)
    leg = kernel.leg(replica.id)
    if replica.id == record.leaving and state == model.FAILED:
        record = record.without_replica(replica.id)
        return edits.announce(edits.with_known(record, record.spec.known), now)
    if replica.id in record.newcomers:
        if state == model.FAILED:
            return discard(
                record, replica.id, 'it left during its rebuild', now
            )
        if leg and leg.in_sync and not record.leaving:
            record = _promote(record, replica.id, leg.guid, now)
    complaint = _COMPLAINTS.get(state)
    if complaint and state != replica.state:
        message = f'Replica {replica.id} on drive {replica.drive} {complaint}'
        reason = f'Replica{state}'
        return record.with_event(now, model.WARNING, reason, message)
    return record


_COMPLAINTS = {
    model.FAILED: 'has failed; remove it, and add another',
    model.DEGRADED: 'has bad blocks; add another, and remove it',
    model.OFFLINE: 'cannot be read, and no other can; check the drives',
}


def _promote(
    record: model.ReplicaSet, replica_id: str, guid: str, now: float
) -> model.ReplicaSet:
    record = edits.with_known(record, (*record.spec.known, (replica_id, guid)))
    return record.with_event(
        now,
        model.NORMAL,
        'Rebuilt',
        f'Replica {replica_id} is rebuilt, and the replicationFactor is '
        f'{record.spec.replication_factor}',
    )


def discard(
    record: model.ReplicaSet, newcomer: str, why: object, now: float
) -> model.ReplicaSet:
    """Drop a newcomer that is not in the array, so that it blocks nothing."""
    if newcomer not in record.newcomers:
        return record
    spec = dataclasses.replace(record.spec, desired=record.spec.desired - 1)
    record = record.without_replica(newcomer).with_spec(spec)
    return edits.refuse(
        record,
        f'Discarded new replica {newcomer}, and set desiredReplicationFactor '
        f'back to {spec.desired}: {why}',
        now,
    )


def keep_leaving(record: model.ReplicaSet, now: float) -> model.ReplicaSet:
    """Undo a scale-down whose remaining replicas are no longer healthy."""
    leaving = record.leaving
    if leaving is None:
        return record
    return edits.refuse(
        edits.with_known(record, record.status.known),
        f'Kept replica {leaving} after all, since '
        f'{edits.unhealthy_beside(record, leaving)}',
        now,
    )


def _observe_quorum(record: model.ReplicaSet, now: float) -> model.ReplicaSet:
    # Of the spec's replicas, so that going from two to one is no loss.
    needed = model.majority(len(record.spec.known))
    phase = model.HEALTHY if record.healthy >= needed else model.DEGRADED
    if phase == record.status.phase:
        return record
    tally = f'Healthy replicas: {record.healthy}; consistencyFactor: {needed}'
    record = record.with_status(phase=phase, waived=False)
    if phase == model.DEGRADED:
        return record.with_event(now, model.WARNING, 'QuorumLost', tally)
    return record.with_event(now, model.NORMAL, 'QuorumRestored', tally)


def apply_policy(
    record: model.ReplicaSet, pause: bool, now: float
) -> model.ReplicaSet:
    """Decide whether writes are held.

    A command that was run with other options than the watcher's must not end
    a pause, so only a quorum or a waiver does.
    """
    status = record.status
    lost = status.phase == model.DEGRADED and not status.waived
    paused = lost and (pause or status.paused)
    if paused == status.paused:
        return record
    record = record.with_status(paused=paused)
    if not paused:
        return record.with_event(
            now, model.NORMAL, 'Resumed', 'Writes continue'
        )
    return record.with_event(
        now,
        model.WARNING,
        'Paused',
        'Writes are held; remove the failed replica, add a new one, or run '
        f'"nova-serials replica start {record.name} --force"',
    )
