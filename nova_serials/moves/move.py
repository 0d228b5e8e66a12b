"""A move of a volume or of a server's disks, from its plan to its end.

A move makes a second copy, proves it, and only then uses it. Exactly one copy
is current at any time. The states come in this order:

planned
    The target is chosen. Nothing has changed yet.
reserved
    Blank volumes exist at the target. The guest still runs, so a refusal up
    to here costs it nothing.
copying
    A *copier* fills them: a stream for idle disks, QEMU for the disks of a
    running guest, md for a mirror. The move can be cancelled.
verified
    The copy is proved to equal the source. The source is still current.
switched
    The copy is current, and no failure undoes that. The source is kept.
released
    The source is retired.

A failure or a cancel before the switch ends in *abandoned*: the new volumes
are retired, and the source stays current.

Between drives, one process takes every step (``drives/mover.py``), and writes
each state to the host's journal before the next step. After a kill,
``drives/recovery.py`` reads the journal and finishes or undoes the move.

Between hosts, Nova spreads the steps over both hosts and several calls, and
its migration is the journal. Each call makes a ``Move`` in the state that it
finds, and takes its own steps. A resize stays switched until it is confirmed;
a revert returns to the source that was kept.
"""

from collections.abc import Callable
from collections.abc import Iterator
import contextlib
import enum
import logging
import threading
from typing import Protocol

from nova_serials import exceptions
from nova_serials.groups.ownership import drive_record
from nova_serials.groups.pools import journal

LOG = logging.getLogger(__name__)


class State(enum.Enum):
    PLANNED = 'planned'
    RESERVED = 'reserved'
    COPYING = 'copying'
    VERIFIED = 'verified'
    SWITCHED = drive_record.SWITCHED
    RELEASED = 'released'
    ABANDONED = journal.ABANDONED


class WrongOrder(exceptions.Error):
    """A step was skipped or repeated."""


class Cancelled(exceptions.Error):
    """The move is no longer wanted."""


class Copier(Protocol):
    """Fills the new volumes. It calls ``check`` wherever it can stop."""

    def copy(self, check: Callable[[], None]) -> None: ...

    def verify(self, check: Callable[[], None]) -> None: ...


class Qemu:
    """The copier of a live move, which Nova starts, watches and cancels."""

    def copy(self, check: Callable[[], None]) -> None:
        """QEMU mirrors each disk, and the guest's writes to it."""

    def verify(self, check: Callable[[], None]) -> None:
        """libvirt reports a success only when the mirrors are in step."""


class Move(contextlib.ExitStack):
    """A failure in its ``with`` block gives back what it has reserved.

    :param journal: stores each state up to the switch, before the next step.
    :param watch: raises ``Cancelled`` if another process wants that.
    """

    def __init__(
        self,
        name: str,
        state: State = State.PLANNED,
        what: str = 'server',
        journal: Callable[[State], None] = lambda state: None,
        watch: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__()
        self._subject = f'{what} {name}'
        self._journal = journal
        self._watch = watch
        self.state = state
        self.cancelled = False
        self._ended = threading.Event()
        self.push(self._end)

    def reserve(
        self, volumes: contextlib.AbstractContextManager[object]
    ) -> None:
        """Make blank volumes, while the guest still runs."""
        with self._step(State.PLANNED, State.RESERVED):
            self.enter_context(volumes)

    def copy(self, copier: Copier) -> None:
        with self._step(State.RESERVED, State.COPYING):
            self._copier = copier
        copier.copy(self.check)

    def change_copier(self) -> None:
        """The first could not begin, and has left the volumes blank."""
        with self._step(State.COPYING, State.RESERVED):
            del self._copier

    def verify(self) -> None:
        with self._step(State.COPYING, State.VERIFIED):
            self._copier.verify(self.check)

    def switch(self) -> contextlib.AbstractContextManager[None]:
        """The block makes the copies the server's disks."""
        return self._step(State.VERIFIED, State.SWITCHED)

    def release(self) -> contextlib.AbstractContextManager[None]:
        """The block retires the source's volumes, which were kept so far."""
        return self._step(State.SWITCHED, State.RELEASED)

    def cancel(self) -> None:
        """Stop a copy, which keeps the volumes open, and wait for it."""
        self.cancelled = True
        self._ended.wait()

    def check(self) -> None:
        self._watch()
        if self.cancelled:
            raise Cancelled('The server was deleted during the copy')

    @contextlib.contextmanager
    def _step(self, before: State, after: State) -> Iterator[None]:
        if self.state is not before:
            raise WrongOrder(
                f'A move that is {self.state.value} cannot become '
                f'{after.value}; report this as a bug'
            )
        yield
        if after is not State.RELEASED:
            self._journal(after)
        self._become(after)

    def _end(self, failure: object, *_: object) -> None:
        # After the switch the guest is on the copies, whatever else fails.
        switched = self.state in (State.SWITCHED, State.RELEASED)
        if (failure and not switched) or self.state is State.COPYING:
            self._become(State.ABANDONED)
        self._ended.set()

    def _become(self, state: State) -> None:
        self.state = state
        LOG.info('The move of %s is %s.', self._subject, state.value)
