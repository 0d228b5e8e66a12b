"""Which copy is current after a live migration broke off, and what to do.

libvirt hands a guest over in this order, with or without nova-compute:

1. The destination starts a paused QEMU, in a domain that is not persistent.
2. The source copies disks and memory. It pauses the guest, and ends the copy.
3. The destination makes its domain persistent, and then runs the guest.
4. The source removes its domain. After a failure it resumes the guest
   instead, unless post-copy has begun.

So a persistent domain on the destination has every write up to the pause, and
only a source that was resumed has later ones.

Only the destination weighs one copy against the other, and it records the
result before it acts. The source follows, unless it can prove that its guest
never left. Both use the same two states: *switched* if the destination's copy
is current, and *abandoned* if the source's is.

A disk on a shared group has no second copy. The same decision says which host
gets it, and that host fences the other's QEMU.
"""

import dataclasses
import enum

from nova_serials.moves.hosts.plans import Current
from nova_serials.moves.hosts.plans import Plan
from nova_serials.moves.move import State


class Guest(enum.Enum):
    """What libvirt shows on one host. The names go into answers."""

    UNKNOWN = 'libvirt does not answer'
    ABSENT = 'there is no guest'
    MIGRATING = 'libvirt is migrating the guest'
    #: On the source, only after a failure. Otherwise that is migrating.
    POST_COPY = 'the guest has only a part of its memory'
    RUNNING = 'the guest is running'
    #: Only on the source. It may have been paused or stopped since.
    RESUMED = 'libvirt resumed the guest after it failed to hand it over'
    PAUSED = 'the guest is paused'
    STOPPED = 'the guest is stopped'


class Status(enum.Enum):
    """What Nova's database says of the migration."""

    RUNNING = enum.auto()
    BROKE_OFF = enum.auto()
    COMPLETED = enum.auto()
    ROLLED_BACK = enum.auto()


class Since(enum.Enum):
    """What else has happened to the server."""

    NOTHING = enum.auto()
    #: Nova has another task for it.
    BUSY = enum.auto()
    #: A cold move is bringing its disks to this host.
    RETURNING = enum.auto()
    EVACUATING = enum.auto()
    #: It is deleted, or lives elsewhere on other disks.
    GONE = enum.auto()
    #: What is on this host belongs to a later move.
    MOVED_AGAIN = enum.auto()


class Step(enum.Enum):
    HOLD = 'show the server as migrating'
    ABORT = "abort libvirt's migration"
    STOP = 'stop the guest here'
    KEEP = 'record that the copy here is current'
    YIELD = 'record that the copy here is not current'
    FENCE = "take the shared disks, and fence the other host's guest"
    RESUME = 'resume the guest here'
    ROLL_BACK = "return the server's allocation to the source"
    FOLLOW = 'bring the ports and the Cinder volumes here'
    START = 'start or resume the guest here'
    SWEEP = "delete the other host's Cinder attachments"
    SHOW = 'show the server on this host'
    HAND_OVER = 'have Nova finish the migration on the destination'
    ERASE = 'remove the domain here, and erase the copy here'
    COMPLETE = 'complete the migration, and free its allocation'
    CLOSE = 'close the migration, and free its allocation'
    RELEASE = "end the server's task"


@dataclasses.dataclass(frozen=True)
class Side:
    #: None if the host has no entry.
    state: State | None
    guest: Guest
    driven: bool = False


@dataclasses.dataclass(frozen=True)
class Facts:
    """The source's side is read first, and the database last."""

    arriving: bool
    own: Side
    #: None if the other host was not asked, or did not answer.
    other: Side | None
    status: Status
    #: The database shows the server on the destination.
    on_destination: bool = False
    since: Since = Since.NOTHING
    #: QEMU lives here.
    active: bool = False
    #: The guest here is not running, or not paused, though it is meant to be.
    needs_start: bool = False
    #: Nova shows the server here with no task, and would soon stop it.
    exposed: bool = False
    #: ``Step.HOLD`` has nothing left to do.
    held: bool = True
    #: Neither the guest nor the migration has changed for a long time.
    overdue: bool = False
    #: The other host does not answer, but its nova-compute reports to Nova.
    other_is_up: bool = False
    #: The other host's nova-compute lives, but its release recovers nothing.
    is_older: bool = False
    #: The operator has given up the other host, which does not answer.
    other_lost: bool = False
    #: Why the other host did not answer.
    silence: str = ''
    #: The server has disks that both hosts open.
    shared: bool = False


