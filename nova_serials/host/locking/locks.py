"""Locks between processes and between threads.

These are open file description locks, not oslo.concurrency's: a tool inherits
them, so one that outlives its killed parent still keeps others out. Each name
is one byte of one empty file, so nothing piles up.
"""

from collections.abc import Iterator
import contextlib
import fcntl
import hashlib
import os
import struct

from nova_serials.host import process
from nova_serials.host import retry

_FLOCK = struct.Struct('hhqqi4x')


class Timeout(process.HostError):
    """Somebody else has kept the lock for too long."""


class LockFile:
    """One owner of ranges of the file. No call waits."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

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


@contextlib.contextmanager
def opened(directory: str) -> Iterator[LockFile]:
    os.makedirs(directory, mode=0o700, exist_ok=True)
    path = os.path.join(directory, 'locks')
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        yield LockFile(descriptor)
    finally:
        os.close(descriptor)


def timed_out(directory: str, name: str, seconds: float | None) -> Timeout:
    return Timeout(
        f'Another process has held the lock "{name}" in {directory} for '
        f'{seconds or 0:g} seconds; look for a hung drive'
    )


@contextlib.contextmanager
def named(
    directory: str,
    name: str,
    *,
    shared: bool = False,
    timeout: float | None = None,
) -> Iterator[None]:
    """Hold the lock of a name, or raise ``Timeout``."""
    with opened(directory) as file:
        # A blocking call would stop every green thread, the holder included.
        if not retry.until(lambda: file.take(byte_of(name), shared), timeout):
            raise timed_out(directory, name, timeout)
        with process.inheriting(file.descriptor):
            yield


def is_held(directory: str, name: str) -> bool:
    with opened(directory) as file:
        return file.rival(byte_of(name)) is not None
