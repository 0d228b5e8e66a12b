"""Finding the disks and directories that do not answer, without hanging.

A read from a hung drive cannot be interrupted, and its process cannot even
exit. So a child reads first. While that child hangs it holds a lock, which
spares everybody else the wait.
"""

from collections.abc import Callable
from collections.abc import Iterable
from collections.abc import Mapping
import contextlib

from nova_serials.host import process
from nova_serials.host import retry
from nova_serials.host.locking import locks

#: Enough for a hard disk to spin up.
ANSWER_SECONDS = 30.0
# A drive without a write cache is sent no flush, so it must also read.
_FLUSH = 'sync "$0" && dd if="$0" iflag=direct bs=4096 count=1'


def flush(
    path: str, seconds: float, check: Callable[[], object] = lambda: None
) -> int | None:
    """Return the exit status of a child that flushes, or None if it hangs."""
    child = process.start(['sh', '-c', _FLUSH, path])

    def has_ended() -> bool:
        check()
        return child.poll() is not None

    retry.until(has_ended, seconds, 0.01)
    return child.returncode


def unresponsive(
    lock_path: str, paths: Iterable[str], questions: Mapping[str, list[str]]
) -> set[str]:
    """:param questions: the command for each path that is not a disk."""
    found = set()
    with contextlib.ExitStack() as stack:
        readers = []
        for path in paths:
            file = stack.enter_context(locks.opened(lock_path))
            byte = locks.UNRESPONSIVE.of(path).byte
            if file.rival(byte) is not None:
                found.add(path)
                continue
            # The first MiB has all that a scan reads of most disks.
            read = ['dd', f'if={path}', 'iflag=direct', 'bs=1M', 'count=1']
            argv = questions.get(path, read)
            child = process.start(argv, file.descriptor)
            readers.append((path, file, byte, child))
        children = [child for *_, child in readers]
        # An error is an answer too.
        retry.until(
            lambda: all(child.poll() is not None for child in children),
            ANSWER_SECONDS,
            longest_pause=0.01,
        )
        for path, file, byte, child in readers:
            if child.poll() is None:
                file.take(byte, shared=True)
                found.add(path)
    return found
