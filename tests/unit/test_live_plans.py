"""The decision after a live migration broke off."""

import dataclasses
import itertools
import random

import pytest

from nova_serials.moves.hosts import live_plans
from nova_serials.moves.hosts.live_plans import Facts
from nova_serials.moves.hosts.live_plans import Guest
from nova_serials.moves.hosts.live_plans import Side
from nova_serials.moves.hosts.live_plans import Since
from nova_serials.moves.hosts.live_plans import Status
from nova_serials.moves.hosts.live_plans import Step
from nova_serials.moves.move import State

STATES = State.PLANNED, State.COPYING, State.SWITCHED, State.ABANDONED
BOTH = False, True
RUNS = Guest.RUNNING, Guest.RESUMED


@pytest.fixture(scope='module')
def every_plan():
    """Return each combination of the facts that choose a copy."""
    owns = [Side(*each) for each in itertools.product(STATES, Guest)]
    others = [
        Side(*each) for each in itertools.product((*STATES, None), Guest, BOTH)
    ]
    every = (
        Facts(*first, overdue=overdue, other_lost=lost)
        for *first, overdue, lost in itertools.product(
            BOTH, owns, (*others, None), Status, BOTH, BOTH, BOTH
        )
    )
    return [(facts, live_plans.decide(facts)) for facts in every]


def test_no_plan_both_keeps_and_erases(every_plan):
    for facts, plan in every_plan:
        keeps = {Step.KEEP, Step.START, Step.SHOW} & set(plan.steps)
        assert not (keeps and Step.ERASE in plan.steps), facts


def test_a_decision_is_recorded_before_anything_follows_from_it(every_plan):
    for facts, plan in every_plan:
        if Step.ERASE in plan.steps:
            assert plan.steps[0] is Step.YIELD, facts
        if Step.FOLLOW in plan.steps:
            assert plan.steps[0] is Step.KEEP, facts


def test_only_the_operators_word_can_lose_writes(every_plan):
    assert all(facts.other_lost for facts, plan in every_plan if plan.loss)


def test_a_doubtful_copy_is_left_alone_while_nobody_answers(every_plan):
    doubtful = [
        plan
        for facts, plan in every_plan
        if facts.other is None
        and not (facts.other_lost or facts.on_destination)
        and facts.status in (Status.RUNNING, Status.BROKE_OFF)
        and facts.own.state is State.COPYING
        and facts.own.guest in (Guest.ABSENT, Guest.STOPPED, Guest.RESUMED)
    ]
    assert doubtful and all(plan.waits for plan in doubtful)


def test_the_word_changes_nothing_while_the_other_host_can_act(every_plan):
    for facts, plan in every_plan:
        other = facts.other
        if facts.other_lost and other and other.guest is not Guest.ABSENT:
            unsaid = dataclasses.replace(facts, other_lost=False)
            assert plan == live_plans.decide(unsaid), facts


@pytest.mark.parametrize('arriving', BOTH)
@pytest.mark.parametrize('guest', Guest)
@pytest.mark.parametrize('state', STATES)
def test_a_server_that_has_gone_on_is_not_revived(arriving, guest, state):
    def steps(since):
        own = Side(state, guest)
        facts = Facts(arriving, own, None, Status.BROKE_OFF, active=True)
        facts = dataclasses.replace(facts, since=since)
        return set(live_plans.decide(facts).steps)

    if guest is not Guest.UNKNOWN:
        assert steps(Since.GONE) == {Step.ERASE, Step.CLOSE}
        assert steps(Since.EVACUATING) == {Step.STOP}
    assert steps(Since.MOVED_AGAIN) == {Step.CLOSE}
    assert not steps(Since.RETURNING)
    assert Step.KEEP not in steps(Since.BUSY)


def test_a_source_that_reports_to_nova_is_not_overtaken():
    own = Side(State.RESERVED, Guest.RUNNING)
    facts = Facts(True, own, None, Status.RUNNING, overdue=True)

    assert Step.KEEP in live_plans.decide(facts).steps
    assert live_plans.decide(
        dataclasses.replace(facts, other_is_up=True)
    ).waits


class Host:
    def __init__(self, arriving, state, guest):
        self.arriving, self.state, self.guest = arriving, state, guest
        self.up = True
        #: The guest's writes that its disks have. None is no whole copy.
        self.writes = None if arriving else set()
        self.kept = self.erased = self.resumed = False
        self.work = iter(())

    def side(self):
        idle = self.guest in (Guest.PAUSED, Guest.STOPPED)
        guest = Guest.RESUMED if idle and self.resumed else self.guest
        return Side(self.state, guest)


