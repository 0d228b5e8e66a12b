"""An LVM volume and a mirror's replica, on a drive that fails writes."""

import pytest

from nova_serials.groups import spec
from tests.rigs.drives import library
from tests.rigs.drives import loop_devices
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.drives.loop_devices import holds
from tests.rigs.drives.loop_devices import run
from tests.rigs.drives.loop_devices import write
from tests.rigs.drives.write_faults import failing
from tests.rigs.drives.write_faults import untouched
from tests.rigs.guests import writer

pytestmark = pytest.mark.periodic

SECRET = b'the data of a tenant'


@pytest.fixture
def host(scratch_disks, tmp_path):
    """Its drives are loop devices, whose files need an ext4."""
    (disk,) = scratch_disks(128 * MIB)
    run('mkfs.ext4', '-q', disk)
    run('mount', disk, tmp_path)
    with loop_devices.Host(tmp_path) as host:
        yield host


def test_an_lvm_drive_is_drained_with_no_write(host):
    bad, good = host.make_group('failing', 'LVM', 12, 24)
    door = host.door
    avoid = [door.drive(good).id]
    volume = library.place(
        door, spec.VolumeSpec('v', 'failing', 2 * MIB), avoid=avoid
    )
    write(volume.device, SECRET)
    with failing(host, bad):
        other = door.ensure(spec.VolumeSpec('other', 'failing', MIB))
    write(other.device, b'deleted')

    with untouched(host, bad):
        assert door.extend('other', 2 * MIB).disks == (good,)
        assert len(loop_devices.read(other.device)) == 2 * MIB
        door.delete('other')
        assert not holds(good, b'deleted')
        code, _, said = host.cli('group', 'drain', bad)
        assert code == 0 and 'NOT erased: v' in said, said
        assert host.cli('group', 'release', bad)[0] == 0

    assert host.states() == [('v', 'ready')]
    assert door.overview().group('failing').state == 'ok'
    assert writer.read(door.device_of('v')).startswith(SECRET)


def test_a_mirror_leaves_the_drive(host):
    bad, *_ = disks = host.make_group('fast', 'RAW', 8, 10, 12)
    door = host.door
    kept, deleted = door.create(
        [spec.VolumeSpec(name, 'fast', MIB, replicas=2) for name in 'ab']
    )
    assert bad in kept.disks and bad in deleted.disks
    write(kept.device, SECRET)

    with failing(host, bad):
        (new,) = door.create([spec.VolumeSpec('c', 'fast', MIB, replicas=2)])
        assert set(new.disks) == set(disks) - {bad}
        code, _, said = host.cli('volume', 'delete', 'b')
        assert code == 0 and 'NOT erased' in said, said
        code, _, said = host.cli('group', 'drain', bad)
        assert code == 0 and 'NOT erased' in said, said
        code, _, said = host.cli('group', 'release', bad)
        assert code == 0, said

    assert sorted(host.states()) == [('a', 'ready'), ('c', 'ready')]
    assert writer.read(door.device_of('a')).startswith(SECRET)
