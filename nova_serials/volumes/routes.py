"""Where volumes are to move, decided from an overview. It changes nothing."""

from collections.abc import Collection
import dataclasses
import os

from nova_serials import exceptions
from nova_serials.flavors import encryption
from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups import naming
from nova_serials.groups import spec as specs
from nova_serials.groups.pools import kinds
from nova_serials.groups.pools.extent import placement
from nova_serials.host import sysfs
from nova_serials.replicas.operations import placing
from nova_serials.replicas.rules import edits
from nova_serials.replicas.rules import model as sets
from nova_serials.volumes import overview as overviews

_IMMOVABLE = {
    model.LOST: 'is lost; bring its {} back, or recreate or delete it',
    model.STALE: 'is a stale copy; erase it with "nova-serials volume delete '
    '--drive"',
    model.FOREIGN: "was not made by nova-serials; use LVM's pvmove",
    model.ERASING: 'is still being made; try again later',
    model.COPY: 'is the copy of another move; wait for that to end',
}


@dataclasses.dataclass(frozen=True)
class Route:
    name: str
    #: What is to leave: the volume itself, or one of its replicas.
    part: model.Volume
    #: What takes its place.
    order: specs.Order


@dataclasses.dataclass(frozen=True)
class Item:
    """One volume in the plan of a drain."""

    name: str
    size: int
    route: Route | None = None
    #: The disks that it goes to.
    disks: tuple[str, ...] = ()
    #: Why it has no route.
    obstacle: exceptions.Error | None = None


@dataclasses.dataclass(frozen=True)
class Router:
    """Drives are named by their ids."""

    overview: overviews.Overview

    def to_move(
        self, name: str, leaving: str | None, to: str | None
    ) -> Route | None:
        """Return None if the volume is there already."""
        group, parts = self._parts(name)
        part = _leaving(group, name, parts, leaving)
        left = {leaving} if leaving else _cordoned(group, part) or part.drives
        if to is None:
            return self._route(group, name, part, left)
        drive = _member(group, to)
        if part.drives == (to,):
            return None
        route = self._route(group, name, part, [leaving] if leaving else [])
        where = drive.where or to
        if drive.failing:
            raise errors.InvalidRequest(f'{where} {drive.problem}')
        if drive.cordoned:
            raise errors.InvalidRequest(
                f'{where} is cordoned; choose another drive, or run '
                '"nova-serials group uncordon"'
            )
        if to in route.order.avoid:
            has_part = any(to in group.sharing(each.drives) for each in parts)
            cause = f'a part of {name}' if has_part else 'another sector size'
            raise errors.InvalidRequest(
                f'{where} has {cause}; choose another drive'
            )
        return _pinned(group, route, [to])

    def to_grow(self, name: str, size: int) -> Route | None:
        """Return the move of a part that cannot grow where it is, if any."""
        if any(volume.name == name for volume in self.overview.shared):
            return None
        group, parts = self._parts(name)
        size = encryption.stored_size(size, naming.is_encrypted(name))
        for part in parts:
            wanted = size if part.name == name else sets.replica_size(size)
            try:
                if wanted > part.size:
                    kinds.of(group.policy).check_growth(
                        group, part, wanted - part.size
                    )
            except errors.NoSpace:
                return self._route(group, name, part, (), wanted)
        return None

    def to_drain(self, drive: str) -> list[Item]:
        """Plan the largest first, since those are the hardest to place."""
        (group,) = (
            group
            for group in self.overview.groups
            if any(each.id == drive for each in group.drives)
        )
        there = [
            volume
            for volume in sorted(group.volumes, key=lambda v: -v.size)
            if drive in volume.drives
            and (volume.state != model.ERASING or volume.reserved)
            and not volume.unwanted
        ]
        routes, stuck = [], []
        for part in there:
            name = self._user_name(part)
            try:
                routes.append(self._route(group, name, part, [drive]))
            except exceptions.Error as error:
                stuck.append(Item(name, part.size, obstacle=error))
        placed = placement.place_each(group, [r.order for r in routes])
        return [*map(_item, [group] * len(routes), routes, placed), *stuck]

    def _user_name(self, part: model.Volume) -> str:
        owner = naming.mirror_of(part.name) or ''
        return owner if self._mirror(owner) else part.name

    def _mirror(self, name: str) -> sets.ReplicaSet | None:
        return next((m for m in self.overview.mirrors if m.name == name), None)

    def _parts(self, name: str) -> tuple[model.Group, list[model.Volume]]:
        naming.check(name)
        for volume in self.overview.shared:
            if volume.name == name:
                raise errors.has_no_drives(f'Volume {name}', volume.group)
        if why := dict(self.overview.doubts).get(name):
            raise errors.Unavailable(why)
        names = {name}
        if mirror := self._mirror(name):
            known = sets.ids(mirror.spec.known)
            names = {naming.replica(name, each) for each in known}
        elif mirror := self._mirror(naming.mirror_of(name) or ''):
            raise errors.InvalidRequest(
                f'{name} is a replica; name the volume {mirror.name}, '
                'and pass --from'
            )
        found = [
            (group, volume)
            for group in self.overview.groups
            for volume in group.volumes
            if volume.name in names
            and volume.state not in (model.ERASING, model.STALE)
        ]
        if not found:
            raise errors.VolumeNotFound(
                f'There is no volume {name}; "nova-serials volume list" shows '
                'those that there are'
            )
        return found[0][0], [volume for _, volume in found]

    def _route(
        self,
        group: model.Group,
        name: str,
        part: model.Volume,
        left: Collection[str],
        size: int | None = None,
    ) -> Route:
        mirror = self._mirror(name)
        state = model.COPY if self.overview.is_copy(part.name) else part.state
        # The other replicas have the data of one that is lost.
        if state in _IMMOVABLE and not (mirror and state == model.LOST):
            cause = _IMMOVABLE[state].format(group.words.holder)
            raise errors.Unavailable(f'{part.name} {cause}')
        if why := dict(self.overview.doubts).get(part.name):
            raise errors.Unavailable(why)
        kinds.of(group.policy).check_move(group.name, left)
        sectors = {
            drive.id: sysfs.sector_size(os.path.basename(drive.disk))
            for drive in group.drives
            if drive.disk
        }
        avoid = set(left)
        if mirror:
            others = _other_replicas(mirror, part)
            # md would take larger sectors, and then fail small writes.
            largest = sysfs.sector_size(mirror.array) or max(
                sectors.get(drive, 0) for drive in (*others, *part.drives)
            )
            avoid |= group.sharing(others)
            avoid |= {d for d in sectors if sectors[d] > largest}
            copy = naming.replica(name, placing.new_id())
        else:
            copy = naming.new_move_copy(name)
        # QEMU gives a guest sectors of 512 bytes, whatever the drive has.
        if not naming.owner_of(name) and part.drives[0] in sectors:
            # A file system may not mount under another sector size.
            present = sectors[part.drives[0]]
            avoid |= {d for d in sectors if sectors[d] != present}
        # After a copy to a larger volume, QEMU cannot resize a raw disk.
        grows_later = naming.owner_of(name) and not mirror
        made = part.size if grows_later or not size else size
        spec = specs.VolumeSpec(copy, group.name, made, part.exclusive)
        order = specs.Order(
            spec, name if mirror else '', tuple(avoid), size or 0
        )
        return Route(name, part, order)


