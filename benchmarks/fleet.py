"""The time of ``group list --all-hosts`` in a large cell.

    python benchmarks/fleet.py [--hosts N N] [mariadb|postgresql|sqlite]

Each host has two groups, of twelve drives and of four. A sample is one whole
command with ``-f json``, in a process that has loaded its libraries. Its peer,
in the same rounds, fetches the same rows and parses their JSON.
"""

import argparse
import json
import pathlib
import random
import statistics
import sys
import time

sys.path.append(str(pathlib.Path(__file__).parents[1]))

from tests.db import support
from tests.rigs.databases import databases
from tests.rigs.nova import compute_nodes
from tests.unit.surface import command_line

ROUNDS = 7
KINDS = ('mariadb', 'postgresql', 'sqlite')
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


def measure(urls):
    """Return the median seconds of each contender, for each size."""
    contenders = (ours, lambda url: ours(url, '--fits=90G'), by_hand)
    samples = {count: [[] for _ in contenders] for count in urls}
    for _ in range(ROUNDS):
        for count, url in urls.items():
            for run, times in zip(contenders, samples[count], strict=True):
                start = time.perf_counter()
                run(url)
                times.append(time.perf_counter() - start)
    return {n: list(map(statistics.median, samples[n])) for n in samples}


def statements(url, count):
    with support.statements() as sent:
        assert len(json.loads(ours(url))) == count * len(GROUPS)
    return len(sent)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition('\n')[0])
    parser.add_argument('--hosts', type=int, nargs=2, default=[1000, 10_000])
    parser.add_argument('kinds', nargs='*', default=KINDS)
    args = parser.parse_args()
    few, many = args.hosts
    for kind in args.kinds:
        with getattr(databases, kind)() as server:
            urls = {
                n: server.create_database(schema='cell') for n in args.hosts
            }
            for count, url in urls.items():
                fill(url, count)
            sent = {n: statements(url, n) for n, url in urls.items()}
            medians = measure(urls)
        for count, (whole, fits, peer) in medians.items():
            print(
                f'{kind}, {count:,} hosts: {whole * 1000:.0f} ms, with --fits '
                f'{fits * 1000:.0f} ms, {sent[count]} statements; by hand '
                f'{peer * 1000:.0f} ms (ratio {whole / peer:.1f})'
            )
        print(
            f'{kind}: {many / few:g} times the hosts take '
            f'{medians[many][0] / medians[few][0]:.1f} times as long',
            flush=True,
        )


if __name__ == '__main__':
    main()
