"""Replicas keep off drives that fail together."""

import dataclasses
import json

import pytest

from nova_serials.flavors import room
from nova_serials.groups import errors
from nova_serials.groups import extents
from nova_serials.groups import model
from nova_serials.groups import naming
from nova_serials.groups.pools.extent import placement
from nova_serials.health import group_checks
from nova_serials.host import hardware
from nova_serials.replicas.operations import placing
from nova_serials.replicas.rules import model as sets
from nova_serials.volumes import overview
from nova_serials.volumes import routes

MIB = model.MIB
SIZE = 4 * MIB
IDS = ['A' * 32, 'B' * 32, 'C' * 32]


def drive(name, serial, mib):
    path = f'/dev/{name}'
    return model.Drive(
        name,
        path,
        mib * MIB,
        (extents.Extent(name, 0, mib * MIB),),
        hardware=hardware.Hardware(path, 'PM9', serial, f'eui.{name}'),
    )


@pytest.fixture(params=['RAW', 'LVM'])
def group(request):
    """The policy's own rule would take both namespaces first."""
    pooled = request.param == 'LVM'
    drives = (
        drive('nvme70n1', 'S1', 64),
        drive('nvme71n1', 'S2', 32 if pooled else 128),
        drive('nvme70n2', 'S1', 64),
    )
    return model.Group('g', request.param, pooled, drives)


def mirror(*drives):
    replicas = tuple(
        sets.Replica(key, state=sets.HEALTHY, drive=each)
        for key, each in zip(IDS, drives, strict=False)
    )
    count, known = len(drives), tuple((r.id, '1') for r in replicas)
    return sets.ReplicaSet(
        *('db', '0' * 32, 'g', SIZE, False, count),
        sets.Spec(count, count, sets.majority(count), known),
        sets.Status(sets.INIT, known=known, replicas=replicas),
        epoch=0,
        revision=0,
    )


def host_with(group, found):
    volumes = tuple(
        model.Volume(
            *(naming.replica('db', r.id), 'g', SIZE + MIB, None, ()),
            (extents.Extent(r.drive, 0, SIZE + MIB),),
        )
        for r in found.status.replicas
    )
    group = dataclasses.replace(group, volumes=volumes)
    return overview.Overview((group,), (found,))


def test_a_new_mirror(group):
    placed = placement.place(group, placing.orders(mirror(), IDS[:2]))
    assert 'nvme71n1' in [each.parts[0].drive for each in placed]
    with pytest.raises(errors.NoSpace, match='2 of 3'):
        placement.place(group, placing.orders(mirror(), IDS))


def test_an_added_replica(group):
    (new,) = placing.newcomers(group, mirror('nvme70n1'), 1, None)
    assert new.drive == 'nvme71n1'
    with pytest.raises(errors.InvalidRequest, match='has a replica'):
        placing.newcomers(group, mirror('nvme70n1'), 1, 'nvme70n2')


def test_a_moved_replica(group):
    host = host_with(group, mirror('nvme70n1', 'nvme71n1'))
    router = routes.Router(host)
    with pytest.raises(errors.InvalidRequest, match='has a part of db'):
        router.to_move('db', 'nvme71n1', 'nvme70n2')
    assert [bool(item.obstacle) for item in router.to_drain('nvme71n1')] == [1]
    assert router.to_move('db', 'nvme70n1', 'nvme70n2')


def test_the_scheduler_knows(group):
    text = room.dumps(group.capacity, 'binpack')
    fits = [
        room.Need([room.request(SIZE, False, n)]).fits(text) for n in (2, 3)
    ]
    assert fits == [True, False]
    assert room.Need([room.request(30 * MIB, False, None)] * 5).fits(text)
    # This is how the previous release's scheduler reads it.
    drives = json.loads(text.rpartition(';')[2])[3]
    free = sum(int(size) for sizes, _, _ in drives for size in sizes)
    assert free * MIB == group.capacity.free


def test_doctor_names_an_existing_mirror(group):
    for other, count in (('nvme70n2', 1), ('nvme71n1', 0)):
        host = host_with(group, mirror('nvme70n1', other))
        assert len(list(group_checks._shared_drives(host))) == count


def test_disks_behind_one_raid_controller_are_separate():
    drives = (drive('sdy', 'S1', 64), drive('sdz', 'S1', 64))
    group = model.Group('g', 'RAW', False, drives)
    assert len(placement.place(group, placing.orders(mirror(), IDS[:2]))) == 2