def _other_replicas(mirror: sets.ReplicaSet, part: model.Volume) -> set[str]:
    """Return their drives, unless the set could not trade this replica."""
    leaving = naming.parse(part.name).id
    if leaving not in mirror.states or mirror.states[leaving] == sets.REMOVED:
        raise errors.Unavailable(
            f'{mirror.name} has a removed replica there; erase it with '
            f'"nova-serials replica delete {mirror.name} {leaving}"'
        )
    if mirror.newcomers or mirror.leaving:
        raise errors.Busy(
            f'The replicas of {mirror.name} are being changed; wait for that'
        )
    if len(mirror.spec.known) == sets.MAX_REPLICAS:
        raise errors.InvalidRequest(
            f'A move adds a replica first, and {mirror.name} has '
            f'{sets.MAX_REPLICAS}, which is the most; remove one, then add one'
        )
    unhealthy = edits.unhealthy_beside(mirror, leaving)
    if mirror.device and unhealthy:
        raise errors.Unavailable(
            f'The other replicas of {mirror.name} must be healthy, and '
            f'{unhealthy}; see "nova-serials replica show {mirror.name}"'
        )
    return {
        replica.drive
        for replica in mirror.status.replicas
        if replica.drive
        and replica.id != leaving
        and replica.state != sets.REMOVED
    }


def _leaving(
    group: model.Group,
    name: str,
    parts: list[model.Volume],
    drive: str | None,
) -> model.Volume:
    if drive:
        parts = [part for part in parts if drive in part.drives]
        if not parts:
            where = _member(group, drive).where or drive
            raise errors.InvalidRequest(f'{name} is not on {where}')
    parts = [part for part in parts if _cordoned(group, part)][:1] or parts
    if len(parts) > 1:
        disks = ' and '.join(', '.join(p.disks or p.drives) for p in parts)
        raise errors.InvalidRequest(
            f'{name} is on {disks}; say with --from which one it is to leave'
        )
    return parts[0]


def _cordoned(group: model.Group, part: model.Volume) -> set[str]:
    closed = {d.id for d in group.drives if d.cordoned or d.failing}
    return closed.intersection(part.drives)


def _member(group: model.Group, drive: str) -> model.Drive:
    for each in group.drives:
        if each.id == drive:
            return each
    raise errors.InvalidRequest(
        f'That drive is not in group {group.name}. A volume moves only inside '
        "its group; to change a server's group, resize it"
    )


def _pinned(group: model.Group, route: Route, to: Collection[str]) -> Route:
    avoid = tuple(drive.id for drive in group.drives if drive.id not in to)
    order = dataclasses.replace(route.order, avoid=avoid)
    return dataclasses.replace(route, order=order)


def _item(
    group: model.Group, route: Route, placed: model.Blueprint | errors.NoSpace
) -> Item:
    if isinstance(placed, errors.NoSpace):
        # The advice for a new volume would be to ask for less.
        lack = str(placed).rpartition('; ')[0] or placed
        obstacle = errors.NoSpace(f'{lack}; add a drive, or migrate servers')
        return Item(route.name, route.part.size, obstacle=obstacle)
    drives = dict.fromkeys(part.drive for part in placed.parts)
    disks = tuple(str(_member(group, drive).disk) for drive in drives)
    pinned = _pinned(group, route, drives)
    return Item(route.name, route.part.size, pinned, disks)
