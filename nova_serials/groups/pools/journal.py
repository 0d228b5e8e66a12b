"""The steps of a move on the drives, each noted in the host's record first.

The copy is made under a name of its own. Shortly before the switch it takes
the volume's name, as a stale copy. The switch is one write of the record,
after which the source is the stale one. So at every moment just one volume of
that name can be used. Should the record be lost, ``rivals`` has what the
drives say.
"""

from collections.abc import Callable
import dataclasses
import logging

from nova_serials import exceptions
from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups import spec as specs
from nova_serials.groups.ownership import drive_record
from nova_serials.groups.ownership import rivals
from nova_serials.groups.pools import allocation
from nova_serials.groups.pools import kinds
from nova_serials.groups.reading import survey
from nova_serials.host import process

LOG = logging.getLogger(__name__)

Move = drive_record.Move
SWITCHED = drive_record.SWITCHED
ABANDONED = 'abandoned'
# The states in which the copy has no data yet.
_BLANK = ('planned', 'reserved')


def moves(state_path: str) -> tuple[Move, ...]:
    """Read the journal. It takes no lock, and reads no drive."""
    return (drive_record.load(state_path) or drive_record.Record()).moves


def as_proved(view: survey.Survey, move: Move) -> Move:
    """Return a move as switched, if the drives say so and the journal not."""
    if move.switched or not move.target:
        return move
    with view.locked(shared=True):
        return next(
            (m for m in view.record.moves if m.name == move.name), move
        )


def reserve(
    view: survey.Survey,
    move: Move,
    order: specs.Order,
    check: Callable[[], None],
) -> model.Volume:
    """Begin a move, if there is room, and return its blank copy."""
    with allocation.reserving(view, [move.copy]):
        (claim,) = allocation.reserve(
            view, [order], approve=lambda: note(view, move)
        )
        allocation.prepare(view, [claim], check=check)
    assert claim.volume
    return claim.volume


def note(view: survey.Survey, move: Move) -> None:
    """The caller holds the host's lock, as for the next two steps."""
    view.amend(lambda record: record.moving(move))


def rename(view: survey.Survey, move: Move) -> Move:
    """Give the copy the volume's name, unless it has that already."""
    for group, copy in _copies(view, move):
        if copy.state == model.LOST:
            break
        named = dataclasses.replace(move, target=drive_record.id_of(copy))
        view.amend(lambda r: r.discarding(copy, kept=True).moving(named))  # noqa: B023
        pool = kinds.pool(view, group)
        pool.mark_rival(copy, move.source)
        if copy.name != move.name:
            pool.rename(copy, move.name)
        # A drive that is failing must still be emptied.
        for _, source in _with_id(view, move.source):
            pool.try_to_mark(source, named.target)
        return named
    if move.target:
        return move
    raise errors.Unavailable(
        f'The copy of volume {move.name} is gone; see "nova-serials group '
        'show"'
    )


def has_copy(view: survey.Survey, move: Move) -> bool:
    """Tell whether the copy's drives are there."""
    with view.locked(shared=True):
        return any(v.state != model.LOST for _, v in _copies(view, move))


def switch(view: survey.Survey, move: Move) -> Move:
    """Make the renamed copy the volume."""
    switched = dataclasses.replace(move, state=drive_record.SWITCHED)
    sources = _with_id(view, move.source)

    def change(record: drive_record.Record) -> drive_record.Record:
        for _, source in sources:
            record = record.discarding(source, kept=True)
        record = record.switching(move)
        # In the same write, so that it is missed if its drive fails now.
        drives = {d for _, v in _copies(view, move) for d in v.drives}
        return drive_record.updated(record, view.found, drives)

    try:
        view.amend(change)
    except process.HostError:
        # The guest is paused, and must not wait for room in the state
        # directory. This mark decides the move just as well.
        if not any(
            kinds.pool(view, group).try_to_mark(source, rivals.SUPERSEDED)
            for group, source in sources
        ):
            raise
    return switched


def strike_out(view: survey.Survey, move: Move) -> None:
    with view.locked():
        view.amend(lambda record: record.moved(move.name))


def end(view: survey.Survey, move: Move) -> None:
    """Strike a move out, and retire the volume that it has left over.

    If the current one is lost or failing, the other may be all that remains of
    the data. It is then kept, as a stale copy.
    """
    current_id, left_id = move.source, move.target
    if move.switched:
        current_id, left_id = left_id, current_id

    def left() -> list[survey.Found]:
        if move.switched:
            return _with_id(view, move.source)
        return _copies(view, move)

    def change(record: drive_record.Record) -> drive_record.Record:
        # Its drive may be away.
        discarded = (
            dataclasses.replace(old, kept=kept) if old.id == left_id else old
            for old in record.given_up
        )
        record = dataclasses.replace(record, given_up=tuple(discarded))
        for _, volume in left():
            # Under this name, a delete of the volume takes it along.
            named = dataclasses.replace(volume, name=move.name)
            record = record.discarding(named, kept)
        return record.moved(move.name)

    with view.names.holding([move.name, move.copy]), view.locked():
        kept = move.state not in _BLANK and not any(
            volume.state == model.READY
            and rivals.is_proved(volume, view.record)
            and kinds.pool(view, group).confirm(volume)
            for group, volume in _with_id(view, current_id)
        )
        view.amend(change)
        for group, volume in left():
            where = ', '.join(volume.disks or volume.drives)
            if kept:
                LOG.warning(
                    'Volume %s was lost during its move, or is in doubt. %s '
                    'on %s is kept as a stale copy, and may not be whole',
                    *(move.name, volume.name, where),
                )
                continue
            try:
                kinds.pool(view, group).retire(volume)
            except (exceptions.Error, OSError) as error:
                LOG.warning(
                    'A stale copy of %s stays on %s until it can be erased: '
                    '%s',
                    *(move.name, where, error),
                )


def _copies(view: survey.Survey, move: Move) -> list[survey.Found]:
    if move.target:
        return _with_id(view, move.target)
    return [f for f in view.named(move.copy) if f[1].state != model.ERASING]


def _with_id(view: survey.Survey, volume_id: str) -> list[survey.Found]:
    return view.volumes(
        lambda v: v.id == volume_id and v.state != model.ERASING
    )
