"""What the compute nodes of a cell have reported, in one query."""

import datetime
import json
from typing import NamedTuple

import sqlalchemy as sa

from nova_serials.db import tables

_NODES = tables.COMPUTE_NODES


class Node(NamedTuple):
    host: str
    #: When Nova last changed the row, in seconds since 1970.
    written: int | None
    #: None if they are damaged.
    stats: dict[str, object] | None


def load(connection: sa.Connection) -> list[Node]:
    """Return the nodes in the order of their hosts' names."""
    rows = connection.execute(sa.select(_NODES).where(_NODES.c.deleted == 0))
    nodes = (
        Node(
            row.host or '',
            _seconds(row.updated_at or row.created_at),
            _stats(row.stats),
        )
        for row in rows
    )
    return sorted(nodes, key=lambda node: node.host)


def _seconds(utc: datetime.datetime | None) -> int | None:
    if utc is None:
        return None
    return int(utc.replace(tzinfo=datetime.timezone.utc).timestamp())


def _stats(text: str | None) -> dict[str, object] | None:
    try:
        return dict(json.loads(text or '{}'))
    except (TypeError, ValueError):
        return None
