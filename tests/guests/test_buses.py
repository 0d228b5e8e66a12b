"""What a real guest sees, on each bus."""

import contextlib
import dataclasses

import pytest

from tests.rigs import libvirtd
from tests.rigs import real_guests
from tests.rigs import sightings

ROOT = sightings.LocalDisk('root', 1024, 'system')
DATA = sightings.LocalDisk('ephemeral', 2048, 'data')
LOGS = sightings.LocalDisk('ephemeral', 3072, 'logs')
SWAP = sightings.LocalDisk('swap', 64, 'paging')
UNTAGGED = [dataclasses.replace(d, tag=None) for d in (ROOT, DATA, SWAP)]


@pytest.fixture
def start_nova(short_tmp_path):
    with contextlib.ExitStack() as stack:
        daemon = stack.enter_context(libvirtd.Libvirtd(short_tmp_path))
        yield lambda **settings: stack.enter_context(
            real_guests.running(short_tmp_path, daemon.uri, settings)
        )
        # pytest shows this if the test failed.
        print(daemon.log.read_text(errors='replace'))


@pytest.mark.parametrize(
    ('bus', 'images_type', 'disks'),
    [
        # With tags and qcow2, virtio is what the demo's test boots.
        ('virtio', 'raw', UNTAGGED),
        ('sata', 'flat', [ROOT, DATA, LOGS, SWAP]),
        # The config drive takes the fourth of IDE's four places.
        ('ide', 'qcow2', [ROOT, DATA, SWAP]),
        # Slow, over USB 1.1: syslinux stalls on q35's xHCI controller.
        ('usb', 'qcow2', [ROOT, DATA, LOGS, SWAP]),
    ],
    ids=['virtio', 'sata', 'ide', 'usb'],
)
def test_serials_are_the_bdm_uuids(start_nova, bus, images_type, disks):
    cloud = start_nova(libvirt={'images_type': images_type})

    seen = cloud.observe(cloud.create_server(disks, bus))

    assert len(seen) == len(disks)
    assert sightings.mismatches(seen) == []


def test_scsi_serials_stay_with_the_data_through_a_hard_reboot(start_nova):
    cloud = start_nova(libvirt={'images_type': 'qcow2'})
    server = cloud.create_server([ROOT, DATA, LOGS, SWAP], 'scsi')
    before = cloud.observe(server)
    assert sightings.mismatches(before) == []
    assert len({disk.data_marker for disk in before}) == 4

    cloud.hard_reboot(server)

    assert sightings.changes(before, cloud.observe(server)) == []
