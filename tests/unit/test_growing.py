"""The rules by which disks grow, are recorded, and are paid for."""

import types

from nova import objects
import pytest

from nova_serials.flavors import flavor_specs
from nova_serials.flavors import room
from nova_serials.groups import extents
from nova_serials.groups import model
from nova_serials.groups import naming
from nova_serials.identity import size_record
from nova_serials.servers import growth
from nova_serials.servers import layouts
from nova_serials.virt.grouped import inventory

objects.register_all()

MIB, GIB = 1 << 20, 1 << 30
UUID = '5b0e3c1d-96a4-4f6e-8c2b-0123456789ab'
OTHER = UUID.replace('5b', '6c')
EPHEMERAL = 'disk.eph0'


def asked(root=1, ephemeral=0, swap=0, roles=flavor_specs.ROLES):
    specs = {flavor_specs.PREFIX + role: 'fast' for role in roles}
    return flavor_specs.parse(specs, root, ephemeral, swap)


@pytest.mark.parametrize(
    ('first', 'mapped', 'held', 'after'),
    [
        pytest.param(1, [1], [1], [4], id='from the flavor'),
        pytest.param(1, [2], [2], [4], id='grown before'),
        pytest.param(1, [1], [5], [5], id='extended further'),
        pytest.param(3, [2], [2], [2], id='chosen'),
        pytest.param(3, [2], [3], [3], id='chosen and extended'),
        pytest.param(3, [1, 2], [2, 1], [2, 1], id='several'),
    ],
)
def test_only_the_flavors_ephemeral_grows(first, mapped, held, after):
    new = asked(ephemeral=4, roles=['ephemeral'])
    mappings = layouts.Mappings(True, mapped)
    sizes = {f'disk.eph{n}': size * GIB for n, size in enumerate(held)}
    files = {
        name: lambda size=size: types.SimpleNamespace(size=size)
        for name, size in sizes.items()
    }
    floors = growth.floors_after_resize({}, new, mappings, lambda: first)

    for source in ((sizes, {}), ({}, files)):
        moved = layouts.after_cold_move(UUID, *source, new, mappings, floors)
        assert [moved[name].size // GIB for name in sizes] == after


@pytest.mark.parametrize(
    'new', [None, asked(1, 4, roles=['root']), asked(1, 1)]
)
def test_the_first_flavor_is_not_asked_for_in_vain(new):
    mappings, recorded = layouts.Mappings(True, [1]), {'disk': 2 * GIB}
    floors = growth.floors_after_resize(recorded, new, mappings, pytest.fail)
    assert floors == recorded


def test_the_record_has_only_what_a_build_would_not_give():
    mappings = layouts.Mappings(True, [1, 2], swap_mb=4)
    held = {'disk': 3 * GIB, EPHEMERAL: 2 * GIB, 'disk.swap': 8 * MIB}
    # The second ephemeral is lost, and the third disk is gone.
    recorded = {'disk': 4 * GIB, 'disk.eph1': 5 * GIB, 'disk.local': GIB}

    assert growth.to_record(held, recorded, asked(3, 3, 8), mappings) == {
        EPHEMERAL: 2 * GIB,
        'disk.eph1': 5 * GIB,
    }
    assert growth.to_record({}, recorded, None, mappings) == {}


@pytest.mark.parametrize(
    ('mapped', 'mib', 'lags'),
    [
        ([1], 2048, True),
        ([1], 4096, True),
        ([1], 2047, False),
        ([2], 4096, False),
        ([1, 1], 2048, False),
    ],
)
def test_a_mapping_follows_up_to_the_flavor(mapped, mib, lags):
    mappings = layouts.Mappings(True, mapped)
    assert growth.mapping_lags({EPHEMERAL: mib * MIB}, mappings, 2) == lags


def test_the_record_as_it_is_stored():
    metadata = {'other': 'kept', 'nova_serials_size:disk': 'v=1;mib=-1'}
    assert size_record.load(metadata) == {}

    assert size_record.store(metadata, {EPHEMERAL: 1200 * MIB})
    assert not size_record.store(metadata, {EPHEMERAL: 1200 * MIB})

    assert metadata == {
        'other': 'kept',
        'nova_serials_size:disk.eph0': 'v=1;mib=1200',
    }


def test_the_scheduler_asks_for_the_grown_size():
    flavor = objects.Flavor(
        extra_specs=asked(1, 2).specs(), root_gb=1, ephemeral_gb=2, swap=0
    )
    spec = objects.RequestSpec(flavor=flavor)
    grown = {'root': 1200 * MIB, 'ephemeral': GIB, 'swap': GIB}

    (need,) = room.needs(spec, grown=grown).values()

    assert [request.size for request in need.requests] == [2 * GIB, 1200 * MIB]


@pytest.mark.parametrize(
    ('volumes', 'paid', 'reserved'),
    [
        pytest.param([(UUID, 'a', 2048)], {UUID: 2}, 0, id='paid'),
        pytest.param([(UUID, 'a', 2100)], {UUID: 2}, 0, id='in the remainder'),
        pytest.param([(UUID, 'a', 5120)], {UUID: 2}, 3, id='extended'),
        pytest.param([(UUID, 'a', 5120)], {'move': 2}, 3, id='leaving'),
        pytest.param([(UUID, 'a', 2048)], {}, 2, id='an orphan'),
        pytest.param(
            [(UUID, 'a', 1024), (UUID, 'b', 2048)],
            {'move': 1, UUID: 2},
            0,
            id='resized here',
        ),
        pytest.param(
            [(UUID, 'a', 5120), (OTHER, 'a', 1024)],
            {UUID: 2, OTHER: 4},
            3,
            id="not out of another's share",
        ),
    ],
)
def test_placement_reserves_what_nobody_pays_for(volumes, paid, reserved):
    made = tuple(
        model.Volume(
            naming.Owner(server, generation * 8, 'disk').volume,
            *('fast', mib * MIB, None, (), ()),
        )
        for server, generation, mib in volumes
    )
    total, taken = 10 * GIB + 100 * MIB, sum(volume.size for volume in made)
    free = extents.Extent('A', taken, total - taken)
    drive = model.Drive('A', '/dev/A', total, (free,))
    group = model.Group('fast', 'RAW', False, (drive,), made)

    offer = inventory.without_unpaid(inventory.supply(group, {}), paid)

    found = inventory.inventory(offer, sum(paid.values()))
    assert (found['total'], found['reserved']) == (10, reserved)
