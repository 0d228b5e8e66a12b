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
    record: model.ReplicaSet, kernel: model.KernelState, leg: model.Leg
) -> bool:
    """Tell whether all the data would still be there without a member."""
    return not leg.in_sync or any(
        other != leg and record.states.get(other.id or '') == model.HEALTHY
        for other in kernel.legs
    )


def intruders(
    record: model.ReplicaSet, kernel: model.KernelState
) -> list[model.Leg]:
    """Return the members that are dead, stale, removed or not ours."""
    return [
        leg
        for leg in kernel.legs
        if record.states.get(leg.id or '', model.FAILED) == model.FAILED
        and can_spare(record, kernel, leg)
    ]


def next_step(
    record: model.ReplicaSet, kernel: model.KernelState
) -> Step | None:
    """Decide, for a record that has just observed this state."""
    for leg in intruders(record, kernel):
        return Evict(leg.member)
    leaving = record.leaving
    if leaving:
        member = kernel.leg(leaving)
        if member is None or edits.unhealthy_beside(record, leaving):
            return KeepLeaving()
        return Evict(member.member)
    states = record.states
    if any(leg.id not in states for leg in kernel.legs):
        return None
    if not kernel.syncing:
        if kernel.size < record.size:
            return Grow(record.size)
        if kernel.slots != len(states):
            return SetSlots(len(states))
    pending = (i for i, state in states.items() if state == model.PENDING)
    return next(map(Attach, pending), None)
