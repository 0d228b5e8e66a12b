"""Root, ephemeral and swap disks on Ceph keep their serials."""

import pytest

from tests.cloud import test_operations as operations
from tests.cloud.test_operations import keeper  # noqa: F401
from tests.rigs.cloud import ceph


def live_migration(guest):
    with operations.changing_host(guest):
        guest.act('os-migrateLive', {'host': None, 'block_migration': 'auto'})
    operations.soft_reboot(guest)


STEPS = {'live migration': live_migration} | {
    name: operations.STEPS[name]
    for name in (
        *('hard reboot', 'snapshot', 'rebuild'),
        *('resize and confirm', 'evacuate'),
    )
}


@pytest.mark.parametrize('name', STEPS)
def test_serials_stay_with_their_disks(cloud, drives, keeper, name):  # noqa: F811
    with keeper.lend() as guest:
        STEPS[name](guest)
        markers = guest.look()
        fates = guest.fates(markers)
        assert set(fates.values()) <= {'kept', 'new'}
        assert fates['data'] == ('new' if name == 'rebuild' else 'kept')
        assert ceph.images(cloud, guest.id) >= {
            *('disk', 'disk.eph0', 'disk.eph1', 'disk.swap')
        }
        guest.markers = markers
    if name == 'evacuate':
        # On Ceph, stock Nova cannot migrate it live to the host that it left.
        keeper.discard()
