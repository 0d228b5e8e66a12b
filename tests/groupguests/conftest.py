# For its imports, which must come before anything else.
import tests.functional.conftest  # noqa: F401

# isort: split
import pytest

from tests.groupguests import rig


@pytest.fixture(scope='session')
def host():
    with rig.running() as host:
        yield host


@pytest.fixture(autouse=True)
def _no_server_stays(host):
    yield
    host.delete_servers()
