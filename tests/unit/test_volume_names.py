"""A volume's name gives back what it was made of, whoever has made it."""

import json
import pathlib
import re

import hypothesis
from hypothesis import strategies as st
import pytest

from nova_serials.groups import errors
from nova_serials.groups import naming
from nova_serials.groups.naming import Role

RELEASES = pathlib.Path(__file__).parents[1] / 'upgrade' / 'releases'
SERVER = 'nova-01234567-89ab-cdef-0123-456789abcdef'

quick = hypothesis.settings(derandomize=True, database=None, deadline=None)
disks = st.sampled_from(['disk', 'disk.swap', 'disk.local']) | st.builds(
    'disk.eph{}'.format, st.integers(0, 999)
)
tokens = st.text('0123456789abcdef', min_size=8, max_size=8)
replica_ids = st.uuids().map(lambda each: each.hex.upper())
by_hand = st.from_regex(r'[A-Za-z0-9][-A-Za-z0-9_.]{0,30}', fullmatch=True)


@quick
@hypothesis.given(st.uuids(), tokens, st.booleans(), disks, replica_ids)
def test_a_servers_name_round_trips(uuid, token, encrypted, disk, replica):
    # The f-strings are the releases' own, and must not follow the source.
    generation = f'{token}-luks' if encrypted else token
    name = f'nova-{uuid}-{generation}-{disk}'
    owner = naming.Owner(str(uuid), generation, disk)
    roles = {
        name: (Role.DISK, ''),
        f'{name}.r-{replica}': (Role.REPLICA, replica),
        f'{name}.m{token}': (Role.MOVE_COPY, token),
    }
    for text, (role, id_) in roles.items():
        naming.check(text)
        expected = naming.Name(role, name, id_, owner, encrypted)
        assert naming.parse(text) == expected
        assert naming.owner_of(text) == (owner if text == name else None)
        assert naming.is_encrypted(text) == (encrypted and text == name)
    assert owner.volume == name
    assert naming.replica(name, replica) == f'{name}.r-{replica}'
    assert naming.original_of(naming.new_move_copy(name)) == name
    renewed = owner._replace(generation=naming.new_generation(encrypted))
    assert naming.owner_of(renewed.volume) == renewed
    assert naming.is_encrypted(renewed.volume) == encrypted


@quick
@hypothesis.given(by_hand, replica_ids)
def test_an_operators_name_round_trips(name, replica):
    assert naming.parse(name) == naming.Name(Role.DISK, name, '')
    assert naming.parse(f'{name}.r-{replica}') == (
        naming.Name(Role.REPLICA, name, replica)
    )
    assert naming.parse(naming.new_move_copy(name)).role is Role.DISK


@quick
@hypothesis.given(st.text())
def test_any_label_parses(text):
    assert text.startswith(naming.parse(text).base)


@pytest.mark.parametrize('kind', ['+free-space', '+deleted'])
def test_a_placeholder_has_a_name_that_no_volume_can_have(kind):
    name = naming.placeholder(kind, 'abc')
    assert name == f'{kind}.ba7816bf8f01cf'
    assert naming.parse(name) == (
        naming.Name(Role.PLACEHOLDER, kind, 'ba7816bf8f01cf')
    )
    with pytest.raises(errors.InvalidRequest):
        naming.check(name)


@pytest.mark.parametrize(
    'ending', ['.backup', '.config', '.r-ABC', '.m123', '\n', '.eph']
)
def test_a_name_that_only_begins_like_a_disks_is_plain(ending):
    name = f'{SERVER}-0123abcd-luks-disk{ending}'
    assert naming.parse(name) == naming.Name(Role.DISK, name, '')


@pytest.mark.parametrize('release', ['f1df38e', 'a6e29ae'])
def test_the_names_that_a_release_has_stored_parse(release):
    samples = (RELEASES / release).glob('*/sample.json')
    text = json.dumps([json.loads(path.read_text()) for path in samples])
    stored = set(re.findall(r'nova-[-0-9a-f]{36}-[-\w.]+', text))
    assert stored
    for name in stored:
        parsed = naming.parse(name)
        assert parsed.owner.volume == parsed.base
        assert parsed.encrypted == ('-luks-' in name)
