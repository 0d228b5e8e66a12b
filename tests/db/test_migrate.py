from concurrent import futures
import contextlib
import re
import signal
import uuid

import pytest

from nova_serials.db import migration
from tests.db import support
from tests.db.support import LIVE
from tests.rigs.databases import databases


def counts(result, column='migrated'):
    return {row['cell']: row[column] for row in result.json}


@contextlib.contextmanager
def slow_migration(db, rows=3000):
    """Yield a process that has migrated some rows, and not all."""
    db.add(rows)
    process = support.start('db', 'migrate', *db.args, '--max-rate', '1000')
    try:
        support.wait_until(lambda: db.missing() < rows)
        yield process
    finally:
        process.kill()
        process.wait()


@pytest.mark.parametrize(
    'ids',
    [
        range(1, 1500),
        range(2, 3000, 3),
        range(5, 50_000, 97),
        [1, 2, 3, 200_001, 200_002, 900_000, 900_001],
        [2**31 - 3, 2**31 - 2, 2**31 - 1],
    ],
    ids=['dense', 'galera', 'sparse', 'gaps', 'largest'],
)
def test_every_missing_uuid_is_filled_and_nothing_else_changes(cli, db, ids):
    kept = str(uuid.uuid4())
    db.add(ids=ids[:1], uuid='')
    db.add(ids=ids[1:2], uuid=kept)
    db.add(ids=ids[2::2], deleted=1)
    if ids[3::2]:
        db.add(ids=ids[3::2], tag='live')
    rows = db.rows()

    result = cli('migrate', *db.args, '-f', 'json')

    assert (result.code, result.err) == (0, '')
    assert counts(result) == {db.name: len(ids) - 1}
    db.assert_filled()
    assert db.uuids()[ids[1]] == kept
    assert db.rows() == rows


def test_max_count_has_nova_manages_exit_codes(cli, db):
    db.add(250)
    runs = [
        (cli('migrate', *db.args, '--max-count', 100).code, db.missing())
        for _ in range(4)
    ]
    assert runs == [(1, 150), (1, 50), (1, 0), (0, 0)]


@pytest.mark.parametrize('count', ['0', '-1', 'many', ''])
def test_a_bad_max_count_exits_with_127(cli, count):
    result = cli('migrate', '--connection=sqlite://', f'--max-count={count}')
    result.assert_refused('--max-count', code=127)


@support.only('sqlite')
def test_the_throttle_and_the_progress_bar(cli, db):
    db.add(100)
    with support.statements() as seen:
        result = cli('migrate', *db.args, '--max-rate', 200, '--progress')
    assert sum(statement.startswith('UPDATE') for statement in seen) == 5
    # The bar shows the time taken, the time left and the rate.
    rates = re.findall(r'/100 \[[\d:]+<[\d:]+, +([\d.]+) rows/s', result.err)
    assert 0 < float(rates[-1]) <= 210
    assert '100/100' in result.err


def test_every_cell_is_migrated_from_one_budget(cli, cloud):
    cloud.cell0.add(30)
    cloud.cell1.add(40)
    command = 'migrate', *cloud.args, '-f', 'json'

    planned = cli(*command, '--max-count', 50, '--dry-run')
    assert planned.code == 0
    assert (cloud.cell0.missing(), cloud.cell1.missing()) == (30, 40)
    first = cli(*command, '--max-count', 50)
    assert counts(first) == {'cell0': 30, 'cell1': 20}
    assert counts(planned, 'would_migrate') == counts(first)
    assert counts(cli(*command)) == {'cell0': 0, 'cell1': 20}
    cloud.cell0.assert_filled()
    cloud.cell1.assert_filled()


def test_an_unreachable_cell_is_reported_and_the_others_continue(cli, cloud):
    cloud.map_unreachable()
    cloud.cell1.add(5)
    assert cli('migrate', *cloud.args, '--max-count', 2).code == 1

    result = cli('migrate', *cloud.args, '-f', 'json')

    assert result.code == 2
    assert counts(result) == {'cell0': 0, 'down': 0, 'cell1': 3}
    assert counts(result, 'failed')['down']
    [line] = result.err.splitlines()
    assert 'Cell down: cannot connect' in line
    assert cli('migrate', *cloud.args, '--max-count', 2).code == 2

    assert cli('contract', *cloud.args).code == 1
    status = cli('status', *cloud.args, '-f', 'json')
    assert status.code == 1
    assert counts(status, 'phase') == {
        'cell0': 'contracted',
        'down': 'unreachable',
        'cell1': 'contracted',
    }


