"""The lock of a server's backups, which gives way to all other work on it.

Whoever has taken the server's own lock calls ``end``. A backup takes this lock
first and looks at that one afterwards, so one of them always sees the other.
"""

from collections.abc import Callable
from collections.abc import Iterator
import contextlib
import logging
import threading

from nova_serials import exceptions
from nova_serials.groups import errors
from nova_serials.host.locking import locks
from nova_serials.volumes import api
from nova_serials.volumes import gate

LOG = logging.getLogger(__name__)

# Longer than a guest's agent may take to freeze and to thaw.
_END_SECONDS = 25
_WATCH_SECONDS = 0.2


class Interrupted(errors.Busy):
    def __init__(self, uuid: str) -> None:
        super().__init__(
            f'The backup has given way to other work on server {uuid}; try '
            'again when that has ended'
        )


@contextlib.contextmanager
def held(
    volumes: api.Volumes, uuid: str, in_task: bool = False
) -> Iterator[Callable[[], None]]:
    """Yield a check, which raises ``Interrupted`` once others want the server.

    :param in_task: the caller is itself an operation on the server.
    """
    ticket = _take(volumes, uuid, in_task)
    over = threading.Event()

    def watch() -> None:
        # The holder may hang on a drive for longer than the others wait.
        try:
            while not (over.wait(_WATCH_SECONDS) or _is_wanted(volumes, uuid)):
                pass
        except exceptions.Error as error:
            LOG.warning('%s', error)
        finally:
            over.set()

    def check() -> None:
        if over.is_set():
            raise Interrupted(uuid)

    try:
        threading.Thread(target=watch, daemon=True).start()
        yield check
    finally:
        over.set()
        volumes.let_go(ticket)


def end(lock_path: str, uuid: str) -> None:
    """End a server's backup, if it has one. It never refuses. Needs root."""
    with locks.opened(lock_path) as file:
        if not _take_over(file, uuid):
            LOG.warning('The backup of server %s hangs, and is left.', uuid)


def _take_over(file: locks.LockFile, uuid: str) -> bool:
    flag = locks.END_BACKUP.of(uuid).byte
    file.take(flag, shared=True)
    is_ours = file.wait(locks.BACKUP.of(uuid), _END_SECONDS)
    file.drop(flag)
    return is_ours


@gate.privileged
def _take(volumes: api.Volumes, uuid: str, in_task: bool) -> int:
    with locks.uncounted(), contextlib.ExitStack() as stack:
        file = stack.enter_context(locks.opened(volumes.groups.lock_path))
        if not (
            _take_over(file, uuid)
            if in_task
            else file.wait(locks.BACKUP.of(uuid), 0)
        ):
            raise errors.Busy(
                f'Another backup of server {uuid} is being taken or deleted; '
                'try again when that has ended'
            )
        if not in_task and file.rival(locks.SERVER.of(uuid).byte) is not None:
            raise Interrupted(uuid)
        return volumes.hold(stack.pop_all())


@gate.privileged
def _is_wanted(volumes: api.Volumes, uuid: str) -> bool:
    return locks.is_held(volumes.groups.lock_path, locks.END_BACKUP.of(uuid))
