"""The steps beside Nova's writes, with our command or a server killed."""

import contextlib
import signal

import pytest

from tests.db import support
from tests.db import test_migrate
from tests.db import test_schema
from tests.dbservers import writers

ROWS = 6000

# The server has the statement, and nobody is left to read its answer.
DIE_IN_ALTER = """
import os, signal, sys
import pymysql
from nova_serials.cmd import main
send = pymysql.Connection._execute_command
def send_and_die(connection, command, sql):
    send(connection, command, sql)
    if sql[:5] in ('ALTER', b'ALTER'):
        os.kill(os.getpid(), signal.SIGKILL)
pymysql.Connection._execute_command = send_and_die
main.main(sys.argv[1:])
"""


def kill_in_alter(db, step):
    process = support.start(
        '-c', DIE_IN_ALTER, 'db', step, *db.args, program='python'
    )
    result = support.finish(process)
    assert result.code == -signal.SIGKILL, result
    altering = (
        "SELECT 1 FROM information_schema.processlist WHERE info LIKE 'ALTER%'"
    )
    support.wait_until(lambda: not db.sql(altering))


def assigned(db):
    return {(id_, value) for id_, value in db.uuids().items() if value}


def test_every_step_is_killed_and_repeated_beside_writers(cli, server, db):
    novas = db.describe()
    db.add(ROWS)
    db.drop(*test_schema.EVERYTHING)

    with writers.Writers(server, db, know_uuids=False).running() as nova:
        kill_in_alter(db, 'expand')
        assert cli('expand', *db.args).code == 0
        nova.advance()
        nova.know_uuids = True
        nova.advance()

        left = db.missing()
        process = support.start('db', 'migrate', *db.args, '--max-rate=1000')
        with process, contextlib.ExitStack() as stack:
            stack.callback(process.kill)
            support.wait_until(lambda: db.missing() < left - ROWS // 2)
        before = assigned(db)
        assert db.missing()
        assert cli('migrate', *db.args).code == 0

        kill_in_alter(db, 'contract')
        assert cli('contract', *db.args).code == 0
        assert test_schema.status(cli, db) == ('contracted', 0, None)

    nova.assert_nothing_is_lost()
    db.assert_filled()
    assert before <= assigned(db)
    assert db.describe() == test_schema.contracted(novas)


@pytest.mark.not_on('mysql')
@pytest.mark.parametrize('victim', [0, 2], ids=['ours', 'another'])
def test_a_migration_outlives_a_node(cli, server, db, victim):
    db.add(ROWS)
    before = set()

    def kill():
        before.update(assigned(db))
        db.engine.dispose()
        server.nodes[victim].kill()
        server.lead_to(server.nodes[1])

    with writers.Writers(server, db, know_uuids=True).running() as nova:
        with support.just_before('SET uuid = SUBSTR', kill, skip=2):
            result = cli('migrate', *db.args)
        assert (result.code, result.err) == (0, '')
        assert server.nodes[1].status('wsrep_cluster_size') == '2'
        assert cli('contract', *db.args).code == 0
        server.nodes[victim].start()

    nova.assert_nothing_is_lost()
    db.assert_filled()
    assert before <= assigned(db)
    for node in server.nodes:
        status = cli('status', '--connection', node.url(db.name), '-f', 'json')
        assert test_migrate.counts(status, 'phase') == {db.name: 'contracted'}


@pytest.mark.not_on('galera')
def test_a_rerun_finishes_after_the_server_crashed(cli, server, db):
    db.add(ROWS)
    [node] = server.nodes
    before = set()

    def kill():
        before.update(assigned(db))
        db.engine.dispose()
        node.kill()

    with writers.Writers(server, db, know_uuids=True).running() as nova:
        with support.just_before('SET uuid = SUBSTR', kill, skip=2):
            result = cli('migrate', *db.args)
        result.assert_refused('once the server answers', code=2)
        node.start()
        assert db.missing()
        assert cli('migrate', *db.args).code == 0

    nova.assert_nothing_is_lost()
    db.assert_filled()
    assert before <= assigned(db)
