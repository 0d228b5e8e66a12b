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
import time

from nova_serials.host import process

_SHORTEST_NAP = 0.005
_LONGEST_NAP = 0.25


class Timeout(process.HostError):
    """Somebody else has the lock."""


def _try(descriptor: int, name: str, shared: bool) -> bool:
    digest = hashlib.sha256(name.encode()).digest()
    kind = fcntl.F_RDLCK if shared else fcntl.F_WRLCK
    byte = int.from_bytes(digest[:7], 'big')
    request = struct.pack('hhqqi4x', kind, os.SEEK_SET, byte, 1, 0)
    try:
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, request)
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def named(
    directory: str,
    name: str,
    *,
    shared: bool = False,
    timeout: float | None = None,
) -> Iterator[None]:
    """Hold the lock of a name, or raise ``Timeout`` after ``timeout``."""
    os.makedirs(directory, mode=0o700, exist_ok=True)
    path = os.path.join(directory, 'locks')
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        start = time.monotonic()
        # A blocking call would stop every green thread, the holder included.
        while not _try(descriptor, name, shared):
            waited = time.monotonic() - start
            if timeout is not None and waited >= timeout:
                raise Timeout(
                    f'Another process has held the lock "{name}" in {path} '
                    f'for {timeout:g} seconds; look for a hung drive'
                )
            time.sleep(min(_SHORTEST_NAP + waited / 10, _LONGEST_NAP))
        with process.inheriting(descriptor):
            yield
    finally:
        os.close(descriptor)
