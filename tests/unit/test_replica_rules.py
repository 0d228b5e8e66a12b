"""The rules of replica sets, against a simulated md and failing drives."""

import contextlib
import dataclasses
import random

import pytest

from nova_serials.host.devices import mdadm
from nova_serials.replicas.rules import assembly
from nova_serials.replicas.rules import edits
from nova_serials.replicas.rules import errors
from nova_serials.replicas.rules import model
from nova_serials.replicas.rules import status
from nova_serials.replicas.rules import steps

UID = 'ab' * 16


@dataclasses.dataclass
class Drive:
    uuid: str
    present: bool = True
    #: The last write that it has, with all before it.
    data: int = 0
    superblock: mdadm.Superblock | None = None

    @property
    def guid(self):
        return str(int(self.uuid[:16], 16))


@dataclasses.dataclass
class Member:
    number: int
    in_sync: bool
    faulty: bool = False


class World:
    """A host, on which md behaves as the kernel suite shows it to."""

    def __init__(self, count, seed=0, pause=False):
        self.random = random.Random(seed)
        self.pause = pause
        self.drives = {}
        names = [self.new_drive() for _ in range(count)]
        self.members = {i: Member(n, True) for n, i in enumerate(names)}
        self.slots = count
        self.events = self.acknowledged = 0
        self.at_stop = {}
        self.discarded = set()
        self.flush()
        replicas = tuple(model.Replica(i, model.HEALTHY) for i in names)
        blank = model.ReplicaSet(
            'v', UID, 'g', 1 << 20, False, count,
            model.Spec(0, 0, 0), model.Status(model.HEALTHY, (), replicas),
        )  # fmt: skip
        known = tuple((i, self.drives[i].guid) for i in names)
        self.record = edits.with_known(blank, known)

    def new_drive(self):
        name = f'R{len(self.drives)}'
        self.drives[name] = Drive(self.random.randbytes(16).hex())
        return name

    def working(self):
        return [i for i, m in self.members.items() if m.in_sync]

    def fail(self, name):
        assert self.working() != [name], 'That would break the array'
        self.members[name].faulty, self.members[name].in_sync = True, False

    def flush(self, only=None):
        """Write the superblocks, failing the members that are gone."""
        for name in self.members:
            if not self.drives[name].present and self.working() != [name]:
                self.fail(name)
        self.events += 1
        live = {i: m for i, m in self.members.items() if not m.faulty}
        active = frozenset(member.number for member in live.values())
        for name, member in list(live.items())[:only]:
            drive = self.drives[name]
            if drive.present:
                drive.superblock = mdadm.Superblock(
                    UID, drive.uuid, member.number, self.events, active,
                    member.in_sync,
                )  # fmt: skip

    def readable(self):
        working = self.working() if self.members else ()
        return any(self.drives[name].present for name in working)

    def kernel(self):
        if not self.members:
            return None
        legs = tuple(
            model.Leg(
                name,
                name if self.drives[name].present and not m.faulty else None,
                self.drives[name].guid,
                m.in_sync,
                m.faulty,
            )
            for name, m in self.members.items()
        )
        return model.KernelState(self.record.size, self.slots, legs)

    def write(self):
        if not self.readable() or self.record.status.paused:
            return
        while any(not self.drives[i].present for i in self.working()):
            self.flush()
        self.acknowledged += 1
        for name in self.working():
            self.drives[name].data = self.acknowledged

    def rebuild(self):
        for name, member in self.members.items():
            here = self.drives[name].present and not member.faulty
            if here and not member.in_sync and self.readable():
                member.in_sync = True
                self.drives[name].data = self.acknowledged
                self.flush()

    def pull(self):
        self.drives[
            self.random.choice(list(self.record.states))
        ].present = False

    def put_back(self):
        # A running array never gets a drive back.
        for name, drive in self.drives.items():
            if name not in self.members and self.random.random() < 0.5:
                drive.present = True

    def cut_power(self):
        if self.readable():
            self.flush(only=self.random.randrange(3))
        self.members = {}

    def observe(self):
        self.record = status.observe(self.record, self.kernel(), 0)
        if self.members:
            self.record = status.apply_policy(self.record, self.pause, 0)

    def reconcile(self, kill_after=99):
        for _ in range(kill_after):
            self.observe()
            step = self.members and steps.next_step(self.record, self.kernel())
            if not step:
                return
            self.take(step)
        assert kill_after < 99, 'The reconciler never finishes'

    def killed_run(self):
        self.reconcile(kill_after=self.random.randrange(1, 3))

    def take(self, step):
        match step:
            case steps.Evict(name) if self.members[name].faulty:
                del self.members[name]
            case steps.Evict(name):
                self.fail(name)
            case steps.KeepLeaving():
                self.record = status.keep_leaving(self.record, 0)
            case steps.SetSlots(slots):
                self.slots = slots
            case steps.Attach(name) if self.drives[name].present:
                taken = {member.number for member in self.members.values()}
                self.members[name] = Member(min({*range(9)} - taken), False)
            case steps.Attach(name):
                self.record = status.discard(self.record, name, 'no drive', 0)
        if self.readable():
            self.flush()

    def found(self):
        return {
            name: drive.superblock
            for name, drive in self.drives.items()
            if drive.present and drive.superblock
        }

    def start(self, force=False):
        if self.members:
            return
        found = self.found()
        try:
            chosen = assembly.current(self.record, found)
        except errors.NotCurrent:
            chosen = sure = assembly.unchanged(
                self.record, found, self.at_stop
            )
            if not (sure or force):
                raise
            chosen = chosen or assembly.best(self.record, found)
            self.record = assembly.only(self.record, chosen, 0, bool(sure))
            if not sure:
                self.acknowledged = max(self.drives[i].data for i in chosen)
                self.discarded -= set(chosen)
        self.at_stop = {}
        assert not self.discarded.intersection(chosen)
        self.members = {
            i: Member(found[i].number, found[i].complete) for i in chosen
        }
        self.events = max(found[i].events for i in chosen)
        self.flush()

    def stop(self):
        self.observe()
        self.members = {}
        found = self.found()
        current = assembly.current(self.record, found)
        self.at_stop = {i: found[i].events for i in current}
        self.pull()

    def force(self):
        if self.random.random() < 0.2:
            self.start(force=True)

    def apply(self, edit):
        more = edit.spec.desired - self.record.spec.desired
        edits.check(self.record, edit)
        newcomers = [model.Replica(self.new_drive()) for _ in range(more)]
        self.record = edits.accept(self.record, edit, newcomers, 0)

    def edit(self, by=0, drop=(), **changes):
        spec = self.record.spec
        changes.setdefault(
            'known', tuple(pair for pair in spec.known if pair[0] not in drop)
        )
        spec = dataclasses.replace(spec, desired=spec.desired + by, **changes)
        return model.Edit(UID, self.record.revision, spec)

    def any_edit(self):
        """Try an edit, and hold the verdict against the procedure's words."""
        if not self.members:
            return
        self.reconcile()
        spec = self.record.spec
        known = sorted(model.ids(spec.known))
        count = min(len(known), self.random.choice([0, 0, 1, 1, 2]))
        drop = self.random.sample(known, count)
        by = self.random.choice([-2, -1, -1, -1, 1, 1, 2])
        well = {i for i in self.working() if self.drives[i].present}
        if by > 0:
            allowed = not drop and spec.desired + by <= 5 and bool(well)
        else:
            allowed = (
                (by, count) == (-1, 1)
                and spec.desired == spec.replication_factor > 1
                and set(known) - set(drop) <= well
            )
        if allowed:
            self.apply(self.edit(by, drop))
        else:
            with pytest.raises(errors.Refused):
                self.apply(self.edit(by, drop))

    def drop_failed(self):
        if self.members:
            self.reconcile()
            with contextlib.suppress(errors.Refused):
                self.record = edits.drop_failed(self.record, 0)

    def check(self):
        record, spec = self.record, self.record.spec
        count = spec.replication_factor
        assert 1 <= count == len(record.status.known) <= 5
        assert spec.consistency_factor == count // 2 + 1
        assert spec.desired == len(spec.known) + len(record.newcomers) <= 5
        assert model.ids(spec.known) <= model.ids(record.status.known)
        for name in self.working():
            assert self.drives[name].data == self.acknowledged, 'A stale read'
        kept = {i for i, s in record.states.items() if s != model.FAILED}
        assert any(self.drives[i].data == self.acknowledged for i in kept)
        assert not self.discarded & kept
        self.discarded = self.drives.keys() - kept


