"""Moving every volume and replica off a drive. Needs root."""

from collections.abc import Iterator
import dataclasses
import functools
import logging

from nova_serials import exceptions
from nova_serials.groups import errors
from nova_serials.groups import naming
from nova_serials.groups.pools import space
from nova_serials.moves.drives import mover as movers
from nova_serials.moves.drives import recovery
from nova_serials.moves.move import Cancelled
from nova_serials.volumes import routes

LOG = logging.getLogger(__name__)

PLANNED = 'planned'
MOVED = 'moved'
#: Somebody else has deleted or moved it meanwhile.
GONE = 'gone'
STAYS = 'stays'


@dataclasses.dataclass(frozen=True)
class Outcome:
    name: str
    size: int
    result: str
    disks: tuple[str, ...] = ()
    reason: str | None = None


def plan(mover: movers.Mover, disk: str) -> list[Outcome]:
    items = mover.router().to_drain(mover.volumes.drive(disk).id)
    return [
        Outcome(item.name, item.size, STAYS, reason=reason)
        if (reason := _obstacle(mover, item))
        else Outcome(item.name, item.size, PLANNED, item.disks)
        for item in items
    ]


def _obstacle(mover: movers.Mover, item: routes.Item) -> str | None:
    if item.route is None:
        return str(item.obstacle)
    # QEMU and md can copy what they are using.
    if item.route.order.mirror or naming.owner_of(item.name):
        return None
    try:
        user = mover.volumes.in_use(item.name)
    except exceptions.Error as error:
        return str(error)
    return user and f'It is {user}; stop using it first'


def run(mover: movers.Mover, disk: str) -> Iterator[Outcome]:
    """Cordon a drive, and move what can be moved."""
    drive = mover.volumes.drive(disk).id
    recovery.recover_interrupted(mover.volumes)
    mover.volumes.retire_unwanted()
    try:
        mover.volumes.groups.cordon(drive)
    except errors.InvalidRequest:
        raise
    except exceptions.Error as error:
        # A read-only drive can still be emptied.
        LOG.warning('%s is not cordoned: %s', disk, error)
    planned = plan(mover, drive)
    for outcome in planned:
        if outcome.result == STAYS:
            LOG.warning('%s will stay: %s', outcome.name, outcome.reason)
    busy: set[str] = set()
    for number, outcome in enumerate(planned, 1):
        if outcome.result == PLANNED:
            # This is all the progress that shows without a terminal.
            LOG.warning(
                'Moving %s (%d of %d)', outcome.name, number, len(planned)
            )
            outcome = _move(mover, drive, outcome, busy)
        yield outcome


def unerasable(mover: movers.Mover, disk: str) -> str | None:
    """Say what data stays on a drive because it fails writes."""
    drive_id = mover.volumes.drive(disk).id
    for group in mover.volumes.overview().groups:
        for drive in group.failing_among([drive_id]):
            return space.unerasable(group, drive)
    return None


def _move(
    mover: movers.Mover, drive: str, planned: Outcome, busy: set[str]
) -> Outcome:
    outcome = functools.partial(Outcome, planned.name, planned.size)
    owner = naming.owner_of(planned.name)
    if owner and owner.instance in busy:
        return outcome(STAYS, reason='Its server is busy; drain again later')
    chosen: list[routes.Item] = []

    def choose(router: routes.Router) -> routes.Route | None:
        # A drain can take days, and servers come and go meanwhile.
        named = [i for i in router.to_drain(drive) if i.name == planned.name]
        chosen.extend(named[:1])
        if named and named[0].obstacle:
            raise named[0].obstacle
        return named[0].route if named else None

    try:
        moved = mover.follow(planned.name, choose)
    except exceptions.Error as error:
        if owner and isinstance(error, Cancelled):
            # Its next move could get between two steps of Nova's task.
            busy.add(owner.instance)
        LOG.error('%s stays: %s', planned.name, error)
        return outcome(STAYS, reason=str(error))
    return outcome(MOVED, chosen[-1].disks) if moved else outcome(GONE)
