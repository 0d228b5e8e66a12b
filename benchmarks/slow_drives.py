"""Nova's operations beside an erase on a slow drive, in one run. Needs root.

    sudo python benchmarks/slow_drives.py

Nova's services run in this process, on a fake libvirt. The group "hdd" is one
drive that writes 16 MiB a second. The two sides of each ratio take turns, and
each figure is a median. The first round warms the caches, and is left out.
"""

import pathlib
import sys

sys.path.append(str(pathlib.Path(__file__).parents[1]))

import tests.functional.conftest  # noqa: F401

# isort: split

import collections
import contextlib
import statistics
import time
import unittest
from unittest import mock

from nova_serials.groups.policies.raw import policy as raw
from nova_serials.groups.reading import survey
from tests.rigs.drives import library
from tests.rigs.nova import grouped_cloud

ROUNDS = 9
SMALL, LARGE = 1, 100
RESULTS = []


class Benchmark(grouped_cloud.GroupedCloud):
    def setUp(self):
        super().setUp()
        self.add_host(
            throttled=['hdd'], hdd=[LARGE * 1024 + 2], fast=[2200] * 3
        )
        self.host = self.drives['host1']
        (self.slow,) = self.host.slow.values()
        self.samples = collections.defaultdict(list)

    def time(self, name, function, *args):
        start = time.perf_counter()
        result = function(*args)
        self.samples[name].append(time.perf_counter() - start)
        return result

    def compare(self, what, name, peer):
        ours, theirs = (
            statistics.median(self.samples[each][1:]) for each in (name, peer)
        )
        times = f'{ours:5.2f} s {theirs:5.2f} s'
        RESULTS.append(f'{what:44}{times}  ratio {ours / theirs:.2f}')

    def slow_server(self, gib):
        server = self.boot(self.grouped_flavor(gib, root_in='hdd'))
        self.slow.throttle()
        return server

    def end_erase(self):
        assert self.host.door.snapshot().group('hdd').volumes, (
            'The erase had ended already'
        )
        self.slow.throttle(0)
        self.wait_for_eraser()

    def test_delete_and_restart(self):
        for _ in range(1 + ROUNDS):
            for gib in (SMALL, LARGE):
                self.time(('delete', gib), self.slow_server(gib).delete)
                self.time(('restart', gib), self.restart_host)
                self.end_erase()
        for what in ('delete', 'restart'):
            label = f'{what}, {LARGE} GiB against {SMALL} GiB'
            self.compare(label, (what, LARGE), (what, SMALL))

    def test_build(self):
        roles = dict.fromkeys(('root_in', 'ephemeral_in', 'swap_in'), 'fast')
        flavor = self.grouped_flavor(1, 1, 64, **roles)
        for _ in range(1 + ROUNDS):
            self.time('alone', self.boot, flavor).delete()
            self.wait_for_eraser()
            self.slow_server(LARGE).delete()
            self.wait(
                lambda: library.volumes(self.host.door)[0].erased, 'a turn'
            )
            self.time('beside', self.boot, flavor).delete()
            self.end_erase()
        self.compare('build during an erase, against alone', 'beside', 'alone')

        with (
            watch(survey.Survey, 'read') as read,
            watch(raw.RawBackend, 'scan') as scan,
        ):
            self.boot(flavor)
        single = sum(len(disks) == 1 for _, disks, _ in scan)
        RESULTS.append(
            f'a build of three disks: {len(read)} full scans, and '
            f'{single} readings of one drive that holds a new volume'
        )


@contextlib.contextmanager
def watch(owner, name):
    calls, real = [], getattr(owner, name)

    def note(*args):
        calls.append(args)
        return real(*args)

    with mock.patch.object(owner, name, note):
        yield calls


if __name__ == '__main__':
    outcome = unittest.main(exit=False).result
    print(*RESULTS, sep='\n')
    sys.exit(not outcome.wasSuccessful())
