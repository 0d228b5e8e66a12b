"""What a cell's servers and migrations are doing. It only reads."""

from collections.abc import Collection
from collections.abc import Iterator
import datetime
import functools
from typing import Any
from typing import NamedTuple

import sqlalchemy as sa

from nova_serials.db import instances
from nova_serials.db import tables

#: As Nova has them, without an evacuation's "done": its source has yet to
#: clean up.
ENDED = ('confirmed', 'reverted', 'error', 'failed', 'completed', 'cancelled')

_BATCH = 500
_SERVERS = tables.INSTANCES.c
_MOVES = tables.MIGRATIONS.c
_EPOCH = datetime.datetime(1970, 1, 1)

Specs = tuple[tuple[str, str], ...]


class Server(NamedTuple):
    uuid: str
    #: A tenant's text.
    name: str | None
    project: str | None
    host: str | None
    vm_state: str | None
    task_state: str | None
    launched: bool
    deleted: bool
    #: It is the other cell's copy, in a resize between cells.
    hidden: bool
    #: When its row was last written, in seconds since 1970.
    changed: float
    #: The extra specs of its present flavor.
    specs: Specs


class Migration(NamedTuple):
    uuid: str | None
    server: str
    source: str | None
    destination: str | None
    status: str | None
    kind: str | None
    changed: float


def servers(
    connection: sa.Connection, uuids: Collection[str]
) -> Iterator[Server]:
    """Return those that the cell has, even if they are deleted."""
    for some in _batches(uuids):
        yield from _servers(connection, _SERVERS.uuid.in_(some))


def servers_with(connection: sa.Connection, text: str) -> Iterator[Server]:
    """Find live servers by their flavors' JSON. This reads the whole table."""
    flavor = instances.EXTRA.c.flavor
    return _servers(
        connection,
        sa.and_(_SERVERS.deleted == 0, flavor.contains(text, autoescape=True)),
    )


def migrations(
    connection: sa.Connection, uuids: Collection[str]
) -> Iterator[Migration]:
    for some in _batches(uuids):
        yield from _migrations(connection, _MOVES.uuid.in_(some))


def recent_migrations(
    connection: sa.Connection, since: float
) -> Iterator[Migration]:
    """Return those that have not ended, or have changed since then."""
    instant = _EPOCH + datetime.timedelta(seconds=since)
    is_open = _MOVES.status.not_in(ENDED)
    return _migrations(
        connection,
        sa.and_(_MOVES.deleted == 0, is_open | (_MOVES.updated_at >= instant)),
    )


def being_scheduled(api: sa.Connection) -> set[str]:
    """Return the new servers that may have no row in a cell yet."""
    return set(api.scalars(sa.select(tables.BUILD_REQUESTS.c.instance_uuid)))


def _batches(uuids: Collection[str]) -> Iterator[list[str]]:
    wanted = sorted(uuids)
    return (wanted[at : at + _BATCH] for at in range(0, len(wanted), _BATCH))


def _changed(row: Any) -> sa.ColumnElement[Any]:
    return sa.func.coalesce(row.deleted_at, row.updated_at, row.created_at)


def _seconds(instant: datetime.datetime | None) -> float:
    return (instant - _EPOCH).total_seconds() if instant else 0


def _servers(
    connection: sa.Connection, condition: sa.ColumnElement[bool]
) -> Iterator[Server]:
    extra = instances.EXTRA
    query = sa.select(
        *(_SERVERS.uuid, _SERVERS.display_name, _SERVERS.project_id),
        *(_SERVERS.host, _SERVERS.vm_state, _SERVERS.task_state),
        *(_SERVERS.launched_at.is_not(None), _SERVERS.deleted),
        *(instances.HIDDEN, _changed(_SERVERS), extra.c.flavor),
    ).outerjoin(extra, extra.c.instance_uuid == _SERVERS.uuid)
    # The flavors of a large cloud are too many to hold at once.
    query = query.where(condition).execution_options(yield_per=_BATCH)
    row: Any
    for row in connection.execute(query):
        uuid, name, project, host, vm_state, task_state = row[:6]
        launched, deleted, hidden, changed, flavors = row[6:]
        yield Server(
            *(uuid, name, project, host, vm_state, task_state),
            *(bool(launched), bool(deleted), bool(hidden)),
            *(_seconds(changed), _specs(flavors)),
        )


@functools.lru_cache(maxsize=4096)
def _specs(flavors: str | None) -> Specs:
    specs = instances.current_flavor(flavors).get('extra_specs') or {}
    return tuple(specs.items())


def _migrations(
    connection: sa.Connection, condition: sa.ColumnElement[bool]
) -> Iterator[Migration]:
    query = sa.select(
        *(_MOVES.uuid, _MOVES.instance_uuid),
        *(_MOVES.source_compute, _MOVES.dest_compute),
        *(_MOVES.status, _MOVES.migration_type, _changed(_MOVES)),
    )
    for row in connection.execute(query.where(condition)):
        uuid, server, source, destination, status, kind, changed = row
        yield Migration(
            uuid, server, source, destination, status, kind, _seconds(changed)
        )
