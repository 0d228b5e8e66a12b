"""Encrypted volumes, as their guest and as a thief of the drive see them."""

import os
import uuid

from nova_serials.groups import naming
from nova_serials.groups import spec
from nova_serials.servers.access import contents
from tests.rigs.drives import loop_devices

#: How the header begins in which a volume's key lies.
HEADER = b'LUKS\xba\xbe'
# The most that qemu-nbd takes in one request.
_PIECE = 32 << 20


def new_spec(mib, group='fast', disk='disk.eph0', **more):
    generation = naming.new_generation(encrypted=True)
    owner = naming.Owner(str(uuid.uuid4()), generation, disk)
    name = owner.volume
    return spec.VolumeSpec(name, group, mib * loop_devices.MIB, **more)


def write(door, disk, data, offset=0):
    with contents.opened(door, disk.name, disk.size, os.O_RDWR) as opened:
        opened.write(memoryview(data), offset)


def read(door, disk, offset=0, size=None):
    buffer = bytearray(disk.size if size is None else size)
    with (
        contents.opened(door, disk.name, disk.size, os.O_RDONLY) as opened,
        opened.opened() as fill,
    ):
        for start in range(0, len(buffer), _PIECE):
            fill(memoryview(buffer)[start : start + _PIECE], offset + start)
    return bytes(buffer)


def give_group_secret(host, group='ceph', digit='7'):
    """Put a shared group's secret on a host, and return its path."""
    path = host.directory / 'state' / f'secret-{group}'
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'nova-serials-secret-1:{digit * 64}\n')
    path.chmod(0o400)
    return path
