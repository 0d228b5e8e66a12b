"""Patterns keep Python's meaning, and cannot take for ever."""

import json
import re
import subprocess
import sys

import pytest

from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups.config import groupsfile
from nova_serials.groups.ownership import patterns
from nova_serials.groups.ownership import planner
from nova_serials.host import sysfs

NAME = 'nvme-Example_Drive_3.84TB_S64HNE0R512345_1'
ENDLESS = '.*' * 20 + '!'
GREEN = f"""
import eventlet
eventlet.monkey_patch()
from nova_serials.groups import errors
from nova_serials.groups.ownership import patterns

patterns.MAX_SECONDS = 0.5
slow = eventlet.spawn(patterns.matches, [{ENDLESS!r}], [{NAME!r}])
eventlet.sleep(0)
print(slow.dead, patterns.matches(['sd*'], ['sda']))
try:
    slow.wait()
except errors.SlowPattern:
    print('slow')
"""


@pytest.fixture
def short_limit(monkeypatch):
    monkeypatch.setattr(patterns, 'MAX_SECONDS', 0.3)


@pytest.mark.parametrize(
    'pattern',
    [
        r'sd(\w)\1',
        r'sd(?!a$)\w{1,2}',
        r'.*(?<=d)b',
        r'(?i)SD[A-B]',
        r'(v)?(?(1)da|sdb)',
        r'(?x) s d a',
        r'(sda|sdb)+',
        r'sd([a-z]+)*',
        r'sd{d}',
        r'sd[a[:space:]]',
        r'sda|x{999999999}',
    ],
)
def test_a_pattern_means_what_it_means_in_python(pattern):
    names = ('sda', 'sdb', 'sdaa', 'sdab', 'vda', 's', 'sd{d}', 'sda]')
    expected = [name for name in names if re.fullmatch(pattern, name)]
    assert expected
    with patterns.budget():
        assert patterns.fault(pattern) is None
        assert [n for n in names if patterns.matches([pattern], [n])] == (
            expected
        )


@pytest.mark.parametrize(
    'slow', [ENDLESS, '(.*)*!', '.?' * 40 + '.' * 40 + '!', '(){999999999}!']
)
def test_a_slow_pattern_is_named_and_leaves_no_plan(short_limit, slow):
    disk = sysfs.Disk('sda', 1 << 30, links=(f'/dev/disk/by-id/{NAME}',))
    specs = [
        model.GroupSpec('other', 'RAW', ('sda',)),
        model.GroupSpec('slow', 'RAW', ('sdb', slow)),
    ]
    with pytest.raises(errors.SlowPattern, match=re.escape(f'"{slow}"')):
        planner.plan(specs, [disk], [], {disk.path: None}, {})
    assert planner.plan(specs[:1], [disk], [], {disk.path: None}, {}).steps


def test_the_limit_is_for_all_patterns_and_disks_together(short_limit):
    costly = '.*' * 4 + '!'
    with patterns.budget():
        with pytest.raises(errors.SlowPattern, match=re.escape(costly)):
            for number in range(10000):
                patterns.matches(['sd.', costly, 'vd.'], [f'{NAME}{number}'])
        assert number > 0
        with pytest.raises(errors.SlowPattern, match=re.escape(costly)):
            patterns.matches(['unasked'], ['sda'])


def test_compiling_is_within_the_limit_too(short_limit, tmp_path):
    wide = '(?i)' + '[ -\uffe0]' * 45
    group = {'name': 'g', 'policy': 'RAW'}
    group['re'] = [f'{wide}{number}' for number in range(256)]
    path = tmp_path / 'groups.json'
    path.write_text(json.dumps({'diskSelector': [group]}))
    with pytest.raises(errors.InvalidGroupsFile, match='The slowest is'):
        groupsfile.load(str(path))


def test_green_threads_continue_and_have_limits_of_their_own():
    result = subprocess.run(
        [sys.executable, '-c', GREEN], capture_output=True, text=True
    )
    assert result.stdout.split() == ['False', 'True', 'slow'], result.stderr
