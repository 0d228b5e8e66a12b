"""``group list --all-hosts`` and ``flavor check`` on Nova's schemas."""

import contextlib
import datetime
import json
import subprocess

import pytest
import sqlalchemy as sa

from nova_serials.flavors import flavor_specs
from nova_serials.flavors import offers
from tests.db import support
from tests.rigs.databases import databases
from tests.rigs.nova import accounts
from tests.rigs.nova import compute_nodes
from tests.rigs.nova.compute_nodes import GIB
from tests.rigs.nova.compute_nodes import stats
from tests.unit.surface import command_line

FAST = 'resources:CUSTOM_DISK_GROUP_FAST'
SOUND = {'disk_group:root': 'Fast', FAST: '10', 'resources:DISK_GB': '21'}
one_kind = support.only('sqlite')


class Cloud:
    """An API database and one cell. cell0 is mapped, and is down."""

    def __init__(self, server, db, directory):
        self.cell = db.url
        self.api = server.create_database(schema='api')
        self.conf = directory / 'nova.conf'
        databases.write_nova_conf(self.conf, self.cell, self.api)
        account = f'{databases.USER}:{databases.PASSWORD}'
        template = db.url.replace(account, '{username}:{password}')
        support.map_cell(self.api, 'cell0', f'{template}.gone', support.CELL0)
        support.map_cell(self.api, 'cell1', template)

    def lose_a_cell(self):
        support.map_cell(self.api, 'away', f'{self.cell}.gone')
        with databases.connect(self.api) as connection:
            connection.exec_driver_sql(
                "UPDATE cell_mappings SET id = 0 WHERE name = 'away'"
            )

    def run(self, line, output='json'):
        argv = [*line.split(), '-f', output, f'--config-file={self.conf}']
        return support.Result(*command_line.run('nova-serials', *argv))

    def flavor(self, name, specs, root=10):
        """Its id is its name. It has 20 GB of ephemerals, 512 MB of swap."""
        row = {'name': name, 'flavorid': name, 'memory_mb': 1, 'vcpus': 1}
        row |= {'root_gb': root, 'ephemeral_gb': 20, 'swap': 512}
        self._insert('flavors', row)
        for key, value in specs.items():
            self._set(name, key, value)

    def _insert(self, name, row):
        with databases.connect(self.api) as connection:
            table = sa.table(name, *map(sa.column, row))
            connection.execute(table.insert().values(row))

    def _set(self, flavor, key, value):
        """Unset the spec if ``value`` is None."""
        flavors = sa.table('flavors', sa.column('id'), sa.column('flavorid'))
        specs = sa.table(
            'flavor_extra_specs', sa.column('flavor_id'), sa.column('key')
        )
        with databases.connect(self.api) as connection:
            number = connection.scalar(
                sa.select(flavors.c.id).where(flavors.c.flavorid == flavor)
            )
            removed = connection.execute(
                specs.delete().filter_by(flavor_id=number, key=key)
            )
        if value is None:
            assert removed.rowcount == 1
        else:
            row = {'flavor_id': number, 'key': key, 'value': value}
            self._insert('flavor_extra_specs', row)

    def follow(self, fix):
        """Let a real shell split the commands, and do what they say."""
        script = f'openstack() {{ printf "%s\\t" "$@"; echo; }}; {fix}'
        said = subprocess.check_output(['sh', '-c', script], text=True)
        for line in said.splitlines():
            _, verb, *options, flavor = line.rstrip('\t').split('\t')
            for spec in options[1::2]:
                key, _, value = spec.partition('=')
                self._set(flavor, key, value if verb == 'set' else None)


@pytest.fixture
def cloud(server, db, tmp_path):
    return Cloud(server, db, tmp_path)


@contextlib.contextmanager
def reader(server, rights):
    """Yield the URLs for an account that may read only these tables."""
    urls = list(rights)
    tables = {sa.make_url(url).database: rights[url].split() for url in urls}
    user, secret = f'reader_{min(tables)}', databases.PASSWORD
    is_mysql = server.kind != 'postgresql'
    who = f'{user}@localhost' if is_mysql else user
    password = 'IDENTIFIED BY' if is_mysql else 'PASSWORD'
    server.execute(f"CREATE USER {who} {password} '{secret}'")
    for database, names in tables.items():
        with databases.connect(server.url(database)) as connection:
            for name in names:
                grant = f'GRANT SELECT ON {name} TO {who}'
                if is_mysql:
                    server.execute(grant.replace('ON ', f'ON {database}.'))
                else:
                    connection.exec_driver_sql(grant)
    yield [url.replace('//nova:', f'//{user}:') for url in urls]


