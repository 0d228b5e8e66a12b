# It chooses Nova's threads, which must come before anything else.
import tests.rigs.guests.real_guests  # noqa: F401

# isort: split
import pytest

from tests.groupguests import rig


@pytest.fixture(scope='session')
def host():
    with rig.running() as host:
        yield host


@pytest.fixture(autouse=True)
def _nothing_stays(host):
    yield
    host.reset()
