"""Choosing the drives of new replicas, and checking for room."""

from collections.abc import Collection
from collections.abc import Sequence
import os
import uuid

from nova_serials.groups import errors
from nova_serials.groups import model as groups_model
from nova_serials.groups import naming
from nova_serials.groups import spec as specs
from nova_serials.groups.pools import kinds
from nova_serials.groups.pools.extent import placement
from nova_serials.host import sysfs
from nova_serials.replicas.rules import model


def new_id() -> str:
    return uuid.uuid4().hex.upper()


def require_drives(settings: groups_model.Settings, group: str) -> None:
    """Refuse early a pool with no mirrors: no fix of the host would help."""
    for spec in settings.groups:
        if spec.name.lower() == group.lower():
            kinds.of(spec.policy).check_replicas(spec.name)


def orders(
    record: model.ReplicaSet, ids: Sequence[str], avoid: Collection[str] = ()
) -> list[specs.Order]:
    """Return what the group is asked for, to hold these replicas."""
    return [
        specs.Order(
            specs.VolumeSpec(
                naming.replica(record.name, replica_id),
                record.group,
                model.replica_size(record.size),
                record.exclusive,
            ),
            record.name,
            tuple(avoid),
        )
        for replica_id in ids
    ]


def newcomers(
    group: groups_model.Group,
    described: model.ReplicaSet,
    count: int,
    wanted: str | None,
) -> list[model.Replica]:
    """Place new replicas, all on other drives than the present ones."""
    replicas = described.status.replicas
    taken = group.sharing(
        [r.drive for r in replicas if r.drive and r.state != model.REMOVED]
    )
    avoid = {
        drive.id
        for drive in group.drives
        if drive.id in taken or _has_larger_sectors(drive, described)
    }
    if wanted:
        avoid |= {d.id for d in group.drives} - {_drive(group, wanted, avoid)}
    # A drive that a replica was just taken off is the last resort.
    shunned = avoid.union(r.drive for r in replicas if r.drive)
    ids = [new_id() for _ in range(count)]
    try:
        placed = placement.place(group, orders(described, ids, shunned))
    except errors.NoSpace:
        placed = placement.place(group, orders(described, ids, avoid))
    return [
        model.Replica(naming.parse(each.name).id, drive=each.parts[0].drive)
        for each in placed
    ]


def _has_larger_sectors(
    drive: groups_model.Drive, record: model.ReplicaSet
) -> bool:
    """md would take such a drive, and then fail the guest's small writes."""
    name = os.path.basename(drive.disk or '')
    return sysfs.sector_size(name) > sysfs.sector_size(record.array)


def _drive(
    group: groups_model.Group, wanted: str, avoid: Collection[str]
) -> str:
    for drive in group.drives:
        if drive.id != wanted and drive.disk != os.path.realpath(wanted):
            continue
        if drive.cordoned:
            raise errors.InvalidRequest(
                f'{wanted} is cordoned; choose another drive'
            )
        if drive.id in avoid:
            raise errors.InvalidRequest(
                f'The drive of {wanted} has a replica of this volume already, '
                'or larger sectors than the others; choose another drive'
            )
        return drive.id
    raise errors.InvalidRequest(
        f'{wanted} is not in group {group.name}; see "nova-serials group show"'
    )


def check_growth(
    group: groups_model.Group,
    volumes: Sequence[groups_model.Volume],
    size: int,
) -> None:
    """Raise ``NoSpace``, unless every one of these replicas can grow."""
    for volume in volumes:
        more = model.replica_size(size) - volume.size
        if more > 0:
            placement.for_growth(group, volume, more)
