"""Where new volumes go while retired ones are still on the drives."""

import pytest

from nova_serials.groups import errors
from nova_serials.groups import extents
from nova_serials.groups import model
from nova_serials.groups import spec
from nova_serials.groups.pools.extent import placement

MIB = model.MIB


def full_group(**drives):
    """Make RAW drives that retired volumes of these sizes fill."""
    volumes = []
    for drive, sizes in drives.items():
        for index, size in enumerate(sizes):
            part = extents.Extent(drive, sum(sizes[:index]) * MIB, size * MIB)
            volumes.append(
                model.Volume(
                    f'old-{drive}{index}',
                    'g',
                    part.size,
                    None,
                    (f'/dev/{drive}',),
                    (part,),
                    model.ERASING,
                )
            )
    members = tuple(
        model.Drive(drive, f'/dev/{drive}', sum(sizes) * MIB)
        for drive, sizes in drives.items()
    )
    return model.Group('g', 'RAW', False, members, tuple(volumes))


def orders_like(group):
    return [
        spec.Order(spec.VolumeSpec(f'new{index}', 'g', volume.size))
        for index, volume in enumerate(group.volumes)
    ]


def test_a_rebuild_fits_where_the_rule_alone_finds_no_room():
    group = full_group(a=[5, 4], b=[2, 2, 2, 2])
    with pytest.raises(errors.NoSpace):
        placement.place(group, orders_like(group))
    old = [volume.name for volume in group.volumes]
    placed = placement.place(group, orders_like(group), old)
    assert sorted(new.parts for new in placed) == sorted(
        volume.parts for volume in group.volumes
    )


def test_only_its_own_old_places_are_taken_so():
    group = full_group(a=[5, 4], b=[2, 2, 2, 2])
    own = [volume.name for volume in group.volumes[1:]]
    with pytest.raises(errors.NoSpace):
        placement.place(group, orders_like(group), own)
