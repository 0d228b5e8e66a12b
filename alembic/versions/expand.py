"""Add the nullable uuid and its unique constraint, as Nova's Queens does."""

from alembic import op
import sqlalchemy as sa

from nova_serials import exceptions
from nova_serials.db import state

revision = 'expand'
down_revision = None


def upgrade() -> None:
    schema: state.Schema = op.get_context().opts['schema']
    # The shadow table comes first, so that it always has room for a live row.
    if not schema.shadow_column:
        _add_column(schema, state.SHADOW)
    if not schema.column:
        _add_column(schema, state.LIVE)
    if not schema.unique:
        if schema.column:
            # An empty uuid is a missing one, but two would be duplicates.
            op.execute(f"UPDATE {state.LIVE} SET uuid = NULL WHERE uuid = ''")
        _add_constraint(schema)


def downgrade() -> None:
    raise exceptions.Error(
        'The uuid column cannot be removed: guests know their disks by it.'
    )


def _column() -> sa.Column[str]:
    return sa.Column('uuid', sa.String(36))


def _add_column(schema: state.Schema, table: str) -> None:
    if schema.dialect == 'mysql':
        op.execute(
            f'ALTER TABLE {table} ADD COLUMN uuid VARCHAR(36), LOCK=NONE'
        )
    else:
        op.add_column(table, _column())


def _add_constraint(schema: state.Schema) -> None:
    add = f'ALTER TABLE {state.LIVE} ADD CONSTRAINT {state.UNIQUE} UNIQUE'
    if schema.dialect == 'mysql':
        op.execute(f'{add} (uuid), ALGORITHM=INPLACE, LOCK=NONE')
    elif schema.dialect == 'postgresql':
        # A concurrent build that was cut short leaves an invalid index.
        if schema.index_valid is False:
            op.execute(f'DROP INDEX CONCURRENTLY {state.UNIQUE}')
        if not schema.index_valid:
            op.execute(
                f'CREATE UNIQUE INDEX CONCURRENTLY {state.UNIQUE} '
                f'ON {state.LIVE} (uuid)'
            )
        op.execute(f'{add} USING INDEX {state.UNIQUE}')
    else:
        table = op.get_context().opts['table']
        if not schema.column:
            table.append_column(_column())
        with op.batch_alter_table(state.LIVE, copy_from=table) as batch:
            batch.create_unique_constraint(state.UNIQUE, ['uuid'])
