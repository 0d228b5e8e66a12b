"""Giving mappings a uuid, in one statement that overwrites none.

The statement is a compare-and-swap: the server tests for a missing uuid under
the row's lock. Stock Nova assigns in the same way, so whoever comes first
wins, and everybody else reads the winner's value.

The uuids are made here and not by the server, whose random functions would
give a statement-based replica other values.
"""

from collections.abc import Sequence
import uuid

import sqlalchemy as sa

from nova_serials.db import tables

_TABLE = tables.BLOCK_DEVICE_MAPPING

MISSING = sa.or_(_TABLE.c.uuid.is_(None), _TABLE.c.uuid == '')


def fill(connection: sa.Connection, ids: Sequence[int]) -> int:
    """Give a uuid to those of the rows that lack one; return how many."""
    values = {row_id: str(uuid.uuid4()) for row_id in ids}
    statement = (
        _TABLE.update()
        .where(_TABLE.c.id.in_(ids), MISSING)
        .values(uuid=sa.case(values, value=_TABLE.c.id))
    )
    return connection.execute(statement).rowcount


def assign(connection: sa.Connection, ids: Sequence[int]) -> dict[int, str]:
    """Return the stored uuids of the rows, filling in those that lack one.

    A row that has been archived meanwhile is left out.
    """
    fill(connection, ids)
    # A locking read sees the winner's value whatever our snapshot holds.
    query = (
        sa.select(_TABLE.c.id, _TABLE.c.uuid)
        .where(_TABLE.c.id.in_(ids))
        .with_for_update()
    )
    return {row.id: row.uuid for row in connection.execute(query)}
