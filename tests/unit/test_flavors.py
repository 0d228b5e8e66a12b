"""Flavor arithmetic, layouts, inventory and the scheduler's plug-ins."""

import json
import logging
import shlex
import types

import hypothesis
from hypothesis import strategies as st
from nova import objects
from nova.scheduler import utils as scheduler_utils
import pytest

from nova_serials.cmd import main
from nova_serials.flavors import allocator
from nova_serials.flavors import encryption
from nova_serials.flavors import flavor_specs
from nova_serials.flavors import room
from nova_serials.groups import extents
from nova_serials.groups import model
from nova_serials.groups import naming
from nova_serials.groups import spec
from nova_serials.replicas.rules import model as replicas
from nova_serials.scheduler import filters
from nova_serials.servers import disk_lists
from nova_serials.servers import layouts
from nova_serials.virt.grouped import inventory as group_inventory

objects.register_all()

GIB = 1 << 30
UUID = '6f1c1f0e-3a52-4c0b-9d6e-0123456789ab'
quick = hypothesis.settings(derandomize=True, deadline=None, max_examples=150)


def flavor_disks(root=1, ephemeral=0, swap=0, **specs):
    specs = {
        flavor_specs.PREFIX + key.removesuffix('_in'): value
        for key, value in specs.items()
    }
    return flavor_specs.parse(specs, root, ephemeral, swap)


def request_spec(root=1, ephemeral=0, swap=0, is_bfv=False, **specs):
    asked = flavor_disks(root, ephemeral, swap, **specs)
    return objects.RequestSpec(
        instance_uuid=UUID,
        is_bfv=is_bfv,
        flavor=objects.Flavor(
            vcpus=1,
            memory_mb=1,
            root_gb=root,
            ephemeral_gb=ephemeral,
            swap=swap,
            extra_specs=asked.specs() if asked else {},
        ),
    )


def capacity(*free_gib, pooled=False, empty=True):
    drives = tuple(
        allocator.DriveSpace(str(number), (int(gib * GIB),), empty)
        for number, gib in enumerate(free_gib)
    )
    return allocator.Capacity(sum(d.free[0] for d in drives), pooled, drives)


def host(room_in_fast, strategy='spreadout', chosen=0):
    stats = {'disk_group:fast': room.dumps(room_in_fast, strategy)}
    return types.SimpleNamespace(host='h', stats=stats, num_instances=chosen)


def passes(state, **request):
    return filters.DiskGroupFilter().host_passes(
        state, request_spec(**request)
    )


def test_the_specs_are_ready_for_openstack_flavor_set(capsys):
    argv = (
        'flavor specs --disk 20 --ephemeral 100 --swap 1025 '
        '--ephemeral-group Fast.1 --swap-group fast.1 --replicas 2'
    )
    assert main.main(argv.split()) == 0
    words = shlex.split(capsys.readouterr().out)
    assert set(words[::2]) == {'--property'}
    assert words[1::2] == [
        'disk_group:ephemeral=fast.1',
        'disk_group:swap=fast.1',
        'disk_group:replicas=2',
        'resources:CUSTOM_DISK_GROUP_FAST_1=204',
        'resources:DISK_GB=20',
    ]


@pytest.mark.parametrize(
    ('argv', 'message'),
    [
        ('--disk 1', 'No disk has a group'),
        ('--disk 0 --root-group a', 'root disk of size 0'),
        ('--disk 1 --swap-group a', 'no swap space'),
        ('--disk 1 --root-group a;b', 'Invalid group name'),
        ('--disk 1 --root-group a --replicas 0', 'write 1 to 5'),
        ('--disk 1 --swap 1 --root-group a-b --swap-group a.b', 'a-b and a.b'),
    ],
)
def test_impossible_wishes_get_one_line(capsys, monkeypatch, argv, message):
    monkeypatch.setattr(logging.root, 'handlers', [])
    assert main.main(['flavor', 'specs', *argv.split()]) == 1
    out, err = capsys.readouterr()
    assert not out
    [line] = err.splitlines()
    assert message in line


@quick
@hypothesis.given(
    st.tuples(st.integers(1, 99), st.integers(0, 99), st.integers(0, 9999)),
    st.dictionaries(
        st.sampled_from(['root_in', 'ephemeral_in', 'swap_in']),
        st.sampled_from(['a', 'A', 'b']),
        min_size=1,
    ),
)
def test_nova_asks_placement_for_each_gigabyte_once(sizes, groups):
    def gigabytes(spec):
        asked = scheduler_utils.ResourceRequest.from_request_spec(spec)
        return sum(
            amount
            for name, amount in asked.merged_resources().items()
            if 'DISK' in name
        )

    grouped = request_spec(*sizes, **groups)
    room.disks_of(grouped.flavor).check(grouped.flavor.extra_specs)
    assert gigabytes(grouped) == gigabytes(request_spec(*sizes))