ACTIONS = {
    World.write: 6,
    World.any_edit: 6,
    World.start: 4,
    World.killed_run: 3,
    World.rebuild: 3,
    World.put_back: 3,
    World.observe: 1,
    World.pull: 1,
    World.cut_power: 2,
    World.stop: 1,
    World.drop_failed: 1,
    World.force: 1,
}


@pytest.mark.parametrize('block', range(4))
def test_no_history_loses_a_write_or_reads_a_stale_replica(block):
    reasons = set()
    for seed in range(block * 100, block * 100 + 100):
        world = World(1 + seed % 5, seed, pause=seed % 7 == 0)
        for action in world.random.choices(
            list(ACTIONS), list(ACTIONS.values()), k=120
        ):
            with contextlib.suppress(errors.NotCurrent):
                action(world)
            world.check()

        # With its drives back, a set always starts and comes to rest.
        world.cut_power()
        for drive in world.drives.values():
            drive.present = True
        for action in (World.start, World.reconcile, World.rebuild):
            action(world)
            world.check()
        world.reconcile()
        spec = world.record.spec
        assert spec.desired == spec.replication_factor == world.slots
        assert spec.known == world.record.status.known
        reasons.update(event.reason for event in world.record.events)
    assert reasons >= {'Updated', 'Rebuilt', 'Forced', 'FailUpdate', 'Paused'}


