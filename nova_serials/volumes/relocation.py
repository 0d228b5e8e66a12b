"""A volume's side of its move: its lock, its journal entry, and its copy."""

import abc
from collections.abc import Callable
from collections.abc import Iterator
import contextlib
import dataclasses
import logging
import time
from typing import Any

from nova_serials import exceptions
from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups import naming
from nova_serials.groups import spec as specs
from nova_serials.groups.pools import journal
from nova_serials.host import retry
from nova_serials.host.devices import mdadm
from nova_serials.host.locking import locks
from nova_serials.replicas.operations import lifecycle
from nova_serials.replicas.operations import scaling
from nova_serials.replicas.record import inventory
from nova_serials.replicas.rules import model as sets
from nova_serials.volumes import routes

LOG = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
# Asking the set itself reads its drives.
_ASK_SECONDS = 10


def is_running(lock_path: str, move: journal.Move) -> bool:
    """Tell whether any process works on a move. This takes no lock."""
    return locks.is_held(lock_path, locks.MOVE.of(move.name))


def locked(
    view: inventory.Inventory, name: str, seconds: float, shared: bool = False
) -> contextlib.AbstractContextManager[None]:
    return locks.held(
        view.settings.groups.lock_path,
        locks.MOVE.of(name),
        shared=shared,
        timeout=seconds,
        refusal=Moving(
            f'Volume {name} is being moved or changed; try again when that '
            'has ended'
        ),
    )


@contextlib.contextmanager
def kept_away(
    view: inventory.Inventory, name: str, seconds: float
) -> Iterator[None]:
    """Run a block while the volume has no move, whole or interrupted."""
    with locked(view, name, seconds, shared=True):
        if found(view, name):
            raise Moving(
                f'A move of volume {name} has not finished; an operator can '
                'see why with "nova-serials group apply"'
            )
        yield


class Moving(exceptions.Error):
    """A move is in the way."""


class Relocation(abc.ABC):
    """Its user holds the volume's lock."""

    #: The new volume, as ``reserve`` has made it.
    copy: model.Volume
    #: Its drive has stopped answering, though this process has trusted it.
    hangs = False

    def __init__(self, view: inventory.Inventory, move: journal.Move) -> None:
        self.view = view
        self.move = move

    @property
    def is_cancelled(self) -> bool:
        """Whether somebody waits to delete the volume."""
        flags = self.view.survey.names
        return flags.is_flagged(locks.CANCELLED, self.move.name)

    def reserve(self, order: specs.Order, check: Callable[[], None]) -> None:
        self.copy = journal.reserve(self.view.survey, self.move, order, check)

    def note(self, **changes: Any) -> None:
        changed = dataclasses.replace(self.move, **changes)
        if changed != self.move:
            with self.view.survey.locked(changed.copy):
                journal.note(self.view.survey, changed)
            self.move = changed

    @abc.abstractmethod
    def end(self) -> None:
        """Retire the source if the copy has taken over, or else the copy."""


class Plain(Relocation):
    @property
    def has_copy(self) -> bool:
        return journal.has_copy(self.view.survey, self.move)

    @contextlib.contextmanager
    def switching(self, paused: bool = False) -> Iterator[Callable[[], None]]:
        """Yield the switch, which waits for no lock and reads no drive."""
        drives = self.view.survey

        def switch() -> None:
            self.move = journal.switch(drives, self.move)

        with drives.locked():
            move = dataclasses.replace(self.move, paused=paused)
            self.move = journal.rename(drives, move)
            yield switch

    def abandon(self) -> None:
        """Decide for the source, inside ``switching``."""
        self.move = dataclasses.replace(self.move, state=journal.ABANDONED)
        journal.note(self.view.survey, self.move)

    def end(self) -> None:
        journal.end(self.view.survey, self.move)


class Mirror(Relocation):
    """The set's own record keeps the data safe, whatever the journal says."""

    @property
    def _newcomer(self) -> str:
        return naming.parse(self.move.copy).id

    def rebuild(
        self, rate: int | None, on_percent: Callable[[int], None]
    ) -> None:
        """Add the copy as a replica, and wait until md has filled it."""
        name = self.move.name
        array = lifecycle.activate(self.view, name).array
        mdadm.limit_rebuild(array, rate)
        newcomer = sets.Replica(self._newcomer, drive=self.copy.drives[0])
        record = scaling.take_in(self.view, name, newcomer)

        def has_ended() -> bool:
            on_percent(mdadm.progress(array))
            return not mdadm.is_repairing(array)

        while self._newcomer in record.newcomers and record.device:
            time.sleep(_POLL_SECONDS)
            retry.until(has_ended, _ASK_SECONDS, _POLL_SECONDS)
            record = lifecycle.advance(self.view, name)

    def verify(self) -> None:
        record = lifecycle.advance(self.view, self.move.name)
        if record.states.get(self._newcomer) != sets.HEALTHY:
            raise errors.Unavailable(
                f'md could not fill the new replica of {record.name}; see '
                f'"nova-serials replica events {record.name}"'
            )

    def drop_source(self) -> None:
        scaling.remove(self.view, self.move.name, self.move.source)

    def end(self) -> None:
        try:
            self._leave_one()
        except (exceptions.Error, OSError) as error:
            LOG.warning(
                'The move may have left %s one more replica; see '
                '"nova-serials replica list". %s',
                self.move.name,
                error,
            )
        journal.strike_out(self.view.survey, self.move)

    def _leave_one(self) -> None:
        name, old, new = self.move.name, self.move.source, self._newcomer
        record = scaling.drop_newcomer(self.view, name, new)
        mdadm.limit_rebuild(record.array, None)
        if sets.ids(record.spec.known) >= {old, new}:
            whole = record.states[new] == sets.HEALTHY
            record = scaling.remove(self.view, name, old if whole else new)
        left = old if new in sets.ids(record.spec.known) else new
        if record.states.get(left) == sets.REMOVED:
            with lifecycle.opened(self.view, name):
                self.view.retire(name, [left])


def found(view: inventory.Inventory, name: str) -> Relocation | None:
    """Return the move that the journal has for a volume."""
    moves = journal.moves(view.settings.groups.state_path)
    for move in moves:
        if move.name == name:
            return _of(view, journal.as_proved(view.survey, move))
    return None


def planned(
    view: inventory.Inventory, route: routes.Route, link: str, libvirt_uri: str
) -> Relocation:
    part, copy = route.part, route.order.spec.name
    source = naming.parse(part.name).id if route.order.mirror else part.id
    move = journal.Move(
        route.name, source, copy, link=link, libvirt_uri=libvirt_uri
    )
    return _of(view, move)


def _of(view: inventory.Inventory, move: journal.Move) -> Relocation:
    return (Mirror if naming.mirror_of(move.copy) else Plain)(view, move)
