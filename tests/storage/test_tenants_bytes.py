"""What a guest writes in its volume says nothing about the drive."""

import struct

import pytest

from nova_serials.groups import spec
from tests.rigs.drives import library
from tests.rigs.drives import loop_devices
from tests.rigs.drives.loop_devices import MIB


def second_luks_header(offset):
    """libblkid looks for one as far as 4 MiB into a drive."""
    header = struct.pack('>6sHQ', b'SKUL\xba\xbe', 2, offset)
    return header.ljust(256, b'\0') + struct.pack('>Q', offset)


@pytest.mark.parametrize('offset', [MIB, 4 * MIB])
def test_a_guests_signature_does_not_cost_a_torn_table_its_drive(
    host, raw, offset
):
    (disk,) = raw(64)
    volume = host.door.ensure(spec.VolumeSpec('data', 'fast', 8 * MIB))
    loop_devices.write(volume.device, second_luks_header(offset), offset - MIB)
    # A power cut has torn the table's second copy.
    loop_devices.write(disk, bytes(512), 64 * MIB - 512)
    assert 'crypto_LUKS' in loop_devices.run('wipefs', '--no-act', disk)

    assert host.cli('group', 'apply')[0] == 0

    assert [each.name for each in library.volumes(host.door)] == ['data']
    assert loop_devices.read(disk, 64 * MIB - 512, 8) == b'EFI PART'
