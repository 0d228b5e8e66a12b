"""``volume list`` and ``disk audit`` with ``--all-hosts``, on real schemas."""

import uuid

import pytest

from nova_serials.flavors import volume_reports
from tests.db import support
from tests.db import test_fleet
from tests.db.test_fleet import column
from tests.rigs.databases import databases
from tests.rigs.nova import accounts
from tests.rigs.nova import compute_nodes
from tests.rigs.nova.accounts import CEPHS
from tests.rigs.nova.accounts import SHARED
from tests.rigs.nova.compute_nodes import GIB
from tests.rigs.nova.compute_nodes import named
from tests.rigs.nova.compute_nodes import stats

AUDIT = 'disk audit --all-hosts'
LIST = 'volume list --all-hosts'
DOWN = {'forced_down': True}
one_kind = support.only('sqlite')


class Cloud(test_fleet.Cloud):
    def __init__(self, server, db, directory):
        super().__init__(server, db, directory)
        self.placement = server.create_database(schema='placement')
        databases.write_nova_conf(
            self.conf, self.cell, self.api, self.placement
        )
        self.rows = accounts.Accounts(self.cell, self.placement)
        self.rows.provider(CEPHS)

    def host(self, name, report=None, service=None, **health):
        """:param report: none is that of release a6e29ae."""
        groups = stats('Fast', 50, **health) | compute_nodes.shared('ceph', 9)
        compute_nodes.add(self.cell, {name: groups | (report or {})}, service)
        self.rows.provider(name)

    def run(self, line, output='json'):
        self.rows.write()
        return super().run(line, output)


@pytest.fixture
def cloud(server, db, tmp_path):
    return Cloud(server, db, tmp_path)


def volume(kind, server, disk='disk', group='Fast'):
    return kind, f'nova-{server}-0123abcd-{disk}', group, GIB


def new_uuid():
    return str(uuid.uuid4())


@support.servers_only
def test_a_reader_finds_each_fault_with_its_fix(server, cloud):
    rows, gone = cloud.rows, new_uuid()
    sound = rows.server('a')
    unpaid = rows.server('a', pays=False)
    short = rows.server('a', SHARED, pays=False)
    rows.allocate(short, CEPHS, 20)
    rows.allocate(gone, CEPHS, 30)
    moved = rows.server('b')
    rows.allocate(moved, 'a')
    failed = rows.server('a')
    failure = rows.migration(failed, 'a', 'b', 'error')
    rows.allocate(failure, 'b')
    stuck, lost = rows.server('a'), rows.server('a', display_name='=\x1b')
    report = named(
        [volume('lost', lost, 'disk.eph0')],
        [volume('stray', moved), ('stuck', stuck, '', 0, 'b is silent.')],
    )
    cloud.host('a', report)
    cloud.host('b', named())
    rows.write()
    rights = {
        cloud.cell: 'compute_nodes block_device_mapping services instances '
        'instance_extra migrations',
        cloud.api: 'cell_mappings build_requests',
        cloud.placement: 'allocations resource_classes resource_providers',
    }

    with test_fleet.reader(server, rights) as urls:
        databases.write_nova_conf(cloud.conf, *urls)
        audited, listed = cloud.run(AUDIT), cloud.run(LIST)

    assert (audited.code, audited.err) == (2, '')
    found = {(row['server'], row['status']): row for row in audited.json}
    provider = compute_nodes.uuid_of('a')
    expected = {
        (unpaid, 'unpaid'): ('a', 10, f'--instance {unpaid} --force"'),
        (short, 'unpaid'): ('a', 10, f'{accounts.CEPH}=30"'),
        (gone, 'unused'): (None, 30, f'allocation delete {gone}"'),
        (moved, 'unused'): ('a', 10, f'unset --provider {provider} {moved}"'),
        (moved, 'unpaid'): ('a', 1, 'volume orphans'),
        (failed, 'unused'): ('b', 10, f'allocation delete {failure}"'),
        (stuck, 'unended'): ('a', 0, f'disk recover {stuck}" on a'),
        (lost, 'lost'): ('a', 1, f'volume recreate nova-{lost}-0123abcd-'),
    }
    assert found.keys() == expected.keys() and sound not in audited.out
    for key, (host, gib, words) in expected.items():
        assert (found[key]['host'], found[key]['size'] or 0) == (
            host,
            gib * GIB,
        )
        assert words in found[key]['fix']
    assert (listed.code, listed.err) == (0, '')
    assert [row | {'age': 0} for row in listed.json] == [
        {'cell': 'cell1', 'host': 'a', 'host_state': 'up', 'state': 'lost'}
        | {'name': f'nova-{lost}-0123abcd-disk.eph0', 'group': 'Fast'}
        | {'size': GIB, 'server': lost, 'server_disk': 'disk.eph0', 'age': 0}
        | {'server_name': '=\x1b', 'project': 'tenant'}
        | {'server_state': 'active'}
    ]


