"""Changing the copies of a shared volume, by way of another image. Pure.

Its pool keeps the copies, so they have no ids. Each step takes the volume's
entry in the record, and returns what is to be stored.
"""

from collections.abc import Iterator
import dataclasses
import hashlib

from nova_serials.groups import naming
from nova_serials.groups.pools.shared import record as records
from nova_serials.replicas.rules import edits
from nova_serials.replicas.rules import errors
from nova_serials.replicas.rules import model

_COPYING = 'copying'


def describe(entry: records.Entry, healthy: int = 0) -> model.ReplicaSet:
    """:param healthy: the fewest copies that any part of its pool has."""
    count, change = entry.image.copies, entry.change
    needed = model.majority(count)

    def replicas(image: records.Image, state: str) -> Iterator[model.Replica]:
        for number in range(image.copies):
            lacking = state == model.HEALTHY and number >= healthy
            yield model.Replica(
                '',
                model.DEGRADED if lacking else state,
                group=entry.group,
                size=entry.guest_size,
                disk=image.place,
            )

    images = [(entry.image, model.HEALTHY)]
    images += [(change.image, model.REBUILDING)] if change else []
    images += [(image, model.REMOVED) for image in entry.old]
    return model.ReplicaSet(
        entry.name,
        hashlib.sha256(entry.name.encode()).hexdigest()[:32],
        entry.group,
        entry.guest_size,
        exclusive=False,
        initial_replicas=count,
        spec=model.Spec(
            change.image.copies if change else count, count, needed
        ),
        status=model.Status(
            model.HEALTHY if healthy >= needed else model.DEGRADED,
            replicas=tuple(r for each in images for r in replicas(*each)),
        ),
        revision=entry.revision,
        events=tuple(model.Event(**vars(each)) for each in entry.events),
        device=entry.image.place,
    )


def check(entry: records.Entry, edit: model.Edit, host: str) -> None:
    """Raise ``Refused``, unless this host may begin the edit."""
    described = describe(entry)
    edits.check_fresh(described, edit)
    if edit.spec == described.spec:
        return
    if edit.spec.known:
        raise no_ids(entry.name)
    edits.check_fields(described, edit.spec)
    require_here(entry, host)
    count, desired = entry.image.copies, edit.spec.desired
    if change := entry.change:
        raise errors.Refused(
            f'A change from {count} to {change.image.copies} replicas is '
            f'under way on {change.host}; wait for it, or run "nova-serials '
            f'replica add {entry.name} --cancel"'
        )
    if entry.state != records.CURRENT:
        raise errors.Refused(
            f'{entry.name} is still being filled, or is kept for a revert; '
            'wait for the build, or confirm the resize'
        )
    if abs(desired - count) > 1:
        verb = 'removed' if desired < count else 'added'
        raise errors.Refused(
            f'Only one replica can be {verb} at a time; change '
            f'desiredReplicationFactor by one, from {count}'
        )
    if not desired:
        raise edits.last_replica()


def require_here(entry: records.Entry, host: str) -> None:
    """Only its own host can keep a server's guest and tasks in step."""
    if naming.owner_of(entry.name) and entry.host != host:
        raise errors.Refused(
            f'The server of {entry.name} is on {entry.host}, and this is '
            f'{host}; run the command there'
        )


def no_ids(name: str) -> errors.Refused:
    return errors.Refused(
        f'The replicas of {name} have no ids or drives, since Ceph places '
        'and repairs them; name only the volume, and leave knownReplicas empty'
    )


def unclean(pool: str, how: str) -> errors.Refused:
    return errors.Refused(
        f'Every placement group of both pools must be clean, and pool {pool} '
        f'is not: {how}; see "ceph status", and try again when it has '
        'recovered'
    )


def begun(
    entry: records.Entry,
    edit: model.Edit,
    image: records.Image,
    host: str,
    now: float,
) -> records.Entry:
    check(entry, edit, host)
    change = records.Change(image, host, _COPYING)
    # If this host holds it, the next one fences whatever is copying it.
    entry = dataclasses.replace(entry, change=change, held=True)
    message = f'Copying to {image.place}, for {image.copies} replicas'
    noted = describe(entry).with_event(now, model.NORMAL, 'Copying', message)
    return _revised(entry, noted)


def is_changing_to(entry: records.Entry, place: str) -> bool:
    return entry.change is not None and entry.change.image.place == place


def switched(
    entry: records.Entry, place: str, clients: set[str], now: float
) -> records.Entry:
    """Make the target current, unless its change has been dropped.

    :param clients: those of the target, which a take-over must fence.
    """
    if not (entry.change and is_changing_to(entry, place)):
        return entry
    entry = dataclasses.replace(
        entry.opened_by(sorted(clients)),
        image=entry.change.image,
        old=(*entry.old, entry.image),
        change=None,
        snapshot='',
    )
    return _revised(entry, edits.announce(describe(entry), now))


def abandoned(entry: records.Entry, place: str, now: float) -> records.Entry:
    """Drop the target, unless it is current by now."""
    if not is_changing_to(entry, place):
        return entry
    message = (
        f'Discarded the new image {place}, and set desiredReplicationFactor '
        f'back to {entry.image.copies}'
    )
    entry = dataclasses.replace(entry, change=None)
    return _revised(entry, edits.refuse(describe(entry), message, now))


def refused(entry: records.Entry, why: object, now: float) -> records.Entry:
    return _with_events(entry, edits.refuse(describe(entry), why, now))


def without_old(entry: records.Entry, now: float) -> records.Entry:
    if not entry.old:
        raise errors.Refused(
            f'{entry.name} has no old image to delete; one is left by '
            f'"nova-serials replica remove {entry.name}"'
        )
    message = f'Deleted {", ".join(image.place for image in entry.old)}'
    noted = describe(entry).with_event(now, model.NORMAL, 'Deleted', message)
    return _with_events(dataclasses.replace(entry, old=()), noted)


def _revised(entry: records.Entry, noted: model.ReplicaSet) -> records.Entry:
    revised = dataclasses.replace(entry, revision=entry.revision + 1)
    return _with_events(revised, noted)


def _with_events(
    entry: records.Entry, noted: model.ReplicaSet
) -> records.Entry:
    events = tuple(records.Event(**vars(each)) for each in noted.events)
    return dataclasses.replace(entry, events=events)
