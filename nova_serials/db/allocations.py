"""The allocations of some resource classes, from placement's database.

Placement's API would take one request for each host.
"""

import collections
from typing import NamedTuple

import sqlalchemy as sa

from nova_serials.db import tables


class Allocation(NamedTuple):
    #: Its uuid.
    provider: str
    resource_class: str
    used: int


class Placement(NamedTuple):
    #: The name of each, by its uuid.
    providers: dict[str, str]
    #: By the consumer: a server or a migration.
    allocations: dict[str, list[Allocation]]


def load(connection: sa.Connection, class_prefix: str) -> Placement:
    classes = {
        number: name
        for number, name in connection.execute(
            sa.select(tables.RESOURCE_CLASSES)
        )
        if name.startswith(class_prefix)
    }
    query = sa.select(tables.ALLOCATIONS).where(
        tables.ALLOCATIONS.c.resource_class_id.in_(classes)
    )
    rows = connection.execute(query).all()
    providers = connection.execute(sa.select(tables.RESOURCE_PROVIDERS)).all()
    uuids = {number: uuid for number, uuid, _ in providers}
    found = collections.defaultdict(list)
    for consumer, provider, resource_class, used in rows:
        if provider in uuids:
            found[consumer].append(
                Allocation(uuids[provider], classes[resource_class], used)
            )
    names = {uuid: name or '' for _, uuid, name in providers}
    return Placement(names, dict(found))
