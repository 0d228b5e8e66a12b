"""Which backup of a server is the newest, known without its repository.

Whoever stores or deletes a backup notes that in the server's directory, since
a command has no database. nova-compute copies the note to ``system_metadata``,
where it outlives the host. The one that changed last counts.
"""

from collections.abc import Mapping
import contextlib
import dataclasses
import os
import time

from nova_serials.backups import manifest
from nova_serials.host import documents
from nova_serials.host import files

VERSION = 1
KEY = 'nova_serials_backup'
FILE_NAME = 'backup.newest'


@dataclasses.dataclass(frozen=True)
class Record:
    #: Both are None while the server has no backup.
    id: str | None
    time: float | None
    #: When this was written.
    changed: float

    def encode(self) -> str:
        return documents.encode(VERSION, vars(self)).decode()


def note(directory: str, newest: manifest.Backup | None) -> Record:
    """Call it after each store or delete, with the server's directory."""
    before = noted(directory)
    changed = max(time.time(), before.changed + 1 if before else 0)
    record = Record(None, None, changed)
    if newest:
        record = Record(newest.id, newest.time, changed)
    path = os.path.join(directory, FILE_NAME)
    files.replace(path, record.encode().encode(), 0o644)
    return record


def adopt(directory: str, record: Record) -> None:
    """Note another host's record, so that ours follow it in any case."""
    path = os.path.join(directory, FILE_NAME)
    with contextlib.suppress(FileExistsError, FileNotFoundError):
        files.create(path, record.encode().encode(), 0o644)


def noted(directory: str) -> Record | None:
    try:
        with open(os.path.join(directory, FILE_NAME), 'rb') as file:
            return _decode(file.read())
    except OSError:
        return None


def stored(system_metadata: Mapping[str, str]) -> Record | None:
    return _decode(system_metadata.get(KEY, '').encode())


def newest(
    directory: str, system_metadata: Mapping[str, str]
) -> Record | None:
    found = filter(None, (stored(system_metadata), noted(directory)))
    return max(found, key=lambda record: record.changed, default=None)


def _decode(data: bytes) -> Record | None:
    with contextlib.suppress(documents.Damaged, documents.UnknownVersion):
        return documents.decode(data, Record, [VERSION])
    return None
