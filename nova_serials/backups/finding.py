"""What Nova's databases say of servers and their backups. It only reads."""

from collections.abc import Callable
from collections.abc import Collection
from collections.abc import Iterable
from collections.abc import Iterator
import contextlib
import datetime
from typing import NamedTuple

from oslo_utils import timeutils
import sqlalchemy as sa

from nova_serials.backups import record
from nova_serials.backups import watching
from nova_serials.db import cells
from nova_serials.db import errors
from nova_serials.db import instances
from nova_serials.flavors import backup as intervals
from nova_serials.flavors import flavor_specs

_BATCH = 500


class Found(NamedTuple):
    host: str | None
    server: watching.Server


def every(all_cells: Iterable[cells.Cell]) -> tuple[list[Found], list[str]]:
    """Return those that have or want backups, and why that may not be all."""

    def search(connection: sa.Connection) -> set[str]:
        return instances.with_metadata_containing(
            connection, record.KEY, '"id": "'
        ) | instances.with_flavor_containing(connection, flavor_specs.BACKUP)

    found: list[Found] = []
    gaps = []
    for cell in all_cells:
        try:
            if cell.uuid != cells.CELL0_UUID:
                found += _read(cell, search)
        except errors.DatabaseError as error:
            gaps.append(str(error))
    return [f for f in found if f.server.interval or f.server.newest], gaps


def _read(
    cell: cells.Cell, search: Callable[[sa.Connection], Collection[str]]
) -> Iterator[Found]:
    with contextlib.closing(cell), cell.reader() as connection:
        uuids = sorted(search(connection))
        for start in range(0, len(uuids), _BATCH):
            some = uuids[start : start + _BATCH]
            for row in instances.load(connection, some, record.KEY).values():
                yield Found(row.host, _server(row))


def _server(row: instances.Instance) -> watching.Server:
    stored = record.stored(row.system_metadata)
    since = row.launched_at or timeutils.utcnow()
    return watching.Server(
        row.uuid,
        row.name or '',
        intervals.seconds(row.extra_specs.get(flavor_specs.BACKUP, '')),
        stored.time if stored else None,
        since.replace(tzinfo=datetime.timezone.utc).timestamp(),
    )
