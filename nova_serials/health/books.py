"""Reading all that the audit of every host needs.

No transaction spans these databases, so the order matters: the hosts' reports,
placement, the API database, and last the cells. Whatever has changed since an
earlier reading then shows in the server's row, or in its migration's.
"""

from collections.abc import Callable
from collections.abc import Collection
from collections.abc import Iterable
from collections.abc import Sequence
import contextlib
import dataclasses
import time
from typing import TypeVar

import sqlalchemy as sa

from nova_serials.db import activity
from nova_serials.db import allocations
from nova_serials.db import cells
from nova_serials.db import errors
from nova_serials.flavors import flavor_specs
from nova_serials.flavors import volume_reports
from nova_serials.groups import naming
from nova_serials.health import fleet

_T = TypeVar('_T')

#: Nova still changes allocations and volumes just after it has saved a server,
#: and clocks differ. So a server is judged once it has been still this long.
QUIET_SECONDS = 60


@dataclasses.dataclass
class Books:
    #: When the reading began, in seconds since 1970.
    time: float = 0
    hosts: list[fleet.Host] = dataclasses.field(default_factory=list)
    #: Both items of each host that is not down.
    reports: list[tuple[fleet.Host, volume_reports.Report]] = (
        dataclasses.field(default_factory=list)
    )
    placement: allocations.Placement | None = None
    #: Those on groups, and any other that a report or an allocation names.
    servers: dict[str, activity.Server] = dataclasses.field(
        default_factory=dict
    )
    #: Those that are open or recent, or that have an allocation.
    migrations: set[activity.Migration] = dataclasses.field(
        default_factory=set
    )
    being_scheduled: Collection[str] = ()
    #: A server that is not here exists in no cell.
    whole: bool = False
    gaps: list[str] = dataclasses.field(default_factory=list)

    def ask(
        self, database: cells.Database, read: Callable[[sa.Connection], _T]
    ) -> _T | None:
        """Return None, and note a gap, if the database does not answer."""
        try:
            with contextlib.closing(database), database.reader() as connection:
                return read(connection)
        except errors.DatabaseError as error:
            self.gaps.append(str(error))
            return None

    def look_up(self, cell: cells.Cell, uuids: Collection[str]) -> None:
        if uuids:
            found = self.ask(cell, lambda c: list(activity.servers(c, uuids)))
            self.add_servers(found or ())

    def add_servers(self, found: Iterable[activity.Server]) -> None:
        """After a resize between cells, each of the two has a row."""
        for server in found:
            known = self.servers.setdefault(server.uuid, server)
            if (server.deleted, server.hidden) < (known.deleted, known.hidden):
                self.servers[server.uuid] = server


def server_of(entry: volume_reports.Entry) -> str | None:
    """Return None for an operator's own volume."""
    if not entry.group:
        return entry.name
    owner = naming.parse(entry.name).owner
    return owner.instance if owner else None


def read(
    hosts: fleet.Fleet,
    all_cells: Sequence[cells.Cell],
    api: cells.Database | None,
    placement: cells.Database | None,
) -> Books:
    books = Books(time.time(), hosts.hosts)
    for key in volume_reports.AUDIT, volume_reports.FAULTS:
        found, _, gaps = hosts.of_volumes(key)
        books.reports += (
            each for each in found if each[0].state != fleet.DOWN
        )
        books.gaps += gaps
    if placement:
        books.placement = books.ask(
            placement, lambda c: allocations.load(c, flavor_specs.CLASS_PREFIX)
        )
    scheduled = books.ask(api, activity.being_scheduled) if api else None
    books.being_scheduled = scheduled or ()
    wanted = [cell for cell in all_cells if cell.uuid != cells.CELL0_UUID]
    answered = _read_cells(books, wanted)
    books.whole = scheduled is not None and all(
        cell.uuid and cell in answered for cell in wanted
    )
    names = {cell.name for cell in answered}
    books.hosts = [host for host in books.hosts if host.cell in names]
    books.reports = [each for each in books.reports if each[0].cell in names]
    return books


def _read_cells(books: Books, wanted: list[cells.Cell]) -> list[cells.Cell]:
    """Return those that have answered."""
    since = min([books.time, *(r.time for _, r in books.reports if r.entries)])

    def on_groups(connection: sa.Connection) -> bool:
        prefix = flavor_specs.CLASS_PREFIX
        books.add_servers(activity.servers_with(connection, prefix))
        return True

    def others(connection: sa.Connection) -> bool:
        moves = set(activity.migrations(connection, unknown))
        more = {move.server for move in moves} - books.servers.keys()
        books.add_servers(activity.servers(connection, unknown | more))
        # After the servers, since Nova saves a migration first.
        recent = activity.recent_migrations(connection, since - QUIET_SECONDS)
        books.migrations.update(moves, recent)
        return True

    answered = [cell for cell in wanted if books.ask(cell, on_groups)]
    unknown = {
        server
        for _, report in books.reports
        for entry in report.entries
        if (server := server_of(entry))
    }
    unknown.update(books.placement.allocations if books.placement else ())
    unknown -= {s.uuid for s in books.servers.values() if not s.hidden}
    return [cell for cell in answered if books.ask(cell, others)]
