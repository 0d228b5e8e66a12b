"""What a real guest sees on each bus, on QEMU 10."""

import pytest

from tests.rigs.guests import sightings

DISKS = (
    sightings.LocalDisk('root', 1024, 'system'),
    sightings.LocalDisk('ephemeral', 2048, 'data'),
    sightings.LocalDisk('swap', 64, 'paging'),
)


@pytest.mark.parametrize(
    'bus',
    [
        'virtio',
        'scsi',
        pytest.param('sata', marks=pytest.mark.periodic),
        pytest.param('ide', marks=pytest.mark.periodic),
        pytest.param('usb', marks=pytest.mark.periodic),
    ],
)
def test_serials_are_the_bdm_uuids(host, bus):
    seen = host.cloud.observe(host.cloud.create_server(DISKS, bus))

    assert len(seen) == len(DISKS)
    assert sightings.mismatches(seen) == []
