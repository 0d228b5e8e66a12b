"""Reading, probing and zeroing block devices."""

from collections.abc import Iterator
from collections.abc import Sequence
import contextlib
import fcntl
import json
import os
import struct
import time

from nova_serials.host import process

_BLKZEROOUT = 0x127F
# The ioctl cannot be interrupted, so it gets a little at a time.
_ZERO_STEP = 256 << 20


@contextlib.contextmanager
def opened(path: str, flags: int = os.O_RDONLY) -> Iterator[int]:
    descriptor = os.open(path, flags)
    try:
        # Reading ahead would fetch megabytes to look at one label.
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        yield descriptor
    finally:
        os.close(descriptor)


def size_of(descriptor: int) -> int:
    return os.lseek(descriptor, 0, os.SEEK_END)


def write(descriptor: int, offset: int, data: bytes) -> None:
    """Write, and wait until the bytes would survive a power cut."""
    if os.pwrite(descriptor, data, offset) != len(data):
        raise process.HostError(f'Short write at byte {offset} of a drive')
    os.fsync(descriptor)


def zero(descriptor: int, start: int, size: int) -> None:
    """Make a range read as zeros, which a discard would not promise."""
    end = start + size
    for offset in range(start, end, _ZERO_STEP):
        step = struct.pack('QQ', offset, min(_ZERO_STEP, end - offset))
        fcntl.ioctl(descriptor, _BLKZEROOUT, step)
        time.sleep(0)  # Let green threads run.
    os.fsync(descriptor)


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
