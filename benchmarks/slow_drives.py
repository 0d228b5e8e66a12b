"""Nova's operations beside an erase on a slow drive.

Nova's services run in this process, on a fake libvirt. The group "hdd" is one
drive that writes 16 MiB a second. The two sides of each ratio take turns, and
each figure is a median. The first round warms the caches, and is left out.
"""

import tests.functional.conftest  # noqa: F401

# isort: split

import contextlib
from unittest import mock

from benchmarks.harness import places
from nova_serials.groups.policies.raw import policy as raw
from nova_serials.groups.reading import survey
from tests.rigs.drives import library
from tests.rigs.nova import grouped_cloud

NEEDS = ('root',)
LARGE_GIB = 100


class Cloud(grouped_cloud.GroupedCloud):
    def setUp(self):
        super().setUp()
        self.add_host(
            throttled=['hdd'], hdd=[LARGE_GIB * 1024 + 2], fast=[2200] * 3
        )
        self.host = self.drives['host1']
        (self.slow,) = self.host.slow.values()

    def slow_server(self, gib):
        server = self.boot(self.grouped_flavor(gib, root_in='hdd'))
        self.slow.throttle()
        return server

    def end_erase(self):
        left = self.host.door.overview().group('hdd').volumes
        assert left, 'The erase had ended already'
        self.slow.throttle(0)
        self.wait_for_eraser()


def delete_and_restart(cloud, bench):
    delete, restart = bench.case('delete'), bench.case('restart')
    for _ in range(1 + bench.rounds(9)):
        for name, gib in ('small', 1), ('large', bench.size(LARGE_GIB, 2)):
            delete.time(name, cloud.slow_server(gib).delete)
            restart.time(name, cloud.restart_host)
            cloud.end_erase()
    for case in delete, restart:
        case.drop_warm_up()
        case.compare('large', 'small')


def build(cloud, bench):
    case = bench.case('build')
    roles = dict.fromkeys(('root_in', 'ephemeral_in', 'swap_in'), 'fast')
    flavor = cloud.grouped_flavor(1, 1, 64, **roles)
    for _ in range(1 + bench.rounds(9)):
        case.time('alone', cloud.boot, flavor).delete()
        cloud.wait_for_eraser()
        cloud.slow_server(bench.size(LARGE_GIB, 2)).delete()
        cloud.wait(
            lambda: library.volumes(cloud.host.door)[0].erased, 'the erase'
        )
        case.time('during_erase', cloud.boot, flavor).delete()
        cloud.end_erase()
    case.drop_warm_up()
    case.compare('during_erase', 'alone')

    with (
        spy(survey.Survey, 'read') as read,
        spy(raw.RawBackend, 'scan') as scan,
    ):
        cloud.boot(flavor)
    case.report('full_scans', len(read))
    case.report('scans_of_one_drive', sum(len(a[1]) == 1 for a in scan))


@contextlib.contextmanager
def spy(owner, name):
    """Yield the arguments of each call of a method."""
    calls, real = [], getattr(owner, name)

    def note(*args):
        calls.append(args)
        return real(*args)

    with mock.patch.object(owner, name, note):
        yield calls


def measure(bench):
    for part in delete_and_restart, build:
        places.in_nova(Cloud, part, bench)
