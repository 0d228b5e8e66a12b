"""Each host's record of the moves between hosts that it takes part in.

An entry is written before the step that it announces, and removed last. So a
server with no entry has no move that this host must still finish or undo.

The entries are files beside the relay's socket, in a folder for each host.
Nova renames and deletes only servers' directories, and a container keeps the
instances directory. Only nova-compute writes here; commands read.
"""

from collections.abc import Callable
from collections.abc import Iterator
import contextlib
import dataclasses
import enum
import pathlib
import re
import threading
import time
from typing import Any

from nova_serials import exceptions
from nova_serials.host import documents
from nova_serials.host import small_files
from nova_serials.host import threads
from nova_serials.moves.hosts import relay
from nova_serials.moves.move import State
from nova_serials.servers import open_moves

VERSION = 1


class CannotRecord(exceptions.Error):
    """The journal cannot be written, or an entry cannot be read."""


class Kind(str, enum.Enum):
    COLD = 'cold'
    LIVE = 'live'


class Role(str, enum.Enum):
    SOURCE = 'source'
    DESTINATION = 'destination'
    #: A resize on one host.
    BOTH = 'both'


@dataclasses.dataclass(frozen=True)
class Entry:
    server: str
    #: The uuid of Nova's migration. It is the entry's key.
    migration: str
    kind: Kind
    #: This host's part.
    role: Role
    #: Nova's name for the other host, and where Nova's SSH reaches it.
    other_host: str
    address: str
    state: State = State.PLANNED
    #: The guest was running when the move began.
    ran: bool = False
    #: The volumes that were, or will be, made on this host for the move.
    volumes: tuple[str, ...] = ()
    #: JSON that belongs to the kind of move.
    data: dict[str, Any] = dataclasses.field(default_factory=dict)
    #: Nothing has gone wrong: the move waits for a confirm or a revert.
    resting: bool = False
    #: The operator has said that the other host is beyond repair.
    other_lost: bool = False
    #: When the entry was last written. The journal sets it.
    written: float = 0
    #: Why the file cannot be read. Then only its name is known.
    damage: str = ''
    #: An operator is looking, so the other host must be asked. Never stored.
    examined: bool = False

    def with_data(self, **data: Any) -> 'Entry':
        return dataclasses.replace(self, data=self.data | data)

    @property
    def title(self) -> str:
        if self.role is Role.BOTH:
            return f'resize of server {self.server} on this host'
        what = 'live migration' if self.kind is Kind.LIVE else 'cold move'
        way = 'to' if self.role is Role.SOURCE else 'from'
        return f'{what} of server {self.server} {way} {self.other_host}'


@dataclasses.dataclass(frozen=True)
class _Stored:
    other_host: str
    address: str
    state: str
    ran: bool
    volumes: tuple[str, ...]
    data: dict  # type: ignore[type-arg]
    resting: bool
    other_lost: bool
    written: float


