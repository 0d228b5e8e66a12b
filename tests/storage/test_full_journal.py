"""The journal of moves, on a file system that has no block left."""

import errno
import os

import pytest

from nova_serials.moves.hosts import journal
from nova_serials.moves.move import State
from tests.rigs.drives import small_disk


def fill(path):
    """As a guest's sparse disk would, take whatever becomes free."""
    with open(path, 'ab', buffering=0) as file:
        for size in (1 << 20, 512):
            with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
                while True:
                    file.write(bytes(size))
            os.fsync(file.fileno())


@pytest.mark.parametrize(
    ('kind', 'mib'),
    [('ext4', 16), pytest.param('xfs', 320, marks=pytest.mark.periodic)],
)
def test_one_server_after_another_can_leave(host, kind, mib):
    disk, directory = host.add_disk(mib), host.directory / 'instances'
    with small_disk.on_a_loop_device(directory, disk, kind):
        moves = journal.Journal(str(directory), 'host1')
        moves.prepare()

        for name in map(str, range(12)):
            fill(directory / 'guest')
            part = journal.Kind.LIVE, journal.Role.SOURCE
            moves.open(journal.Entry(name, name, *part, 'host2', 'host2'))
            for state in State:
                fill(directory / 'guest')
                moves.set(name, state=state, data={'ports': 'x' * 20000})
                assert moves.get(name).state is state
            moves.remove(name)

        assert moves.entries() == []
