"""Which edits of a spec are allowed. Pure."""

from collections.abc import Sequence
import dataclasses

from nova_serials.replicas.rules import errors
from nova_serials.replicas.rules import model


def removal(record: model.ReplicaSet, replica_id: str) -> model.Edit:
    """Return the edit that ``replica remove`` stands for."""
    if replica_id in record.newcomers:
        raise _scaling_up(record)
    if replica_id not in model.ids(record.spec.known):
        raise _unknown(record, replica_id)
    known = tuple(pair for pair in record.spec.known if pair[0] != replica_id)
    return _edit(record, record.spec.desired - 1, known)


def addition(record: model.ReplicaSet, count: int = 1) -> model.Edit:
    """Return the edit that ``replica add`` stands for."""
    return _edit(record, record.spec.desired + count, record.spec.known)


def _edit(
    record: model.ReplicaSet, desired: int, known: model.Known
) -> model.Edit:
    spec = dataclasses.replace(record.spec, desired=desired, known=known)
    return model.Edit(record.uid, record.revision, spec)


def check(record: model.ReplicaSet, edit: model.Edit) -> None:
    """Raise ``Refused``, unless the edit may be saved."""
    check_fresh(record, edit)
    old, new = record.spec, edit.spec
    if new == old:
        return
    check_fields(record, new)
    if record.leaving:
        raise errors.Refused(
            f'Replica {record.leaving} is still being removed; wait for that'
        )
    dropped = model.ids(old.known) - model.ids(new.known)
    if dropped or new.desired < old.desired:
        _check_scale_down(record, old.desired - new.desired, dropped)
    else:
        _check_scale_up(record, new.desired)


def check_fresh(record: model.ReplicaSet, edit: model.Edit) -> None:
    again = f'edit a new copy from "nova-serials replica show {record.name}"'
    if edit.uid != record.uid:
        raise errors.Refused(
            f'The edit is stale: it is of another volume named {record.name}; '
            f'{again}'
        )
    if edit.revision != record.revision:
        raise errors.Refused(
            f'The edit is stale: it is of resourceVersion {edit.revision}, '
            f'and the volume is at {record.revision}; {again}'
        )


def check_fields(record: model.ReplicaSet, new: model.Spec) -> None:
    old = record.spec
    if (new.replication_factor, new.consistency_factor) != (
        old.replication_factor,
        old.consistency_factor,
    ):
        raise errors.Refused(
            'replicationFactor and consistencyFactor follow by themselves; '
            f'leave them at {old.replication_factor} and '
            f'{old.consistency_factor}, and edit desiredReplicationFactor'
        )
    guids = dict(old.known)
    for replica_id, guid in new.known:
        if replica_id not in guids:
            raise _unknown(record, replica_id)
        if guid != guids[replica_id]:
            raise errors.Refused(
                f'The guid of replica {replica_id} cannot change; leave it '
                f'at {guids[replica_id]}'
            )


def _unknown(record: model.ReplicaSet, replica_id: str) -> errors.Refused:
    known = ', '.join(sorted(model.ids(record.spec.known)))
    return errors.Refused(
        f'Unknown replica {replica_id[:64]}; {record.name} knows {known}'
    )


def _scaling_up(record: model.ReplicaSet) -> errors.Refused:
    return errors.Refused(
        f'A scale-up from {record.spec.replication_factor} to '
        f'{record.spec.desired} replicas is under way; wait for it, or run '
        f'"nova-serials replica add {record.name} --cancel"'
    )


def _check_scale_down(
    record: model.ReplicaSet, lowered_by: int, dropped: set[str]
) -> None:
    spec = record.spec
    if spec.desired > spec.replication_factor:
        raise _scaling_up(record)
    if len(dropped) > 1 or lowered_by > 1:
        raise errors.Refused(
            'Only one replica can be removed at a time; lower '
            f'desiredReplicationFactor by one, from {spec.desired}, and drop '
            'one id'
        )
    if len(spec.known) == 1:
        raise last_replica()
    if (lowered_by, len(dropped)) != (1, 1):
        raise errors.Refused(
            'That is only half of a scale-down; in one edit, set '
            f'desiredReplicationFactor to {spec.desired - 1} and drop one id '
            'from spec.replicaDetails.knownReplicas'
        )
    (leaving,) = dropped
    unhealthy = unhealthy_beside(record, leaving)
    if unhealthy:
        raise errors.Refused(
            f'Every remaining replica must be healthy, and {unhealthy}; '
            f'{_mend(record)}'
        )


