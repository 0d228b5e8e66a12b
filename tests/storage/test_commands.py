"""The group and volume commands, and the way through privsep."""

import json

from tests.rigs.drives.loop_devices import MIB


def test_from_blank_disks_to_a_volume_and_back(host):
    def output(*argv):
        code, out, err = host.cli(*argv, '-f', 'json')
        assert (code, err) == (0, '')
        return json.loads(out)

    a, b = host.add_disk(42), host.add_disk(64)
    host.write_groups(fast=('RAW', [a, b]))
    assert output('group', 'plan') == output('group', 'apply')
    made = output('volume', 'create', 'v', '--group=fast', '--size=10M')
    assert made == {
        'name': 'v',
        'group': 'fast',
        'device': f'{a}p1',
        'disk': a,
        'size': 10 * MIB,
        'exclusive': False,
        'state': 'ready',
        'replicas': None,
        'server': None,
        'server_disk': None,
    }
    more = dict.fromkeys(('server_name', 'iops', 'bandwidth'))
    more['encrypted'] = False
    assert output('volume', 'list') == [made | more]
    assert output('volume', 'extend', 'v', '--size=20MiB')['size'] == 20 * MIB
    assert output('group', 'list') == [
        {
            'name': 'fast',
            'policy': 'RAW',
            'state': 'ok',
            'disks': 2,
            'empty_disks': 1,
            'volumes': 1,
            'total': 102 * MIB,
            'free': 82 * MIB,
            'largest': 62 * MIB,
        }
    ]
    bars = {row['disk']: row['layout'] for row in output('group', 'show')}
    assert bars == {a: f'[{"a" * 20}{"." * 20}]', b: f'[{"." * 40}]'}
    assert host.cli('volume', 'delete', 'v')[:2] == (0, '')
    assert 'next rescan will claim it' in host.cli('group', 'release', a)[2]


def test_a_person_is_told_what_changed_and_that_a_list_is_empty(host):
    a, b = host.add_disk(16), host.add_disk(16)
    host.write_groups(fast=('RAW', [a, b]))
    create = 'volume create v --group=fast --size=1M'
    for line, has_table, *told in (
        (
            'group apply',
            True,
            *(f'Claimed {d} for group fast' for d in sorted((a, b))),
        ),
        ('group apply', True),
        ('volume list', False, 'Found no volumes'),
        ('replica list', False, 'This host has no mirrored volumes'),
        ('replica stop', False, 'This host has no mirrored volumes'),
        (f'group cordon {b}', False, f'Cordoned {b}'),
        (create, True, 'Created volume v'),
        (create, True, 'Volume v exists already'),
        (f'group uncordon {b}', False, f'Uncordoned {b}'),
        ('volume extend v --size=2M', True, 'Extended volume v to 2 MiB'),
        ('volume move v', True, f'Moved volume v to {b}'),
        (f'group drain {b} --dry-run', True),
        *((f'{noun} list', True) for noun in ('volume', 'group')),
        ('group show', True),
        ('volume delete v', False, 'Deleted volume v'),
    ):
        code, out, err = host.cli(*line.split())

        assert (code, bool(out)) == (0, has_table), (line, err)
        assert sorted(err.splitlines()) == [f'nova-serials: {t}' for t in told]
        assert all(len(row) <= 120 for row in out.splitlines())


def test_a_mistake_gets_one_line(host, raw):
    raw(16)
    for argv, cause in (
        ('volume create v --group=slow --size=1M', 'no disk group slow'),
        ('volume create v --group=fast --size=1G', 'has only 14 MiB free'),
        ('volume create v --group=fast --size=0', 'Invalid volume size'),
        ('volume create ../v --group=fast --size=1M', 'Invalid volume name'),
        ('volume extend v --size=1M', 'There is no volume v'),
        ('volume move db disk', "This host has no server named 'db'"),
        ('volume delete v', 'There is no volume v'),
        ('group release nothing', 'is in no disk group'),
    ):
        code, out, err = host.cli(*argv.split())
        assert (code, out, err.count('\n')) == (1, '', 1)
        assert cause in err
