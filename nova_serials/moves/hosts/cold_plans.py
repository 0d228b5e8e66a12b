"""What to do about a cold migration or a resize that nobody drives.

Nova's database is the arbiter. The save that names the destination as the
server's host is the commit. Before it the source undoes the move, and after it
the destination finishes it. A confirm or a revert that was asked for is
finished too. Whichever host the database does not name gives up its copy.
"""

import dataclasses
import enum

from nova_serials.moves.hosts.journal import Entry
from nova_serials.moves.hosts.journal import Role
from nova_serials.moves.hosts.plans import Current
from nova_serials.moves.hosts.plans import Plan

#: How often a host tries to start the guest.
ATTEMPTS = 6

#: The task states in which the move has the server to itself.
MOVING = (
    *('resize_migrating', 'resize_migrated'),
    *('resize_finish', 'resize_reverting'),
)
#: In any other state, a user has since asked for more than a start or a stop.
PLAIN_STATES = ('active', 'stopped', 'resized', 'error')


class Mark(str, enum.Enum):
    """How far a host has come. A resize on one host has the marks of both."""

    #: The source's driver has the move.
    BEGUN = 'begun'
    #: The guest is being asked to shut down. This mark is removed again.
    STOPPING = 'stopping'
    #: Nova may unplug the guest, and set its directory aside.
    STOPPED = 'stopped'
    #: The destination has every disk on its drives. Nova may commit.
    HANDED_OVER = 'handed over'
    #: The destination's driver has the move.
    TAKEN = 'taken'
    #: The destination's disks are ready for the guest.
    READY = 'ready'
    #: The guest may have run on them.
    STARTED = 'started'
    CONFIRMING = 'confirming'
    #: The new copy will never be used again.
    RETURNING = 'returning'
    #: That copy is in its place again.
    RESTORED = 'restored'
    #: Nothing is left but to retire the source's volumes, or the new ones.
    OLD_UNWANTED = 'old unwanted'
    NEW_UNWANTED = 'new unwanted'


class Place(enum.Enum):
    """Where Nova's database has the server."""

    SOURCE = enum.auto()
    DESTINATION = enum.auto()
    #: It has been evacuated, or has left in another way.
    ELSEWHERE = enum.auto()
    DELETED = enum.auto()
    #: It has been archived, or this is not the database that had it.
    UNKNOWN = enum.auto()


class Request(enum.Enum):
    CONFIRM = enum.auto()
    REVERT = enum.auto()


class Other(enum.Enum):
    """What the other host has answered."""

    SILENT = enum.auto()
    #: It is reached, and its release answers no questions.
    OLDER = enum.auto()
    #: A source has its copy, and a destination can continue.
    ABLE = enum.auto()
    UNABLE = enum.auto()


class Step(enum.Enum):
    REST = 'wait for a confirm or a revert'
    WATCH = 'watch the move again'
    HOLD_NEW = 'record the server on this host, with its new flavor'
    HOLD_OLD = 'record the server on the source, with its old flavor'
    FOLLOW = 'bind its ports and volumes to this host'
    REPAIR = "end the copy in the guest's domain"
    SHUT_DOWN = 'let the guest finish its shutdown'
    RESIGN = 'give up the new copy'
    STOP = 'stop any guest on the new copy'
    FINISH = 'make the new copy ready'
    RESTORE = "put the source's copy back"
    START = 'start the guest, if it ran'
    RESTART = 'start the guest again'
    VERIFY = 'offer the server for a confirm or a revert'
    TELL = 'tell the source'
    REVERT = "repeat Nova's revert"
    CONFIRM = 'confirm the move'
    CLOSE_CONFIRMED = 'record the move as confirmed'
    CLOSE_UNDONE = 'record the move as undone'
    GIVE_UP = 'set the server to ERROR'
    REMOVE = "remove the move's domain and directory here"
    WRITE_OFF = "free the move's allocation"
    RETIRE_OLD = "retire the source's volumes"
    RETIRE_NEW = "retire the move's new volumes"
    RETIRE_BOTH = 'retire the volumes of both copies'


