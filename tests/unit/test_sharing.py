"""What a move between hosts decides about volumes on a shared group."""

import dataclasses
import itertools

import pytest

from nova_serials.groups import naming
from nova_serials.groups.pools.shared import record as records
from nova_serials.groups.spec import VolumeSpec
from nova_serials.moves.hosts import cold_plans
from nova_serials.moves.hosts import live_plans
from nova_serials.moves.hosts import sharing
from nova_serials.moves.hosts import transfer_stream
from nova_serials.moves.hosts.journal import Role
from nova_serials.moves.hosts.live_plans import Guest
from nova_serials.moves.hosts.live_plans import Side
from nova_serials.moves.hosts.live_plans import Step
from nova_serials.moves.move import State
from nova_serials.servers import disk_lists
from tests.unit import test_cold_plans

SERVER = '0b0e7f5c-1111-4222-8333-444455556666'
OLD, NEW = 'aaaaaaaa', 'bbbbbbbb'
GIB = 1 << 30


def disk(generation=OLD, name='disk', group='ceph', size=GIB, copies=3):
    volume = naming.Owner(SERVER, generation, name).volume
    return VolumeSpec(volume, group, size, replicas=copies)


def entry(spec, state=records.CURRENT, host='here'):
    image = records.Image('pool', spec.name, spec.replicas)
    return records.Entry(spec.name, 'ceph', spec.size, image, 0, host, state)


@pytest.mark.parametrize(
    ('has', 'new', 'stays'),
    [
        (3, disk(NEW), True),
        (3, disk(NEW, size=2 * GIB), True),
        # An operator has taken a copy away, and the flavor still says 3.
        (2, disk(NEW), True),
        (2, disk(NEW, copies=2), True),
        (3, disk(NEW, copies=2), False),
        (2, disk(NEW, copies=1), False),
        (3, disk(NEW, group='other'), False),
        (3, disk(f'{NEW}-luks'), False),
        (3, disk(NEW, 'disk.swap'), True),
        (3, disk(NEW, 'disk.swap', size=2 * GIB), False),
    ],
)
def test_which_disk_stays(has, new, stays):
    name = naming.owner_of(new.name).disk
    old = disk(name=name, copies=has)

    found = sharing.staying(
        {name: old}, [entry(old)], {name: new}, {'ceph': 3}
    )

    kept = {name: dataclasses.replace(new, name=old.name)}
    assert found == (kept if stays else {})


def test_a_local_disk_never_stays():
    present, arriving = {'disk': disk()}, {'disk': disk(NEW)}
    assert sharing.staying(present, [], arriving, {}) == {}


@pytest.mark.parametrize(
    ('state', 'host', 'move', 'changes', 'goes'),
    [
        (records.FILLING, 'there', '', {}, True),
        (records.FILLING, 'here', 'this', {'names': ()}, False),
        (records.KEPT, 'there', 'this', {}, True),
        (records.KEPT, 'there', 'this', {'names': ()}, True),
        (records.KEPT, 'here', 'this', {'names': (), 'is_last': False}, False),
        (records.KEPT, 'here', 'a later one', {}, False),
        (records.CURRENT, 'here', '', {}, True),
        (records.CURRENT, 'here', 'this', {'names': ()}, False),
        (records.CURRENT, 'here', 'this', {'is_idle': False}, False),
        (records.CURRENT, 'there', 'this', {}, False),
    ],
)
def test_what_the_end_of_a_move_retires(state, host, move, changes, goes):
    one = entry(disk(), state, host)
    record = records.Record('owner', (one,), move=move)
    ending = sharing.Ending(SERVER, 'this', (one.name,), True, True)

    found = sharing.unwanted(
        record, dataclasses.replace(ending, **changes), 'here'
    )

    assert found == ({one.name} if goes else set())


def test_a_receiver_that_knows_no_staying_disk_makes_no_blank_one():
    disks = {'disk': disk()}
    request = transfer_stream.request(disks, None, staying=['disk'])

    assert transfer_stream.parse_request(request) == (disks, None, ['disk'])
    # An older receiver takes any other version for a disk list's.
    with pytest.raises(disk_lists.InvalidDiskList, match='upgrade'):
        disk_lists.from_document(request)


def test_each_end_of_a_cold_move_leaves_a_host_that_cleans_up():
    steps = cold_plans.Step
    retiring = {steps.RETIRE_OLD, steps.RETIRE_NEW, steps.RETIRE_BOTH}
    for known, _, facts, _ in test_cold_plans.every_case():
        plan = cold_plans.decide(known.with_data(on_shared={}), facts)
        by_the_source = known.role is Role.DESTINATION and (
            facts.status == 'confirmed'
        )
        if plan.ends and not by_the_source:
            assert plan.steps[-1] in retiring, plan


@pytest.fixture(scope='module')
def live():
    states = State.RESERVED, State.COPYING, State.SWITCHED, State.ABANDONED
    sides = [Side(*each) for each in itertools.product(states, Guest)]
    both = False, True
    every = (
        live_plans.Facts(
            *(arriving, own, other, status),
            active=own.guest not in (Guest.ABSENT, Guest.STOPPED),
            needs_start=idle,
            other_lost=lost,
            shared=True,
        )
        for arriving, own, other, status, idle, lost in itertools.product(
            both, sides, (*sides, None), live_plans.Status, both, both
        )
    )
    return [(facts, live_plans.decide(facts)) for facts in every]


def test_no_guest_continues_before_the_other_is_fenced(live):
    for facts, plan in live:
        for step in {Step.RESUME, Step.START, Step.SHOW} & set(plan.steps):
            assert Step.FENCE in plan.steps[: plan.steps.index(step)], facts


def test_a_host_that_gives_way_fences_nobody(live):
    for facts, plan in live:
        assert not {Step.FENCE, Step.YIELD} <= set(plan.steps), facts


def test_a_source_boots_again_if_the_destination_may_have_written(live):
    doubtful = [
        plan
        for facts, plan in live
        if plan.loss and facts.active and not facts.arriving
    ]
    assert doubtful
    for plan in doubtful:
        assert plan.steps.index(Step.STOP) < plan.steps.index(Step.START)
        assert Step.RESUME not in plan.steps