def test_encryption_is_charged_filtered_and_needs_its_trait():
    wanted = {'root': 20, 'swap': 512, 'root_in': 'fast', 'encrypted': 'true'}
    asked = scheduler_utils.ResourceRequest.from_request_spec(
        request_spec(**wanted)
    )

    assert asked.merged_resources() == {
        'VCPU': 1,
        'MEMORY_MB': 1,
        'CUSTOM_DISK_GROUP_FAST': 21,
        'DISK_GB': 1,
    }
    assert asked.all_required_traits == {'CUSTOM_DISK_GROUP_ENCRYPTION'}
    assert passes(host(capacity(20 + 36 / 1024)), **wanted)
    assert not passes(host(capacity(20 + 35 / 1024)), **wanted)
    disks = flavor_disks(**wanted)
    specs = {k: v for k, v in disks.specs().items() if 'trait' not in k}
    with pytest.raises(flavor_specs.InvalidFlavor, match='ENCRYPTION=requ'):
        disks.check(specs)


@quick
@hypothesis.given(st.integers(1, encryption.MAX_SIZE >> 20))
def test_a_guests_size_follows_from_its_volumes(mib):
    assert (
        encryption.guest_size(encryption.stored_size(mib << 20)) == mib << 20
    )


def test_a_stale_resource_class_is_named():
    right = flavor_disks(root_in='a')
    stale = right.specs() | {'resources:CUSTOM_DISK_GROUP_B': '1'}
    with pytest.raises(flavor_specs.InvalidFlavor, match=r'unset .*GROUP_B'):
        right.check(stale)


def test_the_filter_wants_single_drives_unless_the_group_is_pooled():
    assert not passes(host(capacity(3, 3)), root=4, root_in='fast')
    assert passes(host(capacity(3, 3, pooled=True)), root=4, root_in='fast')
    assert passes(host(capacity(3, 3)), root=3, root_in='FAST')
    assert not passes(host(capacity(3, 3)), root_in='other')
    assert passes(types.SimpleNamespace())


def test_the_filter_counts_empty_drives_and_distinct_ones():
    both = {'ephemeral': 1, 'root_in': 'fast', 'ephemeral_in': 'fast'}
    assert not passes(host(capacity(9)), exclusive='true', **both)
    assert passes(host(capacity(2, 2)), exclusive='true', **both)
    assert not passes(
        host(capacity(2, 2, empty=False)), exclusive='true', **both
    )
    for pooled in (False, True):
        mirrored = {'root_in': 'fast', 'replicas': '3'}
        assert not passes(host(capacity(9, 9, pooled=pooled)), **mirrored)
        assert passes(host(capacity(2, 2, 2, pooled=pooled)), **mirrored)


def test_the_filter_allows_for_volumes_and_for_earlier_instances():
    assert passes(host(capacity(1)), root=9, root_in='fast', is_bfv=True)
    assert passes(host(capacity(3, 3), chosen=1), root=2, root_in='fast')
    assert not passes(host(capacity(3, 3), chosen=2), root=2, root_in='fast')


@pytest.mark.parametrize('text', ['2;x', '', '1;binpack;x', '1;b;9999;0;[]'])
def test_stats_that_cannot_be_read_exclude_only_their_host(text):
    unreadable, other = hosts = [host(capacity(9)), host(capacity(9))]
    unreadable.stats['disk_group:fast'] = text
    spec = request_spec(root_in='fast')
    assert filters.DiskGroupFilter().filter_all(hosts, spec) == [other]


@quick
@hypothesis.given(
    st.lists(
        st.tuples(
            st.lists(st.integers(1, 9), max_size=3),
            st.sampled_from([None, 1, 2, 100]),
        ),
        max_size=3,
    ),
    st.booleans(),
    st.lists(st.integers(1, 9), min_size=1, max_size=4),
)
def test_the_shortcuts_agree_with_the_allocator(drives, pooled, sizes):
    spaces = tuple(
        allocator.DriveSpace(
            str(number),
            tuple(gib * GIB for gib in free),
            False,
            None if pooled else slots,
        )
        for number, (free, slots) in enumerate(drives)
    )
    whole = allocator.Capacity(99 * GIB, pooled, spaces)
    need = room.Need(allocator.Request(gib * GIB) for gib in sizes)
    assert need.fits(room.dumps(whole, 'binpack')) == allocator.fits(
        whole, need.requests
    )


def test_a_host_reports_in_the_format_that_every_release_reads():
    assert room.dumps(capacity(1, 2), 'binpack') == (
        '1;binpack;3072;2048;[1,3072,0,[[[1024],1,null],[[2048],1,null]]]'
    )


def test_replicas_beyond_the_flavors_count_are_reserved():
    name = naming.Owner(UUID, 'a' * 8, 'disk').volume
    taken = replicas.replica_size(2 * GIB)
    drives = tuple(
        model.Drive(
            each,
            f'/dev/{each}',
            10 * GIB,
            (extents.Extent(each, taken, 10 * GIB - taken),),
        )
        for each in 'ABC'
    )
    volumes = tuple(
        model.Volume(f'{name}.r-{each * 32}', 'fast', taken, None, (), ())
        for each in 'ABC'
    )
    group = model.Group('fast', 'RAW', False, drives, volumes)

    def reserved(count):
        supply = group_inventory.supply(group, {name: count})
        return group_inventory.inventory(supply, 2 * count)['reserved']

    assert (reserved(3), reserved(2), reserved(1)) == (0, 3, 5)


