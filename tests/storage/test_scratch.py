"""The floor under the free space holds for any writer, however fast."""

import shutil

import pytest

from nova_serials.host import process
from nova_serials.host.qemu import scratch
from tests.rigs.drives import small_disk
from tests.rigs.drives.small_disk import MIB

FLOOR = 100 * MIB


@pytest.fixture
def directory(tmp_path):
    with small_disk.mounted(tmp_path / 'small', 400) as directory:
        yield directory


def fill(path, mib=1000):
    return ['dd', 'if=/dev/zero', f'of={path}', 'bs=1M', f'count={mib}']


def test_a_file_that_fits_is_written(directory):
    path = directory / 'one'

    scratch.Scratch(FLOOR).run(fill(path, 200), str(path))

    assert path.stat().st_size == 200 * MIB


@pytest.fixture
def slow_start(tmp_path, monkeypatch):
    """A busy host, where a tool takes a while to get its first limit."""
    slow = tmp_path / 'prlimit'
    slow.write_text(
        f'#!/bin/sh\nsleep 0.3\nexec {shutil.which("prlimit")} "$@"\n'
    )
    slow.chmod(0o755)
    monkeypatch.setenv('PATH', str(tmp_path), prepend=':')


@pytest.mark.usefixtures('slow_start')
def test_writers_that_nobody_watches_stop_at_the_floor_together(directory):
    room = scratch.Scratch(FLOOR)
    one, two, go = (directory / name for name in ('one', 'two', 'go'))
    gate = [
        'sh',
        '-c',
        f'until [ -e {go} ]; do sleep 0.1; done; exec "$@"',
        '',
    ]

    with (
        room.writing(gate + fill(one), str(one)) as first,
        room.writing(gate + fill(two), str(two)) as second,
    ):
        go.touch()
        first.child.wait()
        second.child.wait()

        assert shutil.disk_usage(directory).free == FLOOR
        for writer in (first, second):
            with pytest.raises(scratch.Full):
                room.check(writer)


def test_a_writer_stops_when_something_else_takes_the_room(directory):
    room = scratch.Scratch(FLOOR)

    with room.writing(['sleep', '600'], f'{directory}/one') as writer:
        (directory / 'other').write_bytes(bytes(280 * MIB))
        with pytest.raises(scratch.Full):
            room.wait(writer)

    assert writer.child.returncode == -9


def test_a_sparse_file_may_be_long_and_must_have_room(directory):
    room = scratch.Scratch(FLOOR)
    path = directory / 'one'
    argv = ['truncate', '--size=1T', str(path)]

    with pytest.raises(scratch.Full):
        room.run(argv, str(path), sparse_bytes=280 * MIB)
    assert not path.exists()

    room.run(argv, str(path), sparse_bytes=MIB)
    assert path.stat().st_size == 1 << 40


def test_a_failure_gives_the_tools_words(directory):
    argv = ['dd', f'if={directory}/absent']

    with pytest.raises(process.HostError, match='No such file'):
        scratch.Scratch(FLOOR).run(argv, f'{directory}/one')
