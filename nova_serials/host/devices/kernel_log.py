"""The failed writes that only the kernel has seen, such as a guest's."""

import collections
import contextlib
import functools
import io
import os
import pathlib
import re

from nova_serials.host import files

# A write, a flush, or a write of zeros.
_FAILED_WRITE = re.compile(rb'error, dev (\S+), sector \d+ op 0x[129]:')
_LONGEST_ENTRY = 8192
_MOST_FAILURES = 4096


def failed_writes(directory: str) -> set[str]:
    """Return the kernel's names of the disks, since the last call.

    :param directory: where a file notes how far the log has been read.
    """
    entries = _failures()
    last = pathlib.Path(directory, 'last-failed-write')
    with contextlib.suppress(OSError, ValueError):
        del entries[: entries.index(last.read_bytes()) + 1]
    if entries:
        with contextlib.suppress(OSError):
            files.replace(str(last), entries[-1])
    found = _FAILED_WRITE.findall(b''.join(entries))
    return set(map(os.fsdecode, found))


def _failures() -> list[bytes]:
    """Return the log's failed writes. Only its new entries are read."""
    try:
        descriptor, failures = _opened(os.getpid())
        # eventlet's os.read would wait for more.
        with io.FileIO(descriptor, closefd=False) as log:
            while True:
                # Newer entries have overwritten the next one.
                with contextlib.suppress(BrokenPipeError):
                    if not (entry := log.read(_LONGEST_ENTRY)):
                        return list(failures)
                    if _FAILED_WRITE.search(entry):
                        failures.append(entry)
    except OSError:
        # A container may not have the log.
        return []


@functools.cache
def _opened(pid: int) -> tuple[int, collections.deque[bytes]]:
    """The log stays open. A child must not move its parent's position."""
    descriptor = os.open('/dev/kmsg', os.O_RDONLY | os.O_NONBLOCK)
    return descriptor, collections.deque(maxlen=_MOST_FAILURES)