@dataclasses.dataclass(frozen=True)
class Facts:
    #: A resize on one host counts as on its source.
    place: Place
    #: The migration's status, and the server's states, in Nova's words.
    status: str = ''
    vm_state: str = ''
    task: str | None = None
    #: What a user has asked for, even if a failure has hidden it since.
    request: Request | None = None
    #: The server's migration context still names this move.
    claimed: bool = False
    #: A later move of the server is under way.
    overtaken: bool = False
    #: That move leads to this host, and may use the server's directory.
    awaited: bool = False
    running: bool = False
    #: The guest is off, and neither it nor a user has turned it off.
    crashed: bool = False
    #: Nova's next call may be in the queue, or not yet in the driver.
    patient: bool = False
    #: The source's nova-compute reports to the database.
    source_up: bool = True
    other: Other = Other.SILENT
    #: This host's attempts to start the guest that have failed.
    failures: int = 0


def marks_of(entry: Entry) -> frozenset[Mark]:
    return frozenset(map(Mark, entry.data.get('marks', ())))


def is_over(entry: Entry) -> bool:
    """Only volumes that nobody needs may be left."""
    return bool(marks_of(entry) & {Mark.OLD_UNWANTED, Mark.NEW_UNWANTED})


def is_set_aside(entry: Entry) -> bool:
    """The source's copy may be out of its place."""
    marks = marks_of(entry)
    return Mark.STOPPED in marks and Mark.RESTORED not in marks


def decide(entry: Entry, facts: Facts) -> Plan:
    move = _Move(entry, facts)
    plan = move.plan()
    if plan.ends or (plan.reason == _AT_REST) == entry.resting:
        return plan
    # Otherwise a move at rest would count as broken, or the other way round.
    step = Step.WATCH if entry.resting else Step.REST
    return dataclasses.replace(plan, steps=(step, *plan.steps))


_AT_REST = 'The move waits for a confirm or a revert.'
_BUSY = 'Nova is doing something else with the server.'
_EXPECTED = "Nova's next step may still come."
_STUCK = (
    'The guest does not start here. Fix the cause, which the log gives, and '
    'hard reboot the server.'
)
_OTHER = {
    Other.SILENT: 'unknown; it gives no answer',
    Other.OLDER: 'unknown; its release answers no questions',
    Other.ABLE: 'its copy',
    Other.UNABLE: 'no copy that it can start',
}


