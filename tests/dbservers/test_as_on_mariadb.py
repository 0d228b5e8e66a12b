"""Every test that tests/db runs on MariaDB, other than those marked not_on."""

# ruff: noqa: F403
import pytest

from tests.db.test_cells import *
from tests.db.test_disk_commands import *
from tests.db.test_manage import *
from tests.db.test_migrate import *
from tests.db.test_objects import *
from tests.db.test_race import *
from tests.db.test_schema import *


@pytest.fixture
def mariadb(mariadb):
    """These tests count on ids 1, 2, 3, where a Galera node uses 1, 4, 7."""
    if mariadb.kind != 'galera':
        yield mariadb
        return
    mariadb.execute('SET GLOBAL wsrep_auto_increment_control = OFF')
    yield mariadb
    mariadb.execute('SET GLOBAL wsrep_auto_increment_control = ON')
