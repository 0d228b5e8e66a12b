"""Choosing a volume's extents in a group, or saying why there are none."""

import collections
from collections.abc import Collection
from collections.abc import Sequence
import contextlib
import dataclasses
import random

from nova_serials.flavors import allocator
from nova_serials.groups import errors
from nova_serials.groups import extents
from nova_serials.groups import model
from nova_serials.groups import naming
from nova_serials.groups import spec as specs
from nova_serials.groups.pools import space

_size = model.format_size


def _blueprint(
    order: specs.Order, parts: Sequence[extents.Extent]
) -> model.Blueprint:
    spec, single = order.spec, bool(order.mirror)
    return model.Blueprint(spec.name, tuple(parts), spec.exclusive, single)


def place(
    group: model.Group,
    orders: Sequence[specs.Order],
    replaced: Collection[str] = (),
) -> list[model.Blueprint]:
    """Place the largest first, and on retired volumes only if need be."""
    orders = sorted(orders, key=lambda order: -order.spec.size)
    *preferred, last = _ways(group)
    for views in preferred:
        with contextlib.suppress(errors.NoSpace):
            return _place(orders, views)
    try:
        return _place(orders, last)
    except errors.NoSpace:
        old = [v for v in space.retired(group) if v.name in replaced]
        if blueprints := _in_old_places(group, orders, old):
            return blueprints
        raise


def place_each(
    group: model.Group, orders: Sequence[specs.Order]
) -> list[model.Blueprint | errors.NoSpace]:
    """Place as many as fit, in this order, and say why the others do not."""

    def attempt(*views: model.Group) -> list[model.Blueprint | errors.NoSpace]:
        results: list[model.Blueprint | errors.NoSpace] = []
        for order in orders:
            try:
                (blueprint,) = _place([order], views)
            except errors.NoSpace as error:
                results.append(error)
            else:
                results.append(blueprint)
                views = tuple(space.taking(v, blueprint) for v in views)
        return results

    return min(
        (attempt(*views) for views in _ways(group)),
        key=lambda found: sum(isinstance(f, errors.NoSpace) for f in found),
    )


def to_zero(
    group: model.Group, orders: Sequence[specs.Order]
) -> dict[str, int]:
    """Return the bytes that new volumes would wait for, by drive."""
    clean = space.later(group).clean
    owners = (v for v in space.retired(group) if not space.is_free_space(v))
    tenants = extents.merge(
        [*group.owed, *(p for v in owners for p in v.parts)]
    )
    sizes: dict[str, int] = collections.Counter()
    for blueprint in place(group, orders):
        plain = not naming.is_encrypted(blueprint.name)
        if plain or extents.within(blueprint.parts, tenants):
            for part in extents.subtract(blueprint.parts, clean):
                sizes[part.drive] += part.size
    return sizes


def _ways(group: model.Group) -> list[list[model.Group]]:
    """Return the views of the room to try, the best first.

    The scheduler found that the volumes fit in the room that there is later,
    either by the group's rule or packed.
    """
    ways = []
    for rule in dict.fromkeys((group.placement, model.PACK)):
        ruled = dataclasses.replace(group, placement=rule)
        later = space.later(ruled)
        ways += [[space.now(ruled), later], [later]]
    return ways


def _place(
    orders: Sequence[specs.Order], views: Sequence[model.Group]
) -> list[model.Blueprint]:
    blueprints = []
    taken: dict[str, list[str]] = collections.defaultdict(list)
    for order in orders:
        spec, siblings = order.spec, taken[order.mirror]
        size = max(spec.size, order.grows_to)
        request = allocator.Request(
            size, spec.exclusive, single_drive=bool(order.mirror)
        )
        try:
            parts = _first_fit(
                views, request, [*order.avoid, *views[0].sharing(siblings)]
            )
        except errors.NoSpace as error:
            if not order.mirror:
                raise
            count = sum(other.mirror == order.mirror for other in orders)
            raise errors.NoSpace(
                'Each replica needs a drive of its own, and there is room '
                f'for {len(siblings)} of {count} new ones: {error}'
            ) from None
        siblings += [parts[0].drive] if order.mirror else []
        blueprints.append(_blueprint(order, _first(parts, spec.size)))
        views = [space.taking(view, blueprints[-1]) for view in views]
    return blueprints


def _first(parts: Sequence[extents.Extent], size: int) -> list[extents.Extent]:
    return [
        dataclasses.replace(part, size=min(part.size, size - offset))
        for offset, part in extents.offsets_outside(parts, ())
        if offset < size
    ]


def _first_fit(
    views: Sequence[model.Group],
    request: allocator.Request,
    avoid: Collection[str],
) -> tuple[extents.Extent, ...]:
    for view in views[:-1]:
        with contextlib.suppress(errors.NoSpace):
            return for_new(view, request, avoid)
    return for_new(views[-1], request, avoid)


