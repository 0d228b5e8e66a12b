"""Whether this host's groups can take a server's disks, and making them."""

from collections.abc import Collection
from collections.abc import Iterable
from collections.abc import Sequence
import dataclasses
import math

from nova_serials.flavors import allocator
from nova_serials.flavors import flavor_specs
from nova_serials.flavors import room
from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups import naming
from nova_serials.groups import spec as specs
from nova_serials.groups.pools import host_work
from nova_serials.groups.pools import space
from nova_serials.groups.pools.extent import placement
from nova_serials.groups.pools.shared import record as records
from nova_serials.replicas.operations import placing
from nova_serials.replicas.rules import model as mirrors
from nova_serials.servers import disk_lists
from nova_serials.volumes import api
from nova_serials.volumes import overview as overviews


class EncryptionWanted(flavor_specs.InvalidFlavor):
    def __init__(self) -> None:
        super().__init__(
            "Nova's own ephemeral encryption is on, and does not work on disk "
            'groups; use a host, flavor and image without it, and set '
            f'{flavor_specs.ENCRYPTED}=true'
        )


def create(
    volumes: api.Volumes,
    disk_list: disk_lists.DiskList,
    replacing: Collection[str] = (),
) -> None:
    """Make a server's volumes, blank: all of them, or none."""
    disks = list(disk_list.values())
    check_listed((disk.group for disk in disks), volumes.groups.settings())
    volumes.create(disks, replacing)


def check_listed(wanted: Iterable[str], settings: model.Settings) -> None:
    """Refuse a group that the groups file does not offer to flavors."""
    listed = [group.name.lower() for group in settings.groups]
    for name in wanted:
        if name not in listed:
            raise errors.GroupNotFound(
                f'This host has no disk group {name}; add it to the groups '
                'file, or use another host'
            )
        for names in flavor_specs.collisions(listed):
            if name in names:
                raise flavor_specs.InvalidFlavor(
                    flavor_specs.describe_collision(names)
                )


def check_room(
    volumes: api.Volumes, disk_list: disk_lists.DiskList, patience: float
) -> None:
    """:param patience: the seconds that the caller can wait for zeros."""
    groups = [disk.group for disk in disk_list.values()]
    check_listed(groups, volumes.groups.settings())
    overview = volumes.overview()
    _check_fit(overview, disk_list)
    for name in sorted(set(groups)):
        there = [disk for disk in disk_list.values() if disk.group == name]
        if (seconds := wait_for_zeros(overview, there)) > patience:
            raise errors.NoSpace(
                f'The free room in group {name} is not erased yet, which '
                f'would take {math.ceil(seconds / 60)} minutes beside its '
                'guests; wait for the erase, use another host, or migrate it '
                'cold'
            )


def wait_for_zeros(
    overview: overviews.Overview, disks: Sequence[specs.VolumeSpec]
) -> float:
    """Return how long the host's share lets new disks of one group wait."""
    group = overview.group(disks[0].group)
    if group.medium != model.BLOCK or not overview.division().drives:
        return 0
    orders = [order for disk in disks for order in _orders(disk.stored)]
    dirty = placement.to_zero(group, orders)
    moving = {move.copy: move.name for move in overview.moves}
    waits = [0.0]
    for drive, size in dirty.items():
        uses = host_work.uses(overview.groups, moving, [drive])
        if limit := host_work.limit_of([(use, 1) for use in uses]):
            waits.append(size / limit.rate)
    return max(waits)


def _orders(spec: specs.VolumeSpec) -> list[specs.Order]:
    if not spec.replicas:
        return [specs.Order(spec)]
    size = mirrors.replica_size(spec.size)
    names = (
        naming.replica(spec.name, placing.new_id())
        for _ in range(spec.replicas)
    )
    return [
        specs.Order(dataclasses.replace(spec, name=name, size=size), spec.name)
        for name in names
    ]


def check_room_to_rebuild(
    overview: overviews.Overview, disk_list: disk_lists.DiskList
) -> None:
    """A rebuild reuses its old room, unless that is on a cordoned drive."""
    names = disk_lists.volumes(disk_list)

    def is_old(volume: model.Volume) -> bool:
        name = naming.mirror_of(volume.name) or volume.name
        return name in names and volume.state == model.READY

    def retired(group: model.Group) -> model.Group:
        volumes = (
            dataclasses.replace(v, state=model.ERASING) if is_old(v) else v
            for v in group.volumes
        )
        return dataclasses.replace(group, volumes=tuple(volumes))

    if any(
        drive.cordoned and drive.id in volume.drives
        for group in overview.groups
        for volume in filter(is_old, group.volumes)
        for drive in group.drives
    ):
        groups = tuple(map(retired, overview.groups))
        _check_fit(dataclasses.replace(overview, groups=groups), disk_list)


def check_shared_room(
    overview: overviews.Overview,
    disk_list: disk_lists.DiskList,
    replaced: Collection[records.Entry] = (),
) -> None:
    for name in {disk.group for disk in disk_list.values()}:
        group = overview.group(name)
        needed = sum(
            disk.size
            * model.place_for(name, group.places, disk.replicas).copies
            for disk in disk_list.values()
            if disk.group == name
        )
        freed = sum(e.used for e in replaced if e.group.lower() == name)
        if needed > group.stock.free + freed:
            raise errors.NoSpace(
                f'The disks do not fit in group {name}; free some space, or '
                'raise its capacity'
            )


def _check_fit(
    overview: overviews.Overview, disk_list: disk_lists.DiskList
) -> None:
    disks = sorted(disk_list.values(), key=lambda disk: -disk.size)
    for name in {disk.group for disk in disks}:
        requests = [
            room.request(disk.stored.size, disk.exclusive, disk.replicas)
            for disk in disks
            if disk.group == name
        ]
        capacity = space.later(overview.group(name)).capacity
        if not allocator.fits(capacity, requests):
            raise errors.NoSpace(
                f'The disks do not fit in group {name}; free '
                'some space, or use another host'
            )


def check_usable(
    names: Collection[str], overview: overviews.Overview, to_create: bool
) -> None:
    """Refuse a broken group, whose volumes an overview may not even list."""
    for group in overview.groups:
        # A shared group's problem may be that of a pool which is not needed.
        closed = to_create and group.pooled and not group.shared
        if group.name.lower() in names and (
            group.broken or (closed and group.problem)
        ):
            raise errors.Unavailable(
                f'Disk group {group.name} must be repaired first: '
                f'{group.problem}'
            )
