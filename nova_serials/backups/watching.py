"""Which of this host's servers have backups, for what cannot ask Nova.

nova-compute keeps the list. The metrics, ``doctor`` and the commands read it.
"""

import contextlib
import dataclasses
import os
import pathlib

from nova_serials.backups import record
from nova_serials.host import documents
from nova_serials.host import files
from nova_serials.host.locking import locks

VERSION = 1


@dataclasses.dataclass(frozen=True)
class Server:
    uuid: str
    #: A tenant's text.
    name: str
    #: Seconds, or None if its flavor no longer asks for backups.
    interval: int | None
    #: The time of its newest backup.
    newest: float | None
    #: Since when it has waited for its first.
    since: float

    @property
    def due(self) -> float:
        return (self.newest or self.since) + (self.interval or 0)

    def is_overdue(self, now: float) -> bool:
        """A backup takes time, so it may be late by one more interval."""
        return bool(self.interval and now > self.due + self.interval)


@dataclasses.dataclass(frozen=True)
class State:
    servers: tuple[Server, ...] = ()
    #: When the cell's deleted servers were last looked through.
    scanned: float | None = None
    #: The servers that were then seen, whose delete nobody else might see.
    #: Each has its host, or an empty text while it is shelved.
    seen: dict[str, str] = dataclasses.field(default_factory=dict)


class Folder:
    """Hosts may share ``instances_path``, so each has a folder of its own."""

    def __init__(self, instances_path: str, host: str) -> None:
        self._instances_path = instances_path
        self.path = pathlib.Path(
            instances_path, f'.backups-{locks.digest(host)}'
        )
        self._file = self.path / 'servers'

    def load(self) -> State:
        """nova-compute soon replaces a file that is lost or damaged."""
        try:
            return documents.decode(self._file.read_bytes(), State, [VERSION])
        except (OSError, documents.Damaged, documents.UnknownVersion):
            return State()

    def save(self, state: State) -> None:
        self.path.mkdir(exist_ok=True)
        data = documents.encode(VERSION, vars(state))
        files.replace(str(self._file), data, 0o640)

    def servers(self) -> list[Server]:
        """Return the list, with what was stored or deleted since."""
        found = []
        for server in self.load().servers:
            directory = os.path.join(self._instances_path, server.uuid)
            noted = record.noted(directory)
            newest = noted.time if noted else server.newest
            found.append(dataclasses.replace(server, newest=newest))
        return found

    def add_deleted(self, uuid: str) -> None:
        """Remember a delete until the repository has been told."""
        self.path.mkdir(exist_ok=True)
        with contextlib.suppress(FileExistsError):
            files.create(f'{self.path}/{uuid}.deleted', b'', 0o640)

    def deleted(self) -> list[str]:
        return sorted(path.stem for path in self.path.glob('*.deleted'))

    def drop_deleted(self, uuid: str) -> None:
        files.remove(f'{self.path}/{uuid}.deleted')
