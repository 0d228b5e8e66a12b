"""The next thing to do to a running set. Pure.

It depends only on the record and the array, never on what was done before.
So whatever run comes after a kill continues where that one ended.
"""

import dataclasses

from nova_serials.replicas.rules import edits
from nova_serials.replicas.rules import model


@dataclasses.dataclass(frozen=True)
class Evict:
    """Fail a member, and take it out of the array."""

    member: str


@dataclasses.dataclass(frozen=True)
class KeepLeaving:
    """Undo the scale-down."""


@dataclasses.dataclass(frozen=True)
class Grow:
    size: int


@dataclasses.dataclass(frozen=True)
class SetSlots:
    slots: int


@dataclasses.dataclass(frozen=True)
class Attach:
    """Make a newcomer's volume, and add it to the array."""

    replica_id: str


Step = Evict | KeepLeaving | Grow | SetSlots | Attach


def can_spare(
    record: model.ReplicaSet, mirror: model.Mirror, leg: model.Leg
) -> bool:
    """Tell whether all the data would still be there without a member."""
    return not leg.in_sync or any(
        other != leg and record.states.get(other.id or '') == model.HEALTHY
        for other in mirror.legs
    )


def intruders(
    record: model.ReplicaSet, mirror: model.Mirror
) -> list[model.Leg]:
    """Return the members that are dead, stale, removed or not ours."""
    return [
        leg
        for leg in mirror.legs
        if record.states.get(leg.id or '', model.FAILED) == model.FAILED
        and can_spare(record, mirror, leg)
    ]


def next_step(record: model.ReplicaSet, mirror: model.Mirror) -> Step | None:
    """Decide, for a record that has just observed this mirror."""
    for leg in intruders(record, mirror):
        return Evict(leg.member)
    leaving = record.leaving
    if leaving:
        member = mirror.leg(leaving)
        if member is None or edits.unhealthy_beside(record, leaving):
            return KeepLeaving()
        return Evict(member.member)
    states = record.states
    if any(leg.id not in states for leg in mirror.legs):
        return None
    if not mirror.syncing:
        if mirror.size < record.size:
            return Grow(record.size)
        if mirror.slots != len(states):
            return SetSlots(len(states))
    pending = (i for i, state in states.items() if state == model.PENDING)
    return next(map(Attach, pending), None)
