"""What the compute nodes of a cell have reported, in one query."""

import json
from typing import NamedTuple

import sqlalchemy as sa

from nova_serials.db import tables

_NODES = tables.COMPUTE_NODES


class Node(NamedTuple):
    host: str
    #: None if they are damaged.
    stats: dict[str, object] | None


def load(connection: sa.Connection) -> list[Node]:
    """Return the nodes in the order of their hosts' names."""
    rows = connection.execute(sa.select(_NODES).where(_NODES.c.deleted == 0))
    nodes = (Node(row.host or '', _stats(row.stats)) for row in rows)
    return sorted(nodes, key=lambda node: node.host)


def _stats(text: str | None) -> dict[str, object] | None:
    try:
        return dict(json.loads(text or '{}'))
    except (TypeError, ValueError):
        return None
