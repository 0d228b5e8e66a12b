"""Comparing replicas, which here are files."""

import errno

import pytest

from nova_serials.host.devices import blockio
from nova_serials.replicas.operations import comparing
from nova_serials.replicas.record import checks
from nova_serials.replicas.rules import model

SIZE = comparing.CHUNK + (1 << 20)


@pytest.fixture
def replicas(tmp_path, monkeypatch):
    monkeypatch.setattr(comparing, '_GLANCE_SECONDS', 0)
    # Not every file system has direct I/O.
    monkeypatch.setattr(blockio.os, 'O_DIRECT', 0)

    def make(ids):
        for replica_id in ids:
            # Each has a header of its own.
            header = replica_id.encode() * model.HEADER_SIZE
            (tmp_path / replica_id).write_bytes(header + b'd' * SIZE)
        return {i: str(tmp_path / i) for i in ids}

    return make


def write(path, offset, data):
    with open(path, 'r+b') as file:
        file.seek(model.HEADER_SIZE + offset)
        file.write(data)


def compare(devices, swap=False, is_writing=bool):
    comparison = comparing.Comparison(devices, SIZE, is_writing)
    suspects = comparison.suspects(0) | comparison.suspects(comparing.CHUNK)
    start = model.Check(1, (tuple(devices),), swap, finished=2)
    return comparing.counted(start, comparison.confirmed(suspects))


def test_equal_replicas(replicas):
    assert compare(replicas('AB')).result == 'Equal'


@pytest.mark.parametrize(
    ('ids', 'wrong', 'suspects'),
    [
        ('AB', 'B', ''),
        ('ABC', 'A', 'A'),
        # Each is right where the other is wrong, so dropping one is no cure.
        ('ABC', 'AB', ''),
        ('ABCDE', 'BD', 'BD'),
    ],
)
def test_only_a_majority_names_a_suspect(replicas, ids, wrong, suspects):
    devices = replicas(ids)
    for number, replica_id in enumerate(wrong):
        write(devices[replica_id], SIZE - 1 - 4096 * number, b'x')
    check = compare(devices)
    assert (check.result, check.suspects) == ('Different', tuple(suspects))
    assert (check.differing, check.first) == (
        4096 * len(wrong),
        SIZE - 4096 * len(wrong),
    )


def test_a_write_under_way_is_no_difference(replicas):
    devices = replicas('AB')
    write(devices['A'], 0, b'new')
    glances = iter(range(3))

    def is_writing():
        if next(glances) < 2:
            return True
        write(devices['B'], 0, b'new')
        return False

    assert compare(devices, is_writing=is_writing).result == 'Equal'


def test_swap_may_differ_but_must_be_readable(replicas, monkeypatch):
    devices = replicas('AB')
    write(devices['A'], 0, b'x')
    check = compare(devices, swap=True)
    assert check.result == 'Harmless' and 'harmless' in checks.told(check)

    def read(descriptor, offset, size, real=blockio.read):
        bad = offset <= model.HEADER_SIZE + 8192 < offset + size
        if bad and real(descriptor, 0, 1) == b'B':
            raise OSError(errno.EIO, 'A bad sector')
        return real(descriptor, offset, size)

    monkeypatch.setattr(blockio, 'read', read)
    check = compare(devices, swap=True)
    assert (check.result, check.suspects) == ('Different', ('B',))
    assert check.differing == 2 * 4096

    # That alone is no reason to refuse a new replica.
    write(devices['A'], 0, b'd')
    check = compare(devices)
    assert (check.camps, check.suspects) == ((('A', 'B'),), ('B',))