@quick
@hypothesis.given(
    taken=st.lists(st.integers(0, 30), min_size=2, max_size=3),
    other_data=st.integers(0, 10),
    beside_nova=st.booleans(),
)
def test_a_file_systems_room_is_offered_once(taken, other_data, beside_nova):
    files, *groups = taken
    free = 100 - other_data - sum(groups)
    supplies = {
        f'G{n}': group_inventory.Supply(free + size, free + size, size, 'fs')
        for n, size in enumerate(groups)
    }
    used = {'DISK_GB': files} | dict(zip(supplies, groups, strict=True))
    disk = {'total': 100, 'reserved': 0}

    found = group_inventory.shared_out(
        supplies, used, disk, 'fs' if beside_nova else 'another'
    )

    left = {n: i['total'] - i['reserved'] - used[n] for n, i in found.items()}
    assert ('DISK_GB' in left) == beside_nova and min(left.values()) >= 0
    room = 100 - sum(taken) if beside_nova else free
    assert room - len(groups) < sum(left.values()) <= room


def test_a_cold_move_never_shrinks_and_makes_the_flavors_count():
    held = {'disk': 5 * GIB, 'disk.eph0': 2 * GIB, 'disk.eph1': GIB}
    new = flavor_disks(
        4, 9, 8, root_in='a', ephemeral_in='b', swap_in='b', replicas='2'
    )
    # The mappings come in another order than the disks have.
    mappings = layouts.Mappings(True, [1, 2], swap_mb=4)

    moved = layouts.after_cold_move(UUID, held, {}, new, mappings)

    assert {n: d.size for n, d in moved.items()} == held | {
        'disk.swap': 8 << 20
    }
    assert {disk.replicas for disk in moved.values()} == {2}


def test_a_file_gets_a_volume_that_holds_it_and_that_the_flavor_pays_for():
    def sizes(**gib):
        files = {
            name: lambda size=size: types.SimpleNamespace(size=size * GIB)
            for name, size in zip(
                ('disk', 'disk.eph0'), gib.values(), strict=True
            )
        }
        new = flavor_disks(4, 9, root_in='a', ephemeral_in='a')
        mappings = layouts.Mappings(True, [1])
        moved = layouts.after_cold_move(UUID, {}, files, new, mappings)
        return [moved[name].size // GIB for name in files]

    assert sizes(root=3, ephemeral=2) == [4, 2]
    with pytest.raises(layouts.CannotMove, match='larger flavor'):
        sizes(root=5, ephemeral=2)


@pytest.mark.parametrize(('swap', 'kept'), [(8, {'disk.swap': 8}), (9, {})])
def test_a_volume_gets_a_file_that_is_no_smaller(swap, kept):
    leaving = {'disk': 2, 'disk.eph0': 1, 'disk.local': 7, 'disk.swap': 8}
    flavor = {'root': 3, 'ephemeral': 5, 'swap': swap}
    assert layouts.files_after_cold_move(leaving, flavor) == kept | {
        'disk': 3,
        'disk.eph0': 1,
        'disk.local': 7,
    }


@pytest.mark.parametrize(
    'found',
    [
        [],
        [('a', 'disk')],
        [('a', 'disk'), ('a', 'disk.eph0'), ('b', 'disk.eph0')],
        [('a', 'disk'), ('a', 'disk.eph0'), ('b', 'disk')],
    ],
)
def test_a_lost_disk_list_is_not_guessed(found):
    sizes = {f'nova-{UUID}-{gen * 8}-{disk}': GIB for gen, disk in found}
    both = flavor_disks(1, 1, root_in='a', ephemeral_in='a')
    owners = {naming.owner_of(name): sizes[name] for name in sizes}
    with pytest.raises(layouts.MissingDisk):
        layouts.recovered(UUID, both, ['disk', 'disk.eph0'], owners)


def test_the_disk_list_has_a_fixed_format_and_refuses_a_newer(tmp_path):
    volume = f'nova-{UUID}-0123abcd-disk.eph0'
    stored = {
        'version': 1,
        'disks': [
            {
                'volume': volume,
                'group': 'fast',
                'size': GIB,
                'exclusive': False,
                'replicas': 2,
            }
        ],
    }
    disk_list = {'disk.eph0': spec.VolumeSpec(volume, 'fast', GIB, False, 2)}
    path = tmp_path / 'disk.groups'

    disk_lists.save(tmp_path, disk_list)
    assert json.loads(path.read_text()) == stored
    assert disk_lists.load(tmp_path) == disk_list

    for text, message in (
        (json.dumps(stored | {'version': 2}), 'upgrade nova-serials'),
        (json.dumps(stored).replace('nova-', '../'), 'damaged'),
        ('', 'move it away'),
    ):
        path.write_text(text)
        with pytest.raises(disk_lists.InvalidDiskList, match=message):
            disk_lists.load(tmp_path)
