"""The parts of a copy under a running guest that need no guest."""

import contextlib
import math
import os
import random
import socket
import subprocess
from unittest import mock
import uuid

import pytest

from nova_serials.host.qemu import nbd
from nova_serials.host.qemu import nbd_sink
from nova_serials.host.qemu import shutdown
from nova_serials.moves import transfer
from nova_serials.moves.hosts import feed as feeds
from nova_serials.servers.access import disk_files

MIB = 1 << 20


class Memory:
    """A destination of one blank disk."""

    def __init__(self, size):
        self.data = bytearray(size)
        self.sent = self.zeroed = 0

    def write(self, disk, offset, data):
        self.sent += len(data)
        self.data[offset : offset + len(data)] = data

    def zero(self, disk, offset, size):
        assert 0 < size <= transfer.CHUNK
        self.zeroed += size
        self.data[offset : offset + size] = bytes(size)


@contextlib.contextmanager
def disk_of(size, held=None):
    destination = Memory(held or size)
    with feeds.Feed(destination, lambda: None) as feed:
        yield feeds.Disk(feed, 'disk', size), destination


@pytest.mark.parametrize('size', [8 * MIB, 1 << 41])
def test_the_destination_ends_up_with_the_last_write_of_each_byte(size):
    chance, expected = random.Random(1), bytearray(8 * MIB)
    with disk_of(size, 8 * MIB) as (disk, destination):
        for _ in range(200):
            offset = chance.randrange(0, 7 * MIB, 512)
            pieces = [chance.choice(b'\0\0x') for _ in range(4)]
            length = chance.randrange(512, MIB // 4, 512)
            data = b''.join(bytes([byte]) * length for byte in pieces)
            if chance.random() < 0.3:
                data = bytes(len(data))
                disk.zero(offset, len(data))
            else:
                disk.write(offset, memoryview(data))
            expected[offset : offset + len(data)] = data
            assert destination.data == expected


def test_zeros_go_only_where_data_has_been():
    size = 1 << 41
    with disk_of(size, 64 * MIB) as (disk, destination):
        disk.zero(0, size)
        assert disk.is_blank
        disk.write(32 * MIB, memoryview(b'x'.ljust(MIB, b'\0')))
        assert (destination.sent, destination.zeroed) == (64 << 10, 0)
        disk.zero(0, size)

    assert not any(destination.data[32 * MIB : 33 * MIB])
    assert destination.zeroed < 16 * MIB


@pytest.mark.parametrize(
    ('waited', 'unpolled', 'stopped', 'gives_up'),
    [
        (60, 0, False, False),
        (121, 0, False, True),
        (1, 5, False, True),
        (9, 9, True, False),
        (11, 0, True, True),
    ],
)
def test_patience_ends_early_for_a_guest_that_waits(
    waited, unpolled, stopped, gives_up
):
    assert feeds.gives_up(waited, unpolled, stopped) is gives_up


@pytest.mark.parametrize(
    ('names', 'seconds'),
    [
        ('STOP', 0),
        ('RESET STOP', 0),
        ('SHUTDOWN STOP RESET RESUME STOP', 1),
        ('SHUTDOWN RESET RESUME RESET POWERDOWN STOP', 3),
        ('SHUTDOWN RESET RESUME RESET SHUTDOWN STOP RESET RESUME STOP', 1),
        ('SHUTDOWN STOP RESET RESUME', math.inf),
    ],
)
def test_how_long_a_second_boot_has_run(names, seconds):
    events = [shutdown.Event(n, at) for at, n in enumerate(names.split())]

    assert shutdown.second_boot(events) == seconds


def test_a_sink_takes_qemus_writes_and_admits_nobody_else(tmp_path):
    path, failures = str(tmp_path / 'sink'), []
    commands = ('write -P 7 0 3M', 'write -z 1M 1M', 'read 0 512')
    argv = [
        *('qemu-io', '-f', 'raw', f'nbd+unix:///name?socket={path}'),
        *(f'--cmd={command}' for command in commands),
    ]
    with disk_of(4 * MIB) as (disk, destination):
        sink = nbd_sink.Sink(disk, failures.append)
        with sink.listening(path, lambda: None):
            assert os.stat(path).st_mode & 0o777 == 0o600
            said = subprocess.run(argv, capture_output=True, text=True).stdout
        with socket.socket(socket.AF_UNIX) as late:
            assert late.connect_ex(path)

    assert destination.data == (b'\7' * MIB + bytes(MIB)) * 2
    assert 'read failed' in said and not failures


@pytest.mark.parametrize(('size', 'writes'), [(4 * MIB, 16), (4096, 256)])
def test_a_file_is_flushed_while_it_is_filled(tmp_path, size, writes):
    disks = {'disk': 64 * MIB}
    incoming = disk_files.Incoming(str(uuid.uuid4()), '0' * 8, disks)
    flushing = mock.patch.object(
        nbd.Client, 'flush', autospec=True, side_effect=nbd.Client.flush
    )

    storage = disk_files.Files(str(tmp_path), 'raw')
    with storage.made(incoming) as made, flushing as flush:
        for number in range(writes):
            made['disk'].write(memoryview(b'x' * size), number * size)

    assert flush.call_count == 1
