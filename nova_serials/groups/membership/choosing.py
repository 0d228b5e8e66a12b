"""The operator's word on which copy of a volume is current."""

import logging

from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups.ownership import drive_record
from nova_serials.groups.ownership import rivals
from nova_serials.groups.pools import kinds
from nova_serials.groups.pools import lookup
from nova_serials.groups.reading import survey

LOG = logging.getLogger(__name__)

# No drive has this id, so the record never takes a copy there for gone.
_UNKNOWN_DRIVE = 'unknown'


def choose(view: survey.Survey, name: str, drive: str) -> None:
    """Make one copy the volume. The others are kept, as stale copies."""
    with view.names.holding([name]), view.locked():
        copies = [f for f in view.named(name) if f[1].state != model.ERASING]
        if not copies:
            raise lookup.not_found(view, name)
        group, chosen = _chosen(view, copies, drive)
        others = [pair for pair in copies if pair[1] != chosen]
        for other_group, other in others:
            if user := kinds.pool(view, other_group).user_of(other):
                raise errors.Busy(
                    f'The copy on {rivals.place_of(other)} is {user}, so it '
                    'has the newest data; choose it, or stop using it first'
                )

        def change(record: drive_record.Record) -> drive_record.Record:
            if chosen.rival not in ('', rivals.SUPERSEDED):
                absent = drive_record.Discarded(
                    chosen.rival, name, (_UNKNOWN_DRIVE,), kept=True
                )
                record = record.with_discarded(absent)
            for _, other in others:
                record = record.discarding(other, kept=True)
            if chosen.state == model.STALE:
                # Or the next start would format it, as a recreated volume.
                record = record.formatted(name)
            return record.taking_back(drive_record.id_of(chosen)).moved(name)

        pool = kinds.pool(view, group)
        if chosen.rival == rivals.SUPERSEDED:
            pool.mark_rival(chosen, '')
        view.amend(change)
        for other_group, other in others:
            kinds.pool(view, other_group).try_to_mark(other, rivals.SUPERSEDED)
            LOG.warning(
                'The copy on %s is kept as stale. Erase it with "nova-serials '
                'volume delete %s --drive %s"',
                *(rivals.place_of(other), name),
                other.device or other.drives[0],
            )
        pool.try_to_mark(chosen, '')


def _chosen(
    view: survey.Survey, copies: list[survey.Found], drive: str
) -> survey.Found:
    volumes = [volume for _, volume in copies]
    name, path = volumes[0].name, view.path_of(drive)
    there = [
        (group, volume)
        for group, volume in copies
        if lookup.is_on(volume, drive) or lookup.is_on(volume, path)
        if volume.state in (model.READY, model.STALE)
    ]
    if len(there) != 1:
        places = ' and '.join(map(rivals.place_of, volumes))
        raise errors.InvalidRequest(
            f'{drive} does not name one copy of {name} that can be read; it '
            f'is on {places}. Give the disk, or the device of the copy'
        )
    current = [v for v in volumes if v.state == model.READY]
    is_known = current and not rivals.doubt(volumes, view.record)
    if is_known and there[0][1] not in current:
        raise errors.InvalidRequest(
            f'The current copy of {name} is known to be on '
            f'{rivals.place_of(current[0])}; nothing was changed'
        )
    return there[0]
