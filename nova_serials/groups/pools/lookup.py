"""Finding a group's volume by its name, and using or retiring it."""

from collections.abc import Sequence
import logging
import os

from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups import naming
from nova_serials.groups.ownership import rivals
from nova_serials.groups.pools import keys
from nova_serials.groups.pools import kinds
from nova_serials.groups.reading import survey
from nova_serials.host import process

LOG = logging.getLogger(__name__)


class InDoubt(errors.Conflict, errors.Unavailable):
    """It is not known which copy of a volume is current."""


def is_on(volume: model.Volume, drive: str) -> bool:
    """:param drive: an id, a disk, or the volume's own device."""
    device = volume.device and os.path.realpath(volume.device)
    return drive in (*volume.drives, *volume.disks, volume.device, device)


def find(
    view: survey.Survey, name: str, drive: str | None = None
) -> survey.Found | None:
    """Return a volume that is not retired. ``drive`` picks one of two."""
    if all(volume.state == model.ERASING for _, volume in view.named(name)):
        # Another process may have moved it to a drive that was not read.
        view.read_the_rest()
    named = view.named(name)
    found = [
        (group, volume)
        for group, volume in named
        if volume.state != model.ERASING
        and (
            is_on(volume, drive)
            if drive
            # A move's copy is stale once it has no move, and has no namesake.
            else volume.state != model.STALE or naming.original_of(name)
        )
    ]
    stale = [pair for pair in named if pair[1].state == model.STALE]
    if drive and stale:
        # The operator means a stale copy, and must not lose the live one.
        for pair in found:
            if pair in stale:
                return pair
        raise errors.Conflict(
            f'The stale copy of {name} is on {stale[0][1].disks[0]}, not on '
            f'{drive}; nothing was changed'
        )
    if len(found) > 1:
        left = rivals.candidates([volume for _, volume in found], view.record)
        found = [pair for pair in found if pair[1] in left] or found[:1]
    if len(found) > 1:
        raise InDoubt(rivals.doubt([v for _, v in found], view.record))
    return found[0] if found else None


def not_found(view: survey.Survey, name: str) -> errors.VolumeNotFound:
    ailing = [group for group in view.groups if group.problem]
    named = view.named(name)
    if any(volume.state == model.STALE for _, volume in named):
        hint = 'only a stale copy is here, which is never used'
    elif named:
        hint = 'it was deleted, and waits to be erased'
    elif unlisted := [
        group.name
        for group in view.expected
        if any(volume.name == name for volume in group.volumes)
    ]:
        hint = (
            f'its group {unlisted[0]} is not in the groups file, so put it '
            'back or pass --unlisted'
        )
    elif view.unresponsive:
        hint = (
            f'it may be on {", ".join(sorted(view.unresponsive))}, which hangs'
        )
    elif ailing:
        member = ' or '.join(sorted({group.words.member for group in ailing}))
        names = ', '.join(group.name for group in ailing)
        hint = f'it may be on a {member} that is missing from {names}'
    else:
        hint = '"nova-serials volume list" shows those that there are'
    return errors.VolumeNotFound(f'There is no volume {name}; {hint}')


def get(view: survey.Survey, name: str) -> survey.Found:
    found = find(view, name)
    if found is None:
        raise not_found(view, name)
    return found


def refuse_foreign(volume: model.Volume) -> None:
    if volume.state == model.FOREIGN:
        raise errors.Conflict(
            f'Volume {volume.name} in group {volume.group} was not made by '
            "nova-serials, which leaves it alone; use LVM's own commands"
        )


def usable(view: survey.Survey, name: str) -> survey.Found:
    group, volume = get(view, name)
    refuse_foreign(volume)
    if why := rivals.doubt([volume], view.record):
        raise InDoubt(why)
    if volume.state == model.LOST:
        holder = group.words.holder
        raise errors.Lost(
            f'Volume {name} is lost: its {holder} is missing or has failed; '
            f'bring the {holder} back, or recreate or delete the volume'
        )
    return group, volume


def activate(view: survey.Survey, names: Sequence[str]) -> list[model.Volume]:
    """Return the volumes, each with its ``device``."""
    with view.locked(*names):
        found = [usable(view, name) for name in names]
        undecided = {m.name for m in view.record.moves if not m.switched}
        for group, volume in found:
            # From its next write on, the other copy is out of date.
            if volume.name not in undecided:
                kinds.pool(view, group).confirm(volume)
        return [kinds.pool(view, g).activate(volume) for g, volume in found]


def in_use(view: survey.Survey, name: str) -> str | None:
    """Say how a volume is in use, as in "held by md0", if it is."""
    with view.locked(name):
        group, volume = get(view, name)
        process.settle()
        return kinds.pool(view, group).user_of(volume)


def retire_every(view: survey.Survey, name: str) -> None:
    """Retire all the copies of a volume, whichever is current."""
    with view.names.holding([name]), view.locked():
        for group, volume in view.named(name):
            if volume.state not in (model.ERASING, model.FOREIGN):
                kinds.pool(view, group).retire(volume)


def retire(view: survey.Survey, name: str, drive: str | None = None) -> None:
    """Mark a volume for erasing, unless that is done already."""
    with view.names.holding([name]), view.locked(name):
        if found := find(view, name, drive):
            group, volume = found
            refuse_foreign(volume)
            pool = kinds.pool(view, group)
            pool.retire(volume)
            for other in pool.volumes:
                # The operator has chosen it, by deleting its rival.
                if other.rival == volume.id and other.state == model.READY:
                    pool.confirm(other)
            LOG.info('Retired volume %s', name)
        elif all(v.state != model.ERASING for _, v in view.named(name)):
            raise not_found(view, name)
        else:
            for group, volume in view.named(name):
                keys.after_a_kill(view, group, volume)
                kinds.pool(view, group).warn_if_unerasable(volume)
