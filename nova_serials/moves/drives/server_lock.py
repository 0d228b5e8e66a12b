"""The lock that keeps a move of a server's disk apart from Nova's work on it.

Nova's operations share it, since Nova keeps those apart itself. A move holds
it alone. Either ends a backup of the server.
"""

from collections.abc import Callable
from collections.abc import Iterator
import contextlib
import enum
import logging
import threading

from nova_serials import exceptions
from nova_serials.groups import naming
from nova_serials.groups.pools import journal
from nova_serials.host.locking import locks
from nova_serials.moves.drives import recovery
from nova_serials.servers import backup_lock
from nova_serials.volumes import api
from nova_serials.volumes import gate
from nova_serials.volumes import relocation

LOG = logging.getLogger(__name__)

#: How long either side waits for the other before it fails.
WAIT_SECONDS = 10.0
_CANCEL_SECONDS = 150
_STEADY_SECONDS = 5
_CHECK_SECONDS = 0.25


class Need(enum.Enum):
    """What an operation needs of a move that was interrupted."""

    NOTHING = 'nothing'
    #: It is known which copy is current.
    DECIDED = 'decided'
    #: libvirt knows that too.
    ENDED = 'ended'


@contextlib.contextmanager
def for_move(volumes: api.Volumes, uuid: str) -> Iterator[Callable[[], bool]]:
    """Yield a way to learn that Nova wants the move to end. Needs root."""
    with locks.opened(volumes.groups.lock_path) as file:
        if not file.wait(locks.SERVER.of(uuid), WAIT_SECONDS):
            raise relocation.Moving(
                f'Server {uuid} is busy with another move, or with a task of '
                "Nova's; try again when that has ended"
            )
        _recover(volumes, uuid, Need.ENDED)
        yield lambda: file.rival(locks.CANCEL_MOVE.of(uuid).byte) is not None


@contextlib.contextmanager
def pausing(
    volumes: api.Volumes, uuid: str, check: Callable[[], None]
) -> Iterator[None]:
    """Wait until no refused operation is looking at the guest's state."""
    with locks.opened(volumes.groups.lock_path) as file:
        check()
        while not file.wait(locks.PAUSE.of(uuid), _CHECK_SECONDS):
            check()
        yield


@contextlib.contextmanager
def for_nova(
    volumes: api.Volumes, uuid: str, cancel: bool, need: Need
) -> Iterator[None]:
    """Cancel a move, or else wait briefly for it and raise ``Moving``."""
    ticket = _enter(volumes, uuid, cancel, need)
    try:
        yield
    finally:
        volumes.let_go(ticket)


@gate.privileged
def _enter(volumes: api.Volumes, uuid: str, cancel: bool, need: Need) -> int:
    flag = locks.CANCEL_MOVE.of(uuid).byte
    # A ticket or a timer ends these locks, while this thread does other work.
    with locks.uncounted(), contextlib.ExitStack() as stack:
        file = stack.enter_context(locks.opened(volumes.groups.lock_path))
        if cancel:
            file.take(flag, shared=True)
        seconds = _CANCEL_SECONDS if cancel else WAIT_SECONDS
        is_ours = file.wait(locks.SERVER.of(uuid), seconds, shared=True)
        file.drop(flag)
        if not is_ours:
            # Nova sets ERROR if it finds the guest paused after a refusal.
            file.wait(locks.PAUSE.of(uuid), WAIT_SECONDS, shared=True)
            threading.Timer(_STEADY_SECONDS, stack.pop_all().close).start()
            raise relocation.Moving(
                'An operator is moving a disk of this server to another '
                'drive or pool; try again later'
            )
        _recover(volumes, uuid, need)
        return volumes.hold(stack.pop_all())


def _recover(volumes: api.Volumes, uuid: str, need: Need) -> None:
    backup_lock.end(volumes.groups.lock_path, uuid)
    for move in moves_of(volumes, uuid):
        try:
            recovery.recover_named(volumes, move.name, _CANCEL_SECONDS)
        except (exceptions.Error, OSError) as error:
            decided = all(map(recovery.is_decided, moves_of(volumes, uuid)))
            if need is Need.ENDED or (need is Need.DECIDED and not decided):
                raise
            LOG.warning('%s', error)


@gate.privileged
def has_moves(volumes: api.Volumes, uuid: str) -> bool:
    return bool(moves_of(volumes, uuid))


def moves_of(volumes: api.Volumes, uuid: str) -> list[journal.Move]:
    return [
        move
        for move in volumes.moves()
        if (owner := naming.owner_of(move.name)) and owner.instance == uuid
    ]
