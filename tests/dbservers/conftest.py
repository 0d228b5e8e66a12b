"""MySQL and Galera each take the place of MariaDB in tests/db's fixtures."""

import pytest

from tests.db.conftest import cli  # noqa: F401
from tests.db.conftest import cloud  # noqa: F401
from tests.db.conftest import db  # noqa: F401
from tests.db.conftest import manage  # noqa: F401
from tests.db.conftest import pytest_configure  # noqa: F401
from tests.rigs.databases import mysql_servers


@pytest.fixture(scope='session', params=['mysql', 'galera'])
def service(request):
    with getattr(mysql_servers, request.param)() as started:
        yield started


@pytest.fixture
def mariadb(service):
    service.reset()
    return service


@pytest.fixture
def server(mariadb):
    return mariadb


def pytest_collection_modifyitems(config, items):
    """Leave out the tests of tests/db that are about something else."""
    others = [item for item in items if _is_for_another_server(item)]
    items[:] = [item for item in items if item not in others]
    config.hook.pytest_deselected(items=others)


def _is_for_another_server(item):
    if not item.nodeid.startswith('tests/dbservers/'):
        return False
    params = item.callspec.params if hasattr(item, 'callspec') else {}
    if 'service' not in params or params.get('server', 'mariadb') != 'mariadb':
        return True
    return any(
        params['service'] in mark.args for mark in item.iter_markers('not_on')
    )
