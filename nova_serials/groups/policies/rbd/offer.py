"""Which of Ceph's pools may take a volume. Pure, over Ceph's own JSON.

A write must reach a majority of the copies before it is acknowledged, and no
two copies may share a host. We never change a pool, but say how to.
"""

from collections.abc import Collection
from collections.abc import Iterable
from collections.abc import Mapping
from collections.abc import Sequence
import dataclasses
import shlex
from typing import Any

from nova_serials.groups import model

Json = Mapping[str, Any]

#: Ceph's own kinds of bucket, from the host up.
WIDE = frozenset({
    *('host', 'chassis', 'rack', 'row', 'pdu', 'pod', 'room'),
    *('datacenter', 'zone', 'region', 'root'),
})  # fmt: skip

_REPLICATED = 1
_ALSO = '; it also '


def places(
    names: Sequence[str],
    novas_pool: str,
    fsid: str,
    pools: Iterable[Json],
    rules: Iterable[Json],
    wide: Collection[str] = WIDE,
) -> tuple[model.Place, ...]:
    """Judge a group's pools. One with no ``copies`` must not be touched."""
    by_name = {pool['pool_name']: pool for pool in pools}
    steps = {rule['rule_id']: rule['steps'] for rule in rules}
    first: dict[int, str] = {}
    found = []
    for name in names:
        pool = by_name.get(name)
        if unfit := _unfit(name, pool, novas_pool):
            found.append(model.Place(name, problem=unfit))
            continue
        assert pool
        size = pool['size']
        faults = (
            _twin(first.setdefault(size, name), pool),
            _quorum(pool),
            _domain(pool, steps[pool['crush_rule']], wide),
            _full(pool),
        )
        problem = _ALSO.join(filter(None, faults)) or None
        # Ceph 16 has only the second key.
        number = pool.get('pool_id', pool.get('pool'))
        found.append(model.Place(name, size, f'{fsid}/{number}', problem))
    return tuple(sorted(found, key=lambda place: -place.copies))


def closed(place: model.Place, user: str) -> model.Place:
    """Return a pool in which Ceph does not let the user write."""
    faults = (lacks_caps(place.name, user), place.problem)
    return dataclasses.replace(place, problem=_ALSO.join(filter(None, faults)))


def lacks_caps(pool: str, user: str) -> str:
    # That command replaces all caps, and the user may not read its own.
    return (
        f'refuses client.{user}; see its caps with "ceph auth get '
        f'client.{user}", and give them again with "ceph auth caps", adding '
        f'"profile rbd pool={pool}" for osd'
    )


def _unfit(name: str, pool: Json | None, novas_pool: str) -> str | None:
    if name == novas_pool:
        return model.NOVAS_POOL
    if pool is None:
        return (
            'does not exist; correct the groups file, or run "ceph osd pool '
            f'create {name} && rbd pool init {name}"'
        )
    if pool['type'] != _REPLICATED:
        return (
            'is erasure-coded, so it has no whole copies and cannot hold an '
            "image's header; name a replicated pool"
        )
    return None


def _twin(first: str, pool: Json) -> str | None:
    if first == pool['pool_name']:
        return None
    return (
        f'has the same size as pool {first}, {pool["size"]}; name one pool '
        'for each number of copies'
    )


def _quorum(pool: Json) -> str | None:
    majority = pool['size'] // 2 + 1
    if pool['min_size'] >= majority:
        return None
    return (
        f'takes writes with only {pool["min_size"]} of its {pool["size"]} '
        f'copies, which is no majority; run "ceph osd pool set '
        f'{pool["pool_name"]} min_size {majority}"'
    )


def _domain(
    pool: Json, steps: Sequence[Json], wide: Collection[str]
) -> str | None:
    # An item is a root, or "ROOT~CLASS" for its drives of one class.
    taken = [s['item_name'].split('~') for s in steps if s['op'] == 'take']
    apart = len({root for root, *_ in taken}) == len(taken) and all(
        step['type'] in wide or step['num'] == 1
        for step in steps
        if step['op'].startswith('choose')
    )
    if apart or pool['size'] == 1:
        return None
    name, (root, *kind) = pool['pool_name'], taken[-1]
    rule = shlex.join([f'{name}-by-host', root, 'host', *kind])
    return (
        'may keep two copies on one host; run "ceph osd crush rule '
        f'create-replicated {rule} && ceph osd pool set {name} crush_rule '
        f'{name}-by-host"'
    )


def _full(pool: Json) -> str | None:
    flags = pool['flags_names'].split(',')
    if 'full_quota' in flags:
        return (
            'has reached its quota; delete disks, or see "ceph osd pool '
            f'get-quota {pool["pool_name"]}"'
        )
    return 'is full; delete disks, or add OSDs' if 'full' in flags else None


def choices(rules: Iterable[Json]) -> set[str]:
    """Return the kinds of bucket among which these rules choose."""
    return {s['type'] for rule in rules for s in rule['steps'] if 'type' in s}


def wide_among(types: Iterable[Json]) -> set[str]:
    """Return the host and all above it, in a map with kinds of its own."""
    ids = {each['name']: each['type_id'] for each in types}
    return {name for name in ids if ids[name] >= ids.get('host', 1)}


def fewest_copies(groups: Sequence[Json]) -> int:
    """Count those of the placement group that has the fewest up to date."""

    def copies(group: Json) -> int:
        states = set(group['state'].split('+'))
        if 'stale' in states or states.isdisjoint({'active', 'peered'}):
            return 0
        # An OSD that is catching up is in the acting set too.
        behind = 'degraded' in states and 'undersized' not in states
        return len(group['acting']) - behind

    return min(map(copies, groups), default=0)


def unclean(groups: Sequence[Json]) -> str | None:
    """Say how many placement groups lack a copy. A scrub does not count."""
    harmless = {'scrubbing', 'deep', 'snaptrim', 'snaptrim_wait'}
    states = [
        group['state']
        for group in groups
        if set(group['state'].split('+')) - harmless != {'active', 'clean'}
    ]
    if not groups:
        return 'no placement group has been reported yet'
    if not states:
        return None
    return (
        f'{len(states)} of {len(groups)} placement groups are '
        f'{" or ".join(sorted(set(states)))}'
    )