class World:
    """libvirt's steps, with nobody watching, and two recoverers.

    A recoverer can be interrupted, or overtaken, between any two readings or
    steps. It leaves out the one gap that libvirt has: a source that resumes
    although the destination has run the guest.
    """

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.source = Host(False, State.COPYING, Guest.MIGRATING)
        self.destination = Host(True, State.RESERVED, Guest.MIGRATING)
        self.hosts = self.source, self.destination
        self.status, self.moved = Status.RUNNING, False
        self.connected = True
        self.post_copy = self.random.random() < 0.3
        self.phase = 'copying'
        self.written = set()

    def libvirt(self):
        source, destination = self.hosts
        if self.phase == 'copying':
            self.write(source)
            self.phase = 'paused'
        elif self.phase == 'paused':
            destination.writes = set(source.writes)
            self.phase = 'persistent'
        elif self.phase == 'persistent':
            running = Guest.POST_COPY if self.post_copy else Guest.RUNNING
            destination.guest = running
            self.write(destination)
            self.phase = 'running'
        elif self.phase == 'running':
            source.guest, destination.guest = Guest.ABSENT, Guest.RUNNING
            self.phase = None

    def break_off(self):
        source, destination = self.hosts
        if destination.guest is Guest.MIGRATING:
            complete = destination.writes is not None
            destination.guest = Guest.STOPPED if complete else Guest.ABSENT
        if source.guest is Guest.MIGRATING:
            if self.phase == 'copying':
                source.guest = Guest.RUNNING
            elif self.post_copy:
                source.guest = Guest.POST_COPY
            elif self.phase == 'running' or self.random.random() < 0.5:
                source.guest = Guest.PAUSED
            else:
                source.guest, source.resumed = Guest.RESUMED, True
        self.phase = None

    def write(self, host):
        self.written.add(len(self.written))
        host.writes.add(len(self.written) - 1)

    def stop(self, host):
        self.break_off()
        if host.guest is not Guest.ABSENT:
            host.guest = Guest.STOPPED

    def fault(self):
        host = self.random.choice(self.hosts)
        kind = self.random.randrange(5)
        if kind == 0:
            self.connected = not self.connected
        if kind <= 1:
            self.break_off()
        if kind in (2, 3):
            self.stop(host)
        if kind in (3, 4):
            host.up, host.work = not host.up, iter(())

    def recover(self, host):
        other = self.hosts[not host.arriving]
        own = host.side()
        yield
        answer = other.side() if self.connected and other.up else None
        yield
        if host.arriving:
            own = host.side()
            yield
        facts = Facts(
            *(host.arriving, own, answer, self.status, self.moved),
            active=host.guest not in (Guest.ABSENT, Guest.STOPPED),
            needs_start=host.guest not in RUNS,
            held=host.arriving or self.status is not Status.RUNNING,
            overdue=self.random.random() < 0.5,
            is_older=other.up and self.random.random() < 0.3,
        )
        plan = live_plans.decide(facts)
        for step in plan.steps:
            yield
            self.act(host, step)
        yield
        if plan.ends:
            host.state = None

    def act(self, host, step):
        mine = State.SWITCHED if host.arriving else State.ABANDONED
        theirs = State.ABANDONED if host.arriving else State.SWITCHED
        if step is Step.KEEP:
            host.state, host.kept = mine, True
        elif step is Step.YIELD:
            host.state = theirs
        elif step is Step.HOLD and not host.arriving:
            # It writes over whatever the status has become meanwhile.
            self.status = Status.BROKE_OFF
        elif step is Step.ABORT and self.phase == 'copying':
            self.break_off()
        elif step is Step.STOP:
            self.stop(host)
        elif step is Step.ROLL_BACK:
            self.status = Status.ROLLED_BACK
        elif step is Step.START:
            host.guest = Guest.RUNNING
        elif step is Step.SHOW:
            self.moved = host.arriving
        elif step is Step.HAND_OVER:
            if self.destination.up and self.destination.state:
                self.act(self.destination, Step.KEEP)
                self.moved, self.status = True, Status.COMPLETED
        elif step is Step.ERASE:
            self.break_off()
            host.guest, host.erased = Guest.ABSENT, True
        elif step is Step.COMPLETE:
            self.status = Status.COMPLETED

    def tick(self):
        host = self.random.choice(self.hosts)
        if self.random.random() < 0.15:
            self.libvirt()
        elif host.up and host.state and next(host.work, 'done') == 'done':
            host.work = self.recover(host)
        running = [each for each in self.hosts if each.guest in RUNS]
        assert len(running) <= 1
        for each in running:
            self.write(each)
        assert not all(each.kept for each in self.hosts)
        assert not all(each.erased for each in self.hosts)


@pytest.mark.parametrize('first_seed', range(0, 2000, 500))
def test_exactly_one_copy_survives_any_order_of_faults(first_seed):
    winners = set()
    for seed in range(first_seed, first_seed + 500):
        world = World(seed)
        for _ in range(world.random.randrange(4)):
            world.libvirt()
        for _ in range(world.random.randrange(80)):
            if world.random.random() < 0.15:
                world.fault()
            world.tick()

        world.connected = world.source.up = world.destination.up = True
        for _ in range(1000):
            if not any(host.state for host in world.hosts):
                break
            world.tick()

        (winner,) = (host for host in world.hosts if not host.erased)
        assert not any(host.state for host in world.hosts), seed
        assert winner.writes == world.written, seed
        assert world.moved == winner.arriving, seed
        end = Status.COMPLETED if winner.arriving else Status.ROLLED_BACK
        assert world.status is end, seed
        winners.add(winner.arriving)
    assert winners == set(BOTH)
