"""Choosing a volume's extents in a group, or saying why there are none."""

from collections.abc import Collection
import dataclasses

from nova_serials.flavors import allocator
from nova_serials.groups import errors
from nova_serials.groups import extents
from nova_serials.groups import model

_size = model.format_size


def for_new(
    group: model.Group, request: allocator.Request, avoid: Collection[str]
) -> tuple[extents.Extent, ...]:
    if request.exclusive and group.pooled:
        raise errors.InvalidRequest(
            f'Only a RAW group gives a whole drive, and {group.name} is '
            f'{group.policy}'
        )
    pieces = allocator.place(group.capacity, request, avoid)
    if not pieces:
        raise errors.NoSpace(_why_not(group, request, avoid))
    free = {drive.id: drive.free for drive in group.drives}
    return tuple(
        dataclasses.replace(free[piece.drive][piece.extent], size=piece.size)
        for piece in pieces
    )


def for_growth(
    group: model.Group, volume: model.Volume, more: int
) -> tuple[extents.Extent, ...]:
    if group.pooled:
        others = {drive.id for drive in group.drives} - set(volume.drives)
        avoid = others if volume.single_drive else ()
        return for_new(group, allocator.Request(more), avoid)
    (part,) = volume.parts
    room = sum(
        free.size
        for drive in group.drives
        for free in drive.free
        if (free.drive, free.start) == (part.drive, part.end)
    )
    if room < more:
        raise errors.NoSpace(
            f'Volume {volume.name} can grow to {_size(volume.size + room)} at '
            'most, since a partition grows only into the free space right '
            'after it; copy it to a new volume'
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
        return (
            f'Group {name} takes no new volumes: the groups file has no '
            f'{group.policy} group of that name for this host'
        )
    if group.problem and not group.open_drives:
        return (
            f'Group {name} takes no new volumes: {group.problem}; bring the '
            'drive back or release it'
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