def column(result, *names):
    return [tuple(row[name] for name in names) for row in result.json]


@support.servers_only
def test_a_reader_sees_the_hosts_and_checks_flavors(server, cloud):
    now = datetime.datetime.now(datetime.timezone.utc).replace(tzinfo=None)
    written = (now - datetime.timedelta(hours=1)).isoformat(' ')
    ailing = {'to_erase': GIB, 'lost_volumes': 2, 'degraded_mirrors': 3}
    new = stats('Fast', 100, 30, age=86400, state='degraded', **ailing)
    hosts = {'new': new, 'stock': {'num_instances': '0'}}
    compute_nodes.add(cloud.cell, hosts, updated_at=written)
    compute_nodes.add(cloud.cell, {'deleted': new}, deleted=9)
    cloud.flavor('sound', SOUND)
    cloud.flavor('wrong', SOUND | {FAST: '1'})

    # These were enough for release a6e29ae.
    rights = {
        cloud.cell: 'compute_nodes block_device_mapping',
        cloud.api: 'cell_mappings flavors flavor_extra_specs',
    }
    with reader(server, rights) as (cell, api):
        databases.write_nova_conf(cloud.conf, cell, api)
        with (
            databases.connect(cell) as connection,
            pytest.raises(sa.exc.DBAPIError, match='denied'),
        ):
            connection.exec_driver_sql('DELETE FROM compute_nodes')
        listed = cloud.run('group list --all-hosts')
        checked = cloud.run('flavor check')

    assert listed.code == 0
    assert 'needs SELECT on services' in listed.err
    rows = listed.json
    assert [row.pop('age') // 600 for row in rows] == [144]
    room = {'total': 200 * GIB, 'free': 130 * GIB, 'largest': 100 * GIB}
    room |= {'empty_disks': 1}
    health = {'policy': 'RAW', 'state': 'degraded', 'offered': True} | ailing
    health |= {'host_state': None, 'cordoned_disks': 0, 'secret': 'unused'}
    health |= {'remarks': ['2 lost', '3 degraded']}
    assert rows == [
        {'cell': 'cell1', 'host': 'new', 'name': 'Fast'} | room | health
    ]
    assert (checked.code, checked.err) == (1, '')
    assert column(checked, 'name', 'fix') == [
        ('wrong', f'openstack flavor set --property {FAST}=10 wrong')
    ]


@one_kind
def test_fits_answers_as_the_scheduler_and_sizes_sort_as_numbers(cloud):
    hosts = {
        'a-scattered': stats('fast', *[9] * 11),
        'b-erasing': stats('fast', 50, free=0, largest=0, to_erase=50 * GIB),
        'c-large': stats('fast', 100, 10, to_erase=None),
        'd-exact': stats('fast', 50),
        'e-unknown': stats('fast', free=None, state='unknown'),
    }
    compute_nodes.add(cloud.cell, hosts)

    fitting = cloud.run('group list --all-hosts --fits 50G')
    # "--fit" is how people write cliff's --fit-width.
    table = cloud.run(
        'group list --all-hosts --fit -c host --sort-column free', 'table'
    )
    erasing = cloud.run(
        'group list --all-hosts -c host --sort-column to_erase', 'value'
    )

    assert [host[0] for (host,) in column(fitting, 'host')] == list('bcd')
    assert [line[2] for line in table.out.splitlines()[3:-1]] == list('ebdac')
    assert [host[0] for host in erasing.out.split()] == list('cadeb')


@one_kind
def test_a_host_that_takes_nothing_is_shown_and_does_not_fit(cloud):
    roomy = stats('fast', 100)
    for host, service in {
        'disabled': {'disabled': True},
        'forced': {'forced_down': True, 'disabled': True},
        'late': {'last_seen_up': accounts.ago(600)},
        'removed': {'deleted': 1},
    }.items():
        compute_nodes.add(cloud.cell, {host: roomy}, service)
    # Release a6e29ae's item ends before the last two fields.
    key = 'disk_group_health:fast'
    older = roomy | {key: json.dumps(json.loads(roomy[key])[:-2])}
    hosts = {
        'older': older,
        'sick': stats('fast', 100, cordoned_disks=2, secret='missing'),
        'unlisted': stats('fast', 100, offered=False),
    }
    compute_nodes.add(cloud.cell, hosts)

    listed = cloud.run('group list --all-hosts')

    assert (listed.code, listed.err) == (0, '')
    assert column(listed, 'host', 'host_state', 'secret', 'remarks') == [
        ('disabled', 'disabled', 'unused', ['host disabled']),
        ('forced', 'down', 'unused', ['host down']),
        ('late', 'down', 'unused', ['host down']),
        ('older', 'up', None, []),
        ('removed', 'down', 'unused', ['host down']),
        ('sick', 'up', 'missing', ['secret missing', '2 cordoned']),
        ('unlisted', 'up', 'unused', ['not offered']),
    ]
    assert 'host down' in cloud.run('group list --all-hosts', 'table').out
    plain = cloud.conf.read_text()
    for setting, more in (
        ('', []),
        ('service_down_time = 3600', ['late']),
        ('report_interval = 1000', ['late']),
        ('servicegroup_driver = mc', ['late']),
    ):
        cloud.conf.write_text(f'{plain}[DEFAULT]\n{setting}\n')
        for where in '', f'--connection {cloud.cell}':
            fitting = cloud.run(f'group list --all-hosts --fits 1G {where}')
            hosts = [host for (host,) in column(fitting, 'host')]
            assert hosts == [*more, 'older', 'sick']


@one_kind
def test_a_shared_group_names_the_hosts_that_cannot_use_it(cloud):
    keyed = compute_nodes.shared('ceph', 40, secret='ok')
    compute_nodes.add(cloud.cell, {'down': keyed}, {'forced_down': True})
    fits = 'group list --all-hosts --fits 1G'
    assert cloud.run(fits).json == []

    bare = compute_nodes.shared('ceph', 40, encrypts=False)
    older = compute_nodes.shared('ceph', 40, secret='ok', age=100)
    compute_nodes.add(cloud.cell, {'bare': bare, 'keyed': older})

    listed = cloud.run('group list --all-hosts')
    assert column(listed, 'host', 'remarks') == [
        ('*', []),
        ('bare', ['secret missing']),
        ('down', ['host down']),
    ]
    assert column(cloud.run(fits), 'host') == [('*',)]


@one_kind
def test_what_cannot_be_read_is_named_and_the_rest_is_shown(cloud):
    cloud.lose_a_cell()
    key = 'disk_group_health:fast'
    sound = stats('fast', 1)
    hosts = {
        'longer': sound | {key: sound[key].replace(']', ',"more"]')},
        'newer': sound | {key: '[2,"other"]'},
        'newest': {'disk_group:fast': '2;other'},
        'wrong': sound | {key: '[1,"now","fast"]'},
        '=\x1b[2J': '{"disk_group:fa',
    }
    compute_nodes.add(cloud.cell, hosts)

    result = cloud.run('group list --all-hosts')

    assert result.code == 1
    assert column(result, 'host', 'state', 'free') == [
        ('longer', 'ok', GIB),
        ('newer', None, GIB),
        ('newest', None, None),
        ('wrong', None, GIB),
    ]
    down, unreadable = result.err.splitlines()
    assert 'Cell away: ' in down
    assert r'=\x1b[2J, newer, newest, wrong reported' in unreadable


@one_kind
def test_the_queries_do_not_grow_with_the_cloud(cloud):
    def count(first, last):
        names = [f'n{number}' for number in range(first, last)]
        compute_nodes.add(cloud.cell, dict.fromkeys(names, stats('fast', 10)))
        for name in names:
            cloud.flavor(name, SOUND)
        with support.statements() as sent:
            assert len(cloud.run('group list --all-hosts').json) == last
            assert cloud.run('flavor check').code == 0
        return len(sent)

    assert count(0, 1) == count(1, 20)


@one_kind
def test_a_mistake_gets_one_line(cloud):
    for line, words in (
        ('group list --fits 1G', 'add --all-hosts'),
        ('group list --all-hosts --unlisted', 'leave them out'),
        ('group list --all-hosts --fits much', 'Invalid size'),
        ('group list --all-hosts --fits 0', 'above 0'),
    ):
        cloud.run(line).assert_refused(words)
    databases.write_nova_conf(cloud.conf, cloud.cell)
    cloud.run('flavor check').assert_refused('[api_database]', code=2)
    databases.write_nova_conf(cloud.conf, api_database=cloud.cell)
    cloud.run('flavor check').assert_refused('not a Nova API', code=2)


@one_kind
def test_each_fix_makes_its_flavor_right(cloud, tmp_path):
    compute_nodes.add(
        cloud.cell,
        {
            'a': stats('fast', 100, 20) | stats('broken', state='broken'),
            'b': stats('nodrives', state='empty')
            | stats('retired', 1, offered=False),
        },
    )
    hostile = f"disk_group:x'; touch {tmp_path}/run; '"
    wrong = {
        '-$(id) x': ({'disk_group:swap': 'fast'}, 'accounting'),
        'both': (
            SOUND | {'disk_tag:root': 'x', 'disk_tag:swap': 'x'},
            'clash',
        ),
        'count': (SOUND | {'disk_group:replicas': '9'}, '1 to 5'),
        'empty': (SOUND | {'disk_group:swap': 'nodrives'}, 'default storage'),
        'hostile': (SOUND | {hostile: ''}, 'Unknown extra spec'),
        'leftover': ({FAST: '10', 'resources:DISK_GB': '0'}, 'accounting'),
        'lonely': ({'disk_group:exclusive': 'true'}, 'need a group'),
        'mirrored': (SOUND | {'disk_group:replicas': '2'}, 'accounting'),
        'respelt': ({'disk_groups:root': 'fast'}, 'misspelt disk_group:root'),
        'typo': (SOUND | {'disk_group:root': 'fsat'}, 'use the group fast'),
        'unlisted': ({'disk_group:root': 'retired'}, 'No host has'),
        'zero': (SOUND, 'size 0'),
    }
    for name, (specs, _) in wrong.items():
        cloud.flavor(name, specs | {'hw:x': 'y'}, 0 if name == 'zero' else 10)
    cloud.flavor('sound', SOUND | {'disk_tag:root': 'root'})
    cloud.flavor('stock', {'resources:DISK_GB': '0'})
    in_broken = {'resources:CUSTOM_DISK_GROUP_BROKEN': '1'}
    in_broken |= {'disk_group:swap': 'broken', 'resources:DISK_GB': '30'}
    cloud.flavor('waiting', in_broken)

    result = cloud.run('flavor check')

    assert result.code == 1
    fixes = dict(column(result, 'name', 'fix'))
    # A broken group is no fault of the specs.
    assert fixes.pop('waiting') == ''
    assert list(fixes) == list(wrong)
    problems = dict(column(result, 'name', 'problem'))
    for name, (_, words) in wrong.items():
        assert words in problems[name]
        assert 'hw:x' not in fixes[name]
        cloud.follow(fixes[name])
    assert fixes['typo'] == (
        'openstack flavor set --property disk_group:root=fast typo'
    )
    assert 'set --property disk_group:root=fast ' in fixes['respelt']
    assert fixes['leftover'] == (
        f'openstack flavor unset --property {FAST} '
        '--property resources:DISK_GB leftover'
    )
    assert fixes['-$(id) x'].endswith(" -- '-$(id) x'")
    assert not (tmp_path / 'run').exists()
    again = cloud.run('flavor check')
    assert (column(again, 'name'), again.err) == ([('waiting',)], '')


@one_kind
def test_a_flavor_that_fits_on_no_host_is_named(cloud):
    hosts = {
        'a': stats('fast', 100, 15, secret='missing') | stats('split', 9, 9),
        'b': stats('other', 100) | compute_nodes.shared('ceph', 29),
    }
    compute_nodes.add(cloud.cell, hosts)
    compute_nodes.add(cloud.cell, {'c': stats('off', 100)}, {'disabled': True})
    # The root has 10 GB, and the ephemerals have 20.
    wishes = {
        'apart': ('no host has all of', {'root': 'fast', 'swap': 'other'}),
        'both': (None, {'root': 'fast', 'ephemeral': 'fast'}),
        'ceph2': (None, {'root': 'ceph', 'replicas': '2'}),
        'ceph3': ('room for its disks in ceph', {'root': 'ceph'}),
        'disabled': ('down or disabled', {'root': 'off'}),
        'encrypted': ('secret', {'root': 'fast', 'encrypted': 'true'}),
        'exclusive': (
            'room',
            {'root': 'fast', 'swap': 'fast', 'exclusive': 'true'},
        ),
        'mirror': (None, {'root': 'fast', 'replicas': '2'}),
        'mirror-large': ('room', {'ephemeral': 'fast', 'replicas': '2'}),
        'split': ('room for its disks in split', {'root': 'split'}),
    }
    for name, (_, wish) in wishes.items():
        specs = {f'disk_group:{key}': value for key, value in wish.items()}
        disks = flavor_specs.parse(specs, 10, 20, 512)
        cloud.flavor(name, disks.on({'ceph': 3}).specs())

    result = cloud.run('flavor check')

    assert (result.code, result.err) == (1, '')
    assert column(result, 'name', 'fix') == [
        (name, '') for name, (cause, _) in wishes.items() if cause
    ]
    for name, problem in column(result, 'name', 'problem'):
        assert 'fits on no host' in problem and wishes[name][0] in problem
    cloud.lose_a_cell()
    unsure = cloud.run('flavor check')
    assert (unsure.code, unsure.json) == (2, [])
    assert 'fit on any host: apart, ceph3' in unsure.err


@one_kind
def test_no_group_is_called_missing_while_a_cell_is_down(cloud):
    cloud.lose_a_cell()
    cloud.flavor('sound', SOUND)

    unsure = cloud.run('flavor check')
    assert (unsure.code, unsure.json) == (2, [])
    assert 'Cell away' in unsure.err and 'these groups: fast' in unsure.err

    compute_nodes.add(cloud.cell, {'a': stats('fast', 100, 10)})
    assert cloud.run('flavor check').code == 0

    cloud.flavor('wrong', {'disk_group:root': 'elsewhere'})
    result = cloud.run('flavor check')
    assert (result.code, column(result, 'name', 'problem')) == (
        1,
        [('wrong', 'The disk accounting is wrong')],
    )


@one_kind
def test_a_shared_group_is_listed_once_and_flavors_pay_for_its_copies(cloud):
    shared = compute_nodes.shared('ceph', 40)
    compute_nodes.add(
        cloud.cell, {'a': shared, 'b': shared | stats('fast', 9)}
    )
    cloud.flavor('db', {'disk_group:root': 'ceph'})
    charge = 'resources_CEPH:CUSTOM_DISK_GROUP_CEPH'

    listed = cloud.run('group list --all-hosts').json
    (wrong,) = cloud.run('flavor check').json
    cloud.follow(wrong['fix'])

    assert [(row['host'], row['name'], row['free']) for row in listed] == [
        ('b', 'fast', 9 * GIB),
        ('*', 'ceph', 40 * GIB),
    ]
    assert f'{charge}=30' in wrong['fix']
    assert cloud.run('flavor check').json == []
    specs = cloud.run('flavor specs --disk 10 --root-group ceph').json
    assert specs[charge] == '30'


def test_flavor_specs_never_takes_an_unreadable_shared_group_for_local(cloud):
    unread = {
        key: text
        for key, text in stats('ceph', 0, policy='RBD').items()
        if 'health' in key
    } | {offers.key('ceph'): offers.Offer().dumps()}
    compute_nodes.add(cloud.cell, {'a': unread})
    specs = 'flavor specs --disk 10 --root-group ceph'

    assert '--shared ceph=N' in cloud.run(specs).err
    found = cloud.run(f'{specs} --replicas 2').json
    assert found['resources_CEPH:CUSTOM_DISK_GROUP_CEPH'] == '20'
