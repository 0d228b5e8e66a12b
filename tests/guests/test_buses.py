"""What a real guest sees, on each bus."""

import dataclasses
import json
import tempfile

import pytest

from nova_serials import guest
from tests.rigs.guests import libvirtd
from tests.rigs.guests import real_guests
from tests.rigs.guests import sightings

ROOT = sightings.LocalDisk('root', 1024, 'system')
DATA = sightings.LocalDisk('ephemeral', 2048, 'data')
LOGS = sightings.LocalDisk('ephemeral', 3072, 'logs')
SWAP = sightings.LocalDisk('swap', 64, 'paging')
UNTAGGED = [dataclasses.replace(d, tag=None) for d in (ROOT, DATA, SWAP)]


@pytest.fixture(scope='module')
def cloud(request):
    """A Nova whose images_type is the parameter."""
    settings = {'libvirt': {'images_type': request.param}}
    with (
        tempfile.TemporaryDirectory(prefix='serials-') as directory,
        libvirtd.Libvirtd(directory) as daemon,
        real_guests.running(directory, daemon.uri, settings) as cloud,
    ):
        yield cloud


@pytest.mark.slow
@pytest.mark.parametrize(
    ('cloud', 'bus', 'disks'),
    [
        # With tags and qcow2, virtio is what the demo's test boots.
        ('flat', 'virtio', UNTAGGED),
        ('flat', 'sata', [ROOT, DATA, LOGS, SWAP]),
        # The config drive takes the fourth of IDE's four places.
        ('qcow2', 'ide', [ROOT, DATA, SWAP]),
        ('qcow2', 'usb', [ROOT, DATA, LOGS, SWAP]),
    ],
    ids=['virtio', 'sata', 'ide', 'usb'],
    indirect=['cloud'],
    scope='module',
)
def test_serials_are_the_bdm_uuids(cloud, bus, disks):
    seen = cloud.observe(cloud.create_server(disks, bus))

    assert len(seen) == len(disks)
    assert sightings.mismatches(seen) == []


@pytest.mark.parametrize('cloud', ['qcow2'], indirect=True)
def test_scsi_serials_stay_with_the_data_through_a_hard_reboot(cloud):
    # The tenant tags one disk, and the flavor the others.
    server = cloud.create_server(
        [*UNTAGGED, LOGS],
        'scsi',
        {f'disk_tag:{disk.kind}': disk.tag for disk in (ROOT, DATA, SWAP)},
    )
    server.disks = (ROOT, DATA, SWAP, LOGS)
    before = cloud.observe(server)
    assert sightings.mismatches(before) == []
    assert len({disk.data_marker for disk in before}) == 4
    # The guest has no Python, so the tool works here on what it reported.
    matches = guest.Matches(
        guest.parse(json.dumps(server.report.metadata).encode()),
        [guest.Disk(d.name, d.serial, {}) for d in server.report.disks],
    )
    links = {disk.tag: disk.guest_device for disk in before}
    assert guest.plan_links(matches) == (links, [])

    cloud.hard_reboot(server)

    assert sightings.changes(before, cloud.observe(server)) == []
