"""Replacing a file, so that a reader finds the old one or the new one."""

from collections.abc import Callable
from collections.abc import Iterator
import contextlib
import glob
import os
import secrets


def replace(path: str, data: bytes, mode: int = 0o666) -> None:
    _put(path, data, mode, os.replace)


def create(path: str, data: bytes, mode: int) -> None:
    """Make a whole file, or raise ``FileExistsError`` and change nothing."""

    def link(draft: str, path: str) -> None:
        os.link(draft, path)
        os.unlink(draft)

    _put(path, data, mode, link)


@contextlib.contextmanager
def readable_by_all() -> Iterator[None]:
    """Set root's umask aside, for every thread of this process."""
    umask = os.umask(0o022)
    try:
        yield
    finally:
        os.umask(umask)


def _put(
    path: str, data: bytes, mode: int, name: Callable[[str, str], None]
) -> None:
    draft = f'{path}.{secrets.token_hex(4)}'
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with open(os.open(draft, flags, mode), 'wb', buffering=0) as file:
        try:
            while data:
                data = data[file.write(data) :]
            os.fsync(file.fileno())
            name(draft, path)
        except OSError:
            os.unlink(draft)
            raise
    sync_directory(os.path.dirname(path))


def remove(path: str) -> None:
    if os.path.lexists(path):
        os.unlink(path)
        sync_directory(os.path.dirname(path))


def remove_drafts(path: str) -> None:
    """A kill may have left them. Nobody may be writing the file."""
    for draft in glob.glob(f'{glob.escape(path)}.{"[0-9a-f]" * 8}'):
        remove(draft)


def sync_directory(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
