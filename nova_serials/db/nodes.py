"""What the compute nodes of a cell and their services have reported."""

import datetime
import json
from typing import NamedTuple

import sqlalchemy as sa

from nova_serials.db import tables

_NODES = tables.COMPUTE_NODES


class Node(NamedTuple):
    host: str
    #: None if they are damaged.
    stats: dict[str, object] | None
    #: It is also that of the node's provider in placement.
    uuid: str | None = None


class Service(NamedTuple):
    disabled: bool
    forced_down: bool
    #: The last heartbeat, in UTC.
    seen: datetime.datetime | None


def load(connection: sa.Connection) -> list[Node]:
    """Return the nodes in the order of their hosts' names."""
    query = sa.select(_NODES.c.host, _NODES.c.stats, _NODES.c.uuid)
    rows = connection.execute(query.where(_NODES.c.deleted == 0))
    nodes = (Node(host or '', _stats(text), uuid) for host, text, uuid in rows)
    return sorted(nodes, key=lambda node: node.host)


def services(connection: sa.Connection) -> dict[str, Service]:
    """Return each host's nova-compute."""
    rows = tables.SERVICES.c
    query = sa.select(
        *(rows.host, rows.disabled, rows.forced_down),
        sa.func.coalesce(rows.last_seen_up, rows.created_at),
    ).where(rows.binary == 'nova-compute', rows.deleted == 0)
    return {
        host: Service(bool(disabled), bool(forced_down), seen)
        for host, disabled, forced_down, seen in connection.execute(query)
    }


def _stats(text: str | None) -> dict[str, object] | None:
    try:
        return dict(json.loads(text or '{}'))
    except (TypeError, ValueError):
        return None
