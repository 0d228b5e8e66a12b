"""Finding a group's pool. A policy that names none gets the extent pool."""

from typing import Any

from nova_serials.groups import model
from nova_serials.groups import policy as policies
from nova_serials.groups.pools import pool as pools
from nova_serials.groups.pools.extent import pool as extent
from nova_serials.groups.reading import survey


def of(policy: str) -> type[pools.Pool[Any]]:
    named = policies.plugins('nova_serials.group_pools')
    kind: type[pools.Pool[Any]] = named.get(policy, extent.ExtentPool)
    return kind


def pool(view: survey.Survey, group: model.Group) -> pools.Pool[Any]:
    return of(group.policy)(view, group)
