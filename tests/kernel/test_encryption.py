"""An encrypted volume on a mirror, in an LVM group."""

import pytest

from nova_serials.groups import naming
from nova_serials.servers import disk_lists
from nova_serials.volumes import keys
from tests.rigs.drives import encrypted
from tests.rigs.drives.encrypted import HEADER
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.drives.loop_devices import holds
from tests.rigs.guests import bare_guest
from tests.rigs.kernel import mirrors

MARKER = b'the data of a tenant'.ljust(512)
STOPPED = """<domain type='qemu'><name>{0}</name><uuid>{0}</uuid>
<memory unit='MiB'>32</memory><os><type>hvm</type></os></domain>"""


def test_each_replica_loses_its_key_as_it_leaves(
    scratch_disks, tmp_path_factory
):
    drives = list(map(str, scratch_disks(*[28 * MIB] * 3)))
    host = mirrors.Host(tmp_path_factory.mktemp('h'), 'LVM')
    host.groups.apply()
    door = host.door
    disk = encrypted.new_spec(1, mirrors.GROUP, replicas=2)

    def holding(text):
        return sorted(drive for drive in drives if holds(drive, text))

    (volume,) = door.create([disk])
    encrypted.write(door, disk, MARKER)
    assert volume.size == MIB and holding(HEADER) == sorted(volume.disks)

    server = naming.owner_of(disk.name).instance
    home = host.directory / 'instances' / server
    disk_lists.save(str(home), {'disk.eph0': disk})
    (home / 'domain.xml').write_text(STOPPED.format(server))
    with bare_guest.daemon_for(host) as daemon:
        daemon.virsh('define', home / 'domain.xml')
        code, _, said = host.cli('group', 'drain', volume.disks[0])
    assert code == 0, said
    host.reboot()
    assert encrypted.read(door, disk) == MARKER.ljust(MIB, b'\0')
    assert holding(HEADER) == sorted(set(drives) - {volume.disks[0]})
    assert holding(MARKER) == []

    door.retire([disk.name])
    assert holding(HEADER) == [] and host.states() == []


@pytest.mark.periodic
def test_a_rotation_reaches_each_replica(scratch_disks, tmp_path_factory):
    drives = list(map(str, scratch_disks(*[28 * MIB] * 2)))
    host = mirrors.Host(tmp_path_factory.mktemp('h'), 'LVM')
    host.groups.apply()
    disk = encrypted.new_spec(1, mirrors.GROUP, replicas=2)
    host.door.create([disk])
    encrypted.write(host.door, disk, MARKER)
    old = keys.load(host.groups.state_path)
    assert encrypted.opened_by(old, disk.name, drives) == 2
    host.reboot()

    with bare_guest.daemon_for(host):
        code, out, said = host.cli('secret', 'rotate')

    assert code == 0, out + said
    new = keys.load(host.groups.state_path)
    assert encrypted.opened_by(old, disk.name, drives) == 0
    assert encrypted.opened_by(new, disk.name, drives) == 2
    assert encrypted.read(host.door, disk, 0, 512) == MARKER
    assert sorted(encrypted.audit_log(host, 'role disks')) == [
        ('replica', [drive]) for drive in sorted(drives)
    ]