def _in_old_places(
    group: model.Group,
    orders: Sequence[specs.Order],
    old: Sequence[model.Volume],
) -> list[model.Blueprint]:
    """Disks that fitted once may fit in no order that the rule tries."""
    usable = {
        drive.id
        for drive in group.drives
        if group.configured and not (drive.problem or drive.cordoned)
    }
    # By name, so that the replicas of one mirror go to one new mirror.
    left = sorted(
        (volume for volume in old if usable.issuperset(volume.drives)),
        key=lambda volume: volume.name,
    )
    blueprints = []
    taken = set()
    for order in orders:
        spec = order.spec
        for volume in left:
            place = (
                order.mirror or spec.name,
                *sorted(group.sharing(volume.drives)),
            )
            if volume.size == spec.size and place not in taken:
                taken.add(place)
                left.remove(volume)
                blueprints.append(_blueprint(order, volume.parts))
                break
        else:
            return []
    return blueprints


def for_new(
    group: model.Group, request: allocator.Request, avoid: Collection[str]
) -> tuple[extents.Extent, ...]:
    if group.pooled:
        group = _clean_first(group)
    drives = {drive.id: drive for drive in group.drives}

    def part(piece: allocator.Piece) -> extents.Extent:
        free = drives[piece.drive].free[piece.extent]
        return dataclasses.replace(free, size=piece.size)

    def cleanest(pieces: Sequence[allocator.Piece]) -> allocator.Piece:
        return min(
            random.sample(pieces, len(pieces)),
            key=lambda piece: extents.total(
                extents.subtract([part(piece)], drives[piece.drive].clean)
            ),
        )

    pieces = allocator.place(group.capacity, request, avoid, cleanest)
    if not pieces:
        raise errors.NoSpace(_why_not(group, request, avoid))
    # LVM would put two halves of one extent in any order.
    order = [piece.drive for piece in pieces]
    parts = extents.merge(map(part, pieces))
    return tuple(sorted(parts, key=lambda each: order.index(each.drive)))


def _clean_first(group: model.Group) -> model.Group:
    """The rule picks a pool's drives, and leaves their extents to us."""
    drives = [
        dataclasses.replace(
            d,
            free=(
                *extents.within(d.free, d.clean),
                *extents.subtract(d.free, d.clean),
            ),
        )
        for d in group.drives
    ]
    drives.sort(key=lambda drive: -extents.total(drive.clean))
    return dataclasses.replace(group, drives=tuple(drives))


def for_growth(
    group: model.Group, volume: model.Volume, more: int
) -> tuple[extents.Extent, ...]:
    later = space.later(group)
    for drive in group.failing_among(volume.drives):
        raise errors.NoSpace(
            f'Volume {volume.name} cannot grow on {drive.disk}, which has '
            'failed a write; pass --move'
        )
    if group.pooled:
        others = {drive.id for drive in group.drives} - set(volume.drives)
        avoid = others if volume.single_drive else ()
        views, request = [space.now(group), later], allocator.Request(more)
        if group.speed:
            # A volume is promised only the lowest of its drives' shares.
            with contextlib.suppress(errors.NoSpace):
                return _first_fit(views, request, others)
        return _first_fit(views, request, avoid)
    (part,) = volume.parts
    if any(d.cordoned for d in group.drives if d.id == part.drive):
        raise errors.NoSpace(
            f'Volume {volume.name} cannot grow on a cordoned drive; pass '
            '--move'
        )
    room = sum(
        free.size
        for drive in later.drives
        for free in drive.free
        if (free.drive, free.start) == (part.drive, part.end)
    )
    if room < more:
        raise errors.NoSpace(
            f'Volume {volume.name} can grow to {_size(volume.size + room)} at '
            'most, since a partition grows only into the free space right '
            'after it; pass --move'
        )
    return (extents.Extent(part.drive, part.end, more),)


def _why_not(
    group: model.Group, request: allocator.Request, avoid: Collection[str]
) -> str:
    name, wanted = group.name, _size(request.size)
    if not group.drives or not group.adopted:
        return (
            f'Group {name} has no drives yet; see "nova-serials group plan", '
            'then run "nova-serials group apply"'
        )
    if not group.configured:
        return model.not_configured(group)
    if group.problem and not group.open_drives:
        advice = (
            '' if group.is_whole else '; bring the drive back or release it'
        )
        return f'Group {name} takes no new volumes: {group.problem}{advice}'
    if not group.open_drives and any(d.cordoned for d in group.drives):
        return (
            f'Group {name} takes no new volumes: its drives are cordoned or '
            'full; add a drive, or run "nova-serials group uncordon"'
        )
    if not (group.open_drives or request.exclusive):
        return (
            f'Group {name} takes no new volumes: its drives are exclusive, or '
            'hold as many volumes as they can record; delete a volume'
        )
    drives = [d for d in group.capacity.drives if d.id not in avoid]
    where = ' on the drives that may be used' if avoid else ''
    if request.exclusive:
        sizes = [sum(drive.free) for drive in drives if drive.empty]
        best = f' (the largest has {_size(max(sizes))})' if sizes else ''
        return (
            f'Group {name} has no empty disk of {wanted}{where}{best}; add '
            'one, or do without exclusive'
        )
    free = sum(sum(drive.free) for drive in drives)
    if free < request.size:
        return (
            f'Group {name} has only {_size(free)} free{where}, and {wanted} '
            'is needed; delete a volume or add a disk'
        )
    room = sum if group.pooled else max
    largest = max(room(drive.free) for drive in drives if drive.free)
    return (
        f'{wanted} fits the total of {_size(free)} free in group '
        f'{name}{where}, but no single disk: the largest volume possible is '
        f'{_size(largest)}; ask for less or add a disk'
    )
