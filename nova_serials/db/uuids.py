"""Giving mappings a uuid, in one statement that overwrites none.

The statement is a compare-and-swap: the server tests for a missing uuid under
the row's lock. Stock Nova assigns in the same way, so whoever comes first
wins, and everybody else reads the winner's value.

The uuids are made here and not by the server, whose random functions would
give a statement-based replica other values. They travel as one string, from
which each row cuts its own: a value for each row costs more to build and to
parse than the update itself. The statements hold only integers and that
string, never a caller's text.
"""

from collections.abc import Collection
import os
from typing import TypeVar

import sqlalchemy as sa

from nova_serials.db import dialects
from nova_serials.db import tables

_Select = TypeVar('_Select', bound=sa.sql.selectable.HasHints)

_TABLE = tables.BLOCK_DEVICE_MAPPING
_LENGTH = 36
_TO_VARIANT = bytes.maketrans(b'0123456789abcdef', b'89ab' * 4)

MISSING = sa.or_(_TABLE.c.uuid.is_(None), _TABLE.c.uuid == '')

# Cutting bytes takes constant time; cutting text counts from the start.
_CUT = {
    'mysql': "SUBSTR(_binary'{pool}', {start}, 36)",
    'postgresql': "encode(substr('{pool}'::bytea, {start}, 36), 'escape')",
    'sqlite': "CAST(substr(CAST('{pool}' AS BLOB), {start}, 36) AS TEXT)",
}


def generate(count: int) -> str:
    """Return random version 4 uuids, joined with nothing between them."""
    text = bytearray(os.urandom(count * _LENGTH // 2).hex(), 'ascii')
    for offset in 8, 13, 18, 23:
        text[offset::_LENGTH] = b'-' * count
    text[14::_LENGTH] = b'4' * count
    text[19::_LENGTH] = text[19::_LENGTH].translate(_TO_VARIANT)
    return text.decode()


def fill_range(connection: sa.Connection, first: int, last: int) -> int:
    """Fill in the rows from one id to another; return how many lacked one."""
    return _fill(
        connection,
        count=last - first + 1,
        index=f'id - {first:d}',
        rows=f'id BETWEEN {first:d} AND {last:d}',
    )


def fill(connection: sa.Connection, ids: Collection[int]) -> int:
    """Fill in the rows with these ids; return how many lacked a uuid."""
    if not ids:
        return 0
    ordered = [f'{row_id:d}' for row_id in sorted(ids)]
    listed = ','.join(ordered)
    # The servers' two functions are binary searches.
    match dialects.of(connection):
        case 'mysql':
            index = f'INTERVAL(id, {listed}) - 1'
        case 'postgresql':
            index = f'width_bucket(id, ARRAY[{listed}]) - 1'
        case _:
            cases = (f'WHEN {id_} THEN {n}' for n, id_ in enumerate(ordered))
            index = f'CASE id {" ".join(cases)} END'
    return _fill(connection, len(ids), index, rows=f'id IN ({listed})')


def _fill(connection: sa.Connection, count: int, index: str, rows: str) -> int:
    backend = dialects.of(connection)
    value = _CUT[backend].format(
        pool=generate(count), start=f'({index}) * {_LENGTH} + 1'
    )
    # By way of the uuid's index, InnoDB would lock every row that lacks one.
    hint = 'FORCE INDEX (PRIMARY)' if backend == 'mysql' else ''
    return connection.exec_driver_sql(
        f'UPDATE {_TABLE.name} {hint} SET uuid = {value} '
        f"WHERE {rows} AND COALESCE(uuid, '') = ''"
    ).rowcount


def assign(connection: sa.Connection, ids: Collection[int]) -> dict[int, str]:
    """Return the stored uuids of the rows, filling in those that lack one.

    A row that has been archived meanwhile is left out.
    """
    fill(connection, ids)
    # A locking read sees the winner's value whatever our snapshot holds.
    query = by_primary_key(
        sa.select(_TABLE.c.id, _TABLE.c.uuid).where(_TABLE.c.id.in_(ids))
    ).with_for_update()
    return {row.id: row.uuid for row in connection.execute(query)}


def count_missing(connection: sa.Connection) -> int:
    query = sa.select(sa.func.count()).where(MISSING)
    return connection.execute(query).scalar_one()


def by_primary_key(query: _Select) -> _Select:
    """Keep MySQL from reading the table by way of the uuid's index."""
    for dialect in 'mysql', 'mariadb':
        query = query.with_hint(_TABLE, 'FORCE INDEX (PRIMARY)', dialect)
    return query
