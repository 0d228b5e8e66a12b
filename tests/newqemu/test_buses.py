"""What a real guest sees on each bus, on QEMU 10 and libvirt 11.3."""

import re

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
    server = host.cloud.create_server(DISKS, bus)
    seen = host.cloud.observe(server)

    assert len(seen) == len(DISKS)
    assert sightings.mismatches(seen) == []
    # The daemon that starts a guest writes both versions in the guest's log.
    name = host.daemon.virsh('domname', server.id).strip()
    log = host.daemon.directory / f'var/log/libvirt/qemu/{name}.log'
    assert re.search(
        r'libvirt version: 11\.3\..*qemu version: 10\.', log.read_text()
    )
