"""Reading, probing and zeroing block devices."""

from collections.abc import Iterator
from collections.abc import Sequence
import contextlib
import ctypes
import errno
import fcntl
import json
import mmap
import os
import struct
import threading

import psutil

from nova_serials.host import process
from nova_serials.host import threads

_LIBC = ctypes.CDLL(None, use_errno=True)
_BLKZEROOUT = 0x127F
# FALLOC_FL_PUNCH_HOLE and FALLOC_FL_KEEP_SIZE.
_PUNCH_HOLE = 0x3
# Direct I/O takes whole sectors, and none is larger.
_BLOCK = 4096


@contextlib.contextmanager
def opened(path: str, flags: int = os.O_RDONLY) -> Iterator[int]:
    """Open a device past the page cache, which outlives a dead drive."""
    descriptor = os.open(path, flags | os.O_DIRECT)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def looped(
    path: str, sector: int, descriptors: Sequence[int] = ()
) -> tuple[str, int]:
    """Return a loop device on a path, and the descriptor that keeps it."""
    argv = ['losetup', '--find', '--show', f'--sector-size={sector}', path]
    loop = process.run(argv, descriptors=descriptors).strip()
    try:
        return loop, os.open(loop, os.O_RDONLY)
    finally:
        # It goes at its last close, even if we are killed.
        process.run(['losetup', '--detach', loop])


def read(descriptor: int, offset: int, size: int) -> bytes:
    """Return these bytes, or fewer at the device's end."""
    if not size:
        return b''
    skipped = offset % _BLOCK
    with _buffer(skipped + size) as buffer:
        count = os.preadv(descriptor, [buffer], offset - skipped)
        return buffer[skipped : min(skipped + size, count)]


def write(descriptor: int, offset: int, data: bytes) -> None:
    """Write whole blocks, and wait until they would survive a power cut."""
    with _buffer(len(data)) as buffer:
        buffer.write(data)
        _write_durably(descriptor, offset, buffer)


def write_zeros(descriptor: int, offset: int, size: int) -> None:
    """Write zeros as data, over just these sectors."""
    with _buffer(size) as buffer, memoryview(buffer)[:size] as zeros:
        _write_durably(descriptor, offset, zeros)


def _write_durably(
    descriptor: int, offset: int, data: mmap.mmap | memoryview
) -> None:
    if os.pwrite(descriptor, data, offset) != len(data):
        raise OSError(errno.EIO, os.strerror(errno.EIO))
    os.fsync(descriptor)


def _buffer(size: int) -> mmap.mmap:
    # Direct I/O needs memory that starts at a page.
    return mmap.mmap(-1, size + -size % _BLOCK, flags=mmap.MAP_PRIVATE)


def zero(descriptor: int, start: int, size: int) -> None:
    """Make a small range read as zeros, even after a power cut."""
    zero_step(descriptor, start, size)
    os.fsync(descriptor)


def zero_step(
    descriptor: int, start: int, size: int, idle: bool = False
) -> None:
    """Zero a range, as far as the drive's cache. It cannot be interrupted.

    With ``idle``, the drive's other users go first.
    """
    threads.offload(_zero, descriptor, start, size, idle)


def _zero(descriptor: int, start: int, size: int, idle: bool) -> None:
    with idle_priority() if idle else contextlib.nullcontext():
        # The kernel unmaps only if the drive promises zeros. A discard would
        # not promise them.
        span = (ctypes.c_int64(start), ctypes.c_int64(size))
        if _LIBC.fallocate64(descriptor, _PUNCH_HOLE, *span):
            if (code := ctypes.get_errno()) != errno.EOPNOTSUPP:
                raise OSError(code, os.strerror(code))
            request = struct.pack('QQ', start, size)
            fcntl.ioctl(descriptor, _BLKZEROOUT, request)


@contextlib.contextmanager
def idle_priority() -> Iterator[None]:
    thread = psutil.Process(threading.get_native_id())
    kind, level = thread.ionice()
    thread.ionice(psutil.IOPRIO_CLASS_IDLE)
    try:
        yield
    finally:
        # Other work will run in this thread.
        thread.ionice(kind, level if kind != psutil.IOPRIO_CLASS_NONE else 0)


def signatures(
    paths: Sequence[str], ignored: Sequence[range] = ()
) -> dict[str, set[str]]:
    """Return the kinds of signature on each device that could be probed.

    lsblk needs udev to know them, and blkid reports none where two conflict.
    One whose offset is in an ``ignored`` range is left out.
    """
    if not paths:
        return {}
    try:
        output = process.run(['wipefs', '--no-act', '--json', *paths])
    except process.HostError:
        if len(paths) == 1:
            return {}
        singly = (signatures([path], ignored) for path in paths)
        return {k: v for found in singly for k, v in found.items()}
    rows = json.loads(output)['signatures'] if output.strip() else []
    found: dict[str, set[str]] = {os.path.basename(p): set() for p in paths}
    for row in rows:
        if not any(int(row['offset'], 16) in each for each in ignored):
            found[row['device']].add(row['type'])
    return {path: found[os.path.basename(path)] for path in paths}
