"""A guest that churns its disk stays in its room, through a live migration."""

import base64

from oslo_utils import uuidutils
import pytest

from nova_serials.flavors import flavor_specs
from tests.rigs.cloud import node
from tests.rigs.cloud import server
from tests.rigs.guests import churn
from tests.rigs.guests import tiny_guest

pytestmark = pytest.mark.periodic

SWAP_MIB = 64


def two_more_rounds(guest):
    goal = churn.rounds(guest.console()) + 2
    node.wait_until(
        lambda: churn.rounds(guest.console()) >= goal, 'rounds', interval=2
    )


@pytest.mark.parametrize(
    ('group', 'encrypted'), [('fast', 'true'), ('files', 'false')]
)
def test_a_migrated_disk(
    cloud, drives, no_servers, tmp_path, group, encrypted
):
    (tmp_path / 'image').write_bytes(churn.image())
    image = cloud.client.create_image('churn', tmp_path / 'image')
    asked = {f'disk_group:{role}': group for role in ('root', 'swap')}
    asked['disk_group:encrypted'] = encrypted
    flavor = cloud.client.create_flavor(
        uuidutils.generate_uuid(),
        tiny_guest.MEMORY_MB,
        swap=SWAP_MIB,
        specs=flavor_specs.parse(asked, 1, 0, SWAP_MIB).specs(),
    )
    script = base64.b64encode(churn.SCRIPT.encode()).decode()
    guest = server.Server(
        cloud.client, 'churn', image, flavor, user_data=script
    )
    try:
        guest.wait()
        two_more_rounds(guest)

        guest.act('os-migrateLive', {'host': None, 'block_migration': 'auto'})

        two_more_rounds(guest)
        files = [
            file.stat() for file in drives[guest.host].files.glob('*.raw')
        ]
        assert len(files) == (2 if group == 'files' else 0)
        assert all(file.st_blocks * 512 >= file.st_size for file in files)
        if encrypted == 'true':
            # Here the unnamed files are those of a user other than root.
            guest.act('shelve', status='SHELVED_OFFLOADED')
            guest.act('unshelve')
            two_more_rounds(guest)
    finally:
        guest.delete()
