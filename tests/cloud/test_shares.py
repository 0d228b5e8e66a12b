"""A guest has the I/O share of the host that it is on."""

import json

from oslo_utils import units
from oslo_utils import uuidutils
import pytest

from nova_serials.flavors import flavor_specs
from tests.cloud import grouped_guest
from tests.rigs.cloud import node
from tests.rigs.cloud import writer

pytestmark = pytest.mark.periodic

GROUP = 'wide'
DRIVE_GIB = 32
#: What the group's drive can do on each host: requests, and bytes.
SPEEDS = {'host1': (64_000, 4 * units.Gi), 'host2': (96_000, 3 * units.Gi)}


@pytest.fixture
def speed(drives, no_servers):
    """Yield a way to set the group's keys on a host, or to take them off."""
    before = {n: each.groups_file.read_text() for n, each in drives.items()}

    def speed(host, *figures):
        content = json.loads(before[host])
        (entry,) = (e for e in content['diskSelector'] if e['name'] == GROUP)
        entry |= zip(('iops', 'bandwidth'), figures, strict=False)
        path = drives[host].groups_file
        path.with_suffix('.new').write_text(json.dumps(content))
        path.with_suffix('.new').replace(path)

    yield speed
    for host in drives:
        speed(host)


def specs(gib):
    return flavor_specs.parse({'disk_group:root': GROUP}, gib, 0, 0).specs()


def limits(guest, which):
    lines = guest.virsh('blkdeviotune', 'vda', which).splitlines()
    found = dict(line.replace(' ', '').split(':') for line in lines if line)
    return [int(found[f'total_{unit}_sec']) for unit in ('iops', 'bytes')]


def has_share(guest, host, gib):
    """QEMU and the saved domain have the share of so many GiB, or no limit."""
    share = [0.9 * each * gib / DRIVE_GIB for each in SPEEDS[host]]
    # The drive's own label takes a little of its room.
    expected = pytest.approx(share, rel=0.01)
    assert guest.host == host
    node.wait_until(
        lambda: all(
            limits(guest, which) == expected
            for which in ('--live', '--config')
        ),
        f'the limits on {host} to be {share}',
        timeout=60,
    )
    guest.keeps_writing(host)


def test_a_share_follows_migrations_and_resizes(cloud, speed, tmp_path):
    for host, figures in SPEEDS.items():
        speed(host, *figures)
    guest = writer.Writer(cloud, tmp_path, specs(1))
    larger = {
        'flavorRef': cloud.client.create_flavor(
            uuidutils.generate_uuid(), writer.RAM_MIB, 2, specs=specs(2)
        )
    }
    has_share(guest, 'host1', 1)

    guest.act('os-migrateLive', grouped_guest.LIVE)
    has_share(guest, 'host2', 1)
    guest.act('resize', larger, status='VERIFY_RESIZE')
    has_share(guest, 'host1', 2)
    guest.act('revertResize')
    has_share(guest, 'host2', 1)

    speed('host1')
    guest.act('resize', larger, status='VERIFY_RESIZE')
    has_share(guest, 'host1', 0)
    guest.act('revertResize')
    has_share(guest, 'host2', 1)
    guest.act('os-migrateLive', grouped_guest.LIVE)
    has_share(guest, 'host1', 0)
    guest.act('os-migrateLive', grouped_guest.LIVE)
    has_share(guest, 'host2', 1)
    guest.delete()
