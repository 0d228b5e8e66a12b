"""Cell databases in known states, and ways to look at them."""

import contextlib
import dataclasses
import datetime
import json
import pathlib
import subprocess
import sys
import time
import uuid

from alembic import operations
from alembic.runtime import migration
import pytest
import sqlalchemy as sa

from nova_serials.db import cells
from tests.rigs.databases import databases

LIVE = 'block_device_mapping'
SHADOW = 'shadow_block_device_mapping'
UNIQUE = 'uniq_block_device_mapping0uuid'
CELL0 = '00000000-0000-0000-0000-000000000000'


def only(*kinds):
    return pytest.mark.parametrize('server', kinds, indirect=True)


servers_only = only('mariadb', 'postgresql')


@dataclasses.dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def assert_refused(self, words, code=1):
        assert (self.code, self.out) == (code, '')
        assert len(self.err.splitlines()) == 1, self.err
        assert words in self.err
        assert databases.PASSWORD not in self.err


def start(*arguments, program='nova-serials'):
    """Start an installed command in a process of its own."""
    return subprocess.Popen(
        [pathlib.Path(sys.executable).with_name(program), *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    out, err = process.communicate()
    return Result(process.returncode, out, err)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, 'the condition never held'
        time.sleep(0.02)


def is_uuid4(text):
    parsed = uuid.UUID(text)
    return parsed.version == 4 and str(parsed) == text


@contextlib.contextmanager
def statements():
    """Collect the SQL that this process sends."""
    seen = []

    def note(connection, cursor, statement, *_):
        seen.append(statement)

    sa.event.listen(sa.Engine, 'before_cursor_execute', note)
    try:
        yield seen
    finally:
        sa.event.remove(sa.Engine, 'before_cursor_execute', note)


@contextlib.contextmanager
def just_before(words, action, skip=0):
    """Act once, as this process is about to send a statement.

    :param skip: how many statements with these words to let pass first.
    """
    pending = [action] + [lambda: None] * skip

    def check(connection, cursor, statement, *_):
        if pending and words in statement:
            pending.pop()()

    sa.event.listen(sa.Engine, 'before_cursor_execute', check)
    try:
        yield
    finally:
        sa.event.remove(sa.Engine, 'before_cursor_execute', check)
    assert not pending, f'no statement had {words!r}'


class CellDatabase:
    def __init__(self, server, name=None):
        self.kind = server.kind
        self.url = server.create_database(name, schema='cell')
        self.name = sa.make_url(self.url).database
        self.args = ('--connection', self.url)
        self.engine = sa.create_engine(self.url)
        self.cell = cells.from_url(self.url)

    def close(self):
        self.cell.close()
        self.engine.dispose()

    def sql(self, statement, parameters=None):
        with self.engine.begin() as connection:
            result = connection.execute(sa.text(statement), parameters)
            return result.all() if result.returns_rows else None

    @contextlib.contextmanager
    def holding(self, statement):
        """Keep a statement's locks, in a transaction that is rolled back."""
        with self.engine.connect() as connection:
            connection.exec_driver_sql(statement)
            yield connection

    def add_instance(self):
        instance = str(uuid.uuid4())
        self.sql(
            'INSERT INTO instances (uuid, deleted) VALUES (:uuid, 0)',
            {'uuid': instance},
        )
        return instance

    def add(self, count=1, ids=None, **values):
        """Insert mappings as Pike did, with no uuid unless one is given."""
        values = {'deleted': 0, 'source_type': 'blank', **values}
        if values['deleted']:
            values['deleted_at'] = datetime.datetime(2020, 1, 1).isoformat(' ')
        rows = [{'id': id_, **values} for id_ in ids or []] or [values] * count
        names = list(rows[0])
        with self.engine.begin() as connection:
            table = sa.table(LIVE, *map(sa.column, names))
            connection.execute(table.insert(), rows)

    def uuids(self):
        return dict(self.sql(f'SELECT id, uuid FROM {LIVE} ORDER BY id'))

    def missing(self):
        return sum(not value for value in self.uuids().values())

    def rows(self):
        """Return all of every mapping but its uuid."""
        rows = self.sql(f'SELECT * FROM {LIVE} ORDER BY id')
        return [{**row._asdict(), 'uuid': None} for row in rows]

    def assert_filled(self):
        values = list(self.uuids().values())
        assert values
        assert all(value and is_uuid4(value) for value in values)
        assert len(set(values)) == len(values)

    def describe(self):
        """Return the schema, in a form that ignores the order of columns."""
        inspector = sa.inspect(self.engine)
        described = {'tables': sorted(inspector.get_table_names())}
        for table in LIVE, SHADOW:
            described[table] = {
                column['name']: (repr(column['type']), column['nullable'])
                for column in inspector.get_columns(table)
            }
            for kind in (
                'check_constraints',
                'foreign_keys',
                'indexes',
                'unique_constraints',
            ):
                found = getattr(inspector, f'get_{kind}')(table)
                described[table, kind] = sorted(map(repr, found))
        return described

    def drop(self, *parts):
        """Remove the ``constraint``, ``live`` column or ``shadow`` column."""
        with self.engine.begin() as connection:
            context = migration.MigrationContext.configure(connection)
            op = operations.Operations(context)
            for part in parts:
                table = SHADOW if part == 'shadow' else LIVE
                with op.batch_alter_table(table) as batch:
                    if part == 'constraint':
                        batch.drop_constraint(UNIQUE, type_='unique')
                    else:
                        batch.drop_column('uuid')

    def set_legacy_version(self, version):
        """Record the version as Nova did before it used alembic."""
        self.sql('DROP TABLE alembic_version')
        self.sql('CREATE TABLE migrate_version (version INTEGER)')
        self.sql(f'INSERT INTO migrate_version VALUES ({version})')

    def make_pike(self):
        self.drop('constraint', 'live', 'shadow')
        self.set_legacy_version(362)


def map_cell(api_url, name, url, cell_uuid=None):
    values = {
        'name': name,
        'uuid': cell_uuid or str(uuid.uuid4()),
        'database_connection': url,
        'transport_url': 'fake:/',
        'disabled': False,
    }
    table = sa.table('cell_mappings', *map(sa.column, values))
    with databases.connect(api_url) as connection:
        connection.execute(table.insert().values(values))


class Cloud:
    """An API database, cell0 behind a template, and cell1 behind a URL."""

    def __init__(self, server, directory):
        self.cell1 = CellDatabase(server)
        self.cell0 = CellDatabase(server, f'{self.cell1.name}_cell0')
        self.api_url = server.create_database(schema='api')
        self.conf = databases.write_nova_conf(
            directory / 'nova.conf', self.cell1.url, self.api_url
        )
        self.args = ('--config-file', self.conf)
        self.map('cell1', self.cell1.url)
        self.map(
            'cell0',
            '{scheme}://{username}:{password}@{hostname}/{path}_cell0?{query}',
            CELL0,
        )

    def map(self, name, url, cell_uuid=None):
        map_cell(self.api_url, name, url, cell_uuid)

    def map_unreachable(self):
        """Map a cell whose server is down; it sorts before cell1."""
        self.map('down', self.cell1.url + '.gone')
        with databases.connect(self.api_url) as connection:
            connection.exec_driver_sql(
                "UPDATE cell_mappings SET id = 0 WHERE name = 'down'"
            )

    def close(self):
        self.cell0.close()
        self.cell1.close()
