"""An encrypted disk grows on LVM, and on a mirror, while it is open."""

import dataclasses
import os

import pytest

from nova_serials.flavors import encryption
from nova_serials.servers.access import gaps
from tests.rigs.drives import encrypted
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.kernel import mirrors

MARKER = b'the data of a tenant'.ljust(512)


@pytest.mark.periodic
@pytest.mark.parametrize('replicas', [None, 2])
def test_an_encrypted_disk_grows(scratch_disks, tmp_path, replicas):
    scratch_disks(32 * MIB, 32 * MIB)
    host = mirrors.Host(tmp_path, 'LVM')
    host.groups.apply()
    disk = encrypted.new_spec(1, mirrors.GROUP, replicas=replicas)
    grown = dataclasses.replace(disk, size=3 * MIB)
    (volume,) = host.door.create([disk])
    encrypted.write(host.door, disk, MARKER)

    with open(volume.device, 'rb') as opened:
        assert host.door.extend(disk.name, grown.size).size == grown.size
        stored = opened.seek(0, os.SEEK_END)
    assert stored == encryption.stored_size(grown.size)

    host.reboot()
    gaps.close(host.door, disk.name)
    encrypted.write(host.door, grown, MARKER, grown.size - len(MARKER))
    expected = MARKER.ljust(grown.size - len(MARKER), b'\0') + MARKER
    assert encrypted.read(host.door, grown) == expected
    host.door.retire([disk.name])
