"""Which of a volume's copies is current. Pure.

The host's record says so, but it can be lost or put back from a backup. So
before a move switches, each of its two copies is marked on its drive with the
id of the other: its rival. A marked copy is used only while its rival is known
to be discarded. After the switch, the old copy is marked as superseded, and
the current one loses its mark.
"""

from collections.abc import Sequence
import dataclasses

from nova_serials.groups import model
from nova_serials.groups import naming
from nova_serials.groups.ownership import drive_record

#: In place of a rival's id: the rival has become the volume.
SUPERSEDED = 'superseded'


def caught_up(
    record: drive_record.Record, found: Sequence[model.Group]
) -> drive_record.Record:
    """Add to the record what the drives prove, if it has missed that."""
    discarded = record.discarded_ids
    filling = {move.copy for move in record.moves}
    for volume in (v for group in found for v in group.volumes):
        if volume.state != model.READY or volume.id in discarded:
            continue
        if volume.rival == SUPERSEDED:
            record = record.discarding(volume, kept=True)
            for move in record.moves:
                if move.source == volume.id and move.target:
                    record = record.switching(move)
        elif volume.name not in filling and (
            name := naming.original_of(volume.name)
        ):
            # Under this name, a delete of the volume takes it along.
            named = dataclasses.replace(volume, name=name)
            record = record.discarding(named, kept=True)
    return record


def is_proved(volume: model.Volume, record: drive_record.Record) -> bool:
    return not volume.rival or volume.rival in record.discarded_ids


def candidates(
    named: Sequence[model.Volume], record: drive_record.Record
) -> list[model.Volume]:
    """Return those among the volumes of one name that may be current."""
    found = [v for v in named if v.state not in (model.ERASING, model.STALE)]
    # A pool still lists a copy whose drive failed during a move.
    return [v for v in found if v.id not in record.discarded_ids] or found


def doubt(
    named: Sequence[model.Volume], record: drive_record.Record
) -> str | None:
    """Say what to do if none of a name's volumes is proved to be current."""
    found = candidates(named, record)
    ready = [volume for volume in found if volume.state == model.READY]
    if len(found) > 1:
        cause = (
            f'There are volumes named {found[0].name} on '
            f'{" and ".join(map(place_of, found))}, and this host cannot '
            'prove which is current. Check which one the server has open, '
            'or read both'
        )
    elif not all(is_proved(volume, record) for volume in ready):
        cause = (
            f'Volume {found[0].name} on {place_of(found[0])} may be an old '
            'copy: a move of it was interrupted, and the other copy is not '
            'here. Check "nova-serials group show" for a missing drive, and '
            'bring it back if you can'
        )
    else:
        return None
    return (
        f'{cause}; then name the current one with "nova-serials volume choose '
        f'{found[0].name} --drive DISK"'
    )


def doubts(
    groups: Sequence[model.Group], record: drive_record.Record
) -> list[tuple[str, str]]:
    by_name: dict[str, list[model.Volume]] = {}
    for volume in (v for group in groups for v in group.volumes):
        if volume.state != model.FOREIGN:
            by_name.setdefault(volume.name, []).append(volume)
    return [(n, why) for n, v in by_name.items() if (why := doubt(v, record))]


def place_of(volume: model.Volume) -> str:
    disks = ', '.join(volume.disks or volume.drives)
    return f'{disks} ({volume.device})' if volume.device else disks
