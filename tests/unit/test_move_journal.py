"""The journal of moves between hosts."""

import dataclasses
import errno
import json
from unittest import mock

import pytest

from nova_serials.host import files
from nova_serials.moves.hosts import journal
from nova_serials.moves.move import Move
from nova_serials.moves.move import State
from nova_serials.servers import open_moves

ENTRY = journal.Entry(
    *('server-1', 'migration-1', journal.Kind.LIVE, journal.Role.SOURCE),
    *('host2', '192.0.2.2'),
    ran=True,
    volumes=('a', 'b'),
    data={'ports': [{'id': 1}]},
)
STORED = {
    'version': 1,
    'other_host': 'host2',
    'address': '192.0.2.2',
    'state': 'planned',
    'ran': True,
    'volumes': ['a', 'b'],
    'data': {'ports': [{'id': 1}]},
    'resting': False,
    'other_lost': False,
    'written': 1.5,
}


@pytest.fixture
def moves(tmp_path):
    moves = journal.Journal(str(tmp_path), 'host1')
    moves.open(ENTRY)
    return moves


@pytest.fixture
def path(tmp_path, moves):
    (found,) = tmp_path.glob('nova-serials/*/server-1.migration-1.live.source')
    return found


def test_the_format(moves, path):
    assert json.loads(path.read_text()) | {'written': 1.5} == STORED
    # It may hold the credentials of a Cinder volume.
    assert path.stat().st_mode & 0o777 == 0o600

    path.write_text(json.dumps(STORED))

    assert moves.entries() == [dataclasses.replace(ENTRY, written=1.5)]


def test_a_new_process_finds_each_state_of_a_move(tmp_path, moves):
    move = Move(
        'server-1', State.VERIFIED, journal=moves.states('migration-1')
    )

    with move.switch():
        moves.note('migration-1', more=1)

    entry = journal.Journal(str(tmp_path), 'host1').open(ENTRY)
    assert entry.state is State.SWITCHED
    assert entry.data == ENTRY.data | {'more': 1}


def test_an_entry_that_was_removed_stays_removed(moves):
    moves.remove('migration-1')

    assert moves.set('migration-1', state=State.COPYING) is None
    assert moves.entries() == []


def test_hosts_that_share_the_directory_keep_their_own(tmp_path, moves):
    other = journal.Journal(str(tmp_path), 'host2')
    other.open(dataclasses.replace(ENTRY, role=journal.Role.DESTINATION))

    moves.remove('migration-1')

    assert len(other.entries('server-1')) == 1
    assert journal.read(str(tmp_path), 'host1') == []
    assert journal.read(str(tmp_path), 'misnamed') == other.entries()
    assert open_moves.servers(str(tmp_path)) == {'server-1'}


@pytest.mark.parametrize(
    ('text', 'damage'),
    [
        ('', 'not complete JSON'),
        (json.dumps(STORED | {'state': 'odd'}), 'odd'),
        (json.dumps(STORED | {'version': 2}), 'a newer release'),
    ],
)
def test_an_entry_that_cannot_be_read_counts(moves, path, text, damage):
    path.write_text(text)

    moves.set('migration-1', state=State.COPYING)

    (entry,) = moves.entries('server-1')
    assert damage in entry.damage
    assert path.read_text() == text


def test_what_a_crash_left_is_removed(moves, path):
    before = sorted(path.parent.iterdir())
    path.with_name(f'{path.name}.0123abcd').touch()

    moves.prepare()

    assert sorted(path.parent.iterdir()) == before


def test_a_spare_file_that_is_half_written_does_not_count(moves, path):
    full = OSError(errno.ENOSPC, 'No space left on device')
    before = path.read_bytes()
    with mock.patch.object(files, 'replace', side_effect=full):
        moves.set('migration-1', state=State.COPYING)
    assert moves.get('migration-1').state is State.COPYING
    spare = path.with_name('spare-0')
    spare.write_bytes(spare.read_bytes().replace(b'copying', b'       '))
    assert moves.entries() == []

    path.write_bytes(before)

    assert moves.get('migration-1').state is State.PLANNED
