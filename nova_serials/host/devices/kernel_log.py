"""The failed writes that only the kernel has seen, such as a guest's."""

from collections.abc import Iterator
import contextlib
import io
import os
import pathlib
import re

from nova_serials.host import files

# A write, a flush, or a write of zeros.
_FAILED_WRITE = re.compile(rb'error, dev (\S+), sector \d+ op 0x[129]:')
_LONGEST_ENTRY = 8192


def failed_writes(directory: str) -> set[str]:
    """Return the kernel's names of the disks, since the last call.

    :param directory: where a file notes how far the log has been read.
    """
    entries = list(filter(_FAILED_WRITE.search, _entries()))
    last = pathlib.Path(directory, 'last-failed-write')
    with contextlib.suppress(OSError, ValueError):
        del entries[: entries.index(last.read_bytes()) + 1]
    if entries:
        with contextlib.suppress(OSError):
            files.replace(str(last), entries[-1])
    found = _FAILED_WRITE.findall(b''.join(entries))
    return set(map(os.fsdecode, found))


def _entries() -> Iterator[bytes]:
    flags = os.O_RDONLY | os.O_NONBLOCK
    # A container may not have the log. eventlet's os.read would wait for more.
    with (
        contextlib.suppress(OSError),
        io.FileIO(os.open('/dev/kmsg', flags)) as log,
    ):
        while True:
            # Newer entries have overwritten the next one.
            with contextlib.suppress(BrokenPipeError):
                if not (entry := log.read(_LONGEST_ENTRY)):
                    return
                yield entry
