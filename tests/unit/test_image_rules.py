"""The rules for one copy more or fewer of a volume on Ceph."""

import dataclasses
import json
import random

import pytest

from nova_serials.groups.policies.rbd import offer
from nova_serials.groups.pools.shared import record as records
from nova_serials.replicas import spec_file
from nova_serials.replicas.rules import edits
from nova_serials.replicas.rules import errors
from nova_serials.replicas.rules import images

DISK = 'nova-0a1b2c3d-0000-4000-8000-000000000000-0123abcd-disk'
SIZE = 1 << 30


def image(copies):
    return records.Image.new(DISK, f'copies{copies}', copies)


def volume(copies=3, name=DISK, **fields):
    entry = records.Entry(
        name, 'ceph', SIZE, image(copies), copies * SIZE, 'host1'
    )
    return dataclasses.replace(entry, **{'state': records.CURRENT, **fields})


def edit(entry, by, **fields):
    made = edits.addition(images.describe(entry), by)
    spec = dataclasses.replace(made.spec, **fields)
    return dataclasses.replace(made, spec=spec)


def begun(entry, by):
    target = image(entry.image.copies + by)
    return images.begun(entry, edit(entry, by), target, 'host1', 1.0)


def factors(entry):
    return dataclasses.astuple(images.describe(entry).spec)[:3]


@pytest.mark.parametrize(
    ('before', 'by', 'during', 'after'),
    [
        (3, -1, (2, 3, 2), (2, 2, 2)),
        (2, -1, (1, 2, 2), (1, 1, 1)),
        (1, 1, (2, 1, 1), (2, 2, 2)),
        (3, 1, (4, 3, 2), (4, 4, 3)),
    ],
)
def test_the_factors_follow_at_the_switch(before, by, during, after):
    entry = begun(first := volume(before), by)
    assert factors(entry) == during and entry.image == first.image

    entry = images.switched(entry, entry.change.image.place, {'qemu'}, 2.0)

    assert factors(entry) == after
    assert (entry.old, entry.addresses) == ((first.image,), ('qemu',))
    assert (entry.events[-1].reason, entry.events[-1].message) == (
        'Updated',
        f'Successfully updated the desiredReplicationFactor to {after[0]}',
    )


@pytest.mark.parametrize(
    ('entry', 'by', 'fields', 'cause'),
    [
        (volume(3), -2, {}, 'Only one replica can be removed'),
        (volume(1), 2, {}, 'Only one replica can be added'),
        (volume(1), -1, {}, 'The last replica'),
        (volume(3), -1, {'replication_factor': 2}, 'follow by themselves'),
        (volume(2), -1, {'consistency_factor': 1}, 'follow by themselves'),
        (volume(3), -1, {'known': (('A', '1'),)}, 'have no ids'),
        (volume(host='host2'), -1, {}, 'is on host2, and this is host1'),
        (volume(state=records.KEPT), -1, {}, 'kept for a revert'),
        (volume(state=records.FILLING), -1, {}, 'still being filled'),
        (begun(volume(2), 1), -1, {}, 'from 2 to 3 replicas is under way'),
        (begun(volume(3), -1), -1, {}, 'from 3 to 2 replicas is under way'),
    ],
)
def test_these_are_refused(entry, by, fields, cause):
    with pytest.raises(errors.Refused, match=cause):
        images.check(entry, edit(entry, by, **fields), 'host1')


def test_any_host_may_change_an_operators_volume():
    entry = begun(volume(name='own', host='host2'), -1)
    assert (entry.host, entry.change.host) == ('host2', 'host1')


def test_an_edit_from_before_another_change_is_stale():
    first = volume()
    entry = begun(first, -1)
    entry = images.abandoned(entry, entry.change.image.place, 2.0)
    assert factors(entry) == factors(first)
    with pytest.raises(errors.Refused, match='stale'):
        images.check(entry, edit(first, -1), 'host1')


def test_what_is_shown_can_be_applied(tmp_path):
    entry = volume()
    shown = spec_file.dump(images.describe(entry, healthy=3))
    shown['spec']['desiredReplicationFactor'] = 2
    (tmp_path / 'edit').write_text(json.dumps(shown))
    assert spec_file.load(str(tmp_path / 'edit')) == (DISK, edit(entry, -1))


@pytest.mark.parametrize(
    ('healthy', 'phase'), [(3, 'Healthy'), (2, 'Healthy'), (1, 'Degraded')]
)
def test_the_phase_is_that_of_the_majority(healthy, phase):
    found = images.describe(begun(volume(), -1), healthy)
    assert (found.status.phase, found.healthy) == (phase, healthy)
    assert [replica.state for replica in found.status.replicas] == [
        *['Healthy'] * healthy,
        *['Degraded'] * (3 - healthy),
        *['Rebuilding'] * 2,
    ]


@pytest.mark.parametrize(
    ('state', 'acting', 'copies'),
    [
        ('active+clean+scrubbing', 3, 3),
        ('active+undersized+degraded', 2, 2),
        ('active+recovering+degraded', 3, 2),
        ('undersized+degraded+peered', 1, 1),
        ('stale+active+clean', 3, 0),
        ('peering', 3, 0),
    ],
)
def test_the_worst_placement_group_counts(state, acting, copies):
    groups = [
        {'state': 'active+clean', 'acting': [0, 1, 2]},
        {'state': state, 'acting': list(range(acting))},
    ]
    assert offer.fewest_copies(groups) == copies


@pytest.mark.parametrize('seed', range(20))
def test_the_first_decision_stands(seed):
    """A switch, an undoing and a take-over may be repeated in any order."""
    entry = begun(first := volume(), -1)
    target = entry.change.image
    steps = {
        'switch': lambda e: images.switched(e, target.place, set(), 2.0),
        'undo': lambda e: images.abandoned(e, target.place, 2.0),
        'take': lambda e: e.taken_by('host2'),
    }
    order = random.Random(seed).choices(list(steps), k=5)
    for step in order:
        entry = steps[step](entry)
    switched = order[0] == 'switch'
    assert entry.images == (*[target] * switched, first.image)
