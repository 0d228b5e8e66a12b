"""A scrape beside one "group list", in one run. Needs root.

    python benchmarks/scrape.py [DRIVES VOLUMES]

The default is 64 loop drives with 1,000 volumes. Each volume is the disk of a
server of its own, which is the most work for the count of orphans. Contenders
take turns, and each figure is a median.
"""

import os
import pathlib
import subprocess
import sys
import tempfile
from unittest import mock
import uuid

sys.path.append(str(pathlib.Path(__file__).parents[1]))

import disk_groups

from nova_serials.groups import spec
from nova_serials.servers import disk_lists
from tests.rigs.drives import loop_devices
from tests.rigs.drives import scrapes

ROUNDS = 15
PATIENT = '--timeout=600'


def new_server(host):
    """Make a server's directory, and return the name of its volume."""
    owner = disk_lists.Owner(str(uuid.uuid4()), '0123abcd', 'disk')
    name = disk_lists.volume_name(owner)
    disk_lists.save(
        host.directory / 'instances' / owner.instance,
        {'disk': spec.VolumeSpec(name, 'g', loop_devices.MIB)},
    )
    return name


def measure(host, policy, drives, volumes):
    def command(*argv):
        return subprocess.check_output(
            [scrapes.COMMAND, *argv, f'--config-file={host.config_file}'],
            text=True,
        )

    disk_groups.fill(host, policy, drives, volumes, lambda: new_server(host))
    host.configure(f'[DEFAULT]\nstate_path = {host.directory}\n')
    watch, place = disk_groups.Stopwatch(), scrapes.free_place()
    with scrapes.listening(host, place, PATIENT):
        for _ in range(ROUNDS):
            watch.time('group list', command, 'group', 'list')
            for text in (
                watch.time('metrics', command, 'metrics', PATIENT),
                watch.time('a request to --listen', scrapes.get, place),
            ):
                scraped = scrapes.Scrape(text)
                assert scraped('reading_fresh') == 1
                assert scraped('volumes', state='ready') == volumes
                assert scraped('orphaned_volumes') == 0
    print(f'{policy}, {drives} drives, {volumes} volumes')
    for name in watch.samples:
        ratio = watch[name] / watch['group list']
        print(f'  {name:24}{watch[name]:7.0f} ms   ratio {ratio:.2f}')


def main():
    sizes = sys.argv[1:] or ['64', '1000']
    if len(sizes) != 2 or not all(map(str.isdigit, sizes)):
        sys.exit(__doc__)
    for policy in ('RAW', 'LVM'):
        with (
            tempfile.TemporaryDirectory(dir='/var/tmp') as directory,
            loop_devices.Host(directory) as host,
            mock.patch.dict(os.environ, LVM_SYSTEM_DIR=directory),
        ):
            measure(host, policy, *map(int, sizes))


if __name__ == '__main__':
    main()
