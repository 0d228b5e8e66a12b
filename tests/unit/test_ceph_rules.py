"""A Ceph group's entry in the groups file, its pools, and its record."""

import dataclasses

import pytest
import yaml

from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups.config import groupsfile
from nova_serials.groups.policies.rbd import offer
from nova_serials.groups.pools.shared import lifecycle
from nova_serials.groups.pools.shared import record as records

GIB = 1 << 30
FILE = """\
diskSelector:
  - name: ceph
    policy: rbd
    re: [disks3, disks2]
    capacity: 1.5T
"""
ROOT = 'nova-11111111-2222-3333-4444-555555555555-0000000a-disk'
NEXT = ROOT.replace('0a', '0b')


def load(tmp_path, text):
    (tmp_path / 'groups').write_text(text)
    return groupsfile.load(str(tmp_path / 'groups'))


def test_an_entry_is_read_and_written_again(tmp_path):
    file = load(tmp_path, FILE)
    (spec,) = file.groups
    assert (spec.pools, spec.capacity) == (('disks3', 'disks2'), 1536 * GIB)
    assert load(tmp_path, yaml.safe_dump(groupsfile.dump(file))) == file


@pytest.mark.parametrize(
    ('old', 'new', 'said'),
    [
        ('[disks3, disks2]', '[]', 'line 4: group ceph names no pool'),
        ('    re: [disks3, disks2]\n', '', 'line 3: group ceph names no pool'),
        ('[disks3, disks2]', 'disks3, disks2', 'is no name of a pool'),
        ('disks2', 'disks.*', 'line 4: "disks.*" in re .* no name of a pool'),
        ('disks2', 'a/b', 'is no name of a pool'),
        ('disks2', 'disks3', 'pool disks3 is twice'),
        ('    capacity: 1.5T\n', '', 'group ceph has no capacity'),
        ('1.5T', '1,5T', 'line 5: capacity of group ceph: Invalid size'),
        ('1.5T', '500', 'has no unit'),
        ('1.5T', '0', 'write a size from 1M'),
        ('1.5T', '1T\n    rotational: no', 'line 6: .* has no drives'),
        ('rbd', 'RAW', 'remove capacity from group ceph'),
        (
            '1.5T',
            '1T\n  - {name: more, policy: RBD, re: disks2, capacity: 1T}',
            'line 6: pool disks2 is in the groups ceph and more',
        ),
    ],
)
def test_a_mistake_in_an_entry_is_named(tmp_path, old, new, said):
    with pytest.raises(errors.InvalidGroupsFile, match=said):
        load(tmp_path, FILE.replace(old, new))


def rule(text):
    """``rule('default 2:rack 2:host')`` takes a root, and chooses twice."""
    return [
        {'op': 'choose_firstn', 'num': int(number), 'type': kind}
        if kind
        else {'op': 'take', 'item_name': number}
        for number, _, kind in (word.partition(':') for word in text.split())
    ]


def judged(*pools, steps='default 0:host', wide=offer.WIDE):
    usual = {'size': 3, 'min_size': 2, 'type': 1, 'flags_names': 'hashpspool'}
    listed = [
        {'pool_name': f'p{n}', 'pool': n, 'crush_rule': 7} | usual | pool
        for n, pool in enumerate(pools)
    ]
    names = [pool['pool_name'] for pool in listed]
    rules = [{'rule_id': 7, 'steps': rule(steps)}]
    return offer.places(names, 'vms', 'fsid', listed, rules, wide)


@pytest.mark.parametrize(
    ('size', 'least'), [(1, 1), (2, 2), (3, 2), (4, 3), (5, 3)]
)
def test_a_pool_needs_a_majority(size, least):
    (good,) = judged({'size': size, 'min_size': least})
    assert good == model.Place('p0', size, 'fsid/0')
    (bad,) = judged({'size': size, 'min_size': least - 1})
    assert f'"ceph osd pool set p0 min_size {least}"' in bad.problem


@pytest.mark.parametrize(
    ('steps', 'fix'),
    [
        ('default 0:rack', None),
        ('default 0:host 1:osd', None),
        ('default 2:rack 2:host', None),
        ('east 2:host west 2:host', None),
        ('default 0:osd', 'default host &&'),
        ('default 0:shelf', 'default host &&'),
        ('default~ssd 2:host 2:osd', 'default host ssd &&'),
        ('default~ssd 1:host default~hdd -1:host', 'default host hdd &&'),
    ],
)
def test_no_two_copies_may_share_a_host(steps, fix):
    (place,) = judged({}, steps=steps)
    assert fix in place.problem if fix else place.problem is None
    assert not judged({'size': 1}, steps=steps)[0].problem


def test_a_map_may_have_kinds_of_its_own():
    kinds = ['osd', 'shelf', 'host', 'aisle']
    types = [{'name': name, 'type_id': n} for n, name in enumerate(kinds)]
    assert offer.wide_among(types) == {'host', 'aisle'}


def test_other_pools_that_are_not_offered():
    places = judged({'size': 2}, {}, {}, {'type': 3})
    assert [place.copies for place in places] == [3, 3, 2, 0]
    assert 'has the same size as pool p1, 3' in places[1].problem
    assert 'is erasure-coded' in places[3].problem
    assert model.place_for('g', places, 3).name == 'p1'
    (full,) = judged({'flags_names': 'hashpspool,full'})
    assert 'is full' in full.problem
    assert not judged({'flags_names': 'nearfull,backfillfull'})[0].problem


@pytest.mark.parametrize(
    ('state', 'is_clean'),
    [
        ('active+clean+scrubbing+deep', True),
        ('active+clean+inconsistent', False),
        ('stale+active+clean', False),
        ('active+undersized', False),
        ('unknown', False),
    ],
)
def test_only_a_whole_placement_group_is_clean(state, is_clean):
    said = offer.unclean([{'state': 'active+clean'}, {'state': state}])
    wrong = f'1 of 2 placement groups are {state}'
    assert said == (None if is_clean else wrong)
    assert offer.unclean([])


def entry(name=ROOT, host='a', **more):
    image = records.Image('p3', name, 3)
    return records.Entry(name, 'g', GIB, image, 3 * GIB, host, **more)


def test_a_dropped_image_is_retired_and_frees_its_room():
    target = records.Image('p2', 'new', 2)
    changing = entry(change=records.Change(target, 'a', 'copying'))
    before = records.Record('o', (changing,))
    totals = records.Totals().after(records.Record('o'), before)
    assert totals == records.Totals(used=5 * GIB, unpaid=2 * GIB)

    after = before.having(changing.taken_by('b')).retiring(before, 'b', 1.0)
    assert [each.image for each in after.retired] == [target]
    assert totals.after(before, after) == records.Totals(3 * GIB, 0, 2 * GIB)


def test_only_the_holder_changes_a_servers_disks():
    old, new = entry(state=records.CURRENT), entry(NEXT, 'b')
    record = records.Record('o', (old, new))
    assert lifecycle.marked(record, {NEXT: None}, 'b').entries == (old,)
    for states in ({NEXT: records.CURRENT}, {ROOT: None}):
        with pytest.raises(errors.HeldElsewhere):
            lifecycle.marked(record, states, 'b')
    let_go = record.having(dataclasses.replace(old, held=False))
    switch = {NEXT: records.CURRENT, ROOT: records.KEPT}
    after = lifecycle.marked(let_go, switch, 'b')
    assert {each.name: each.state for each in after.entries} == switch