def test_a_rerun_finishes_after_a_kill(cli, db):
    with slow_migration(db, rows=10_000) as process:
        process.kill()
    before, rows = db.uuids(), db.rows()
    assert db.missing()

    assert cli('migrate', *db.args).code == 0

    db.assert_filled()
    assigned = {id_: value for id_, value in before.items() if value}
    assert assigned.items() <= db.uuids().items()
    assert db.rows() == rows


@support.servers_only
def test_a_frozen_migration_holds_no_lock(cli, db):
    with slow_migration(db) as process:
        process.send_signal(signal.SIGSTOP)
        assert cli('migrate', *db.args).code == 0
        finished = db.uuids()
        process.send_signal(signal.SIGCONT)
        assert support.finish(process).code == 0
    assert db.uuids() == finished


def test_two_at_once_fill_each_row_once(db):
    db.add(5000)
    with futures.ThreadPoolExecutor() as pool:
        runs = list(pool.map(migration.migrate_cells, [[db.cell]] * 2))
    assert [outcome.error for [outcome] in runs] == [None, None]
    assert sum(outcome.migrated for [outcome] in runs) == 5000
    db.assert_filled()


def cut_off(server, db):
    db.engine.dispose()
    if db.kind == 'postgresql':
        server.execute(
            'SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity '
            f"WHERE datname = '{db.name}'"
        )
        return
    with databases.connect(server.admin_url) as connection:
        for row in connection.exec_driver_sql('SHOW PROCESSLIST').all():
            if row.db == db.name:
                with contextlib.suppress(Exception):  # It left by itself.
                    connection.exec_driver_sql(f'KILL {row.Id}')


@support.servers_only
def test_a_lost_connection_is_made_again(cli, server, db):
    db.add(1000)
    with support.just_before('BETWEEN 201 ', lambda: cut_off(server, db)):
        result = cli('migrate', *db.args)
    assert (result.code, result.err) == (0, '')
    db.assert_filled()


@support.servers_only
def test_a_server_that_stays_away_is_reported(cli, server, db, monkeypatch):
    monkeypatch.setattr(migration, '_CONNECTION_PATIENCE', 0.2)
    db.add(1000)
    hidden = server.socket.with_name('hidden')

    def vanish():
        cut_off(server, db)
        server.socket.rename(hidden)

    try:
        with support.just_before('BETWEEN 201 ', vanish):
            result = cli('migrate', *db.args)
    finally:
        hidden.rename(server.socket)

    result.assert_refused(f'Cell {db.name}', code=2)
    assert db.missing() == 800
    assert cli('migrate', *db.args).code == 0
    db.assert_filled()


@support.servers_only
def test_a_locked_row_is_waited_for_without_holding_others(db):
    db.add(100)
    with (
        futures.ThreadPoolExecutor() as pool,
        db.holding(f"UPDATE {LIVE} SET tag = 'busy' WHERE id = 50"),
    ):
        run = pool.submit(migration.migrate_cells, [db.cell])
        support.wait_until(lambda: db.uuids()[48])
        db.sql(f"UPDATE {LIVE} SET tag = 'free' WHERE id <> 50 AND id < 49")
        assert not run.done()
    assert run.result()[0].error is None
    db.assert_filled()


@support.servers_only
def test_a_row_that_stays_locked_is_reported(cli, db, monkeypatch):
    monkeypatch.setattr(migration, '_LOCK_PATIENCE', 0.2)
    db.add()
    with db.holding(f"UPDATE {LIVE} SET tag = 'busy'"):
        cli('migrate', *db.args).assert_refused('in the way', code=2)


# Galera replicates rows only.
@pytest.mark.not_on('galera')
@support.only('mariadb')
def test_a_statement_based_replica_gets_the_same_uuids(cli, server, db):
    with contextlib.closing(support.CellDatabase(server)) as replica:
        for each in db, replica:
            each.add(ids=[*range(1, 700), *range(1000, 90_000, 100)])
        db.sql('FLUSH BINARY LOGS')
        log = db.sql('SHOW BINARY LOGS')[-1][0]
        url = f'{db.url}&init_command=SET binlog_format = STATEMENT'
        assert cli('migrate', '--connection', url).code == 0

        events = db.sql(f"SHOW BINLOG EVENTS IN '{log}'")
        for event in events:
            if event.Event_type == 'Query':
                replica.sql(event.Info.removeprefix(f'use `{db.name}`; '))

        db.assert_filled()
        assert replica.uuids() == db.uuids()
        assert 'Unsafe' not in server.log.read_text()