@pytest.mark.parametrize(
    ('count', 'edit', 'reason'),
    [
        (3, {'by': -2, 'drop': ['R0', 'R1']}, 'one replica .* at a time'),
        (3, {'by': -1, 'drop': ['R0', 'R1']}, 'one replica .* at a time'),
        (3, {'by': -1}, 'only half'),
        (3, {'drop': ['R0']}, 'only half'),
        (3, {'by': 1, 'drop': ['R0']}, 'only half'),
        (2, {'by': -1, 'known': (('R9', '1'),)}, 'Unknown replica R9'),
        (2, {'by': -1, 'known': (('R0', '1'),)}, 'guid .* cannot change'),
        (1, {'by': -1, 'drop': ['R0']}, 'last replica'),
        (5, {'by': 1}, 'at most 5'),
        (3, {'replication_factor': 2}, 'follow by themselves'),
    ],
)
def test_a_refusal_gives_its_reason(count, edit, reason):
    world = World(count)
    with pytest.raises(errors.Refused, match=reason):
        world.apply(world.edit(**edit))


def test_only_a_change_of_the_spec_makes_an_edit_stale():
    world = World(3)
    first, second = (world.edit(-1, [i]) for i in ('R0', 'R1'))
    world.record = edits.refuse(world.record, 'a slip', 0)
    world.apply(first)
    with pytest.raises(errors.Refused, match='stale'):
        world.apply(second)
    with pytest.raises(errors.Refused, match='another volume'):
        world.apply(dataclasses.replace(world.edit(1), uid='0' * 32))


@pytest.mark.parametrize('dead', [False, True])
def test_two_to_one_never_pauses_for_the_leaving_replica(dead):
    world = World(2, pause=True)
    world.drives['R1'].present = not dead
    world.reconcile()
    assert world.record.status.paused == dead

    world.apply(world.edit(-1, ['R1']))
    world.reconcile()

    assert world.record.spec == model.Spec(1, 1, 1, world.record.status.known)
    assert not world.record.status.paused
    assert ('Paused' in [e.reason for e in world.record.events]) == dead


def test_a_removal_is_undone_if_the_other_replica_dies_first():
    world = World(2)
    world.apply(world.edit(-1, ['R1']))
    world.drives['R0'].present = False
    world.reconcile()
    assert world.record.states == {'R0': model.FAILED, 'R1': model.HEALTHY}
    assert world.record.spec.desired == 2


@pytest.mark.parametrize(
    ('states', 'advice'),
    [
        ('Degraded Degraded Healthy', None),
        ('Degraded Degraded', 'replica add'),
        ('Degraded Failed Healthy', 'remove --failed'),
        ('Healthy Degraded Healthy', 'remove that one first'),
        ('Healthy Degraded Degraded', 'remove the degraded ones first'),
    ],
)
def test_removing_the_first_of_replicas_with_bad_blocks(states, advice):
    record = World(len(states.split())).record
    for number, state in enumerate(states.split()):
        record = record.with_replica(f'R{number}', state=state)
    edit = edits.removal(record, 'R0')
    if advice:
        with pytest.raises(errors.Refused, match=advice):
            edits.check(record, edit)
    else:
        assert edits.accept(record, edit, [], 0).leaving == 'R0'


def test_a_majority_is_no_proof():
    world = World(3)
    world.drives['R0'].present = world.drives['R1'].present = False
    world.write()
    world.cut_power()
    for name, drive in world.drives.items():
        drive.present = name != 'R2'
    with pytest.raises(errors.NotCurrent, match='may be on R2'):
        world.start()


def test_replicas_that_were_used_apart_are_not_merged():
    world = World(2)
    for number, drive in enumerate(world.drives.values()):
        drive.superblock = dataclasses.replace(
            drive.superblock, active=frozenset([number]), events=5 + number
        )
    with pytest.raises(errors.NotCurrent, match='used apart'):
        assembly.current(world.record, world.found())


def test_a_repeated_event_is_counted_and_old_ones_go():
    record = World(1).record
    for number in (*range(60), 59):
        record = edits.refuse(record, number, now=number)
    assert len(record.events) == 50
    assert (record.events[-1].message, record.events[-1].count) == ('59', 2)
