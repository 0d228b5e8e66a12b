"""Every listing fits a terminal, and hides nothing from a program."""

from importlib import metadata
import io
import json

import pytest
import wcwidth

from nova_serials.cmd import base
from nova_serials.cmd import main
from nova_serials.cmd import tables

UUID = '5b0e3c1d-96a4-4f6e-8d21-7c9a0b3e4f55'
VOLUME = f'nova-{UUID}-0a1b2c3d-luks-disk.eph0'
SIZE = '931.5 GiB'
DRIVE = '/dev/nvme10n1'
GROUP = 'nvme-fast'
# A tenant's name, and a long explanation, are both of any length.
TEXT = f'The drive of {VOLUME} is missing; see 数据库{"库" * 80} ' * 2

#: The widest value that is usual in each column, unless a view wraps it.
CELLS = {
    **dict.fromkeys(('server', 'instance', 'serial'), UUID),
    **dict.fromkeys(('size', 'total', 'free', 'largest', 'to_erase'), SIZE),
    **dict.fromkeys(('read_bandwidth', 'write_bandwidth'), SIZE),
    **dict.fromkeys(('disks', 'empty_disks', 'volumes', 'count'), 999),
    **dict.fromkeys(('lost_volumes', 'progress'), 100),
    **dict.fromkeys(('rows_left', 'found', 'migrated'), 12_000_000),
    **dict.fromkeys(('would_migrate', 'read_iops', 'write_iops'), 1_200_000),
    **dict.fromkeys(('frozen', 'overdue', 'failed', 'cordoned'), False),
    **dict.fromkeys(('name', 'volume'), VOLUME),
    'action': 'record',
    'age': '12 days, 23:59:59',
    'bus': 'virtio',
    'cell': UUID,
    'check': 'extra spec validators',
    'disk': DRIVE,
    'file': '/usr/local/share/nova-serials/guest/61-nova-serials-guest.rules',
    'group': GROUP,
    'host': 'compute-117.ams1.example.org',
    'id': 'AEB135CD6AA1E65EF2DAEA085A4C9BA7',
    'on_this_host': True,
    'phase': 'unreachable',
    'policy': 'HOST',
    'project': '0' * 32,
    'reason': 'ReplicaRebuildFinished',
    'result': 'unchanged',
    'state': 'unerased',
    'status': 'mismatched',
    'sync_write_p99_ms': 12.25,
    'time': '2027-01-04T11:13:09Z',
    'type': 'Warning',
}
#: Where the commands that start with a word mean something else by a column.
OWN_CELLS = {
    'backup': {'id': '32fb5f12'},
    'disk': {'disk': 'disk.rescue', 'state': 'unrecorded'},
    'group_list': {'name': GROUP, 'state': 'unavailable'},
    'group_validate': {'name': GROUP},
    'replica': {'state': 'Rebuilding', 'phase': 'Degraded'},
}
LISTINGS = {
    entry.name: entry.load()
    for entry in metadata.entry_points(group='nova_serials.commands')
    if issubclass(entry.load(), base.Lister)
}


def printed(command, *argv):
    command.app.stdout = io.StringIO()
    command.run(command.get_parser('test').parse_args(argv))
    return command.app.stdout.getvalue()


def widest(text):
    return max(map(wcwidth.wcswidth, text.splitlines()))


class Listing(base.Lister):
    views = (tables.View('name id', wrapped='name', empty='Found none'),)
    rows = ((UUID, TEXT, 2), ('other', 'b\x1b[2J\n', 1))

    def take_action(self, args):
        return ('id', 'name', 'rank'), self.rows


@pytest.fixture
def listing():
    return Listing(main.App(), None)


@pytest.mark.parametrize('name', LISTINGS)
def test_every_listing_fits_and_splits_no_id(name, listing):
    cells = dict(CELLS)
    for start, own in OWN_CELLS.items():
        cells |= own if name.startswith(start) else {}
    for view in LISTINGS[name].views:
        columns, wrapped = view.columns.split(), view.wrapped.split()
        row = [TEXT if c in wrapped else cells[c] for c in columns]
        listing.views = [tables.View(view.columns, view.wrapped)]
        listing.take_action = lambda _, table=(columns, [row]): table

        out = printed(listing)

        assert widest(out) <= 120, out
        assert all(f' {cell} ' in out for cell in row if cell != TEXT), out
        assert out.count('库') == TEXT.count('库') * len(wrapped)


@pytest.mark.parametrize('name', LISTINGS)
def test_the_fleets_table_has_a_view_of_its_own(name):
    parser = LISTINGS[name](main.App(), None).get_parser(name)
    known = {action.dest for action in parser._actions}
    first, *others = (view.option for view in LISTINGS[name].views)

    assert not first
    assert known & {'all_hosts', 'whole_cloud'} <= set(others) <= known


def header(out):
    return out.splitlines()[1].replace('|', ' ').split()


def test_only_the_default_table_leaves_columns_out(listing):
    assert header(printed(listing)) == ['name', 'id']
    assert header(printed(listing, '--long')) == ['id', 'name', 'rank']
    assert header(printed(listing, '-c', 'rank')) == ['rank']
    assert TEXT.strip() in printed(listing, '-c', 'name')
    assert printed(listing, '-f', 'csv').startswith('"id","name","rank"')
    assert printed(listing, '-f', 'value').startswith(f'{UUID} {TEXT} 2\n')
    assert json.loads(printed(listing, '-f', 'json'))[0] == {
        'id': UUID,
        'name': TEXT,
        'rank': 2,
    }


def test_a_hidden_column_sorts_the_table(listing):
    out = printed(listing, '--sort-column', 'rank')

    assert out.index('other') < out.index(UUID)
    assert 'b\\x1b[2J\\n' in out


@pytest.mark.parametrize('width', [70, 200])
def test_another_width_splits_no_id_either(listing, width):
    out = printed(listing, f'--max-width={width}')

    assert width - 3 <= widest(out) <= width
    assert UUID in out


def test_an_empty_list_says_so_to_a_person(listing, caplog):
    listing.rows = ()

    assert printed(listing, '-f', 'json') == '[]\n'
    assert printed(listing, '-f', 'value') == ''
    assert caplog.messages == []
    assert printed(listing) == ''
    assert caplog.messages == ['Found none']


def test_a_list_that_failed_is_not_called_empty(listing, caplog):
    listing.rows, listing.exit_code = (), 1

    assert printed(listing) == ''
    assert caplog.messages == []


def test_one_things_text_is_wrapped_and_its_path_is_not():
    path = f'/dev/mapper/carina--vg--fast-{VOLUME.replace("-", "--")}'

    class One(base.ShowOne):
        def take_action(self, args):
            return ('device', 'reason'), (path, 'It broke off. ' * 30)

    out = printed(One(main.App(), None))

    assert widest(out) <= 120
    assert path in out
