"""The note that a live migration is copying a server's disks.

Both hosts have one in the instance's directory, from before QEMU starts until
they know the outcome. libvirt can finish a migration with no nova-compute, so
a note that is left means that the other host may have the current disks.
"""

import dataclasses
import errno
import os
import pathlib

from nova_serials.host import documents
from nova_serials.host import files

VERSION = 1
FILE_NAME = 'disk.migrating'


@dataclasses.dataclass(frozen=True)
class Note:
    other_host: str
    #: This host is the destination.
    arriving: bool = False


def save(directory: str, note: Note) -> None:
    path = os.path.join(directory, FILE_NAME)
    try:
        files.replace(path, documents.encode(VERSION, vars(note)))
    except OSError as error:
        if note.arriving or error.errno != errno.ENOSPC:
            raise
        # A full host must be able to lose a server. An empty file still fits.
        pathlib.Path(path).touch()
        files.sync_directory(directory)


def load(directory: str) -> Note | None:
    """A note that cannot be read counts all the same."""
    path = pathlib.Path(directory, FILE_NAME)
    try:
        return documents.decode(path.read_bytes(), Note, [VERSION])
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, documents.Damaged, documents.UnknownVersion):
        return Note('another host')


def remove(directory: str) -> None:
    files.remove(os.path.join(directory, FILE_NAME))


def find(instances_path: str) -> dict[str, Note]:
    """Return this host's notes, by the server's uuid."""
    paths = sorted(pathlib.Path(instances_path).glob(f'*/{FILE_NAME}'))
    return {
        path.parent.name: note
        for path in paths
        if '_' not in path.parent.name and (note := load(str(path.parent)))
    }


def describe(uuid: str, note: Note) -> str:
    way = 'from' if note.arriving else 'to'
    return (
        f'A live migration of server {uuid} {way} {note.other_host} has not '
        'ended. If Nova does not show it as running, it broke off, and either '
        'host may have the current disks. Erase nothing, and follow "A live '
        'migration broke off" in the manual.'
    )
