import sqlite3
import uuid

import pytest
import sqlalchemy as sa

from tests.db import support
from tests.db.support import LIVE
from tests.rigs.databases import databases

EVERYTHING = ('constraint', 'live', 'shadow')


def status(cli, db):
    [row] = cli('status', *db.args, '-f', 'json').json
    return row['phase'], row['rows_left'], row['next_step']


def contracted(described):
    column_type, _ = described[LIVE]['uuid']
    return {
        **described,
        LIVE: {**described[LIVE], 'uuid': (column_type, False)},
    }


def run_script(db, text):
    if db.kind == 'sqlite':
        sqlite3.connect(db.name).executescript(text).connection.close()
        return
    with databases.connect(db.url) as connection:
        for statement in filter(str.strip, text.split(';\n')):
            connection.exec_driver_sql(statement)


@pytest.mark.parametrize(
    'absent',
    [EVERYTHING, ('constraint', 'live'), ('constraint',), ('shadow',)],
    ids='+'.join,
)
def test_expand_ends_with_novas_own_schema(cli, db, absent):
    novas = db.describe()
    db.add(3, tag='kept')
    rows = db.rows()
    db.drop(*absent)
    phase = 'unexpanded' if absent == EVERYTHING else 'expanding'
    assert status(cli, db) == (phase, 3, 'nova-serials db expand')

    assert cli('expand', *db.args).code == 0

    assert db.describe() == novas
    assert db.rows() == rows


def test_a_step_that_was_taken_sends_no_ddl(cli, db):
    cli('contract', *db.args)
    with support.statements() as seen:
        for command in 'expand', 'contract':
            assert 'nothing to do' in cli(command, *db.args).out
            assert 'Nothing to do' in cli(command, *db.args, '--sql').out
    assert not [s for s in seen if s.startswith(('ALTER', 'CREATE', 'DROP'))]


def test_expand_takes_empty_uuids_for_missing_and_refuses_twins(cli, db):
    db.drop('constraint')
    twin = str(uuid.uuid4())
    db.add(ids=[1, 2], uuid='')
    db.add(ids=[3, 4], uuid=twin)
    cli('expand', *db.args).assert_refused(twin)

    db.sql(f'DELETE FROM {LIVE} WHERE id = 4')
    assert cli('expand', *db.args).code == 0
    assert db.uuids() == {1: None, 2: None, 3: twin}


def test_status_leads_through_every_step_and_back(cli, db):
    db.add(2)
    nullable = db.describe()
    assert status(cli, db) == ('expanded', 2, 'nova-serials db migrate')
    cli('migrate', *db.args)
    assert status(cli, db) == ('migrated', 0, 'nova-serials db contract')
    before = db.rows(), db.uuids()

    assert cli('contract', *db.args).code == 0
    assert status(cli, db) == ('contracted', 0, None)
    assert db.describe() == contracted(nullable)
    with pytest.raises(sa.exc.DBAPIError):
        db.add(uuid=None)

    assert cli('contract', *db.args, '--undo').code == 0
    assert db.describe() == nullable
    assert (db.rows(), db.uuids()) == before


@support.only('sqlite')
def test_status_tells_people_that_contract_is_optional(cli, db):
    db.add()
    assert 'optional' not in cli('status', *db.args).out
    cli('migrate', *db.args)
    table = ('status', *db.args, '--long')
    assert 'optional: nova-serials db contract' in cli(*table).out

    db.set_legacy_version(362)
    assert 'optional, before db contract: up' in cli(*table).out

    db.sql('UPDATE migrate_version SET version = 378')
    cli('contract', *db.args)
    assert 'optional' not in cli('status', *db.args).out


@support.only('sqlite')
def test_status_gives_scripts_the_bare_command(cli, db):
    step = 'nova-serials db contract'
    result = cli('status', *db.args, '-f', 'json')
    assert (result.code, result.err) == (0, '')
    assert result.json == [
        {
            'cell': db.name,
            'cell_uuid': None,
            'phase': 'migrated',
            'rows_left': 0,
            'next_step': step,
        }
    ]
    for output, ending in (
        ('value', f' 0 {step}\n'),
        ('csv', f',0,"{step}"\n'),
        ('yaml', f'next_step: {step}\n'),
    ):
        assert ending in cli('status', *db.args, '-f', output).out


@pytest.mark.parametrize('command', ['status', 'contract'])
def test_the_help_says_that_contract_is_optional(command):
    result = support.finish(support.start('db', command, '--help'))
    description = result.out.partition('\n\n')[2].partition('options:')[0]
    assert 'optional' in description.lower()


@pytest.mark.parametrize(
    'row', [{}, {'uuid': ''}, {'deleted': 1}], ids=['null', 'empty', 'deleted']
)
def test_contract_refuses_while_a_row_lacks_a_uuid(cli, db, row):
    db.add(**row)
    before = db.describe(), db.uuids()
    for more in [], ['--sql']:
        cli('contract', *db.args, *more).assert_refused('db migrate')
    assert (db.describe(), db.uuids()) == before


