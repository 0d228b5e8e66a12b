"""What it takes to put a domain right after a copy under its running guest.

The note is in the server's directory from before the first block job until
the domain is as it was. Nova renames that directory only afterwards.
"""

import dataclasses
import os

from nova_serials import exceptions
from nova_serials.host import documents
from nova_serials.host import files
from nova_serials.host import process

FILE_NAME = 'disk.precopy'
VERSION = 1


@dataclasses.dataclass(frozen=True)
class Note:
    #: The domain's definition. A pivot makes the saved one name the target.
    xml: str
    #: The guest ran when it was asked to stop, so any pause is the move's.
    resume: bool = False
    #: The seconds that the guest may take to shut down.
    timeout: int = 0
    #: A disk may have left its source. The guest must never run on.
    pivoting: bool = False


@process.as_host_error()
def save(directory: str, note: Note) -> None:
    # The XML may have the password of the console.
    data = documents.encode(VERSION, vars(note))
    files.replace(os.path.join(directory, FILE_NAME), data, 0o600)


@process.as_host_error()
def load(directory: str) -> Note | None:
    path = os.path.join(directory, FILE_NAME)
    try:
        with open(path, 'rb') as file:
            return documents.decode(file.read(), Note, [VERSION])
    except FileNotFoundError:
        return None
    except (documents.Damaged, documents.UnknownVersion):
        raise exceptions.Error(
            f'Cannot read {path}; move it away, and hard reboot the server'
        ) from None


@process.as_host_error()
def remove(directory: str) -> None:
    files.remove(os.path.join(directory, FILE_NAME))
