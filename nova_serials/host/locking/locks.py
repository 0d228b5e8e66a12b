"""Every lock between processes and threads, and the order of taking them.

These are open file description locks, not oslo.concurrency's: a tool inherits
them, so one that outlives its killed parent still keeps others out. Each name
is one byte of one empty file, so nothing piles up. Other releases lock the
same bytes, so a name must never change.
"""

from collections.abc import Iterator
import contextlib
import contextvars
import dataclasses
import fcntl
import hashlib
import os
import struct

from nova_serials.host import process
from nova_serials.host import retry

_FLOCK = struct.Struct('hhqqi4x')


@dataclasses.dataclass(frozen=True)
class Lock:
    name: str
    #: Nobody may wait for it while holding a lock of a higher rank.
    rank: int | None = None

    def of(self, *subjects: object) -> 'Lock':
        return Lock(self.name.format(*subjects), self.rank)

    @property
    def byte(self) -> range:
        return byte_of(self.name)


#: Nova's operations on a server share it. A move of its disk holds it alone.
SERVER = Lock('use server {}', 1)
#: A volume's move holds it alone. An extend and a delete share it.
MOVE = Lock('move {}', 2)
#: Held to take or delete a server's backups. It gives way to ``SERVER``.
BACKUP = Lock('back up server {}', 2)
#: A move holds it to pause the guest. A refused operation shares it.
PAUSE = Lock('pause server {}', 3)
#: Held to change a mirror.
MIRROR = Lock('replica set {}', 4)
#: Held to change or erase a group's volume.
VOLUME = Lock('volume {}', 5)
#: Held to read or change the drives. It has ranges, not a byte: ``host_lock``.
HOST = Lock('drives', 6)
#: Held for a moment, to store a mirror's record.
MIRROR_RECORD = Lock('replica record {}', 7)
#: Held for a moment, to change the host's secret. Writers of a key share it.
SECRET = Lock('secret', 8)

# These need no rank, since nobody who holds a lock waits for them.
#: Held while a mirror's replicas are compared.
CHECK = Lock('check {}')
#: On a shared image: two removals at once make each other fail.
REMOVAL = Lock('remove {}')
#: Held while a group's drives are measured.
BENCH = Lock('bench')
#: Held while the host's volumes get a new secret.
ROTATION = Lock('rotate secret')
#: One of the few places for a process that reads a service's metrics.
READER = Lock('metrics-{} {}')
#: On a drive: smartctl is asking it, for the metrics.
SMART = Lock('smart {}')

# A flag is only ever shared, so setting one never waits. It tells the others
# something, and a kill takes it away.
#: On a server: Nova wants the move of its disk to end.
CANCEL_MOVE = Lock('cancel server {}')
#: On a server: other work wants its backup to end.
END_BACKUP = Lock('end backup {}')
#: On a volume: its room is for a create, so nobody else may take it.
RESERVED = Lock('reserved {}')
#: On a volume: whoever is erasing it should let go.
WANTED = Lock('wanted {}')
#: On a volume: it is being deleted, so its create or move should stop.
CANCELLED = Lock('cancelled {}')
#: On a drive: a create waits for zeros, so the eraser should pause.
URGENT = Lock('urgent {}')
#: On a drive: a mirror is being checked there.
CHECKING = Lock('check drive {}')
#: On an array: a move sets the speed of its rebuild.
STEERED = Lock('steered {}')
#: On a drive: the host works there. It has ranges, not a byte: ``host_work``.
WORKING = Lock('working {}')
#: On a path: a child process hangs on it, so nobody else need try.
UNRESPONSIVE = Lock('silent {}')

# The ranked locks that this thread, green or native, has asked for.
_asked = contextvars.ContextVar[tuple[tuple[Lock, 'LockFile'], ...]](
    'asked', default=()
)


class WrongOrder(RuntimeError):
    """A bug: this wait could end in a deadlock."""


class Timeout(process.HostError):
    """Somebody else has kept the lock for too long."""


class LockFile:
    """One owner of ranges of the file. It holds them until it is closed."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.closed = False

    def rank(self, lock: Lock, waiting: bool = True) -> None:
        """Count a lock as this thread's, or raise ``WrongOrder``."""
        if lock.rank is None:
            return
        ours = [pair for pair in _asked.get() if not pair[1].closed]
        for other, _ in ours if waiting else ():
            if other.rank and other.rank > lock.rank:
                raise WrongOrder(
                    f'The lock "{lock.name}" must be taken before '
                    f'"{other.name}"'
                )
        _asked.set((*ours, (lock, self)))

    def wait(
        self, lock: Lock, seconds: float | None, shared: bool = False
    ) -> bool:
        """Tell whether the lock came in time. A mere try needs no order."""
        self.rank(lock, waiting=seconds != 0)
        # A blocking call would stop every green thread, the holder included.
        return retry.until(lambda: self.take(lock.byte, shared), seconds)

    def take(self, span: range, shared: bool = False) -> bool:
        kind = fcntl.F_RDLCK if shared else fcntl.F_WRLCK
        try:
            self._ask(fcntl.F_OFD_SETLK, kind, span)
        except BlockingIOError:
            return False
        return True

    def drop(self, span: range) -> None:
        self._ask(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, span)

    def rival(self, span: range) -> int | None:
        """Return where one of the others' locks in this range begins."""
        kind, _, start, _, _ = _FLOCK.unpack(
            self._ask(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, span)
        )
        return None if kind == fcntl.F_UNLCK else max(int(start), span.start)

    def _ask(self, command: int, kind: int, span: range) -> bytes:
        request = _FLOCK.pack(kind, os.SEEK_SET, span.start, len(span), 0)
        return fcntl.fcntl(self.descriptor, command, request)


def byte_of(name: str, base: int = 0) -> range:
    """Return a name's byte, which is less than 2 ** 56 past the base."""
    digest = hashlib.sha256(name.encode(errors='replace')).digest()
    start = base + int.from_bytes(digest[:7], 'big')
    return range(start, start + 1)


def digest(text: str) -> str:
    """Return what stands for any text in the name of a file or a volume."""
    return f'{byte_of(text).start:x}'


@contextlib.contextmanager
def opened(directory: str) -> Iterator[LockFile]:
    os.makedirs(directory, mode=0o700, exist_ok=True)
    path = os.path.join(directory, 'locks')
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    file = LockFile(descriptor)
    try:
        yield file
    finally:
        file.closed = True
        os.close(descriptor)


def timed_out(directory: str, lock: Lock, seconds: float | None) -> Timeout:
    return Timeout(
        f'Another process has held the lock "{lock.name}" in {directory} for '
        f'{seconds or 0:g} seconds; look for a hung drive'
    )


@contextlib.contextmanager
def held(
    directory: str,
    lock: Lock,
    *,
    shared: bool = False,
    timeout: float | None = None,
    refusal: Exception | None = None,
) -> Iterator[None]:
    """Hold a lock, or raise the ``refusal``, or else ``Timeout``."""
    with opened(directory) as file:
        if not file.wait(lock, timeout, shared):
            raise refusal or timed_out(directory, lock, timeout)
        with process.inheriting(file.descriptor):
            yield


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """After the block, what it has taken sets no order for this thread."""
    before = _asked.get()
    try:
        yield
    finally:
        _asked.set(before)


def is_held(directory: str, lock: Lock) -> bool:
    with opened(directory) as file:
        return file.rival(lock.byte) is not None
