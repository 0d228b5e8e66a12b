"""Reading and writing block device mappings, which always have a uuid."""

from collections.abc import Collection
from collections.abc import Mapping
from typing import Any

from oslo_utils import timeutils
from oslo_utils import uuidutils
import sqlalchemy as sa

from nova_serials import exceptions
from nova_serials.db import cells
from nova_serials.db import tables
from nova_serials.db import uuids

Row = dict[str, Any]

_TABLE = tables.BLOCK_DEVICE_MAPPING
_LIVE = _TABLE.c.deleted == 0


class MappingNotFound(exceptions.Error):
    def __init__(self, cell: cells.Cell, key: int | str) -> None:
        super().__init__(f'{cell.label} has no block device mapping {key}.')


def get_by_id(cell: cells.Cell, row_id: int) -> Row:
    return _get_one(cell, _TABLE.c.id, row_id)


def get_by_uuid(cell: cells.Cell, uuid: str) -> Row:
    return _get_one(cell, _TABLE.c.uuid, uuid)


def get_by_instances(
    cell: cells.Cell, instance_uuids: Collection[str]
) -> list[Row]:
    return _get(cell, _TABLE.c.instance_uuid.in_(instance_uuids))


def _get_one(cell: cells.Cell, column: sa.Column[Any], key: int | str) -> Row:
    rows = _get(cell, column == key) if key != '' else []
    if not rows:
        raise MappingNotFound(cell, key)
    return rows[0]


def _get(cell: cells.Cell, condition: sa.ColumnElement[bool]) -> list[Row]:
    query = sa.select(_TABLE).where(condition, _LIVE).order_by(_TABLE.c.id)
    with cell.reader() as connection:
        rows = [dict(row) for row in connection.execute(query).mappings()]
    lacking = [row for row in rows if not row['uuid']]
    if lacking:
        ids = [row['id'] for row in lacking]
        stored = cell.write(lambda connection: uuids.assign(connection, ids))
        for row in lacking:
            row['uuid'] = stored.get(row['id'])
    # A row that still has none was deleted and archived since we read it.
    return [row for row in rows if row['uuid']]


def create(cell: cells.Cell, values: Mapping[str, Any]) -> Row:
    statement = _TABLE.insert().values(
        {**values, 'uuid': _offer(values), 'created_at': timeutils.utcnow()}
    )

    def insert(connection: sa.Connection) -> Row:
        key = connection.execute(statement).inserted_primary_key
        assert key is not None
        return get_by_id(cell, key.id)

    return cell.write(insert)


def update(cell: cells.Cell, row_id: int, values: Mapping[str, Any]) -> Row:
    """Change a row. A uuid in ``values`` is used only if the row has none."""
    uuid = sa.case((uuids.MISSING, _offer(values)), else_=_TABLE.c.uuid)
    statement = (
        _TABLE.update()
        .where(_TABLE.c.id == row_id, _LIVE)
        .values({**values, 'uuid': uuid, 'updated_at': timeutils.utcnow()})
    )

    def change(connection: sa.Connection) -> Row:
        connection.execute(statement)
        return get_by_id(cell, row_id)

    return cell.write(change)


def soft_delete(cell: cells.Cell, row_id: int) -> None:
    statement = (
        _TABLE.update()
        .where(_TABLE.c.id == row_id, _LIVE)
        .values(deleted=_TABLE.c.id, deleted_at=timeutils.utcnow())
    )
    if not cell.write(lambda writer: writer.execute(statement).rowcount):
        raise MappingNotFound(cell, row_id)


def _offer(values: Mapping[str, Any]) -> str:
    uuid: str = values.get('uuid') or uuidutils.generate_uuid()
    return uuid
