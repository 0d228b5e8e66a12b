"""The time of "group list --all-hosts" with 1,000 and 10,000 hosts.

Each host has two groups, of twelve drives and of four. A sample is one whole
command with ``-f json``, in a process that has loaded its libraries. Its peer,
in the same rounds, fetches the same rows and parses their JSON.
"""

import json
import random

from tests.db import support
from tests.rigs.databases import databases
from tests.rigs.nova import compute_nodes
from tests.unit.surface import command_line

PARTS = ('mariadb', 'postgresql', 'sqlite')
GROUPS = {'bulk': 12, 'fast': 4}


def fill(url, count):
    generator = random.Random(0)
    hosts = {f'host{number}': {} for number in range(count)}
    for stats in hosts.values():
        for name, drives in GROUPS.items():
            free = [generator.randint(0, 100) for _ in range(drives)]
            stats |= compute_nodes.stats(name, *free)
    compute_nodes.add(url, hosts)


def ours(url, *options):
    argv = ('group', 'list', '--all-hosts', '-f', 'json', '--connection', url)
    code, out, err = command_line.run('nova-serials', *argv, *options)
    assert code == 0, err
    return out


def by_hand(url):
    with databases.connect(url) as connection:
        rows = connection.exec_driver_sql(
            'SELECT host, stats FROM compute_nodes WHERE deleted = 0'
        )
        return {host: json.loads(stats) for host, stats in rows}


def statements(url, count):
    with support.statements() as sent:
        assert len(json.loads(ours(url))) == count * len(GROUPS)
    return len(sent)


def on_server(bench, kind, server):
    cells = []
    for count in bench.size((1000, 10_000), (10, 100)):
        url = server.create_database(schema='cell')
        fill(url, count)
        case = bench.case(kind, count, 'hosts')
        case.report('statements', statements(url, count))
        cells.append((case, url))
    for _ in range(bench.rounds(7)):
        for case, url in cells:
            case.time('list', ours, url)
            case.time('fits', ours, url, '--fits=90G')
            case.time('by_hand', by_hand, url)
    for case, _ in cells:
        case.compare('list', 'by_hand')
        case.report_medians('fits')
    few, many = (case.median('list') for case, _ in cells)
    bench.report(f'{kind}_list_at_10x', many / few)


def measure(bench):
    for kind in bench.options.parts:
        with getattr(databases, kind)() as server:
            on_server(bench, kind, server)
