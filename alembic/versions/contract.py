"""Make the live uuid NOT NULL.

The shadow table stays nullable: it holds rows archived before they got one.
"""

from alembic import op

from nova_serials.db import state

revision = 'contract'
down_revision = 'expand'

_ALTER = f'ALTER TABLE {state.LIVE}'


def upgrade() -> None:
    schema: state.Schema = op.get_context().opts['schema']
    if schema.dialect != 'postgresql':
        _set_nullable(schema, False)
        return
    # SET NOT NULL scans the table under an exclusive lock, unless a check
    # proves it; and a check can be validated while others write.
    if not schema.scaffold:
        op.execute(
            f'{_ALTER} ADD CONSTRAINT {state.SCAFFOLD} '
            'CHECK (uuid IS NOT NULL) NOT VALID'
        )
    op.execute(f'{_ALTER} VALIDATE CONSTRAINT {state.SCAFFOLD}')
    _set_nullable(schema, False)
    op.drop_constraint(state.SCAFFOLD, state.LIVE)


def downgrade() -> None:
    schema: state.Schema = op.get_context().opts['schema']
    if schema.scaffold:
        op.drop_constraint(state.SCAFFOLD, state.LIVE)
    if schema.not_null:
        _set_nullable(schema, True)


def _set_nullable(schema: state.Schema, nullable: bool) -> None:
    if schema.dialect == 'mysql':
        # In a lax mode a NULL that slipped in would become '', not an error.
        op.execute("SET SESSION sql_mode = 'TRADITIONAL'")
        op.execute(
            f'{_ALTER} MODIFY uuid {schema.column_type} '
            f'{"NULL" if nullable else "NOT NULL"}, '
            'ALGORITHM=INPLACE, LOCK=NONE'
        )
    else:
        table = op.get_context().opts['table']
        with op.batch_alter_table(state.LIVE, copy_from=table) as batch:
            batch.alter_column('uuid', nullable=nullable)
