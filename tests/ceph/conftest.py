"""The cloud with Ceph: as Nova's default storage, and as the group "ceph".

NOVA_SERIALS_CLOUD must name a cloud of ``tools/cloud up --ceph``.
"""

import pytest

from tests.ceph import guests
from tests.ceph import hosts
from tests.cloud import conftest as clouds
from tests.cloud.conftest import catalog  # noqa: F401
from tests.cloud.conftest import state  # noqa: F401
from tests.rigs.cloud import consoles


@pytest.fixture(scope='session')
def cloud():
    yield from clouds.running(with_ceph=True)


@pytest.fixture(scope='session')
def shared_state(cloud):
    shared = hosts.Hosts(cloud)
    yield shared
    shared.remove_groups()


@pytest.fixture
def images_type():
    """The hosts' default storage. A test can parametrize it."""
    return 'qcow2'


@pytest.fixture
def drives(state):  # noqa: F811
    """Each host's drives, while the default storage is Ceph."""
    return state.use('rbd')


@pytest.fixture
def stage(state, catalog, images_type, request, tmp_path):  # noqa: F811
    """Empty hosts, for guests whose delete must leave nothing in Ceph."""
    failures = request.session.testsfailed
    state.use(images_type)
    state.delete_servers()
    with consoles.Consoles(list(state.cloud.hosts.values())) as logs:
        stage = guests.Stage(state.cloud, catalog, logs, tmp_path)
        stage.wait_for_the_group()
        try:
            yield stage
        finally:
            stage.release()
    if request.session.testsfailed == failures:
        state.delete_servers()
        stage.all(guests.Guest.leaves_nothing, stage.servers)
        assert not [o for o in state.cloud.ceph.objects() if '/rbd_' in o]
