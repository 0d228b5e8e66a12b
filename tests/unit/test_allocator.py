"""The allocator against a model that knows every MiB of every drive."""

import itertools
import subprocess
import sys

import hypothesis
from hypothesis import strategies as st
import pytest

from nova_serials.flavors import allocator
from nova_serials.groups import extents

MIB = allocator.MIB
seeded = hypothesis.settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=200,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
# A drive is a string, with "." for a free MiB and "#" for one in use.
hosts = st.lists(st.text('..#', min_size=1, max_size=10), max_size=4)
requests = st.builds(
    lambda mib, exclusive: allocator.Request(mib * MIB, exclusive),
    st.integers(1, 6),
    st.booleans(),
)


def capacity(drives, pooled=False):
    spaces = tuple(
        allocator.DriveSpace(
            str(number),
            tuple(len(run) * MIB for run in cells.split('#') if run),
            '#' not in cells,
        )
        for number, cells in enumerate(drives)
    )
    return allocator.Capacity(sum(map(len, drives)) * MIB, pooled, spaces)


def best_places(drives, request):
    """Try every range of every drive; return (drive, start, end) of each."""
    ranked = {}
    for number, cells in enumerate(drives):
        walled = f'#{cells}#'
        for start, end in itertools.combinations(range(len(cells) + 1), 2):
            hole = walled[start : end + 2] == f'#{"." * (end - start)}#'
            empty = end - start == len(cells)
            big_enough = (end - start) * MIB >= request.size
            if hole and big_enough and (empty or not request.exclusive):
                rank = (empty, end - start)
                ranked.setdefault(rank, []).append((number, start, end))
    return ranked[min(ranked)] if ranked else []


@seeded
@hypothesis.given(hosts, requests)
def test_the_choice_is_among_the_best_and_could_be_any(drives, request_):
    room = capacity(drives)
    offered = []
    allocator.place(room, request_, pick=offered.extend)
    assert [
        (int(p.drive), room.drives[int(p.drive)].free[p.extent])
        for p in offered
    ] == [
        (number, (end - start) * MIB)
        for number, start, end in best_places(drives, request_)
    ]
    if not request_.exclusive:
        assert bool(offered) == (request_.size <= room.largest)


@seeded
@hypothesis.given(hosts, st.lists(requests, max_size=4))
def test_fits_is_one_create_after_another(drives, wanted):
    answer = allocator.fits(capacity(drives), wanted)
    for request in wanted:
        places = best_places(drives, request)
        if not places:
            assert not answer
            return
        number, start, end = places[0]
        end = end if request.exclusive else start + request.size // MIB
        cells = drives[number]
        drives[number] = cells[:start] + '#' * (end - start) + cells[end:]
    assert answer


@seeded
@hypothesis.given(hosts, st.integers(1, 20), st.integers(1, 3))
def test_a_pool_holds_what_its_free_extents_add_up_to(drives, size, copies):
    room = capacity(drives, pooled=True)
    free = [cells.count('.') for cells in drives]
    pieces = allocator.place(room, allocator.Request(size * MIB))
    assert sum(p.size for p in pieces) == size * MIB * (sum(free) >= size)
    assert all(
        p.size <= room.drives[int(p.drive)].free[p.extent] for p in pieces
    )
    mirror = allocator.Request(size * MIB, copies=copies, single_drive=True)
    roomy = sum(each >= size for each in free)
    assert allocator.fits(room, [mirror]) == (roomy >= copies)


def test_ties_are_broken_at_random():
    room = capacity(['...', '...', '....'])
    request = allocator.Request(MIB)
    chosen = {allocator.place(room, request)[0].drive for _ in range(200)}
    assert chosen == {'0', '1'}


def test_copies_need_distinct_drives_and_free_slots():
    room = capacity(['.' * 9, '.'])
    assert allocator.fits(room, [allocator.Request(MIB, copies=2)])
    assert not allocator.fits(room, [allocator.Request(2 * MIB, copies=2)])
    drive = allocator.DriveSpace('a', (9 * MIB,), False, slots=1)
    nearly_full = allocator.Capacity(9 * MIB, False, (drive,))
    assert not allocator.fits(nearly_full, [allocator.Request(MIB)] * 2)


def test_capacity_survives_as_text():
    room = capacity(['..#.', '...'])
    assert room.dumps() == '[1,7,0,[[[2,1],0,null],[[3],1,null]]]'
    assert allocator.Capacity.loads(room.dumps()) == room


@pytest.mark.parametrize('text', ['', '7', '[2,1,0,[]]', '[1,1,0,[[0]]]'])
def test_unreadable_capacity_is_refused(text):
    with pytest.raises(ValueError, match='Unreadable'):
        allocator.Capacity.loads(text)


def test_the_scheduler_imports_nothing_that_touches_a_host():
    code = (
        'import sys;'
        'from nova_serials.scheduler import filters, validators, weights;'
        'assert "nova_serials.host" not in sys.modules'
    )
    subprocess.run([sys.executable, '-c', code], check=True)


ranges = st.lists(
    st.builds(
        extents.Extent,
        st.sampled_from('ab'),
        st.integers(0, 12),
        st.integers(1, 6),
    ),
    max_size=5,
)


def cells_of(parts):
    return [(p.drive, at) for p in parts for at in range(p.start, p.end)]


@seeded
@hypothesis.given(ranges, ranges)
def test_extent_arithmetic_is_set_arithmetic(parts, holes):
    cells, gone = cells_of(parts), set(cells_of(holes))
    assert cells_of(extents.merge(parts)) == sorted(set(cells))
    assert cells_of(extents.subtract(parts, holes)) == [
        cell for cell in cells if cell not in gone
    ]
    assert [
        at
        for offset, part in extents.offsets_outside(parts, holes)
        for at in range(offset, offset + part.size)
    ] == [at for at, cell in enumerate(cells) if cell not in gone]