def last_replica() -> errors.Refused:
    return errors.Refused(
        'The last replica cannot be removed; add another first, or delete '
        'the volume'
    )


def _mend(record: model.ReplicaSet) -> str:
    if record.status.phase == model.OFFLINE:
        return f'run "nova-serials replica start {record.name}"'
    if not record.healthy:
        return f'run "nova-serials replica add {record.name}" first'
    if len(record.spec.known) - record.healthy == 1:
        return 'remove that one first'
    if model.FAILED in record.states.values():
        return (
            'drop the failed ones with "nova-serials replica remove --failed"'
        )
    return 'remove the degraded ones first'


def unhealthy_beside(record: model.ReplicaSet, leaving: str) -> str:
    """Say which of the other known replicas forbid a removal, if any."""
    states = record.states
    others = {i: states[i] for i, _ in record.spec.known if i != leaving}
    harmless = {model.HEALTHY}
    # Or two with bad blocks would each forbid the other's removal for ever.
    if states[leaving] == model.DEGRADED and model.HEALTHY in others.values():
        harmless.add(model.DEGRADED)
    return ', '.join(
        f'{replica_id} is {state}'
        for replica_id, state in others.items()
        if state not in harmless
    )


def _check_scale_up(record: model.ReplicaSet, desired: int) -> None:
    if desired > model.MAX_REPLICAS:
        raise errors.Refused(
            f'A volume has at most {model.MAX_REPLICAS} replicas; remove one '
            'first'
        )
    if not {model.HEALTHY, model.DEGRADED} & set(record.states.values()):
        raise errors.Refused(
            'No replica is there to rebuild from; run "nova-serials replica '
            f'start {record.name}"'
        )


def accept(
    record: model.ReplicaSet,
    edit: model.Edit,
    newcomers: Sequence[model.Replica],
    now: float,
) -> model.ReplicaSet:
    """Return the record with the edit in it, for the reconciler to do."""
    check(record, edit)
    if edit.spec == record.spec:
        return record
    record = record.with_spec(edit.spec)
    if not newcomers:
        return record
    replicas = (*record.status.replicas, *newcomers)
    return announce(record.with_status(replicas=replicas), now)


def announce(record: model.ReplicaSet, now: float) -> model.ReplicaSet:
    return record.with_event(
        now,
        model.NORMAL,
        'Updated',
        'Successfully updated the desiredReplicationFactor to '
        f'{record.spec.desired}',
    )


def refuse(
    record: model.ReplicaSet, reason: object, now: float
) -> model.ReplicaSet:
    return record.with_event(now, model.WARNING, 'FailUpdate', str(reason))


def drop_failed(record: model.ReplicaSet, now: float) -> model.ReplicaSet:
    """Forget every failed replica at once.

    With two of them, each would forbid the other's scale-down. None is in the
    array, so this takes no copy of the data away.
    """
    failed = {i for i, state in record.states.items() if state == model.FAILED}
    if not failed:
        raise errors.Refused(f'No replica of {record.name} has failed')
    if record.leaving or not record.healthy:
        raise errors.Refused(
            'Failed replicas are kept until another one is healthy; run '
            f'"nova-serials replica start {record.name}"'
        )
    for replica_id in failed:
        record = record.without_replica(replica_id)
    known = tuple(pair for pair in record.spec.known if pair[0] not in failed)
    return announce(with_known(record, known), now)


def with_known(
    record: model.ReplicaSet, known: model.Known
) -> model.ReplicaSet:
    """Make the spec, the status and the factors agree on these replicas."""
    known = tuple(sorted(known))
    record = record.with_status(known=known)
    count = len(known)
    desired = count + len(record.newcomers)
    spec = model.Spec(desired, count, model.majority(count), known)
    return record.with_spec(spec)
