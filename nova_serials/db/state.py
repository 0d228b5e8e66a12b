"""How far a cell has come, read from its schema and its rows.

Nothing records the steps: a table of ours would break Nova's archiving, and a
revision of ours in Nova's alembic_version would break its ``db sync``.
"""

import dataclasses
import enum

import sqlalchemy as sa

from nova_serials.db import dialects
from nova_serials.db import tables
from nova_serials.db import uuids

LIVE = tables.BLOCK_DEVICE_MAPPING.name
SHADOW = f'shadow_{LIVE}'
UNIQUE = 'uniq_block_device_mapping0uuid'
# On PostgreSQL, and only while the contract step runs.
SCAFFOLD = 'nova_serials_uuid_not_null'

# Nova's migration that added the column, and Queens' service version.
_FIRST_SCHEMA_WITH_UUID = 374
_QUEENS_SERVICE = 30
# Compute services write through a conductor.
_WRITING_SERVICES = ('nova-conductor', 'nova-osapi_compute')


class Phase(str, enum.Enum):
    UNEXPANDED = 'unexpanded'
    EXPANDING = 'expanding'
    EXPANDED = 'expanded'
    MIGRATED = 'migrated'
    CONTRACTING = 'contracting'
    CONTRACTED = 'contracted'


@dataclasses.dataclass(frozen=True)
class Schema:
    dialect: str
    #: The live column's type as SQL, with any collation; None if it is absent.
    column_type: str | None
    shadow_column: bool
    unique: bool
    not_null: bool
    scaffold: bool = False
    #: On PostgreSQL, whether the constraint's index is valid; None if absent.
    index_valid: bool | None = None

    @property
    def column(self) -> bool:
        return self.column_type is not None

    @property
    def expanded(self) -> bool:
        return self.column and self.shadow_column and self.unique


@dataclasses.dataclass(frozen=True)
class State:
    schema: Schema
    rows_left: int
    #: What must happen before all of this cell's Nova writes uuids, if any.
    upgrade_needed: str | None

    @property
    def phase(self) -> Phase:
        schema = self.schema
        if not schema.expanded:
            begun = schema.column or schema.shadow_column
            return Phase.EXPANDING if begun else Phase.UNEXPANDED
        if self.rows_left:
            return Phase.EXPANDED
        if schema.scaffold:
            return Phase.CONTRACTING
        return Phase.CONTRACTED if schema.not_null else Phase.MIGRATED

    @property
    def next_step(self) -> str | None:
        if not self.schema.expanded:
            return 'nova-serials db expand'
        if self.rows_left:
            return 'nova-serials db migrate'
        if self.phase is Phase.CONTRACTED:
            return None
        return self.upgrade_needed or 'nova-serials db contract'


def read(connection: sa.Connection) -> State:
    schema = read_schema(connection)
    if schema.column:
        rows_left = uuids.count_missing(connection)
    else:
        everything = sa.select(sa.func.count()).select_from(sa.table(LIVE))
        rows_left = connection.execute(everything).scalar_one()
    return State(schema, rows_left, _upgrade_needed(connection))


def uuid_column(
    connection: sa.Connection, table: str = LIVE
) -> sa.engine.interfaces.ReflectedColumn | None:
    columns = sa.inspect(connection).get_columns(table)
    return next((each for each in columns if each['name'] == 'uuid'), None)


def read_schema(connection: sa.Connection) -> Schema:
    inspector = sa.inspect(connection)
    column = uuid_column(connection)
    uniques = inspector.get_unique_constraints(LIVE)
    schema = Schema(
        dialect=dialects.of(connection),
        column_type=(
            column['type'].compile(connection.dialect) if column else None
        ),
        shadow_column=uuid_column(connection, SHADOW) is not None,
        unique=any(each['name'] == UNIQUE for each in uniques),
        not_null=column is not None and not column['nullable'],
    )
    if schema.dialect != 'postgresql':
        return schema
    checks = inspector.get_check_constraints(LIVE)
    validity = sa.text(
        'SELECT indisvalid FROM pg_index WHERE indexrelid = to_regclass(:name)'
    )
    return dataclasses.replace(
        schema,
        scaffold=any(each['name'] == SCAFFOLD for each in checks),
        index_valid=connection.scalar(validity, {'name': UNIQUE}),
    )


def _upgrade_needed(connection: sa.Connection) -> str | None:
    legacy = _version(connection, 'migrate_version', 'version')
    if isinstance(legacy, int) and legacy < _FIRST_SCHEMA_WITH_UUID:
        return 'upgrade Nova to Queens or later'
    # Nova took up alembic years after Queens, so an older service's record
    # in such a database is only a leftover.
    if _version(connection, 'alembic_version', 'version_num'):
        return None
    if legacy is None:
        return 'run "nova-manage db sync", which records Nova\'s version'
    # A rolling upgrade changes the schema before the services.
    services = tables.SERVICES.c
    old = connection.execute(
        sa.select(services.binary, services.host).where(
            services.deleted == 0,
            services.binary.in_(_WRITING_SERVICES),
            sa.func.coalesce(services.version, 0) < _QUEENS_SERVICE,
        )
    ).first()
    if old is None:
        return None
    return (
        f'upgrade {old.binary} on {old.host} to Queens or later, or delete '
        'its service record'
    )


def _version(connection: sa.Connection, table: str, column: str) -> object:
    if not sa.inspect(connection).has_table(table):
        return None
    return connection.scalar(sa.select(sa.table(table, sa.column(column))))
