"""Patterns, plans, layouts and sizes: all that needs no drive."""

import pytest

from nova_serials.cmd import drive_map
from nova_serials.cmd import sizes
from nova_serials.groups import errors
from nova_serials.groups import extents
from nova_serials.groups import model
from nova_serials.groups.ownership import patterns
from nova_serials.groups.ownership import planner
from nova_serials.host import sysfs
from tests.rigs.drives import library

MIB = model.MIB


def disk(name, size=64 * MIB, **facts):
    return sysfs.Disk(name, size, **facts)


@pytest.mark.parametrize(
    ('pattern', 'taken', 'left'),
    [
        ('sd*', ['sda', 'sdab'], ['s', 'nbds', 'vdsd']),
        ('vd+', ['vda'], ['xvda']),
        ('loop2+', ['loop2', 'loop22'], ['loop20']),
        (r'loop\d+', ['loop20'], ['loop2p1']),
        ('/dev/sd[b-c]', ['sdb'], ['sdba', 'sda']),
        ('sda|sdb', ['sda', 'sdb'], ['sdaa']),
        ('sd[[:alpha:]]', ['sdb'], ['sd1']),
    ],
)
def test_a_pattern_matches_a_whole_name(pattern, taken, left):
    assert patterns.fault(pattern) is None
    assert [
        name
        for name in taken + left
        if patterns.matches([pattern], disk(name).aliases)
    ] == taken


def plan(specs, *disks):
    return planner.plan(specs, disks, [], {d.path: None for d in disks}, {})


def test_carinas_looser_match_gets_a_warning():
    spec = model.GroupSpec('g', 'RAW', ('loop2+',))
    result = plan([spec], disk('loop2'), disk('loop20'), disk('loop3'))
    assert [step.group for step in result.steps] == ['g', None, None]
    (warning,) = result.warnings
    assert warning.startswith('Carina would match /dev/loop20 with "loop2+"')


def test_rotation_tells_groups_apart():
    specs = [
        model.GroupSpec('hdd', 'LVM', ('sd*',), rotational=True),
        model.GroupSpec('ssd', 'LVM', ('sd*',), rotational=False),
    ]
    result = plan(specs, disk('sda', rotational=True), disk('sdb'))
    assert [step.group for step in result.steps] == ['hdd', 'ssd']


@pytest.mark.parametrize(
    'facts',
    [
        {'remote': True},
        {'virtual': True},
        {'local': False},
        {'read_only': True},
        {'holders': ('md0',)},
        {'slaves': ('sdb',)},
        {'partitions': ('sda1',)},
        {'size': 7 * MIB},
    ],
)
def test_an_unfit_disk_is_not_claimed(facts):
    spec = model.GroupSpec('g', 'RAW', ('sda',))
    assert plan([spec], disk('sda', **facts)).steps[0].action == 'skip'


def test_a_disk_that_was_not_examined_is_not_claimed():
    spec = model.GroupSpec('g', 'RAW', ('sda',))
    (step,) = planner.plan([spec], [disk('sda')], [], {}, {}).steps
    assert step.action == 'skip'


def test_the_hostname_label_is_always_there():
    groups = library.open_volumes(lock_path='unused').groups
    spec = model.GroupSpec('g', 'RAW', ('x',), 'kubernetes.io/hostname')
    assert groups.applies(spec)


def test_the_smallest_volume_shows_in_the_bar():
    def holding(name, start, size, state):
        part = extents.Extent('d', start, size)
        return model.Volume(name, 'g', size, None, (), (part,), state)

    drive = model.Drive('d', '/dev/sda', 1001, (extents.Extent('d', 1, 500),))
    volumes = (
        holding('old', 501, 500, 'erasing'),
        holding('v', 0, 1, 'ready'),
    )
    group = model.Group('g', 'RAW', False, (drive,), volumes)
    assert drive_map.draw(group, drive) == (
        f'[a{"." * 19}{"~" * 20}]',
        [('a', volumes[1]), ('~', volumes[0])],
    )


@pytest.mark.parametrize(
    ('text', 'mib'),
    [
        ('100M', 100),
        ('10G', 10240),
        ('10GiB', 10240),
        (' 1.5 gb', 1536),
        ('1Ti', 1 << 20),
        ('2097152', 2),
        ('1025K', 2),
    ],
)
def test_sizes(text, mib):
    assert sizes.parse(text) == mib * MIB


@pytest.mark.parametrize('text', ['', '10', '-1G', '1,5G', '1e3M', 'G', '1X'])
def test_bad_sizes(text):
    with pytest.raises(errors.InvalidRequest):
        sizes.parse(text)
