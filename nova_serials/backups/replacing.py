"""The note of a ``backup restore`` that has not ended.

The restore fills new volumes beside the old ones, and then saves a disk list
that names them. That one step decides. Afterwards, or after a failure or a
kill, whichever volumes of the note the disk list does not name are retired.
"""

from collections.abc import Collection
import dataclasses
import os
import pathlib

from nova_serials.backups import settings as options
from nova_serials.host import documents
from nova_serials.host import files

VERSION = 1
FILE_NAME = 'backup.restoring'


@dataclasses.dataclass(frozen=True)
class Note:
    #: The old and the new volumes, on this host's drives.
    local: tuple[str, ...]
    #: And those in shared groups.
    shared: tuple[str, ...]


def begin(
    directory: str, local: Collection[str], shared: Collection[str]
) -> None:
    note = Note(tuple(sorted(local)), tuple(sorted(shared)))
    files.replace(_path(directory), documents.encode(VERSION, vars(note)))


def is_open(directory: str) -> bool:
    return os.path.exists(_path(directory))


def load(directory: str) -> Note:
    path = _path(directory)
    try:
        data = pathlib.Path(path).read_bytes()
        return documents.decode(data, Note, [VERSION])
    except (documents.Damaged, documents.UnknownVersion):
        raise options.BackupError(
            f'Cannot read {path}; remove it, and see "nova-serials volume '
            'orphans"'
        ) from None


def end(directory: str) -> None:
    files.remove(_path(directory))


def _path(directory: str) -> str:
    return os.path.join(directory, FILE_NAME)
