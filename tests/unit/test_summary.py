"""Which mirrors a host reports, and whose a replica or a copy is."""

import dataclasses

import pytest

from nova_serials.groups import model as groups
from nova_serials.groups import naming
from nova_serials.groups.pools import journal
from nova_serials.replicas.rules import model
from nova_serials.replicas.rules import status
from nova_serials.servers import display_names
from nova_serials.volumes import faults
from nova_serials.volumes import overview
from nova_serials.volumes import summary

KNOWN = (('A', '1'), ('B', '2'))


@pytest.mark.parametrize(
    ('running', 'second', 'changes', 'lost_and_degraded'),
    [
        (True, (model.HEALTHY, '/dev/b'), {}, (0, 0)),
        (True, (model.FAILED, '/dev/b'), {}, (0, 1)),
        (True, (model.HEALTHY, '/dev/b'), {'differs': True}, (0, 1)),
        (False, (model.HEALTHY, '/dev/b'), {}, (0, 0)),
        (False, (model.FAILED, '/dev/b'), {}, (0, 1)),
        (False, (model.HEALTHY, None), {}, (0, 1)),
        (False, (model.HEALTHY, None), {'lost': True}, (1, 0)),
    ],
)
def test_a_mirror_is_degraded_only_by_a_fault(
    running, second, changes, lost_and_degraded
):
    replicas = (
        model.Replica('A', model.HEALTHY, disk='/dev/a'),
        model.Replica('B', second[0], disk=second[1]),
    )
    mirror = model.ReplicaSet(
        *('v', '0' * 32, 'fast', 1 << 20, False, 2),
        model.Spec(2, 2, 2, KNOWN),
        model.Status(model.HEALTHY, KNOWN, replicas),
        **changes,
    )
    mirror = (
        dataclasses.replace(mirror, device='/dev/md0')
        if running
        else status.stopped(mirror)
    )
    both = tuple(groups.Group(n, 'RAW', False) for n in ('Fast', 'other'))

    found = summary.of(overview.Overview(both, (mirror,)), both, 0)

    assert [(each.lost_volumes, each.degraded_mirrors) for each in found] == [
        lost_and_degraded,
        (0, 0),
    ]


def test_only_a_volume_in_use_has_a_fault():
    drives = (
        groups.Drive('a', '/dev/a'),
        groups.Drive('b', '/dev/b', problem=groups.FAILING),
    )
    volumes = tuple(
        groups.Volume(name, 'fast', 1 << 20, None, disks, (), state)
        for name, disks, state in (
            ('sound', ('/dev/a',), groups.READY),
            ('across', ('/dev/a', '/dev/b'), groups.READY),
            ('gone', ('/dev/b',), groups.LOST),
            ('deleted', ('/dev/b',), groups.ERASING),
            ('old', ('/dev/b',), groups.STALE),
            ('copy', ('/dev/b',), groups.READY),
        )
    )
    host = overview.Overview(
        (groups.Group('fast', 'LVM', True, drives, volumes),),
        moves=(journal.Move('sound', 'id', 'copy'),),
    )

    found = {volume.name: state for volume, state in faults.of(host)}

    assert found == {'across': 'failing', 'gone': 'lost'}


def test_a_replica_and_a_copy_belong_to_their_volumes_server():
    server = '11111111-1111-4111-8111-111111111111'
    volume = f'nova-{server}-0123abcd-disk'
    moving = overview.Overview(moves=(journal.Move(volume, 'id', 'copy'),))

    for name in volume, naming.replica(volume, 'A' * 32), 'copy':
        assert display_names.owner_of(moving, name).instance == server
    assert display_names.owner_of(moving, 'by-hand') is None