def test_pike_is_expanded_and_migrated_but_not_contracted(cli, db):
    db.add(3)
    db.make_pike()
    cli('migrate', *db.args).assert_refused('db expand', code=2)
    cli('contract', *db.args).assert_refused('db expand')
    assert cli('expand', *db.args).code == 0
    assert cli('migrate', *db.args).code == 0
    db.assert_filled()
    before = db.describe()

    cli('contract', *db.args).assert_refused('Queens')

    assert db.describe() == before
    assert status(cli, db)[2] == 'upgrade Nova to Queens or later'


def test_contract_waits_for_the_last_old_conductor(cli, db):
    db.set_legacy_version(378)
    binary = db.engine.dialect.identifier_preparer.quote('binary')
    db.sql(
        f'INSERT INTO services (host, {binary}, version, deleted, '
        "report_count) VALUES ('ctl1', 'nova-conductor', 22, 0, 0), "
        "('cmp1', 'nova-compute', 22, 0, 0)"
    )
    cli('contract', *db.args).assert_refused('nova-conductor on ctl1')
    db.sql("UPDATE services SET version = 30 WHERE host = 'ctl1'")
    assert cli('contract', *db.args).code == 0


@support.only('sqlite')
def test_contract_refuses_a_nova_of_unknown_age(cli, db):
    db.sql('DROP TABLE alembic_version')
    cli('contract', *db.args).assert_refused('db sync')


@support.servers_only
def test_a_null_that_slips_in_stops_contract_cleanly(cli, db):
    before = db.describe()
    with support.just_before('ALTER TABLE', db.add):
        result = cli('contract', *db.args)
    result.assert_refused(f'Cell {db.name}')
    assert db.describe() == before
    assert db.uuids() == {1: None}


@support.only('postgresql')
@pytest.mark.parametrize(
    ('more', 'phase'), [([], 'contracted'), (['--undo'], 'migrated')]
)
def test_a_half_done_contract_is_finished_or_undone(cli, db, more, phase):
    db.sql(
        f'ALTER TABLE {LIVE} ADD CONSTRAINT nova_serials_uuid_not_null '
        'CHECK (uuid IS NOT NULL) NOT VALID'
    )
    assert status(cli, db)[0] == 'contracting'
    assert 'to finish, or with --undo' in cli('status', *db.args, '--long').out
    assert cli('contract', *db.args, *more).code == 0
    assert status(cli, db)[0] == phase
    assert db.describe()[LIVE, 'check_constraints'] == []


@support.only('mariadb')
def test_contract_keeps_the_columns_collation(cli, db):
    db.sql(f'ALTER TABLE {LIVE} MODIFY uuid VARCHAR(36) COLLATE latin1_bin')
    before = db.describe()
    assert cli('contract', *db.args).code == 0
    assert db.describe() == contracted(before)


def test_sql_changes_nothing_and_does_the_step_when_run(cli, db):
    novas = db.describe()
    db.drop(*EVERYTHING)
    for command, wanted in (
        (['expand'], novas),
        (['contract'], contracted(novas)),
        (['contract', '--undo'], novas),
    ):
        before = db.describe()
        result = cli(*command, *db.args, '--sql')
        assert db.describe() == before
        assert 'timeout' in result.out
        run_script(db, result.out)
        assert db.describe() == wanted


# Galera aborts the other transaction instead.
@pytest.mark.not_on('galera')
@pytest.mark.parametrize('command', ['expand', 'contract'])
def test_a_step_gives_up_behind_a_lock_and_a_rerun_finishes(cli, db, command):
    db.add(uuid=str(uuid.uuid4()))
    wanted = db.describe()
    if command == 'expand':
        # On PostgreSQL this run then leaves an invalid index behind.
        db.drop('constraint')
    else:
        wanted = contracted(wanted)

    # The lock outlasts the command, so one that queued would never return.
    with db.holding(f"UPDATE {LIVE} SET tag = 'busy'"):
        result = cli(command, *db.args, '--lock-timeout', 1)

    result.assert_refused('Another transaction is in the way')
    assert cli(command, *db.args).code == 0
    assert db.describe() == wanted


def test_stock_nova_manage_works_after_every_step(
    cli, db, manage, mariadb, tmp_path
):
    api_url = mariadb.create_database(schema='api')
    support.map_cell(api_url, 'cell1', db.url)
    conf = databases.write_nova_conf(tmp_path / 'nova.conf', db.url, api_url)
    shadow = f'SELECT count(*) FROM {support.SHADOW}'
    db.add(3)
    db.drop(*EVERYTHING)
    for step in 'expand', 'migrate', 'contract':
        assert cli(step, *db.args).code == 0
        stored = None if step == 'expand' else str(uuid.uuid4())
        db.add(deleted=1, uuid=stored)

        assert manage(conf, 'sync', '--local_cell').code == 0
        # 1 says that rows were archived.
        archived = manage(conf, 'archive_deleted_rows')
        assert archived.code == 1, archived
        assert db.sql(shadow) == [(1,)]
        assert manage(conf, 'purge', '--all').code == 0
        assert db.sql(shadow) == [(0,)]
        assert len(db.uuids()) == 3