class Journal:
    """One host's entries. Each change is atomic, and on the disk on return.

    :param opened: is told the server of each new entry.
    """

    def __init__(
        self,
        instances_path: str,
        host: str,
        opened: Callable[[str], None] = lambda server: None,
    ) -> None:
        self.host = host
        self._folder = _folder(instances_path, host)
        self._opened = opened
        self._lock = threading.RLock()

    def prepare(self) -> None:
        """Set room aside, so that servers can leave a full file system."""
        with self._writing():
            self._folder.parent.mkdir(0o700, exist_ok=True)
            threads.offload(small_files.prepare, self._folder)

    def entries(self, server: str | None = None) -> list[Entry]:
        """Return the open entries, the oldest first."""
        with self._lock:
            return _entries(self._folder, server)

    def get(self, migration: str) -> Entry | None:
        found = (e for e in self.entries() if e.migration == migration)
        return next(found, None)

    def open(self, entry: Entry) -> Entry:
        """Return the entry that the migration has already, if it has one."""
        with self._lock:
            if known := self.get(entry.migration):
                return known
            with contextlib.suppress(CannotRecord):
                self.prepare()
            entry = self._save(entry)
        self._opened(entry.server)
        return entry

    def update(
        self, migration: str, change: Callable[[Entry], Entry]
    ) -> Entry | None:
        """No other thread gets between the reading and the writing.

        An entry that has been removed stays removed, and gives None. One that
        cannot be read stays as it is.
        """
        with self._lock:
            entry = self.get(migration)
            if entry is None or entry.damage:
                return entry
            changed = change(entry)
            return entry if changed == entry else self._save(changed)

    def set(self, migration: str, **fields: Any) -> Entry | None:
        return self.update(
            migration, lambda entry: dataclasses.replace(entry, **fields)
        )

    def note(self, migration: str, **data: Any) -> Entry | None:
        """Add to the kind's own data."""
        return self.update(migration, lambda entry: entry.with_data(**data))

    def states(self, migration: str) -> Callable[[State], None]:
        """Return what a ``Move`` takes as its ``journal``."""

        def record(state: State) -> None:
            self.set(migration, state=state)

        return record

    def remove(self, migration: str) -> None:
        with self._writing():
            if entry := self.get(migration):
                threads.offload(small_files.remove, self._folder, _name(entry))

    def _save(self, entry: Entry) -> Entry:
        entry = dataclasses.replace(entry, written=time.time())
        fields = {
            field.name: getattr(entry, field.name)
            for field in dataclasses.fields(_Stored)
        }
        data = documents.encode(VERSION, fields | {'state': entry.state.value})
        with self._writing():
            threads.offload(
                small_files.write, self._folder, _name(entry), data
            )
        return entry

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except OSError as error:
            raise CannotRecord(
                f'Cannot record the move in {self._folder}: {error.strerror}'
            ) from error


def of_all_hosts(instances_path: str) -> list[Entry]:
    """Return the entries of each host that uses this instances directory."""
    folders = open_moves.folders(instances_path)
    return [entry for folder in folders for entry in _entries(folder)]


def read(instances_path: str, host: str) -> list[Entry]:
    """Return a host's entries. A command may have its name wrong."""
    folder = _folder(instances_path, host)
    if folder in open_moves.folders(instances_path):
        return _entries(folder)
    return of_all_hosts(instances_path)


def _folder(instances_path: str, host: str) -> pathlib.Path:
    name = open_moves.FOLDER + relay.name_of(host)
    return pathlib.Path(instances_path, open_moves.DIRECTORY, name)


def _name(entry: Entry) -> str:
    name = '.'.join([entry.server, entry.migration, entry.kind, entry.role])
    if not open_moves.NAME.fullmatch(name):
        raise CannotRecord(
            f'{name!r} cannot name a move; report this as a bug'
        )
    return name


def _entries(folder: pathlib.Path, server: str | None = None) -> list[Entry]:
    found = []
    for match in open_moves.entries(folder):
        if server in (None, match[1]):
            # A move may end while a command reads.
            with contextlib.suppress(FileNotFoundError):
                found.append(_load(folder, match))
    return sorted(found, key=lambda entry: entry.written)


def _load(folder: pathlib.Path, name: re.Match[str]) -> Entry:
    """An entry that cannot be read counts all the same."""
    known = name[1], name[2], Kind(name[3]), Role(name[4])
    try:
        data = small_files.read(folder, name[0])
        stored = documents.decode(data, _Stored, [VERSION])
        fields: dict[str, Any] = vars(stored) | {'state': State(stored.state)}
        return Entry(*known, **fields)
    except FileNotFoundError:
        raise
    except documents.UnknownVersion as version:
        damage = f'a newer release has written it, in format {version}'
    except (OSError, ValueError) as error:
        damage = getattr(error, 'strerror', None) or str(error)
    return Entry(*known, 'another host', '', damage=damage)
