"""Making way for a lost volume's successor, and what comes back later."""

from collections.abc import Collection
from collections.abc import Iterator
from collections.abc import Sequence
import contextlib
import dataclasses
import logging

from nova_serials import exceptions
from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups import spec as specs
from nova_serials.groups.membership import releasing
from nova_serials.groups.ownership import drive_record
from nova_serials.groups.ownership import rivals
from nova_serials.groups.pools import kinds
from nova_serials.groups.reading import survey

LOG = logging.getLogger(__name__)


def make_way(
    view: survey.Survey,
    spec: specs.VolumeSpec,
    parts: Collection[str],
    orders: Sequence[specs.Order],
) -> None:
    """Discard the lost ``parts`` of a volume, if its successor has room.

    The caller holds the host's lock.
    """
    group = view.group(spec.group)
    view.driver_of(group)
    lost = [
        v for v in group.volumes if v.name in parts and v.state == model.LOST
    ]
    missing = [d for d in group.drives if group.pooled and not d.disk]
    # A pool makes no volume while it waits for a drive.
    there = (v for v in group.volumes_on(missing) if v not in lost)
    if others := [v for v in there if v.state != model.ERASING]:
        raise errors.Unavailable(
            f'Group {group.name} makes no volume while a drive is missing, '
            f'and that drive has {len(others)} more; if it is gone for good, '
            f'run "nova-serials group release {missing[0].id} --force"'
        )
    pool = kinds.pool(view, group)
    pool.check(_afterwards(group, lost, missing), orders)
    for volume in lost:
        pool.forget(volume)

    def change(record: drive_record.Record) -> drive_record.Record:
        for volume in lost:
            record = record.discarding(volume, kept=True)
        return record.recreating(spec)

    view.amend(change)
    if missing:
        releasing.forget_missing(view, group, missing[0], force=False)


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
    if all(drive in missing for drive in group.drives):
        why = f': {group.problem}' if missing else ''
        raise errors.NoSpace(
            f'Group {group.name} has no {group.words.member}{why}. Run '
            '"nova-serials group release" for what is gone for good, add a '
            'new one, and run "nova-serials group apply"'
        )
    return dataclasses.replace(
        group, drives=tuple(drives), volumes=tuple(volumes)
    )


def catch_up(view: survey.Survey) -> None:
    """Do on the drives what a kill, or their absence, has kept from them."""
    left = view.volumes(lambda v: v.state == model.STALE or v.unerasable)
    if left or any(group.owed for group in view.groups):
        with view.locked():
            for group in view.groups:
                _catch_up(view, group)
    retire_unwanted(view)


def _catch_up(view: survey.Survey, group: model.Group) -> None:
    pool = kinds.pool(view, group)
    moving = {move.name for move in view.record.moves}
    for volume in group.volumes:
        kept = volume.state == model.STALE and not volume.unwanted
        if kept and volume.name not in moving:
            pool.try_to_mark(volume, rivals.SUPERSEDED)
    for drive in group.drives:
        with _logged(f'What is left to erase on {drive.disk} waits'):
            pool.hold_owed(drive.id)


def retire_unwanted(view: survey.Survey) -> None:
    """Retire the volumes that only the host's record has as deleted.

    One that fails does not keep the others from being retired.
    """
    for name in sorted({volume.name for _, volume in view.volumes(_unwanted)}):
        with view.names.holding([name]), view.locked():
            for group, volume in view.named(name):
                if _unwanted(volume):
                    with _logged(f'A stale copy of {name} is not erased yet'):
                        kinds.pool(view, group).retire(volume)
                        LOG.info('Retired the stale copy of volume %s', name)


@contextlib.contextmanager
def _logged(what: str) -> Iterator[None]:
    try:
        yield
    except (exceptions.Error, OSError) as error:
        LOG.error('%s: %s', what, error)


def _unwanted(volume: model.Volume) -> bool:
    return volume.state == model.STALE and volume.unwanted
