"""Running the alembic revisions, without a version table.

A revision finds the present ``schema`` in its context's options, and does what
is left to do. For SQLite it finds the live ``table`` there too.
"""

from collections.abc import Callable
from collections.abc import Iterator
import contextlib
import dataclasses
import io
import pathlib

from alembic import operations
from alembic import script as alembic_script
from alembic.runtime import migration
import sqlalchemy as sa

from nova_serials.db import cells
from nova_serials.db import dialects
from nova_serials.db import errors
from nova_serials.db import state
from nova_serials.db import tables
from nova_serials.db import uuids

LOCK_TIMEOUT = 2


@dataclasses.dataclass(frozen=True)
class Step:
    revision: str
    direction: str
    is_done: Callable[[state.Schema], bool]
    #: Says why the step must not run, and how to fix that.
    objection: Callable[[sa.Connection], str | None] = lambda connection: None


def _duplicate(connection: sa.Connection) -> str | None:
    schema = state.read_schema(connection)
    if schema.unique or not schema.column:
        return None
    uuid = tables.BLOCK_DEVICE_MAPPING.c.uuid
    query = sa.select(uuid).where(~uuids.MISSING).group_by(uuid)
    shared = connection.scalar(query.having(sa.func.count() > 1).limit(1))
    if shared is None:
        return None
    return (
        f'several mappings have the uuid {shared}. Set it to NULL in all but '
        'one of them.'
    )


def _unready(connection: sa.Connection) -> str | None:
    found = state.read(connection)
    if not found.schema.expanded:
        return f'its schema is not expanded. Run "{found.next_step}" first.'
    if found.upgrade_needed:
        return (
            'its Nova may be too old to write a uuid, and NOT NULL would stop '
            f'it. First {found.upgrade_needed}.'
        )
    if found.rows_left:
        return (
            f'mappings without a uuid: {found.rows_left}. Run '
            f'"{found.next_step}" first.'
        )
    return None


EXPAND = Step('expand', 'upgrade', lambda now: now.expanded, _duplicate)
CONTRACT = Step(
    'contract',
    'upgrade',
    lambda now: now.not_null and not now.scaffold,
    _unready,
)
UNDO_CONTRACT = Step(
    'contract', 'downgrade', lambda now: not (now.not_null or now.scaffold)
)


def status(cell: cells.Cell) -> state.State:
    with _session(cell, LOCK_TIMEOUT) as connection:
        return state.read(connection)


def apply(
    cell: cells.Cell, step: Step, lock_timeout: float = LOCK_TIMEOUT
) -> bool:
    """Take a step; return False if it had been taken."""
    with _session(cell, lock_timeout) as connection:
        if not _is_due(cell, connection, step):
            return False
        try:
            _run(connection, step)
        except errors.RAW:
            if step is CONTRACT:
                _remove_scaffold(connection)
            raise
        connection.commit()
    return True


def script(
    cell: cells.Cell, step: Step, lock_timeout: float = LOCK_TIMEOUT
) -> str:
    """Return the SQL that ``apply`` would run now, which may be none."""
    with _session(cell, lock_timeout) as connection:
        if not _is_due(cell, connection, step):
            return ''
        output = io.StringIO()
        _run(connection, step, output)
        dialect = dialects.of(connection)
        limit = dialects.lock_timeout_sql(connection, lock_timeout)
    body = output.getvalue()
    if dialect == 'sqlite':
        body = (
            '-- This rebuilds a table: stop at any error (sqlite3 -bail).\n'
            f'BEGIN;\n\n{body}COMMIT;\n'
        )
    return f'{limit};\n\n{body}'


def _is_due(cell: cells.Cell, connection: sa.Connection, step: Step) -> bool:
    if step.is_done(state.read_schema(connection)):
        return False
    if objection := step.objection(connection):
        raise cell.error(objection)
    return True


def _run(
    connection: sa.Connection, step: Step, output: io.StringIO | None = None
) -> None:
    context = migration.MigrationContext.configure(
        connection,
        opts={
            'as_sql': output is not None,
            'output_buffer': output,
            'schema': state.read_schema(connection),
            'table': _reflect_for_rebuild(connection),
        },
    )
    revision = _revisions().get_revision(step.revision).module
    with operations.Operations.context(context):
        getattr(revision, step.direction)()


def _revisions() -> alembic_script.ScriptDirectory:
    package = pathlib.Path(__file__).parents[1]
    if (package / 'alembic').is_dir():
        return alembic_script.ScriptDirectory(package / 'alembic')
    # An editable install runs from the checkout, where they are beside it.
    return alembic_script.ScriptDirectory(package.parent / 'alembic')


def _reflect_for_rebuild(connection: sa.Connection) -> sa.Table | None:
    """Describe the live table to alembic, which on SQLite has to copy it."""
    if dialects.of(connection) != 'sqlite':
        return None
    return sa.Table(state.LIVE, sa.MetaData(), autoload_with=connection)


def _remove_scaffold(connection: sa.Connection) -> None:
    # If this fails too, the phase is "contracting" and a rerun finishes.
    with contextlib.suppress(*errors.RAW):
        connection.rollback()
        schema = state.read_schema(connection)
        if schema.scaffold and not schema.not_null:
            _run(connection, UNDO_CONTRACT)


@contextlib.contextmanager
def _session(cell: cells.Cell, lock_timeout: float) -> Iterator[sa.Connection]:
    with (
        cell.private_engine(slow_statements=True) as engine,
        dialects.connect_impatiently(engine, lock_timeout) as connection,
    ):
        try:
            yield connection
        except sa.exc.NoSuchTableError as error:
            raise cell.error(
                f'it has no {error} table, so it is not a whole Nova cell '
                'database. Check the name in the URL.'
            ) from None
