"""Making way for a lost volume's successor, and what comes back later."""

from collections.abc import Collection
from collections.abc import Sequence
import dataclasses
import logging

from nova_serials.groups import drive_record
from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups import placement
from nova_serials.groups import pool as pools
from nova_serials.groups import releasing
from nova_serials.groups import spec as specs
from nova_serials.groups import survey

LOG = logging.getLogger(__name__)


def make_way(
    host: survey.Survey,
    spec: specs.VolumeSpec,
    parts: Collection[str],
    orders: Sequence[placement.Order],
) -> None:
    """Give up the lost ``parts`` of a volume, if its successor has room.

    The caller holds the host's lock.
    """
    group = host.group(spec.group)
    host.backend_of(group)
    lost = [
        v for v in group.volumes if v.name in parts and v.state == model.LOST
    ]
    missing = [d for d in group.drives if group.pooled and not d.disk]
    # A pool makes no volume while it waits for a drive.
    if others := [
        volume
        for volume in group.volumes
        if volume not in lost
        and volume.state != model.ERASING
        and not volume.remembered
        and any(drive.id in volume.drives for drive in missing)
    ]:
        raise errors.Unavailable(
            f'Group {group.name} makes no volume while a drive is missing, '
            f'and that drive has {len(others)} more; if it is gone for good, '
            f'run "nova-serials group release {missing[0].id} --force"'
        )
    placement.place(_afterwards(group, lost, missing), orders)
    pool = pools.Pool(host, group)
    for volume in lost:
        pool.forget(volume)

    def change(record: drive_record.Record) -> drive_record.Record:
        for volume in lost:
            record = record.giving_up(volume, kept=True)
        return record.recreating(spec)

    host.amend(change)
    if missing:
        releasing.give_up(host, group, missing[0], force=False)


def _afterwards(
    group: model.Group,
    lost: Sequence[model.Volume],
    missing: Sequence[model.Drive],
) -> model.Group:
    """Return a group in which what is left of lost volumes is free."""
    volumes = (
        dataclasses.replace(volume, state=model.ERASING)
        if volume in lost and not volume.remembered
        else volume
        for volume in group.volumes
    )
    drives = (drive for drive in group.drives if drive not in missing)
    if group.in_directory and missing:
        raise errors.NoSpace(
            f'In group {group.name}, {group.problem}. If it is gone for good, '
            f'run "nova-serials group release {missing[0].where}", and then '
            '"nova-serials group apply"'
        )
    if all(drive in missing for drive in group.drives):
        raise errors.NoSpace(
            f'Group {group.name} has no drive; release the missing ones, add '
            'a new one, and run "nova-serials group apply"'
        )
    return dataclasses.replace(
        group, drives=tuple(drives), volumes=tuple(volumes)
    )


def retire_unwanted(host: survey.Survey) -> None:
    """Retire the volumes that were deleted while their drives were away."""
    for name in sorted({volume.name for _, volume in _unwanted(host)}):
        with host.names.holding([name]), host.locked():
            for group, volume in _unwanted(host):
                if volume.name == name:
                    pools.Pool(host, group).retire(volume)
                    LOG.info('Retired the stale copy of volume %s', name)


def _unwanted(host: survey.Survey) -> list[tuple[model.Group, model.Volume]]:
    groups = host.groups
    ids = {old.id for old in host.record.given_up if not old.kept}
    return [
        (group, volume)
        for group in groups
        for volume in group.volumes
        if volume.state == model.STALE and drive_record.id_of(volume) in ids
    ]
