"""A guest that churns its disk stays in its room, through a live migration."""

import base64
import contextlib
import json

from oslo_utils import uuidutils
import pytest

from nova_serials.flavors import flavor_specs
from tests.cloud import groups
from tests.rigs.cloud import node
from tests.rigs.cloud import server
from tests.rigs.guests import churn
from tests.rigs.guests import tiny_guest

pytestmark = pytest.mark.periodic

SWAP_MIB = 64


@pytest.fixture(scope='module')
def directories(cloud):
    """Give each host the group "files" too, and yield its directory."""
    found = {}
    with contextlib.ExitStack() as stack:
        for name, host in cloud.hosts.items():
            drives = stack.enter_context(groups.with_groups(host))
            found[name] = drives.directory / 'files'
            found[name].mkdir()
            file = json.loads(drives.groups_file.read_text())
            file['diskSelector'].append(
                {'name': 'files', 'policy': 'HOST', 're': [str(found[name])]}
            )
            drives.groups_file.write_text(json.dumps(file))
            host.run('nova-serials', 'group', 'apply')
            host.restart('nova-compute')
        stack.callback(cloud.control.restart, 'nova-scheduler')
        cloud.control.restart('nova-scheduler', groups.SCHEDULER)
        yield found


def two_more_rounds(guest):
    goal = churn.rounds(guest.console()) + 2
    node.wait_until(
        lambda: churn.rounds(guest.console()) >= goal, 'rounds', interval=2
    )


@pytest.mark.parametrize(
    ('group', 'encrypted'), [('fast', 'true'), ('files', 'false')]
)
def test_a_migrated_disk(cloud, directories, tmp_path, group, encrypted):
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
        files = [file.stat() for file in directories[guest.host].glob('*.raw')]
        assert len(files) == (2 if group == 'files' else 0)
        assert all(file.st_blocks * 512 >= file.st_size for file in files)
        if encrypted == 'true':
            # Here the unnamed files are those of a user other than root.
            guest.act('shelve', status='SHELVED_OFFLOADED')
            guest.act('unshelve')
            two_more_rounds(guest)
    finally:
        guest.delete()