@one_kind
def test_what_is_under_way_or_cannot_be_seen_is_no_alarm(cloud):
    rows, entries = cloud.rows, []

    def mismatched(**columns):
        """Give a server every fault that there is."""
        made = rows.server('a', pays=False, **columns)
        rows.allocate(made, 'b')
        entries.extend([volume('stray', made), volume('missing', made)])
        return made

    mismatched(vm_state='building')
    mismatched(vm_state='resized')
    mismatched(hidden=True)
    mismatched(age=0)
    mismatched(age=0, deleted=1)
    for task in 'shelving_offloading', 'deleting', 'migrating':
        mismatched(task_state=task)
    entries.append(('moving', mismatched()))
    ended = rows.migration(mismatched(), 'b', 'a', 'completed', age=0)
    rows.allocate(ended, 'b')
    waiting = rows.server('b', vm_state='resized')
    rows.allocate(rows.migration(waiting, 'down', 'b', 'finished'), 'down')
    # The scheduler has chosen, and no cell has the server yet.
    rows.allocate(chosen := new_uuid(), 'a')
    request = {'instance_uuid': chosen, 'project_id': 'tenant'}
    compute_nodes.insert(cloud.api, 'build_requests', [request])
    # Its build ended after its host had reported.
    built = rows.server('slow', age=300)
    cloud.host('slow', named(audit=[('bare', built)], age=600))
    for specs in accounts.LOCAL, SHARED:
        rows.server('older', specs)
        rows.server('down', specs)
        rows.server(None, specs, False, vm_state='shelved_offloaded')
        rows.server('a', specs, False, vm_state='error', launched_at=None)
    evacuated = rows.server('b', SHARED)
    rows.migration(evacuated, 'down', 'b', 'done', 'evacuation')
    rows.allocate(evacuated, 'down')
    entries.append(volume('stray', evacuated, group='ceph'))
    entries.append(('of a later release', evacuated))
    cloud.host('a', named(audit=entries))
    cloud.host('b', named())
    cloud.host('older')
    cloud.host('down', named(audit=[volume('stray', evacuated)]), DOWN)

    result = cloud.run(AUDIT)

    assert (result.code, result.json) == (0, [])
    down, older, busy = result.err.splitlines()
    assert down.endswith(': down.') and older.endswith(': older.')
    assert busy.endswith(': 10.')
    assert 'Found nothing wrong' in cloud.run(AUDIT, 'table').err


@one_kind
def test_moves_and_servers_that_no_journal_names(cloud):
    rows = cloud.rows
    cut_off = rows.server('down', task_state='resize_migrating')
    rows.migration(cut_off, 'down', 'older', 'migrating')
    reset = rows.server('older')
    rows.allocate(rows.migration(reset, 'older', 'a', 'running'), 'older')
    evacuated = rows.server('older')
    rows.migration(evacuated, 'a', 'older', 'done', 'evacuation')
    rows.allocate(evacuated, 'a')
    shelved = rows.server(None, pays=False, vm_state='shelved_offloaded')
    rows.allocate(shelved, 'older')
    plain = rows.server('a', {})
    bare, short, deleted = rows.server('a'), rows.server('a'), new_uuid()
    entries = [('bare', bare), ('bare', plain), volume('missing', short)]
    entries += (
        volume('stray', evacuated),
        volume('stray', deleted, group='ceph'),
    )
    cloud.host('a', named(audit=entries))
    cloud.host('older')
    cloud.host('down', named(), DOWN)

    result = cloud.run(AUDIT)

    expected = {
        cut_off: ('unended', 'waits for down, which is down'),
        reset: ('unended', 'Its migration is "running"'),
        evacuated: ('unended', 'Restart nova-compute'),
        shelved: ('unused', 'It has no host'),
        plain: ('unused', f'--resource-class {accounts.FAST} {plain}'),
        bare: ('lost', 'a has none of its volumes'),
        short: ('lost', 'a has no volume for its disk'),
        deleted: ('unpaid', 'It is gone'),
    }
    assert column(result, 'server', 'status') == sorted(
        (server, status) for server, (status, _) in expected.items()
    )
    for server, fix in column(result, 'server', 'fix'):
        assert expected[server][1] in fix
    assert max(map(len, cloud.run(AUDIT, 'table').out.splitlines())) <= 120


