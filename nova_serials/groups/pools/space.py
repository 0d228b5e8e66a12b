"""A group's room, now and once its erases have ended. Pure."""

from collections.abc import Collection
from collections.abc import Iterable
import dataclasses

from nova_serials.groups import extents
from nova_serials.groups import model
from nova_serials.groups import naming


def retired(group: model.Group) -> list[model.Volume]:
    """Return the volumes whose room a new one may take."""
    return [
        volume
        for volume in group.volumes
        if volume.state == model.ERASING
        and not (volume.reserved or volume.unerasable)
    ]


def unerasable(group: model.Group, drive: model.Drive) -> str | None:
    """Say what deleted data stays on a drive because it is failing."""
    left = [
        f'{volume.name} (encrypted, and its key may not be destroyed)'
        if has_key(volume)
        else volume.name
        for volume in group.volumes
        if volume.unerasable and drive.id in volume.drives
        if unerased(volume) and not is_free_space(volume)
    ]
    if drive.failing and (owed := extents.total(drive.owed)):
        left.append(f'{model.format_size(owed)} of other deleted volumes')
    if not left:
        return None
    return (
        f'This data stays on {drive.disk}, and is NOT erased: '
        f'{", ".join(left)}. Destroy that drive when you take it out'
    )


def is_free_space(volume: model.Volume) -> bool:
    kind = naming.parse(volume.name).base
    return volume.state == model.ERASING and kind == naming.FREE_SPACE


def has_key(volume: model.Volume) -> bool:
    """Tell a retired encrypted volume whose erase has not begun."""
    waiting = volume.state == model.ERASING and not volume.erased
    return waiting and naming.parse(volume.name).encrypted


def now(group: model.Group) -> model.Group:
    """Return a group in which free space is free even while it is zeroed."""
    return _without(group, list(filter(is_free_space, group.volumes)))


def later(group: model.Group) -> model.Group:
    """Return a group in which the room of retired volumes is free."""
    return _without(group, retired(group))


def ready(group: model.Group, erasing: Collection[str]) -> model.Group:
    """Return a group in which these drives offer only what is zeroed."""
    drives = (
        dataclasses.replace(d, free=extents.within(d.free, d.clean))
        if d.id in erasing
        else d
        for d in group.drives
    )
    return dataclasses.replace(group, drives=tuple(drives))


def taking(group: model.Group, blueprint: model.Blueprint) -> model.Group:
    """Return the room that is left beside a new volume."""

    def left(drive: model.Drive) -> model.Drive:
        if all(part.drive != drive.id for part in blueprint.parts):
            return drive
        return dataclasses.replace(
            drive,
            free=extents.subtract(drive.free, blueprint.parts),
            clean=extents.subtract(drive.clean, blueprint.parts),
            slots=0
            if blueprint.exclusive
            else drive.slots and drive.slots - 1,
        )

    return dataclasses.replace(group, drives=tuple(map(left, group.drives)))


def unerased(volume: model.Volume) -> tuple[extents.Extent, ...]:
    return extents.subtract(volume.parts, volume.erased)


def left_to_erase(volume: model.Volume) -> list[tuple[str, int]]:
    """Return the drive and the size of each piece that is not erased."""
    return dataclasses.replace(volume, parts=unerased(volume)).pieces


def unzeroed(
    group: model.Group, drive: str, futile: Iterable[model.Volume] = ()
) -> tuple[extents.Extent, ...]:
    """Return the free space of a drive that is worth zeroing ahead.

    :param futile: placeholders whose zeros were not all recorded.
    """
    skip = tuple(part for volume in futile for part in unerased(volume))
    for each in group.open_drives:
        if each.id == drive:
            return extents.subtract(each.free, each.clean + each.owed + skip)
    return ()


def backlog(group: model.Group, drive: str, erase_ahead: bool) -> int:
    """Return the bytes that are left to erase on a drive."""
    erasing = (v for v in group.volumes if v.state == model.ERASING)
    held = sum(n for v in erasing for on, n in left_to_erase(v) if on == drive)
    owed = (part for part in group.owed if part.drive == drive)
    return held + extents.total([*owed, *unzeroed(group, drive) * erase_ahead])


def _without(group: model.Group, gone: list[model.Volume]) -> model.Group:
    if not gone:
        return group
    staying = tuple(v for v in group.volumes if v not in gone)

    def freed(drive: model.Drive) -> model.Drive:
        there = [volume for volume in gone if drive.id in volume.drives]
        if not there:
            return drive

        def on_drive(parts: Iterable[extents.Extent]) -> list[extents.Extent]:
            return [part for part in parts if part.drive == drive.id]

        parts = on_drive(part for v in there for part in v.parts)
        erased = on_drive(part for v in there for part in v.erased)
        # An exclusive volume hides how many more its drive would take.
        reopened = any(v.exclusive for v in there) and not any(
            v.exclusive and drive.id in v.drives for v in staying
        )
        return dataclasses.replace(
            drive,
            free=extents.merge([*drive.free, *parts]),
            clean=extents.merge([*drive.clean, *erased]),
            slots=None if reopened else drive.slots,
            room=drive.room
            + sum(dict(v.shares).get(drive.id, 0) for v in there),
        )

    drives = tuple(map(freed, group.drives))
    return dataclasses.replace(group, drives=drives, volumes=staying)
