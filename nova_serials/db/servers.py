"""Which of some servers the cloud still has, in any of its cells."""

from collections.abc import Collection
from collections.abc import Iterable
import contextlib
from typing import NamedTuple

import sqlalchemy as sa

from nova_serials import exceptions
from nova_serials.db import cells
from nova_serials.db import tables

_BATCH = 500


class Census(NamedTuple):
    #: A server that is shelved, or can be restored, is among these.
    alive: set[str]
    #: Those with a row that is marked deleted, and not archived yet.
    deleted: set[str]
    #: Every compute host that the cloud has, or still remembers.
    hosts: set[str]


def census(all_cells: Iterable[cells.Cell], uuids: Collection[str]) -> Census:
    """Raise an error unless every cell answers."""
    found = Census(set(), set(), set())
    rows, wanted = tables.INSTANCES.c, sorted(uuids)
    for cell in all_cells:
        if cell.uuid is None:
            raise exceptions.Error(
                'No API database says which cells there are. Give a '
                '--config-file that sets connection in [api_database].'
            )
        with contextlib.closing(cell), cell.reader() as connection:
            hosts = sa.select(tables.COMPUTE_NODES.c.host)
            found.hosts.update(connection.scalars(hosts))
            for start in range(0, len(wanted), _BATCH):
                some = rows.uuid.in_(wanted[start : start + _BATCH])
                query = sa.select(rows.uuid, rows.deleted).where(some)
                for uuid, deleted in connection.execute(query):
                    (found.deleted if deleted else found.alive).add(uuid)
    return found