_HANDED_OVER = (State.VERIFIED, State.SWITCHED)
_NOT_BEGUN = (State.PLANNED, State.RESERVED)
_HAS_RUN = (Guest.RUNNING, Guest.PAUSED)
_NO_DOMAIN = (
    'Neither host has the domain, so nothing shows whether the copy was '
    'complete.'
)


def is_current(arriving: bool, state: State | None) -> bool:
    """Tell whether a host's entry alone proves that its copy is current."""
    if arriving:
        return state is State.SWITCHED
    return state is State.ABANDONED or state in _NOT_BEGUN


def state_of(arriving: bool, current: bool) -> State:
    """Return how a host records that its copy is current, or is not."""
    return State.SWITCHED if arriving == current else State.ABANDONED


def decide(facts: Facts) -> Plan:
    if facts.since is Since.MOVED_AGAIN:
        reason = 'The server has moved again since.'
        return _plan(facts, Current.NEITHER, reason, Step.CLOSE, ends=True)
    if facts.since is Since.RETURNING:
        return _wait(facts, 'Another move is bringing the server here.')
    if facts.own.guest is Guest.UNKNOWN:
        return _wait(facts, "This host's libvirt does not answer.")
    if facts.since is Since.GONE:
        reason = 'The server is deleted, or lives on another host.'
        steps = Step.ERASE, Step.CLOSE
        return _plan(facts, Current.NEITHER, reason, *steps, ends=True)
    if facts.since is Since.EVACUATING:
        # If the evacuation fails, the disks are still needed.
        reason = 'The server is being evacuated.'
        if facts.active:
            return _plan(facts, Current.UNKNOWN, reason, Step.STOP)
        return _wait(facts, reason)
    if facts.exposed and facts.since is Since.NOTHING:
        reason = 'The guest is meant to run, and does not.'
        return _plan(facts, Current.UNKNOWN, reason, Step.HOLD)
    return _on_destination(facts) if facts.arriving else _on_source(facts)


def _on_source(facts: Facts) -> Plan:
    own, other = facts.own, facts.other
    if facts.status is Status.COMPLETED:
        return _give_way(facts, 'The migration is complete.', Step.COMPLETE)
    if own.guest is Guest.MIGRATING:
        reason = 'libvirt is still migrating the guest.'
        if facts.held:
            return _wait(facts, reason)
        return _plan(facts, Current.UNKNOWN, reason, Step.ABORT, Step.HOLD)
    if is_current(False, own.state) or facts.status is Status.ROLLED_BACK:
        return _stay(facts, 'The migration ended before the guest had moved.')
    if other and other.state is State.SWITCHED:
        # The disks stay until it has finished, in case it never does.
        reason = 'The destination is taking the server over.'
        if facts.active:
            return _plan(facts, Current.THERE, reason, Step.STOP)
        return _wait(facts, reason, Current.THERE)
    if own.guest is Guest.RUNNING:
        return _stay(facts, 'The guest has never stopped running here.')
    if other is None:
        return _on_source_alone(facts)
    if other.state is State.ABANDONED:
        return _stay(facts, 'The destination has given up its copy.')
    if other.guest is Guest.ABSENT:
        if other.state is None or own.guest is not Guest.ABSENT:
            return _stay(facts, 'The guest never reached the destination.')
        if facts.other_lost:
            return _stay(facts, _NO_DOMAIN, _lost_there(facts))
        return _doubt(facts, _NO_DOMAIN)
    if other.state is None and facts.on_destination:
        reason = 'The server lives on the destination.'
        return _give_way(facts, reason, Step.COMPLETE)
    return _doubt(facts, 'The destination has not decided yet.')


def _on_source_alone(facts: Facts) -> Plan:
    if facts.other_lost:
        reason = 'This gives the destination up.'
        return _stay(facts, reason, _lost_there(facts))
    left = facts.own.state in _HANDED_OVER or facts.own.guest is Guest.ABSENT
    if left and facts.is_older and facts.since is Since.NOTHING:
        reason = 'libvirt has handed the guest over.'
        return _plan(facts, Current.THERE, reason, Step.HAND_OVER)
    return _doubt(
        facts,
        'The guest may have run on the destination, which cannot be asked.',
    )


