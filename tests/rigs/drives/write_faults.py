"""A drive that can be read, and fails every write."""

import contextlib
import hashlib
import os

import pytest

from nova_serials.host.devices import blockio
from tests.rigs.drives.loop_devices import run


@contextlib.contextmanager
def failing(host, disk):
    """ext4 refuses writes to an immutable file, even to one that is open."""
    image = host.images[disk]
    run('blockdev', '--flushbufs', disk)
    run('chattr', '+i', image)
    try:
        yield
    finally:
        run('chattr', '-i', image)


def fail_a_write(device):
    """Write as a guest would, to a volume on a failing drive."""
    with (
        blockio.opened(device, os.O_RDWR) as descriptor,
        pytest.raises(OSError, match='Input/output'),
    ):
        blockio.write(descriptor, 0, bytes(4096))


@contextlib.contextmanager
def untouched(host, disk):
    """Check that nothing is written to a drive which would take it."""

    def state():
        with open(f'/sys/class/block/{disk.rpartition("/")[2]}/stat') as file:
            sectors = file.read().split()[6]
        data = host.images[disk].read_bytes()
        return sectors, hashlib.sha256(data).hexdigest()

    before = state()
    yield
    assert state() == before
