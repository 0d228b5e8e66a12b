"""The format of the host's record of its drives."""

import json

import pytest

from nova_serials.groups import errors
from nova_serials.groups import extents
from nova_serials.groups import spec
from nova_serials.groups.ownership import drive_record
from nova_serials.host import hardware

LABEL = hardware.Hardware('/dev/sdb', serial='S1')
ORDINARY = drive_record.Record(
    (drive_record.Drive('d', 'fast', 'RAW', 1 << 30, LABEL),),
    (
        drive_record.RecordedVolume(
            'v', 'a', 'fast', 'RAW', (extents.Extent('d', 0, 1),), False
        ),
    ),
    (drive_record.Discarded('w', 'b', ('d',), True),),
    (spec.VolumeSpec('b', 'fast', 1 << 20),),
)


def stored(directory, record):
    drive_record.save(str(directory), record)
    assert drive_record.load(str(directory)) == record
    return json.loads((directory / 'drives.json').read_text())


def test_a_new_version_is_written_only_while_it_is_needed(tmp_path):
    plain = stored(tmp_path, ORDINARY)
    assert plain['version'] == 1
    assert ' '.join(plain) == (
        'version drives volumes given_up recreated awaited'
    )
    moving = ORDINARY.moving(drive_record.Move('a', 'v', 'a.m0'))
    assert stored(tmp_path, moving)['version'] == 2
    for record in (
        moving.with_failing('d'),
        ORDINARY.with_cordon('d'),
        ORDINARY.keeping_out(drive_record.KeptOut('e', LABEL)),
    ):
        assert stored(tmp_path, record)['version'] == 3
        undone = record.with_failing('d', False).with_cordon('d', False)
        assert stored(tmp_path, undone.letting_in(['e']).moved('a')) == plain


def test_a_drives_marks_leave_with_it():
    marked = ORDINARY.with_failing('d').with_cordon('d')
    assert drive_record.updated(marked, [], []) == marked
    left = drive_record.updated(marked.leaving('d'), [], [])
    assert left.failing == left.cordoned == ()


@pytest.mark.parametrize(
    'damage',
    [
        lambda text: text[:40],
        lambda text: '\xff\0',
        lambda text: '[' * 100_000,
        lambda text: '[]',
        lambda text: '{"version": 1}',
        lambda text: text.replace('"version": 1', '"version": "one"'),
        lambda text: text.replace('"size": 1073741824', '"size": "big"'),
        lambda text: text.replace('"awaited": []', '"awaited": "fast"'),
        lambda text: text.replace('"serial"', '"cereal"'),
        lambda text: text.replace('1048576', '7'),
    ],
)
def test_damage_is_one_plain_line(tmp_path, damage):
    text = json.dumps(stored(tmp_path, ORDINARY))
    (tmp_path / 'drives.json').write_text(damage(text), 'latin-1')
    with pytest.raises(errors.Unavailable) as raised:
        drive_record.load(str(tmp_path))
    said = str(raised.value)
    assert 'drives.json is damaged: ' in said and 'group apply' in said
    assert 'Error' not in said and '\n' not in said
