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
from nova_serials.groups.pools.shared import finding
from nova_serials.groups.pools.shared import lifecycle as shared_life
from nova_serials.groups.pools.shared import pool as pools
from nova_serials.groups.pools.shared import record as records
from nova_serials.host import retry
from nova_serials.host.devices import mdadm
from nova_serials.host.locking import liveness
from nova_serials.host.locking import locks
from nova_serials.replicas.operations import lifecycle
from nova_serials.replicas.operations import rebuilding
from nova_serials.replicas.operations import scaling
from nova_serials.replicas.record import inventory
from nova_serials.replicas.rules import images
from nova_serials.replicas.rules import model as sets
from nova_serials.volumes import routes

LOG = logging.getLogger(__name__)

_ANSWER_SECONDS = 5.0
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


class Switched(Relocation):
    """A copy that takes the place of the whole volume, in one step."""

    @property
    @abc.abstractmethod
    def has_copy(self) -> bool:
        """Whether the copy is still there to switch to."""

    @abc.abstractmethod
    def copy_answers(self) -> bool:
        """Tell within seconds whether it does, if only with an error."""

    @abc.abstractmethod
    def switching(
        self, paused: bool = False, check: Callable[[], None] | None = None
    ) -> contextlib.AbstractContextManager[Callable[[], None]]:
        """Yield the switch, which waits for no lock and reads no drive.

        :param check: is called while the switch waits for an answer, and
            raises to give up. Without it, the switch is tried once.
        """

    def decide_for_source(self) -> None:
        """Let no switch be made from now on."""
        self.note(state=journal.ABANDONED)


class Plain(Switched):
    @property
    def has_copy(self) -> bool:
        return journal.has_copy(self.view.survey, self.move)

    def copy_answers(self) -> bool:
        return liveness.flush(self.move.link, _ANSWER_SECONDS) is not None

    @contextlib.contextmanager
    def switching(
        self, paused: bool = False, check: Callable[[], None] | None = None
    ) -> Iterator[Callable[[], None]]:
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


class Shared(Switched):
    """To another pool of a shared group, whose record alone decides.

    The journal only tells this host that there is something to recover. Its
    ``copy`` and its ``link`` are the place of the new image.

    A write of the record that has timed out may still land, but not after a
    later one. So the move is decided only by a write that has been answered.
    """

    def pool(
        self, hurried: bool = False
    ) -> contextlib.AbstractContextManager[pools.SharedPool]:
        settings, name = self.view.settings.groups, self._image.pool
        for spec in settings.shared:
            if name in spec.pools:
                return finding.opened(settings, spec, hurried)
        raise errors.GroupNotFound(
            f'No group has pool {name}, to which {self.move.name} was being '
            'copied; put it back in the groups file'
        )

    @property
    def _image(self) -> records.Image:
        pool, _, name = self.move.copy.rpartition('/')
        return records.Image(pool, name, copies=0)

    def begin(self, image: records.Image, edit: sets.Edit) -> None:
        """Record the intent, which takes the room, and make the image."""
        with self.view.survey.locked():
            journal.note(self.view.survey, self.move)
        with self.pool() as pool:
            host, now = pool.settings.host, time.time()
            entry = shared_life.update(
                pool,
                self.move.name,
                lambda entry: images.begun(entry, edit, image, host, now),
            )
            pool.make(image, entry.size)

    @property
    def has_copy(self) -> bool:
        name, place = self.move.name, self.move.copy
        with self.pool() as pool:
            entry = pool.read(records.owner_of(name)).entry(name)
        return self._is_current(entry) or bool(
            entry and images.is_changing_to(entry, place)
        )

    def copy_answers(self) -> bool:
        with contextlib.suppress(errors.Unavailable), self.pool(True) as pool:
            pool.size_of(self._image)
            return True
        return False

    def _is_current(self, entry: records.Entry | None) -> bool:
        return entry is not None and entry.image.place == self.move.copy

    @contextlib.contextmanager
    def switching(
        self, paused: bool = False, check: Callable[[], None] | None = None
    ) -> Iterator[Callable[[], None]]:
        name, place = self.move.name, self.move.copy

        def edit(record: records.Record) -> records.Record:
            if not (entry := record.entry(name)):
                return record
            now = time.time()
            return record.having(images.switched(entry, place, clients, now))

        def switch() -> None:
            if not self._is_current(_stored(pool, name, edit, check)):
                self.decide_for_source()
                raise errors.Conflict(
                    f'The change of {name} has been cancelled from another '
                    'host, or its server has been evacuated; see '
                    f'"nova-serials replica events {name}"'
                )
            self.move = dataclasses.replace(self.move, state=journal.SWITCHED)

        with self.pool() as pool:
            clients = pool.clients(self._image)
            # Or a paused guest would wait while the record is looked for.
            pool.read(records.owner_of(name))
            self.note(target=place, paused=paused)
            yield switch

    def decide_for_source(self) -> None:
        """A switch that has landed by now stands."""
        name, image = self.move.name, self._image
        host, now = self.view.settings.groups.host, time.time()

        def edit(record: records.Record) -> records.Record:
            entry = record.entry(name)
            known = [each.image for each in record.retired]
            known += entry.images if entry else ()
            if image.place not in (each.place for each in known):
                # Another host may have reclaimed it before it was made.
                late = records.Retired(name, image, 0, host, now)
                return dataclasses.replace(
                    record, retired=(*record.retired, late)
                )
            if entry:
                return record.having(images.abandoned(entry, image.place, now))
            return record

        with self.pool() as pool:
            switched = self._is_current(_stored(pool, name, edit))
        self.note(state=journal.SWITCHED if switched else journal.ABANDONED)

    def end(self) -> None:
        """The source is kept, as an old image."""
        if self.move.state not in (journal.SWITCHED, journal.ABANDONED):
            self.decide_for_source()
        journal.strike_out(self.view.survey, self.move)

    @classmethod
    def to(
        cls, view: inventory.Inventory, name: str, place: str, libvirt_uri: str
    ) -> 'Shared':
        move = journal.Move(name, '', place, link=place)
        return cls(view, dataclasses.replace(move, libvirt_uri=libvirt_uri))


def _stored(
    pool: pools.SharedPool,
    name: str,
    edit: pools.Edit,
    check: Callable[[], None] | None = None,
) -> records.Entry | None:
    """With a ``check``, try until Ceph answers or that raises."""
    owner, warned = records.owner_of(name), False
    while True:
        try:
            return shared_life.change(pool, owner, edit).entry(name)
        except errors.Unavailable as error:
            if check is None:
                raise
            if not warned:
                LOG.warning('The switch waits for Ceph. %s', error)
            warned = True
            check()
            time.sleep(_POLL_SECONDS)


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
        record = lifecycle.activate(self.view, name)
        array, settings = record.array, self.view.settings.groups
        newcomer = sets.Replica(self._newcomer, drive=self.copy.drives[0])

        def has_ended() -> bool:
            steer()
            on_percent(mdadm.progress(array))
            return not mdadm.is_repairing(array)

        with rebuilding.steering(settings, record, rate) as steer:
            record = scaling.take_in(self.view, name, newcomer)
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
        if move.name == name and move.shared:
            return Shared(view, move)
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
