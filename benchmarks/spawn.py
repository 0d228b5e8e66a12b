"""Spawn time on a RAW group beside stock Nova's raw files, in one run.

    sudo python benchmarks/spawn.py

The demo's server (a root, two ephemerals and swap) is built and deleted by
turns on a group of loop devices and with images_type = raw, on real libvirt.
A sample is the wall time of the driver's spawn. The first round, which fills
the image cache and zeroes the new drives, is left out.
"""

import pathlib
import sys

sys.path.append(str(pathlib.Path(__file__).parents[1]))

from tests.rigs.guests import real_guests  # isort: skip

import statistics
import tempfile
import time
from unittest import mock

from nova_serials.flavors import flavor_specs
from nova_serials.virt import driver
from tests.demo import groups
from tests.demo import scenario
from tests.rigs.guests import libvirtd

ROUNDS = 5
ALL_GROUPED = {
    flavor_specs.PREFIX + role: groups.GROUP for role in flavor_specs.ROLES
}
PEERS = {
    'files': None,
    'group': flavor_specs.parse(ALL_GROUPED, 1, 5, 64).specs(),
}


def measure(cloud):
    samples = {name: [] for name in PEERS}
    spawn = driver.LibvirtDriver.spawn

    def timed(*args, **kwargs):
        start = time.monotonic()
        spawn(*args, **kwargs)
        samples[name].append(time.monotonic() - start)

    with mock.patch.object(driver.LibvirtDriver, 'spawn', timed):
        for _ in range(1 + ROUNDS):
            for name in PEERS:
                cloud.delete_server(
                    cloud.create_server(scenario.DISKS, 'virtio', PEERS[name])
                )
    return [statistics.median(times[1:]) for times in samples.values()]


def main():
    with (
        groups.drives() as (_, settings),
        tempfile.TemporaryDirectory(prefix='serials-') as scratch,
        libvirtd.Libvirtd(pathlib.Path(scratch)) as daemon,
        real_guests.running(
            scratch, daemon.uri, settings | {'libvirt': {'images_type': 'raw'}}
        ) as cloud,
    ):
        files, group = measure(cloud)
    print(
        f'raw files {files:.2f} s, RAW group {group:.2f} s, '
        f'ratio {group / files:.2f}'
    )


if __name__ == '__main__':
    main()
