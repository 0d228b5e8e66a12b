"""Encrypted volumes, as their guest and as a thief of the drive see them."""

import errno
import json
import os
import re
import subprocess
import tempfile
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


def opened_by(secret, name, paths):
    """Count the headers on these drives that a secret opens, as a thief would.

    This knows nothing of volumes, and so finds every copy.
    """
    count = 0
    for path in paths:
        with open(path, 'rb', buffering=0) as drive:
            os.posix_fadvise(drive.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            for start in _headers(drive.fileno()):
                header = os.pread(drive.fileno(), 2 * loop_devices.MIB, start)
                count += _opens(header, secret.passphrase(name))
    return count


def _headers(descriptor):
    at = 0
    while True:
        try:
            at = os.lseek(descriptor, at, os.SEEK_DATA)
        except OSError as error:
            # A device has no holes.
            if error.errno != errno.EINVAL:
                return
        if not (data := os.pread(descriptor, 4 * loop_devices.MIB, at)):
            return
        yield from (at + found.start() for found in re.finditer(HEADER, data))
        at += len(data)


def _opens(header, passphrase):
    with tempfile.NamedTemporaryFile() as file:
        file.write(header)
        file.flush()
        argv = ['cryptsetup', 'open', '--test-passphrase', '-d-', file.name]
        status = subprocess.run(
            argv, input=passphrase.encode(), capture_output=True
        ).returncode
    assert status in (0, 2)
    return status == 0


def audit_log(host, columns):
    """Return some fields of each line. ``disks`` are those of its drives."""
    path = host.directory / 'state' / 'audit.log'
    lines = path.read_text().splitlines() if path.exists() else ()
    entries = [json.loads(line) for line in lines]
    for entry in entries:
        entry['disks'] = [drive['disk'] for drive in entry['drives']]
    return [tuple(map(entry.get, columns.split())) for entry in entries]


def give_group_secret(host, group='ceph', digit='7'):
    """Put a shared group's secret on a host, and return its path."""
    path = host.directory / 'state' / f'secret-{group}'
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'nova-serials-secret-1:{digit * 64}\n')
    path.chmod(0o400)
    return path