def _on_destination(facts: Facts) -> Plan:
    own, other = facts.own, facts.other
    if (
        own.state is State.ABANDONED
        or facts.status is Status.ROLLED_BACK
        or (
            other
            and other.state is State.ABANDONED
            and facts.status is not Status.COMPLETED
        )
    ):
        return _give_way(facts, 'The server has stayed on the source.')
    if facts.status is not Status.COMPLETED and _is_watched(facts):
        return _wait(facts, 'The migration is under way.', expected=True)
    if own.guest is Guest.MIGRATING:
        # It may become persistent at any moment, so it is judged when stopped.
        if (other and facts.overdue) or (not other and facts.other_lost):
            reason = 'The source has stopped sending.'
            return _plan(facts, Current.UNKNOWN, reason, Step.STOP)
        return _wait(facts, 'libvirt is still receiving the guest.')
    if own.guest is Guest.POST_COPY:
        source_died = other.guest is Guest.STOPPED if other else False
        if facts.overdue or source_died or (not other and facts.other_lost):
            reason = 'Post-copy has failed. The disks here are complete.'
            return _take_over(facts, reason)
        return _wait(facts, 'Post-copy may still finish.')
    if own.state is State.SWITCHED or own.guest in _HAS_RUN:
        return _take_over(facts, 'The guest has arrived here.')
    if own.guest is Guest.STOPPED and facts.on_destination:
        return _take_over(facts, 'Nova has moved the server here.')
    if other is None:
        return _on_destination_alone(facts)
    return _weigh(facts, other)


def _is_watched(facts: Facts) -> bool:
    """Tell whether the source's nova-compute or libvirt is still at work."""
    if facts.other:
        return facts.other.driven or facts.other.guest is Guest.MIGRATING
    # A source that restarts, or stops watching, changes the status.
    alive = facts.other_is_up or not facts.overdue
    return alive and facts.status is Status.RUNNING and not facts.other_lost


def _weigh(facts: Facts, source: Side) -> Plan:
    """No guest runs here, and libvirt has finished on both hosts."""
    if source.state in _HANDED_OVER:
        return _take_over(facts, 'libvirt has handed the guest over.')
    if source.state in _NOT_BEGUN:
        return _give_way(facts, 'The copy never began.')
    if source.guest is Guest.UNKNOWN:
        return _doubt(facts, "The source's libvirt does not answer.")
    if source.guest in (Guest.RUNNING, Guest.RESUMED):
        return _give_way(facts, 'The guest has continued on the source.')
    if facts.own.guest is Guest.STOPPED:
        reason = 'The copy was complete, and the source has not run since.'
        return _take_over(facts, reason)
    if source.guest is not Guest.ABSENT:
        return _give_way(facts, 'The guest never arrived here.')
    if facts.other_lost:
        return _take_over(facts, _NO_DOMAIN, 'The copy may be incomplete.')
    return _doubt(facts, _NO_DOMAIN)


def _on_destination_alone(facts: Facts) -> Plan:
    if not facts.other_lost:
        return _doubt(
            facts,
            'The guest may have continued on the source, which cannot be '
            'asked.',
        )
    reason = 'This gives the source up.'
    if facts.own.guest is Guest.STOPPED:
        loss = 'If the guest continued on the source, those writes are lost.'
        return _take_over(facts, reason, loss)
    if facts.on_destination:
        return _take_over(facts, reason, 'The copy may be incomplete.')
    return _plan(
        *(facts, Current.THERE, reason),
        *(Step.YIELD, Step.ROLL_BACK, Step.ERASE, Step.RELEASE),
        ends=True,
        loss='The copy here is incomplete, so the server stays on the source. '
        'Unless that returns, its disks are lost: evacuate or delete it.',
    )


def _lost_there(facts: Facts) -> str:
    if facts.own.state in _HANDED_OVER or facts.own.guest is Guest.ABSENT:
        return 'The guest had moved. What it wrote on the destination is lost.'
    return 'If the guest ran on the destination, what it wrote there is lost.'


