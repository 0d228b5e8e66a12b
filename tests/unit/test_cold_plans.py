"""The decision on a cold move, in every state that the hosts can be in."""

import dataclasses
import functools
import itertools
import random

import pytest

from nova_serials.moves.hosts import cold_plans
from nova_serials.moves.hosts.cold_plans import Facts
from nova_serials.moves.hosts.cold_plans import Mark
from nova_serials.moves.hosts.cold_plans import Other
from nova_serials.moves.hosts.cold_plans import Place
from nova_serials.moves.hosts.cold_plans import Request
from nova_serials.moves.hosts.cold_plans import Step
from nova_serials.moves.hosts.journal import Entry
from nova_serials.moves.hosts.journal import Kind
from nova_serials.moves.hosts.journal import Role

LEFT = [Mark.BEGUN, Mark.STOPPED, Mark.HANDED_OVER]
ARRIVED = [Mark.HANDED_OVER, Mark.TAKEN, Mark.READY, Mark.STARTED]
BOTH = LEFT + ARRIVED[1:]


def _prefixes(marks):
    return [marks[:count] for count in range(len(marks) + 1)]


MARKS = {
    Role.SOURCE: [
        *_prefixes(LEFT),
        [Mark.BEGUN, Mark.STOPPING],
        [*LEFT, Mark.CONFIRMING],
        [*LEFT, Mark.RESTORED],
    ],
    Role.DESTINATION: [
        *_prefixes(ARRIVED),
        # A source of the last release hands nothing over.
        ARRIVED[1:],
        [*ARRIVED[:2], Mark.RETURNING],
        [*ARRIVED, Mark.RETURNING],
    ],
    Role.BOTH: [
        *_prefixes(BOTH),
        [*BOTH, Mark.CONFIRMING],
        [*BOTH, Mark.RETURNING],
        [*BOTH, Mark.RETURNING, Mark.RESTORED],
    ],
}
STATUSES = (
    *('pre-migrating', 'migrating', 'post-migrating', 'finished', 'error'),
    *('confirming', 'confirmed', 'reverting', 'reverted'),
)
TASKS = (None, 'resize_prep', *cold_plans.MOVING, 'deleting', 'rebooting_hard')
GONE = (Place.DELETED, Place.ELSEWHERE, Place.UNKNOWN)


def entry(role, marks, **fields):
    data = {'marks': [mark.value for mark in marks]}
    if {Mark.HANDED_OVER, Mark.TAKEN} & set(marks):
        data['disk_info'] = '[]'
    fields.setdefault('ran', True)
    return Entry('s', 'm', Kind.COLD, role, 'other', 'a', data=data, **fields)


@functools.cache
def every_case():
    """Each state of the journal and of the database; the rest by chance."""
    pick = random.Random(1).choice
    cases = []
    for role, place, status, task, lost, _ in itertools.product(
        Role, Place, STATUSES, TASKS, (False, True), range(2)
    ):
        if (role, place) == (Role.BOTH, Place.DESTINATION):
            continue
        for marks in MARKS[role]:
            known = entry(role, marks, other_lost=lost, ran=pick([0, 1]))
            overtaken = pick([False, False, False, True])
            running = pick([False, True])
            facts = Facts(
                *(place, status),
                pick([*cold_plans.PLAIN_STATES, 'soft-delete']),
                task,
                request=pick([None, *Request]) if status == 'error' else None,
                claimed=pick([True, True, False]),
                overtaken=overtaken,
                awaited=overtaken and pick([False, True]),
                running=running,
                crashed=not running and pick([False, True]),
                patient=pick([False, True]),
                source_up=pick([False, True]),
                other=pick(list(Other)),
                failures=pick([0, 0, cold_plans.ATTEMPTS]),
            )
            plan = cold_plans.decide(known, facts)
            cases.append((known, set(marks), facts, plan))
    return cases


def taking(*steps):
    found = [case for case in every_case() if set(steps) & set(case[3].steps)]
    assert found
    return found


def test_the_source_keeps_its_copy_until_a_confirm():
    for known, marks, facts, plan in taking(Step.RETIRE_OLD, Step.RETIRE_BOTH):
        confirmed = (
            facts.status in ('confirming', 'confirmed')
            or facts.request is Request.CONFIRM
            or Mark.CONFIRMING in marks
            or (facts.other is Other.OLDER and facts.vm_state != 'error')
        )
        named = facts.place is Place.SOURCE and known.role is Role.SOURCE
        assert facts.place in GONE or (confirmed and not named), plan
        assert facts.place in GONE or Mark.RETURNING not in marks, plan


def test_the_new_copy_stays_while_the_database_may_name_it():
    for known, marks, facts, plan in taking(Step.RETIRE_NEW, Step.RETIRE_BOTH):
        if facts.place in GONE:
            continue
        assert facts.place is Place.SOURCE, plan
        if known.role is Role.BOTH:
            assert Mark.TAKEN not in marks or Mark.RETURNING in marks, plan
        else:
            assert not facts.claimed or facts.task not in cold_plans.MOVING


