"""An encrypted disk in which a guest has freed clusters still fits."""

import os

import pytest

from nova_serials.host import process
from nova_serials.servers.access import contents
from nova_serials.servers.access import gaps
from tests.rigs.drives import encrypted
from tests.rigs.drives.loop_devices import MIB

CLUSTER = 64 << 10
HALF = 32 * MIB


def qemu_io(door, disk, commands):
    def run(image):
        argv = ['qemu-io', *image.arguments, '--discard=unmap', image.name]
        said = process.run(argv, '\n'.join(commands), image.descriptors)
        assert 'failed' not in said

    contents.with_qemu(door, disk.name, run)


def read(door, disk):
    return [encrypted.read(door, disk, half, HALF) for half in (0, HALF)]


def test_its_gaps_are_filled_and_its_data_stays(host, raw):
    raw(64 + 17 + 2)
    door, disk = host.door, encrypted.new_spec(64)
    door.create([disk])
    side_by_side = [
        f'write -q -P 7 {half + offset} {CLUSTER}'
        for offset in range(0, HALF, CLUSTER)
        for half in (0, HALF)
    ]
    # The first zeros keep their clusters, and the others free theirs.
    zeros = ['write -q -z 0 4M', f'write -q -z -u {HALF} {HALF}']
    qemu_io(door, disk, side_by_side + zeros)
    data = read(door, disk)

    gaps.close(door, disk.name)

    assert read(door, disk) == data
    data = os.urandom(MIB)
    for offset in range(0, disk.size, 16 * MIB):
        encrypted.write(door, disk, data * 16, offset)
    assert read(door, disk) == [data * 32] * 2


@pytest.mark.parametrize(
    'mib', [8, pytest.param(4 << 20, marks=pytest.mark.periodic)]
)
def test_a_disk_without_gaps_gets_no_write(host, raw, monkeypatch, mib):
    raw(mib + mib // 1024 + 32)
    door, disk = host.door, encrypted.new_spec(mib)
    door.create([disk])
    encrypted.write(door, disk, bytes(MIB), disk.size - MIB)
    monkeypatch.delattr(contents, 'opened')

    gaps.close(door, disk.name)