def _stay(facts: Facts, reason: str, loss: str = '') -> Plan:
    if facts.other and facts.other.driven:
        # It may be changing the server's attachments.
        return _wait(facts, 'The destination is still at work.', Current.HERE)
    steps = *_keeping(facts), Step.ROLL_BACK, *_settling(facts)
    if _may_be_behind(facts, loss):
        steps = (
            *(Step.KEEP, Step.FENCE, Step.STOP, Step.ROLL_BACK),
            *(Step.FOLLOW, Step.START, Step.SWEEP, Step.SHOW),
        )
    return _keep(facts, reason, loss, steps)


def _may_be_behind(facts: Facts, loss: str) -> bool:
    """A guest must boot again if another has written its disks meanwhile."""
    paused_by_us = facts.own.guest is Guest.RESUMED and facts.needs_start
    return facts.shared and facts.active and (bool(loss) or paused_by_us)


def _take_over(facts: Facts, reason: str, loss: str = '') -> Plan:
    if facts.status is not Status.COMPLETED:
        steps = *_keeping(facts), *_settling(facts), Step.COMPLETE
    elif facts.needs_start:
        steps = *_keeping(facts), *_settling(facts)
    else:
        return _plan(facts, Current.HERE, reason, *_fencing(facts), ends=True)
    return _keep(facts, reason, loss, steps)


def _keeping(facts: Facts) -> tuple[Step, ...]:
    """A QEMU that lives need not wait for placement, Neutron or Cinder."""
    whole = facts.active and facts.own.guest is not Guest.POST_COPY
    # A host that was given up gives way only once the database says so.
    if whole and facts.needs_start and not facts.other_lost:
        return Step.KEEP, *_fencing(facts), Step.RESUME
    return Step.KEEP, *_fencing(facts)


def _fencing(facts: Facts) -> tuple[Step, ...]:
    return (Step.FENCE,) if facts.shared else ()


def _settling(facts: Facts) -> tuple[Step, ...]:
    if facts.own.guest is Guest.POST_COPY:
        return Step.STOP, Step.FOLLOW, Step.START, Step.SWEEP, Step.SHOW
    if facts.needs_start:
        return Step.FOLLOW, Step.START, Step.SWEEP, Step.SHOW
    return Step.FOLLOW, Step.SWEEP, Step.SHOW


def _keep(
    facts: Facts, reason: str, loss: str, steps: tuple[Step, ...]
) -> Plan:
    if facts.since is Since.BUSY:
        reason = 'Nova has another task for the server.'
        return _wait(facts, reason, Current.HERE)
    return _plan(facts, Current.HERE, reason, *steps, ends=True, loss=loss)


def _give_way(facts: Facts, reason: str, *more: Step) -> Plan:
    steps = Step.YIELD, Step.ERASE, *more
    return _plan(facts, Current.THERE, reason, *steps, ends=True)


def _doubt(facts: Facts, reason: str) -> Plan:
    if facts.held or facts.since is Since.BUSY:
        return _wait(facts, reason)
    return _plan(facts, Current.UNKNOWN, reason, Step.HOLD)


def _wait(
    facts: Facts,
    reason: str,
    current: Current = Current.UNKNOWN,
    expected: bool = False,
) -> Plan:
    plan = _plan(facts, current, reason)
    return dataclasses.replace(plan, expected=expected)


def _plan(
    facts: Facts,
    current: Current,
    reason: str,
    *steps: Step,
    ends: bool = False,
    loss: str = '',
) -> Plan:
    here = _describe(facts.own, facts.arriving)
    if facts.other:
        there = _describe(facts.other, not facts.arriving)
    elif facts.silence:
        there = f'it cannot be asked: {facts.silence}'
    else:
        there = 'it need not be asked'
    if loss and facts.shared:
        loss += ' The disks on a shared group keep every write.'
    return Plan(current, reason, here, there, steps, ends, loss)


def _describe(side: Side, arriving: bool) -> str:
    if side.state is None:
        disks = 'no unfinished move'
    elif not arriving:
        disks = 'the original disks'
    elif side.state is State.SWITCHED or side.guest in (
        *(*_HAS_RUN, Guest.STOPPED, Guest.POST_COPY),
    ):
        disks = 'a complete copy'
    else:
        disks = 'a copy that may be incomplete'
    return f'{disks}; {side.guest.value}'