@one_kind
def test_an_audit_that_misses_a_database_says_so_and_guesses_nothing(cloud):
    cloud.host('a', named())
    for provider in 'a', CEPHS:
        cloud.rows.allocate(new_uuid(), provider)
    assert cloud.run(AUDIT).code == 1

    def refused(words, more=''):
        result = cloud.run(f'{AUDIT} {more}')
        assert (result.code, result.json) == (3, [])
        assert len(result.err.splitlines()) == 1 and words in result.err

    refused('Without the API database', f'--connection {cloud.cell}')
    cloud.lose_a_cell()
    refused('Cell away')
    databases.write_nova_conf(cloud.conf, cloud.cell)
    refused('[placement_database]')
    databases.write_nova_conf(cloud.conf, cloud.cell, placement=cloud.cell)
    refused('has no resource_classes table')


@one_kind
def test_another_clouds_placement_calls_nothing_unpaid(cloud):
    compute_nodes.add(cloud.cell, {'a': stats('fast', 9) | named()})
    cloud.rows.server('a', pays=False)

    result = cloud.run(AUDIT)

    assert (result.code, result.json) == (3, [])
    assert 'Placement does not know a.' in result.err


@one_kind
def test_the_list_says_what_it_cannot_name(cloud):
    assert 'No host has named' in cloud.run(LIST, 'table').err
    here, moved = cloud.rows.server('down'), cloud.rows.server('a')
    faults = [volume('degraded', here), volume('lost', moved)]
    cloud.host('down', named(faults), DOWN)
    cloud.host('a', named([('failing', 'by-hand', 'other', GIB)]))
    cloud.host('older')

    result = cloud.run(LIST)

    assert result.code == 0 and 'last reported: down.' in result.err
    assert column(result, 'host_state', 'state', 'server', 'project') == [
        ('up', 'failing', None, None),
        ('down', 'degraded', here, 'tenant'),
    ]
    assert column(cloud.run(f'{LIST} --group FAST'), 'server') == [(here,)]
    assert ' by-hand ' in cloud.run(LIST, 'table').out

    many = [volume('lost', new_uuid()) for _ in range(1000)]
    cloud.host('many', named(many))
    cloud.host('broken', named(), state='broken')
    cloud.host('sick', lost_volumes=1)
    cloud.host('newer', {volume_reports.FAULTS: '[2]'})

    result = cloud.run(LIST)

    assert result.code == 1
    newer, cut, broken, sick, _ = result.err.splitlines()
    assert f'many ({1002 - len(result.json)} more)' in cut
    assert 'newer reported' in newer and 'on broken,' in broken
    assert 'on sick,' in sick


@one_kind
def test_the_queries_do_not_grow_with_the_cloud(cloud):
    def count(first, last):
        for number in range(first, last):
            server = cloud.rows.server(f'n{number}')
            cloud.host(f'n{number}', named([volume('lost', server)]))
        cloud.rows.write()
        with support.statements() as sent:
            assert len(cloud.run(LIST).json) == last
            assert len(cloud.run(AUDIT).json) == last
        return len(sent)

    assert count(0, 1) == count(1, 20)


@one_kind
def test_a_mistake_gets_one_line(cloud):
    for line, words, code in (
        ('volume list --connection x', 'needs --all-hosts', 1),
        (f'{LIST} --unlisted', 'leave them out', 1),
        (f'{LIST} --whole-cloud', 'not both', 1),
        (f'{AUDIT} --libvirt-uri test:///default', 'leave them out', 3),
    ):
        cloud.run(line).assert_refused(words, code=code)
    cloud.conf.write_text(
        f'{cloud.conf.read_text()}[DEFAULT]\nservice_down_time = soon'
    )
    cloud.run(AUDIT).assert_refused('service_down_time', code=3)
