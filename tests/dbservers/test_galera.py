"""What only a cluster does: no lock on one node stops a write on another."""

from concurrent import futures
import contextlib
import uuid

import psutil
import pytest
import sqlalchemy as sa

from nova_serials.db import cells
from nova_serials.db import migration
from nova_serials.objects import disk_mapping
from tests.db import servers
from tests.db import support
from tests.db import test_cells
from tests.db import test_disk_commands
from tests.db.support import LIVE
from tests.dbservers import writers

pytestmark = pytest.mark.not_on('mysql')

disk = test_disk_commands.disk


def lose_certification(server, db, ours, rival):
    """Run ``ours`` on a node that has yet to apply another node's write."""
    here, there, _ = server.nodes
    failures = int(here.status('wsrep_local_cert_failures'))
    sent = int(here.status('wsrep_replicated'))
    with futures.ThreadPoolExecutor() as pool:
        # During a backup, a node takes statements and applies nothing.
        with writers.on(here, db) as backup:
            backup.exec_driver_sql('BACKUP STAGE START')
            backup.exec_driver_sql('BACKUP STAGE BLOCK_DDL')
            with writers.on(there, db) as connection:
                assert connection.exec_driver_sql(rival).rowcount == 1
            run = pool.submit(ours)
            # Our write is sent, and waits behind the rival's.
            support.wait_until(
                lambda: (
                    run.done() or int(here.status('wsrep_replicated')) > sent
                )
            )
        result = run.result()
    assert int(here.status('wsrep_local_cert_failures')) > failures
    return result


def test_the_nodes_listen_on_the_loopback_address_only(server):
    for node in server.nodes:
        assert node.status('wsrep_cluster_size') == '3'
        assert {
            each.laddr.ip
            for each in psutil.Process(node.process.pid).net_connections()
            if each.status == psutil.CONN_LISTEN
        } == {'127.0.0.1'}


def test_a_batch_that_is_not_certified_is_sent_again(cli, server, db):
    db.add(ids=range(1, 101))
    winner = str(uuid.uuid4())
    # Or the server would hide the first failure, by trying again itself.
    url = f'{db.url}&init_command=SET wsrep_retry_autocommit = 0'

    result = lose_certification(
        server,
        db,
        lambda: cli('migrate', '--connection', url, '-f', 'json'),
        f"UPDATE {LIVE} SET uuid = '{winner}' WHERE id = 50",
    )

    assert (result.code, result.err) == (0, '')
    assert result.json[0]['migrated'] == 99
    db.assert_filled()
    assert db.uuids()[50] == winner


def test_a_reader_that_is_not_certified_gets_the_winners_uuid(server, db):
    db.add(ids=[1])
    winner = str(uuid.uuid4())

    mapping = lose_certification(
        server,
        db,
        lambda: disk_mapping.DiskMapping.get_by_id(db.cell, 1),
        f"UPDATE {LIVE} SET uuid = '{winner}'",
    )

    assert mapping.uuid == winner
    assert db.uuids() == {1: winner}


def test_adopt_yields_to_a_task_that_began_on_another_node(server, db, disk):
    instance = servers.Server(db, 'scsi')
    instance.store(instance.entries(held=True))

    result = lose_certification(
        server,
        db,
        lambda: disk(db, 'adopt', instance.uuid),
        "UPDATE instances SET task_state = 'rebooting_hard'",
    )

    assert result.code == 1
    assert 'rebooting_hard' in result.err
    assert instance.metadata == instance.entries(held=True)


def test_a_migration_on_every_node_fills_each_row_once(server, db):
    db.add(5000)
    for node in server.nodes:
        assert len(writers.contents(node, db)) == 5000
    with contextlib.ExitStack() as stack:
        ways = [
            [stack.enter_context(contextlib.closing(cells.from_url(url)))]
            for url in (node.url(db.name) for node in server.nodes)
        ]
        pool = stack.enter_context(futures.ThreadPoolExecutor())
        runs = list(pool.map(migration.migrate_cells, ways))

    assert [outcome.error for [outcome] in runs] == [None] * 3
    assert sum(outcome.migrated for [outcome] in runs) == 5000
    first, *others = (writers.contents(node, db) for node in server.nodes)
    assert others == [first, first]
    db.assert_filled()


@pytest.mark.parametrize('step', ['expand', 'contract'])
def test_a_step_aborts_an_open_transaction_and_does_not_wait(cli, db, step):
    db.add(uuid=str(uuid.uuid4()), tag='old')
    if step == 'expand':
        db.drop('constraint', 'live')

    with db.holding(f"UPDATE {LIVE} SET tag = 'new'") as nova:
        assert cli(step, *db.args).code == 0
        with pytest.raises(sa.exc.OperationalError, match='Deadlock'):
            nova.commit()

    assert db.sql(f'SELECT tag FROM {LIVE}') == [('old',)]


def test_a_node_without_a_quorum_gets_one_line(cli, server, db):
    db.add(10)
    node = server.nodes[2]
    assert len(writers.contents(node, db)) == 10
    node.control("SET GLOBAL wsrep_provider_options = 'gmcast.isolate=1'")
    try:
        support.wait_until(lambda: node.status('wsrep_ready') == 'OFF')
        for command, code in test_cells.COMMANDS.items():
            result = cli(command, '--connection', node.url(db.name))
            result.assert_refused('WSREP has not yet prepared node', code)
    finally:
        node.kill()
    assert db.missing() == 10
