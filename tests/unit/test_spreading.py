"""``placement: spread``, on the host and in the scheduler."""

import dataclasses
import json

import hypothesis
from hypothesis import strategies as st
import pytest

from nova_serials.flavors import allocator
from nova_serials.flavors import room
from nova_serials.groups import errors
from nova_serials.groups import extents
from nova_serials.groups import model
from nova_serials.groups import spec
from nova_serials.groups.pools.extent import placement
from tests.unit import test_allocator

MIB = model.MIB


def group(*drives, policy='RAW', rule=model.SPREAD):
    """A drive is a string, with "." for a free MiB and "#" for one in use."""
    members = tuple(
        model.Drive(
            str(number),
            f'/dev/drive{number}',
            len(cells) * MIB,
            extents.merge(
                extents.Extent(str(number), at * MIB, MIB)
                for at, cell in enumerate(cells)
                if cell == '.'
            ),
        )
        for number, cells in enumerate(drives)
    )
    return model.Group('g', policy, policy == 'LVM', members, placement=rule)


def orders(*sizes, mirror='', exclusive=False):
    return [
        spec.Order(spec.VolumeSpec(f'v{n}', 'g', mib * MIB, exclusive), mirror)
        for n, mib in enumerate(sizes)
    ]


def drives_of(blueprints):
    return ''.join(part.drive for each in blueprints for part in each.parts)


@pytest.mark.parametrize('policy', ['RAW', 'LVM'])
@pytest.mark.parametrize('place', [placement.place, placement.place_each])
def test_each_volume_takes_the_drive_with_the_most_room(policy, place):
    found = group('#.......', '.' * 9, '........', policy=policy)

    assert drives_of(place(found, orders(3, 3, 3, 1))) == '1201'


def test_the_default_keeps_drives_empty():
    found = group('#.......', '.' * 9, rule=model.PACK)

    assert drives_of(placement.place(found, orders(3, 3))) == '00'


def test_replicas_take_the_roomiest_drives_and_never_one_twice():
    found = group('#..', '.' * 9, '#...')

    assert drives_of(placement.place(found, orders(1, 1, mirror='m'))) == '12'


def test_a_drive_whose_room_is_in_pieces_is_passed_over():
    found = group('..#..#..', '#...')

    assert drives_of(placement.place(found, orders(3))) == '1'


def test_an_exclusive_volume_leaves_the_larger_drive():
    found = group('....', '..')

    assert drives_of(placement.place(found, orders(1, exclusive=True))) == '1'


@pytest.mark.parametrize('place', [placement.place, placement.place_each])
def test_volumes_that_fit_only_when_packed_are_packed(place):
    assert drives_of(place(group('....', '...'), orders(3, 2, 2))) == '100'


@test_allocator.seeded
@hypothesis.given(
    test_allocator.hosts, st.lists(st.integers(1, 4), min_size=1, max_size=5)
)
def test_the_host_takes_what_the_scheduler_sends(drives, sizes):
    found = group(*drives)
    need = room.Need(allocator.Request(mib * MIB) for mib in sizes)
    try:
        taken = bool(placement.place(found, orders(*sizes)))
    except errors.NoSpace:
        taken = False

    assert need.fits(room.dumps(found.capacity, 'spreadout')) == taken
    # The last release's scheduler packs.
    packed = dataclasses.replace(found.capacity, spread=False)
    assert taken >= allocator.fits(packed, need.requests)


@pytest.mark.parametrize('policy', ['RAW', 'LVM'])
def test_the_report_keeps_its_format_for_the_last_release(policy):
    spread, packed = (
        json.loads(group('..#.', policy=policy, rule=rule).capacity.dumps())
        for rule in (model.SPREAD, model.PACK)
    )

    assert bool(spread.pop(2)) == packed.pop(2) == (policy == 'LVM')
    assert spread == packed


@pytest.mark.parametrize(('more', 'drives'), [(2, '0'), (3, '1')])
def test_a_volume_with_a_share_grows_on_its_own_drive_if_it_can(more, drives):
    found = dataclasses.replace(
        group('#..', '.....', policy='LVM'), speed=model.Speed(iops=100)
    )
    part = extents.Extent('0', 0, MIB)
    volume = model.Volume('v', 'g', MIB, None, (), (part,))

    grown = placement.for_growth(found, volume, more * MIB)

    assert ''.join(part.drive for part in grown) == drives
