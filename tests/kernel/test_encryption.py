"""An encrypted volume on a mirror, in an LVM group."""

from tests.rigs import encrypted
from tests.rigs import mirrors
from tests.rigs.encrypted import HEADER
from tests.rigs.loop_devices import MIB
from tests.rigs.loop_devices import holds

MARKER = b'the data of a tenant'.ljust(512)


def test_each_replica_loses_its_key_as_it_leaves(scratch_disks, tmp_path):
    drives = list(map(str, scratch_disks(*[28 * MIB] * 3)))
    host = mirrors.Host(tmp_path, 'LVM')
    host.groups.apply()
    door = host.sets.door
    disk = encrypted.new_spec(1, mirrors.GROUP, replicas=2)

    def holding(text):
        return sorted(drive for drive in drives if holds(drive, text))

    (volume,) = door.create([disk])
    encrypted.write(door, disk, MARKER)
    assert volume.size == MIB and holding(HEADER) == sorted(volume.disks)

    code, _, said = host.cli('group', 'drain', volume.disks[0])
    assert code == 0, said
    host.reboot()
    assert encrypted.read(door, disk) == MARKER.ljust(MIB, b'\0')
    assert holding(HEADER) == sorted(set(drives) - {volume.disks[0]})
    assert holding(MARKER) == []

    door.retire([disk.name])
    assert holding(HEADER) == [] and host.states() == []
