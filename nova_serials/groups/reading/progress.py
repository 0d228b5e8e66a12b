"""What other processes may want to know of erases, without the drives."""

import contextlib
import dataclasses
import json
import os
import pathlib
import time

from nova_serials.host import documents
from nova_serials.host import files
from nova_serials.host.locking import locks


@dataclasses.dataclass(frozen=True)
class Progress:
    #: In bytes a second.
    rate: int
    #: The bytes that are zeroed, and not yet recorded on the drive.
    unrecorded: int = 0


def _path(lock_path: str, drive: str) -> str:
    return os.path.join(lock_path, f'erasing-{locks.digest(drive)}')


def publish(lock_path: str, drive: str, progress: Progress) -> None:
    figures = json.dumps([time.monotonic(), *dataclasses.astuple(progress)])
    # A full file system must not stop an erase.
    with contextlib.suppress(OSError):
        files.replace(_path(lock_path, drive), figures.encode())


def read(lock_path: str, drive: str, seconds: float = 15) -> Progress | None:
    """Return the figures, unless they are older than so many seconds."""
    with (
        contextlib.suppress(FileNotFoundError, documents.Damaged),
        open(_path(lock_path, drive), 'rb') as file,
    ):
        written, *figures = documents.shaped(
            documents.parse(file.read()), tuple[float, int, int]
        )
        if 0 <= time.monotonic() - written < seconds:
            return Progress(*figures)
    return None


def note_retired(lock_path: str) -> None:
    with contextlib.suppress(OSError):
        pathlib.Path(lock_path, 'retired').touch()


def last_retired(lock_path: str) -> int:
    """Return a number that rises whenever a volume is retired."""
    try:
        return pathlib.Path(lock_path, 'retired').stat().st_mtime_ns
    except FileNotFoundError:
        return 0
