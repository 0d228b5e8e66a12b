"""A small state file that is damaged counts as absent, or gets plain words."""

import json
import pathlib
import types

import pytest

from nova_serials.groups.reading import progress
from nova_serials.health import exporter
from nova_serials.health import readings
from nova_serials.replicas.record import checks
from nova_serials.replicas.record import stops
from nova_serials.replicas.rules import model
from nova_serials.servers import disk_lists
from tests.rigs.drives import encrypted
from tests.rigs.drives import library

MIRROR = types.SimpleNamespace(name='db', uid='a' * 32, epoch=1)
JUNK = (b'{', b'\xff\0', b'[]', b'null', b'7', b'"a"', b'[' * 5000)


def variants(value):
    """Yield a document with each of its parts of a wrong type in turn."""
    yield from ([[None]], 7 if isinstance(value, str) else 'text')
    if isinstance(value, dict):
        for key, part in value.items():
            yield from (value | {key: each} for each in variants(part))
    elif isinstance(value, list):
        for n, part in enumerate(value):
            for each in variants(part):
                yield [*value[:n], each, *value[n + 1 :]]


def damaging(directory, pattern):
    """Damage the one file of a kind in another way at each turn."""
    (path,) = pathlib.Path(directory).rglob(pattern)
    wrong = variants(json.loads(path.read_bytes()))
    for data in (*JUNK, *(json.dumps(each).encode() for each in wrong)):
        path.write_bytes(data)
        yield data


def test_the_last_reading(tmp_path, monkeypatch):
    volumes = library.open_volumes(lock_path=str(tmp_path))
    reader = readings.Reader(volumes, str(tmp_path))
    sound = readings.Reading(1.0, (('volumes', {'group': 'a'}, 2),))
    reader._keep(sound)

    def late(seconds):
        raise readings.Late('late')

    monkeypatch.setattr(reader, 'read', late)
    for data in damaging(tmp_path, 'metrics-*'):
        assert b'volumes' not in exporter.Collector(reader, 1).text(), data

        reader._keep(sound)
        assert b'{group="a"} 2' in exporter.Collector(reader, 1).text()


def test_the_progress_of_an_erase(tmp_path):
    progress.publish(str(tmp_path), 'drive', progress.Progress(1, 2))
    assert progress.read(str(tmp_path), 'drive', 900) == progress.Progress(
        1, 2
    )

    for data in damaging(tmp_path, 'erasing-*'):
        assert progress.read(str(tmp_path), 'drive', 900) is None, data


def test_a_clean_stop_is_not_trusted(tmp_path):
    stops.note(str(tmp_path), MIRROR, {'A': types.SimpleNamespace(events=5)})
    assert stops.events(str(tmp_path), MIRROR) == {'A': 5}

    for data in damaging(tmp_path, '*.stopped'):
        assert stops.events(str(tmp_path), MIRROR) == {}, data


def test_the_last_check_is_asked_for_again(tmp_path, caplog):
    sound = model.Check(1.0, (('A',), ('B',)), False, 8, 4, 0, ('B',), 2.0)
    checks.save(str(tmp_path), MIRROR, sound)

    for data in damaging(tmp_path, '*.check'):
        caplog.clear()
        assert checks.load(str(tmp_path), MIRROR) is None, data
        (message,) = caplog.messages
        assert 'is damaged' in message and 'replica check db' in message

        checks.save(str(tmp_path), MIRROR, sound)
        assert checks.load(str(tmp_path), MIRROR) == sound


def test_a_newer_check_is_not_called_damaged(tmp_path):
    (tmp_path / 'replicas').mkdir()
    (tmp_path / 'replicas/db.check').write_text('{"version": 2}')

    with pytest.raises(checks.errors.Unavailable, match='upgrade'):
        checks.load(str(tmp_path), MIRROR)


def test_a_disk_list_is_named_with_its_fix(tmp_path):
    disk_lists.save(str(tmp_path), {'disk.eph0': encrypted.new_spec(1)})

    for data in damaging(tmp_path, disk_lists.FILE_NAME):
        with pytest.raises(disk_lists.InvalidDiskList) as caught:
            disk_lists.load(str(tmp_path))
        assert str(caught.value) == (
            f'{tmp_path}/disk.groups is damaged; move it away, and hard '
            'reboot the server'
        ), data


def test_a_key_beside_the_version_is_no_damage():
    """The first line of a cold move's stream has one."""
    disk = encrypted.new_spec(1)
    document = disk_lists.to_document([disk]) | {'ceph': False}

    assert disk_lists.from_document(document) == {'disk.eph0': disk}
