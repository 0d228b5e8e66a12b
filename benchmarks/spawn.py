"""Spawn time on a RAW group beside stock Nova's raw files.

The demo's server (a root, two ephemerals and swap) is built and deleted by
turns on a group of loop devices and with images_type = raw, on real libvirt.
A sample is the wall time of the driver's spawn. The first round, which fills
the image cache and zeroes the new drives, is left out.
"""

from tests.rigs.guests import real_guests  # isort: skip

import pathlib
import tempfile
from unittest import mock

from nova_serials.flavors import flavor_specs
from nova_serials.virt import driver
from tests.demo import groups
from tests.demo import scenario
from tests.rigs.guests import libvirtd

NEEDS = ('root',)
ALL_GROUPED = {
    flavor_specs.PREFIX + role: groups.GROUP for role in flavor_specs.ROLES
}
PEERS = {
    'files': None,
    'spawn': flavor_specs.parse(ALL_GROUPED, 1, 5, 64).specs(),
}


def build_by_turns(bench, cloud):
    spawn = driver.LibvirtDriver.spawn

    def timed(*args, **kwargs):
        bench.time(name, lambda: spawn(*args, **kwargs))

    with mock.patch.object(driver.LibvirtDriver, 'spawn', timed):
        for _ in range(1 + bench.rounds(5)):
            for name in PEERS:
                cloud.delete_server(
                    cloud.create_server(scenario.DISKS, 'virtio', PEERS[name])
                )


def measure(bench):
    with (
        groups.drives() as (_, settings),
        tempfile.TemporaryDirectory(prefix='serials-') as scratch,
        libvirtd.Libvirtd(pathlib.Path(scratch)) as daemon,
        real_guests.running(
            scratch, daemon.uri, settings | {'libvirt': {'images_type': 'raw'}}
        ) as cloud,
    ):
        build_by_turns(bench, cloud)
    bench.drop_warm_up()
    bench.compare('spawn', 'files')
