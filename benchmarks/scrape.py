"""A scrape beside one "group list".

There are 64 loop drives with 1,000 volumes. Each volume is the disk of a
server of its own, which is the most work for the count of orphans. Contenders
take turns, and each figure is a median.
"""

import subprocess
import uuid

from benchmarks.harness import filled_groups
from nova_serials.groups import naming
from nova_serials.groups import spec
from nova_serials.servers import disk_lists
from tests.rigs.drives import loop_devices
from tests.rigs.drives import scrapes

NEEDS = ('root',)
PARTS = ('raw', 'lvm')
PATIENT = '--timeout=600'


def new_server(host):
    """Make a server's directory, and return the name of its volume."""
    owner = naming.Owner(str(uuid.uuid4()), '0123abcd', 'disk')
    name = owner.volume
    disk_lists.save(
        host.directory / 'instances' / owner.instance,
        {'disk': spec.VolumeSpec(name, 'g', loop_devices.MIB)},
    )
    return name


def compare(case, host, volumes, rounds):
    def command(*argv):
        return subprocess.check_output(
            [scrapes.COMMAND, *argv, f'--config-file={host.config_file}'],
            text=True,
        )

    host.configure(f'[DEFAULT]\nstate_path = {host.directory}\n')
    place = scrapes.free_place()
    with scrapes.listening(host, place, PATIENT):
        for _ in range(rounds):
            case.time('group_list', command, 'group', 'list')
            for text in (
                case.time('metrics', command, 'metrics', PATIENT),
                case.time('request', scrapes.get, place),
            ):
                scraped = scrapes.Scrape(text)
                assert scraped('reading_fresh') == 1
                assert scraped('volumes', state='ready') == volumes
                assert scraped('orphaned_volumes') == 0
    case.compare('metrics', 'group_list')
    case.compare('request', 'group_list')


def measure(bench):
    drives, volumes = bench.size((64, 1000), (2, 4))
    for policy in bench.options.parts:
        with filled_groups.host(policy, drives, volumes, new_server) as host:
            compare(bench.case(policy), host, volumes, bench.rounds(15))
