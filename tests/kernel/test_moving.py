"""Moving LVM volumes and mirrors to other drives."""

import json
from unittest import mock

import pytest

from nova_serials.groups import spec
from nova_serials.groups.pools import journal
from nova_serials.groups.pools.extent import pool
from nova_serials.host.devices import mdadm
from nova_serials.replicas.operations import scaling
from tests.rigs.drives import kills
from tests.rigs.drives import library
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.drives.loop_devices import holds
from tests.rigs.drives.loop_devices import write
from tests.rigs.guests import bare_guest
from tests.rigs.guests import writer
from tests.rigs.kernel import mirrors

SECRET = b'the data of a tenant'


@pytest.mark.periodic
def test_an_lvm_drive_is_drained_through_kills(scratch_disks, tmp_path):
    scratch_disks(10 * MIB, 10 * MIB)
    host = mirrors.Host(tmp_path, 'LVM')
    host.groups.apply()
    data = SECRET.ljust(12 * MIB - len(SECRET), b'\0') + SECRET
    volume = host.door.ensure(spec.VolumeSpec('v', mirrors.GROUP, len(data)))
    write(volume.device, data)
    leaving, _ = volume.disks
    scratch_disks(40 * MIB)
    host.groups.apply()

    for owner, step in ((pool.ExtentPool, 'rename'), (journal, 'switch')):
        kills.dies_after(
            owner, step, lambda: host.cli('group', 'drain', leaving)
        )
        host.reboot()
        assert writer.read(host.door.device_of('v')) == data
        moved = leaving not in library.volume(host.door, 'v').disks
        assert moved == (step == 'switch')

    assert host.cli('group', 'drain', leaving)[0] == 0
    assert host.cli('group', 'apply')[0] == 0
    assert host.cli('group', 'release', leaving)[0] == 0
    assert host.states() == [('v', 'ready')]
    assert writer.read(host.door.device_of('v')) == data
    assert not holds(leaving, SECRET)


def test_an_lvm_volume_moves_under_a_guest(scratch_disks, tmp_path_factory):
    scratch_disks(112 * MIB, 112 * MIB)
    host = mirrors.Host(tmp_path_factory.mktemp('h'), 'LVM')
    host.groups.apply()
    with bare_guest.daemon_for(host) as daemon:
        server = bare_guest.Server(host, daemon, mirrors.GROUP, 100, SECRET, 4)
        server.start()
        source = library.volume(host.door, server.volume).disks

        code, _, said = host.cli('volume', 'move', server.volume)

        assert code == 0, said
        assert library.volume(host.door, server.volume).disks != source
        assert server.compare()[1]


@pytest.fixture
def mirror(scratch_disks, tmp_path):
    """Yield a host, a mirror under writes, and the drive that is spare."""
    disks = set(map(str, scratch_disks(*[8 * MIB] * 3)))
    host = mirrors.Host(tmp_path)
    found = host.create(2, size=MIB)
    (spare,) = disks - set(found.disks)
    with writer.Writer(found.device, pause=0.1):
        yield host, found, spare


def test_a_mirror_never_has_fewer_copies(mirror):
    host, found, spare = mirror
    leaving, staying = found.disks
    fail, copies = mdadm.fail, []

    def counting(*args):
        fail(*args)
        members = mdadm.read(found.array).members
        copies.append(sum(member.in_sync for member in members))

    assert '--from' in host.cli('volume', 'move', 'v')[2]
    with mock.patch.object(mdadm, 'fail', counting):
        code, out, said = host.cli('group', 'drain', leaving, '-f', 'json')

    assert code == 0, said
    assert [row['to'] for row in json.loads(out)] == [spare]
    assert min(copies) == 2
    moved = library.mirror(host.door, 'v')
    assert sorted(moved.disks) == sorted([staying, spare])
    assert moved.healthy == moved.spec.desired == len(moved.states) == 2
    assert host.cli('replica', 'add', 'v')[0] == 1
    assert host.cli('group', 'apply')[0] == 0
    assert host.cli('group', 'release', leaving)[0] == 0


@pytest.mark.parametrize(
    ('owner', 'step'),
    [(journal, 'reserve'), (scaling, 'take_in'), (scaling, 'remove')],
)
@pytest.mark.periodic
def test_a_killed_move_leaves_a_mirror_its_two_replicas(mirror, owner, step):
    host, found, _ = mirror
    move = ('volume', 'move', 'v', '--from', found.disks[0])

    with mirrors.slow_rebuild(found):
        kills.dies_after(owner, step, lambda: host.cli(*move))
    assert host.cli('group', 'apply')[0] == 0

    found = library.mirror(host.door, 'v')
    assert found.healthy == found.spec.desired == len(found.states) == 2
    assert len(library.volumes(host.door)) == 2 and not host.door.moves()
    assert 'system' in mirrors.md_file(found, 'sync_speed_max').read_text()