def test_a_guest_starts_only_on_the_current_copy():
    for known, marks, facts, plan in taking(Step.START):
        assert facts.place not in GONE
        if Step.HOLD_NEW in plan.steps:
            assert marks & {Mark.HANDED_OVER, Mark.TAKEN}, plan
            assert Mark.RETURNING not in marks, plan
            moved = facts.place is Place.DESTINATION or known.role is Role.BOTH
            assert moved or plan.loss, plan
        else:
            named = facts.place is Place.SOURCE or facts.status == 'reverted'
            assert named or plan.loss, plan
            aside = cold_plans.is_set_aside(known)
            assert aside == (Step.RESTORE in plan.steps), plan


def test_no_step_replaces_disks_that_a_guest_has_written():
    for _, marks, _, plan in taking(Step.FINISH):
        assert Mark.STARTED not in marks, plan
    for _, marks, _, plan in taking(Step.RESTORE):
        assert Mark.RESTORED not in marks, plan


def test_only_a_user_gives_up_what_the_guest_wrote_on_the_new_copy():
    for known, marks, facts, plan in taking(Step.RESIGN):
        asked = (
            facts.request is Request.REVERT
            or facts.task == 'resize_reverting'
            or Mark.RETURNING in marks
        )
        kept = known.role is Role.BOTH or facts.other is Other.ABLE
        assert asked or (kept and Mark.STARTED not in marks), plan


def test_a_users_task_and_a_later_move_are_left_alone():
    steps = Step.HOLD_NEW, Step.HOLD_OLD, Step.START, Step.GIVE_UP
    for _, _, facts, plan in taking(*steps, Step.RESTART):
        assert facts.task not in ('deleting', 'rebooting_hard'), plan
        assert not facts.overtaken, plan


def test_no_host_that_can_do_its_part_is_given_up():
    for known, _, facts, plan in every_case():
        if facts.place is Place.UNKNOWN:
            assert plan.loss or Step.REMOVE not in plan.steps, plan
            assert known.other_lost or not plan.loss, plan
        elif plan.loss:
            assert known.other_lost and facts.other is not Other.ABLE, plan
            assert known.role is not Role.BOTH


def test_a_start_that_keeps_failing_is_not_tried_again():
    for _, _, facts, plan in taking(Step.START, Step.RESTART):
        assert facts.failures < cold_plans.ATTEMPTS or facts.running, plan


def test_a_server_that_is_gone_leaves_nothing():
    for _, _, facts, plan in every_case():
        if facts.place is Place.DELETED and facts.status != 'confirmed':
            assert plan.ends and Step.REMOVE in plan.steps, plan


@pytest.mark.parametrize('role', Role)
def test_a_healthy_move_rests(role):
    place = Place.SOURCE if role is Role.BOTH else Place.DESTINATION
    facts = Facts(place, 'finished', 'resized', claimed=True)
    marks = {Role.SOURCE: LEFT, Role.DESTINATION: ARRIVED, Role.BOTH: BOTH}
    known = entry(role, marks[role])
    resting = dataclasses.replace(known, resting=True)
    broken = dataclasses.replace(facts, status='error', vm_state='error')

    assert cold_plans.decide(known, facts).steps == (Step.REST,)
    assert cold_plans.decide(resting, facts).waits
    assert cold_plans.decide(resting, broken).steps[0] is Step.WATCH


@pytest.mark.parametrize(
    ('role', 'marks', 'place', 'status', 'task', 'step'),
    [
        (Role.SOURCE, [], 'SOURCE', 'pre-migrating', 'resize_prep', 'START'),
        (
            *(Role.DESTINATION, ARRIVED[:1], 'DESTINATION'),
            *('post-migrating', 'resize_migrated', 'FINISH'),
        ),
        (Role.SOURCE, LEFT, 'DESTINATION', 'confirming', None, 'CONFIRM'),
        (
            *(Role.DESTINATION, ARRIVED, 'DESTINATION'),
            *('reverting', 'resize_reverting', 'HOLD_OLD'),
        ),
        (
            *(Role.SOURCE, LEFT, 'DESTINATION'),
            *('reverted', 'resize_reverting', 'RESTORE'),
        ),
    ],
)
def test_each_cast_is_awaited_and_then_made_up_for(
    role, marks, place, status, task, step
):
    facts = Facts(Place[place], status, 'active', task, claimed=True)
    patient = dataclasses.replace(facts, patient=True)

    assert cold_plans.decide(entry(role, marks), patient).waits
    assert Step[step] in cold_plans.decide(entry(role, marks), facts).steps


def test_a_healthy_destination_of_the_last_release_is_not_given_up():
    known = entry(Role.SOURCE, LEFT, other_lost=True, resting=True)
    facts = Facts(Place.DESTINATION, 'finished', 'resized', other=Other.OLDER)
    mended = dataclasses.replace(facts, status='error', vm_state='active')

    assert cold_plans.decide(known, facts).waits
    assert Step.START not in cold_plans.decide(known, mended).steps


def test_a_guest_that_has_had_the_button_is_started_again():
    known = entry(Role.SOURCE, [Mark.BEGUN, Mark.STOPPING])
    facts = Facts(Place.SOURCE, 'migrating', claimed=True, running=True)

    steps = cold_plans.decide(known, facts).steps

    assert steps.index(Step.SHUT_DOWN) < steps.index(Step.START)
