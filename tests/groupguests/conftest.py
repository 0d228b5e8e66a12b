# It chooses Nova's threads, which must come before anything else.
import tests.rigs.guests.real_guests  # noqa: F401

# isort: split
import pytest

from tests.groupguests import rig
from tests.rigs.ceph.fixtures import ceph  # noqa: F401
from tests.rigs.ceph.fixtures import running_ceph  # noqa: F401


@pytest.fixture(scope='session')
def host():
    with rig.running() as host:
        yield host


@pytest.fixture(autouse=True)
def _nothing_stays(host):
    yield
    host.reset()


@pytest.fixture
def ceph_host(host, ceph):  # noqa: F811
    """The host, which for this test also has the group "ceph"."""
    with host.with_ceph(ceph):
        yield host
