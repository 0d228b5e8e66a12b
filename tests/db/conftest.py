import contextlib
import json
import logging
import pathlib
import subprocess
import sys

import pytest

from nova_serials.cmd import main
from tests.db import support
from tests.rigs.databases import databases

SERVERS = ['mariadb', 'postgresql']


def pytest_configure(config):
    config.addinivalue_line(
        'markers', 'not_on(*kinds): tests/dbservers leaves the test out there'
    )


@pytest.fixture(scope='session')
def mariadb():
    with databases.mariadb('--log-bin=binlog', '--server-id=1') as server:
        yield server


@pytest.fixture(scope='session')
def postgresql():
    with databases.postgresql() as server:
        yield server


@pytest.fixture(scope='session')
def sqlite():
    with databases.sqlite() as server:
        yield server


@pytest.fixture(params=[*SERVERS, 'sqlite'])
def server(request):
    """Each kind of database; ``support.only`` narrows them down."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def db(server):
    """An empty cell database of the installed Nova."""
    with contextlib.closing(support.CellDatabase(server)) as database:
        yield database


@pytest.fixture
def cloud(mariadb, tmp_path):
    with contextlib.closing(support.Cloud(mariadb, tmp_path)) as made:
        yield made


@pytest.fixture
def cli(capsys):
    """Run ``nova-serials db`` in this process."""

    def run(*arguments):
        root = logging.getLogger()
        handlers, level = root.handlers[:], root.level
        try:
            code = main.main(['db', *map(str, arguments)])
        finally:
            root.handlers[:] = handlers
            root.setLevel(level)
        output = capsys.readouterr()
        return support.Result(code, output.out, output.err)

    return run


@pytest.fixture(scope='session')
def manage():
    """Run stock nova-manage, or with ``ours`` nova-serials-manage."""
    script = pathlib.Path(__file__).with_name('manage_server.py')
    with subprocess.Popen(
        [sys.executable, '-W', 'ignore', script],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def run(conf, *arguments, ours=False):
            argv = ['--config-file', str(conf), 'db', *arguments]
            print(json.dumps([ours, argv]), file=process.stdin, flush=True)
            return support.Result(*json.loads(process.stdout.readline()))

        yield run
