"""The flavors in the API database, in one query."""

from typing import NamedTuple

import sqlalchemy as sa

from nova_serials.db import tables

_FLAVORS = tables.FLAVORS
_SPECS = tables.FLAVOR_EXTRA_SPECS


class Flavor(NamedTuple):
    #: As the API shows it.
    id: str
    name: str
    root_gb: int
    ephemeral_gb: int
    swap_mb: int
    extra_specs: dict[str, str]


def with_extra_specs(connection: sa.Connection) -> list[Flavor]:
    """Return them in order of name, private ones too."""
    query = sa.select(_FLAVORS, _SPECS.c.key, _SPECS.c.value).join(
        _SPECS, _SPECS.c.flavor_id == _FLAVORS.c.id
    )
    found: dict[int, Flavor] = {}
    for row in connection.execute(query):
        if row.id not in found:
            sizes = (row.root_gb or 0, row.ephemeral_gb or 0, row.swap or 0)
            found[row.id] = Flavor(row.flavorid, row.name, *sizes, {})
        found[row.id].extra_specs[row.key] = row.value or ''
    return sorted(found.values(), key=lambda flavor: flavor.name)