class _Move:
    def __init__(self, entry: Entry, facts: Facts) -> None:
        self.entry = entry
        self.facts = facts
        self.marks = marks_of(entry)
        self.one_host = entry.role is Role.BOTH
        # Either host can retire such volumes, and the other may never return.
        self.on_shared = 'on_shared' in entry.data
        self.confirmed = (
            facts.status in ('confirming', 'confirmed')
            or facts.request is Request.CONFIRM
            or Mark.CONFIRMING in self.marks
        )
        # Only the server's state tells how a host of an older release fares.
        self.well = facts.other is Other.OLDER and not (
            facts.task or facts.vm_state == 'error'
        )
        able = facts.other is Other.ABLE or (
            self.well and facts.status == 'finished'
        )
        self.given_up = entry.other_lost and not able
        self.stuck = facts.failures >= ATTEMPTS and not facts.running
        preparing = facts.task == 'resize_prep' and facts.status in (
            *('pre-migrating', 'migrating'),
        )
        self.busy = facts.overtaken or not (
            preparing or facts.task in (None, *MOVING)
        )

    def plan(self) -> Plan:
        role, facts = self.entry.role, self.facts
        if is_over(self.entry):
            step = _retire(
                Mark.OLD_UNWANTED in self.marks,
                Mark.NEW_UNWANTED in self.marks,
            )
            return self._end(Current.NEITHER, 'The move is over.', step)
        if self._has_lost_its_guest():
            why = 'The guest has died on the new copy.'
            return self._plan(Current.HERE, why, Step.RESTART)
        if role is Role.DESTINATION and facts.status == 'confirmed':
            return self._confirmed_here()
        if facts.place is Place.UNKNOWN:
            why = "Nova's database does not know the move."
            if not self.entry.other_lost:
                return self._plan(Current.UNKNOWN, why)
            loss = "The server's disks on this host are erased."
            return dataclasses.replace(self._clean_up(why), loss=loss)
        if facts.place in (Place.DELETED, Place.ELSEWHERE):
            gone = 'deleted' if facts.place is Place.DELETED else 'elsewhere'
            return self._clean_up(f'The server is {gone}.')
        if role is Role.DESTINATION:
            there = facts.place is Place.SOURCE
            return self._not_arrived() if there else self._arrived()
        if self.confirmed and (
            facts.place is Place.DESTINATION or self._has_arrived()
        ):
            return self._confirm()
        if self._has_arrived():
            return self._arrived()
        return (
            self._left() if facts.place is Place.DESTINATION else self._undo()
        )

    def _clean_up(self, why: str) -> Plan:
        role = self.entry.role
        retire = _retire(role is not Role.DESTINATION, role is not Role.SOURCE)
        steps = Step.REMOVE, Step.WRITE_OFF, retire
        return self._end(Current.NEITHER, why, *steps)

    def _has_lost_its_guest(self) -> bool:
        """Nova takes a finished move for one whose guest runs."""
        facts = self.facts
        here = Place.SOURCE if self.one_host else Place.DESTINATION
        return (
            facts.crashed
            and facts.place is here
            and facts.status in ('finished', 'confirming', 'confirmed')
            and facts.vm_state in ('resized', 'active')
            and Mark.STARTED in self.marks
            and Mark.RETURNING not in self.marks
            and not (facts.task or facts.overtaken or self.stuck)
        )

    def _has_arrived(self) -> bool:
        """On one host, no change of host shows the commit."""
        return (
            self.one_host
            and Mark.RETURNING not in self.marks
            and (
                Mark.TAKEN in self.marks
                or (
                    Mark.HANDED_OVER in self.marks
                    and self.facts.task in ('resize_migrated', 'resize_finish')
                )
            )
        )

    # The source.

    def _confirm(self) -> Plan:
        current = Current.HERE if self.one_host else Current.THERE
        facts = self.facts
        begun = Mark.CONFIRMING in self.marks
        if facts.status == 'confirming' and facts.patient and not begun:
            return self._plan(current, _EXPECTED)
        # Nova records a confirm only after the driver's part.
        done = facts.status == 'confirmed' or facts.overtaken
        return self._end(
            current,
            'The move is confirmed.',
            *(() if done else (Step.CONFIRM,)),
            *(Step.REMOVE, Step.CLOSE_CONFIRMED, Step.RETIRE_OLD),
        )

    def _left(self) -> Plan:
        """The database names the destination."""
        facts = self.facts
        if facts.status == 'reverted' and not self.busy:
            if facts.patient:
                return self._plan(Current.HERE, _EXPECTED)
            return self._go_back(
                'The destination has done its part of a revert.'
            )
        if self.well and facts.status == 'error' and not self.busy:
            # It was asked, so an operator is looking.
            why = 'The move failed, and the server works on the destination.'
            steps = Step.REMOVE, Step.CLOSE_CONFIRMED, Step.RETIRE_OLD
            return self._end(Current.THERE, why, *steps)
        if self.given_up and not self.busy:
            return dataclasses.replace(
                self._go_back('This gives the destination up.'),
                loss='Whatever the guest has written on the destination is '
                'lost. Make sure that no guest runs there.',
            )
        if self._at_rest():
            return self._plan(Current.THERE, _AT_REST)
        return self._plan(Current.THERE, "The next step is the destination's.")

    def _undo(self) -> Plan:
        """The database names the source."""
        facts = self.facts
        in_place = not is_set_aside(self.entry)
        why = (
            'The server is to return to the source.'
            if Mark.RETURNING in self.marks or facts.task == 'resize_reverting'
            else 'The move broke off before Nova named the destination.'
        )
        closed = not (
            facts.claimed
            or facts.task
            or facts.vm_state in ('error', 'resized')
        )
        died = facts.crashed and facts.vm_state == 'active'
        if in_place and (facts.overtaken or (closed and not died)):
            return self._end(Current.HERE, why, Step.REPAIR, *self._closing())
        if self.busy:
            return self._plan(Current.HERE, _BUSY)
        if facts.patient and self._is_expected_at_source():
            return self._plan(Current.HERE, _EXPECTED)
        untouched = not self.marks & {Mark.STOPPING, Mark.STOPPED}
        as_before = facts.running or not (self.entry.ran or self.stuck)
        if untouched and as_before:
            steps = Step.REPAIR, Step.START, *self._closing()
            return self._end(Current.HERE, why, *steps)
        return self._go_back(why)

    def _is_expected_at_source(self) -> bool:
        facts = self.facts
        if Mark.BEGUN not in self.marks:
            return facts.status == 'pre-migrating' or (
                facts.status == 'migrating' and facts.task is not None
            )
        # On one host, the revert has had the mark since its first half.
        return (facts.status, facts.task) == (
            'reverted',
            'resize_reverting',
        ) and (Mark.RESTORED not in self.marks)

    def _go_back(self, why: str) -> Plan:
        if self.stuck:
            return self._stuck()
        steps = [Step.HOLD_OLD, Step.REPAIR]
        if Mark.STOPPING in self.marks:
            steps.append(Step.SHUT_DOWN)
        if is_set_aside(self.entry) and Mark.TAKEN in self.marks:
            steps.append(Step.STOP)
        if Mark.HANDED_OVER in self.marks:
            steps.append(Step.FOLLOW)
        if is_set_aside(self.entry):
            steps.append(Step.RESTORE)
        return self._end(
            Current.HERE, why, *steps, Step.START, *self._closing()
        )

    def _closing(self) -> tuple[Step, ...]:
        if self.one_host or self.on_shared:
            return Step.CLOSE_UNDONE, Step.RETIRE_NEW
        return (Step.CLOSE_UNDONE,)

    # The destination.

    def _not_arrived(self) -> Plan:
        """The database names the source."""
        facts, marks = self.facts, self.marks
        whole = Mark.HANDED_OVER in marks
        if facts.awaited:
            return self._plan(Current.THERE, _BUSY)
        # A source with no journal never drops the claim of a failed move.
        idle = facts.task not in MOVING and not facts.patient
        if not facts.claimed or (idle and not whole):
            return self._end(
                Current.THERE,
                'The server has stayed on the source, or has returned to it.',
                *(Step.REMOVE, Step.RETIRE_NEW),
            )
        if facts.running:
            why = 'The source has taken the server back.'
            return self._plan(Current.THERE, why, Step.STOP)
        if self.given_up and whole and not self.busy:
            return self._without_source()
        return self._plan(Current.THERE, "The next step is the source's.")

    def _arrived(self) -> Plan:
        """The database names the destination."""
        facts, marks = self.facts, self.marks
        if self.busy:
            return self._plan(Current.HERE, _BUSY)
        if Mark.RETURNING in marks:
            if facts.status == 'reverted':
                return self._plan(
                    Current.THERE, "The next step is the source's."
                )
            return self._hand_back('The server is to return to the source.')
        if (
            self.given_up
            and not self.one_host
            and 'disk_info' in self.entry.data
        ):
            return self._without_source()
        if self.confirmed:
            return self._plan(
                Current.HERE, "The confirm is the source's step."
            )
        if facts.request is Request.REVERT or facts.task == 'resize_reverting':
            if facts.task and facts.patient:
                return self._plan(Current.HERE, _EXPECTED)
            if not facts.source_up:
                return self._plan(
                    Current.HERE, 'A revert waits for the source.'
                )
            return self._hand_back('A revert was asked for.')
        if self._at_rest():
            return self._plan(Current.HERE, _AT_REST)
        if Mark.TAKEN not in marks:
            if facts.status != 'error' and facts.patient:
                return self._plan(Current.HERE, _EXPECTED)
            if Mark.HANDED_OVER not in marks:
                why = 'The source has not said what it has sent.'
                return self._plan(Current.UNKNOWN, why)
        if self.stuck:
            kept = self.one_host or facts.other is Other.ABLE
            if kept and Mark.STARTED not in marks:
                return self._hand_back(
                    'The guest cannot start on its new copy.'
                )
            return self._stuck()
        why = 'The move broke off after Nova named the destination.'
        return self._plan(Current.HERE, why, *self._forward())

    def _forward(self) -> tuple[Step, ...]:
        steps = [Step.HOLD_NEW, Step.FOLLOW]
        if Mark.STARTED not in self.marks:
            steps += Step.STOP, Step.FINISH
        return *steps, Step.START, Step.VERIFY

    def _hand_back(self, why: str) -> Plan:
        if self.one_host:
            return self._plan(Current.HERE, why, Step.RESIGN)
        if Mark.HANDED_OVER not in self.marks:
            # Such a source may recover nothing by itself.
            return self._plan(Current.THERE, why, Step.RESIGN, Step.REVERT)
        steps = Step.RESIGN, Step.STOP, Step.HOLD_OLD, Step.TELL
        return self._plan(Current.THERE, why, *steps)

    def _without_source(self) -> Plan:
        facts = self.facts
        if facts.place is Place.SOURCE and Mark.RETURNING in self.marks:
            return self._plan(Current.THERE, "The next step is the source's.")
        finished = facts.place is Place.DESTINATION and (
            self.confirmed or self._at_rest()
        )
        if self.stuck and not finished:
            return self._stuck()
        loss = 'The move can no longer be reverted.'
        if facts.place is Place.SOURCE:
            loss = (
                'If the guest has run on the source again, what it wrote '
                'there is lost. Make sure that no guest runs there.'
            )
        plan = self._end(
            Current.HERE,
            'This gives the source up.',
            *(() if finished else self._forward()),
            *(Step.CONFIRM, Step.CLOSE_CONFIRMED),
            *([Step.RETIRE_OLD] if self.on_shared else []),
        )
        return dataclasses.replace(plan, loss=loss)

    def _confirmed_here(self) -> Plan:
        facts, why = self.facts, 'The move is confirmed.'
        if facts.vm_state != 'resized' or facts.overtaken:
            return self._end(Current.HERE, why)
        if facts.patient:
            return self._plan(Current.HERE, _EXPECTED)
        return self._end(Current.HERE, why, Step.CLOSE_CONFIRMED)

    # Either.

    def _at_rest(self) -> bool:
        facts = self.facts
        return (facts.status, facts.task) == ('finished', None) and (
            facts.vm_state not in ('active', 'stopped', 'error')
        )

    def _stuck(self) -> Plan:
        shown = (self.facts.vm_state, self.facts.task) == ('error', None)
        return self._plan(
            Current.HERE, _STUCK, *(() if shown else [Step.GIVE_UP])
        )

    def _end(self, current: Current, why: str, *steps: Step) -> Plan:
        return dataclasses.replace(self._plan(current, why, *steps), ends=True)

    def _plan(self, current: Current, why: str, *steps: Step) -> Plan:
        there = 'there is none' if self.one_host else _OTHER[self.facts.other]
        healthy = self.facts.patient and self.facts.vm_state != 'error'
        plan = Plan(current, why, self._here(), there, steps)
        return dataclasses.replace(plan, expected=healthy and not steps)

    def _here(self) -> str:
        copies = []
        if self.entry.role is not Role.DESTINATION:
            aside = ', set aside' if is_set_aside(self.entry) else ''
            copies.append(f"the source's copy{aside}")
        if self.entry.role is not Role.SOURCE:
            if Mark.STARTED in self.marks:
                copies.append('a new copy, on which the guest has run')
            elif self.marks & {Mark.HANDED_OVER, Mark.TAKEN}:
                copies.append('a whole new copy, on which no guest has run')
            else:
                copies.append('a new copy that may not be whole')
        guest = 'the guest runs' if self.facts.running else 'no guest runs'
        return f'{", and ".join(copies)}; {guest}'


def _retire(old: bool, new: bool) -> Step:
    if old and new:
        return Step.RETIRE_BOTH
    return Step.RETIRE_OLD if old else Step.RETIRE_NEW
