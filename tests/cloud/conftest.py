"""One cloud for the whole suite.

To use one that ``tools/cloud up`` left running, name its directory in
NOVA_SERIALS_CLOUD.
"""

import os
import secrets
import shutil
import tempfile

import pytest

from tests.cloud import hosts as states
from tests.cloud.matrix import kinds
from tests.rigs.cloud import deployment


@pytest.fixture(scope='session')
def like_kolla():
    return True


@pytest.fixture(scope='session')
def cloud(like_kolla):
    yield from running(like_kolla=like_kolla)


def running(**options):
    if directory := os.environ.get('NOVA_SERIALS_CLOUD'):
        yield deployment.Cloud(directory)
        return
    # The user "nova" cannot reach pytest's own directories.
    name = f'nova-serials-cloud-{secrets.token_hex(4)}'
    cloud = deployment.Cloud(os.path.join(tempfile.gettempdir(), name))
    cloud.up(**options)
    try:
        yield cloud
    finally:
        cloud.down()
        # The logs stay; the images and databases are too big to.
        for machine in cloud.nodes.values():
            shutil.rmtree(machine.directory / 'var')


@pytest.fixture(scope='session')
def shared_state(cloud):
    hosts = states.Hosts(cloud)
    yield hosts
    hosts.remove_groups()


@pytest.fixture
def state(shared_state, request):
    """The hosts' state, which is reset if the test fails."""
    failures = request.session.testsfailed
    yield shared_state
    if request.session.testsfailed > failures:
        shared_state.reset()


@pytest.fixture
def drives(state):
    return state.add_groups()


@pytest.fixture
def no_servers(state):
    state.delete_servers()


@pytest.fixture(scope='session')
def catalog(cloud, tmp_path_factory):
    return kinds.Catalog(cloud.client, tmp_path_factory.mktemp('stamper'))
