"""The tools that write snapshots, and must not fill the host's disk.

Watching the free space is not enough, since a fast drive writes a lot between
two looks. Each tool also has a limit on its file's size, which the kernel
enforces: its share of what is free above the floor.
"""

from collections.abc import Iterator
from collections.abc import Sequence
import contextlib
import dataclasses
import os
import resource
import shutil
import subprocess
import tempfile
import threading
from typing import IO

from nova_serials import exceptions
from nova_serials.host import process
from nova_serials.host import retry
from nova_serials.host.qemu import qemu_images

POLL_SECONDS = 0.1
_START_SECONDS = 60
# QEMU has less than this in flight, so a file whose write was refused is
# always within this of its limit.
_MARGIN = 64 << 20


class Full(exceptions.Error):
    def __init__(self) -> None:
        super().__init__(
            'The host has too little free space for the snapshot, and the '
            'server is unchanged. An operator can make room in [libvirt] '
            'snapshots_directory, or lower [grouped_disks] snapshot_floor_mb'
        )


@dataclasses.dataclass(eq=False)
class Writer:
    """A running tool."""

    path: str
    child: 'subprocess.Popen[bytes]'
    errors: IO[bytes]
    #: In bytes; None for a sparse file, whose size says nothing.
    limit: int | None
    full: bool = False


@contextlib.contextmanager
def unnamed(directory: str) -> Iterator[str]:
    """Yield the path of a new file that is in no directory.

    Only this user can open it, and it is gone with the block or after a kill.
    """
    with tempfile.TemporaryFile(dir=directory) as file:
        yield f'{os.path.realpath("/proc/self")}/fd/{file.fileno()}'


class Scratch:
    """The writers of one file system, which leave ``floor`` bytes free."""

    def __init__(self, floor: int) -> None:
        self._floor = floor
        self._writers: set[Writer] = set()
        self._lock = threading.Lock()

    def run(
        self,
        argv: Sequence[str],
        path: str,
        sparse_bytes: int | None = None,
        source: qemu_images.Image = qemu_images.NO_IMAGE,
    ) -> None:
        """Run a tool that writes ``path``, as for ``writing``."""
        with self.writing(argv, path, sparse_bytes, source=source) as writer:
            self.wait(writer)

    @contextlib.contextmanager
    def writing(
        self,
        argv: Sequence[str],
        path: str,
        sparse_bytes: int | None = None,
        stdin: int = subprocess.DEVNULL,
        source: qemu_images.Image = qemu_images.NO_IMAGE,
    ) -> Iterator[Writer]:
        """Start a tool, which ends with the block or with this process.

        :param sparse_bytes: the most that a sparse file will take. Without
            it, the tool must fill the file from its start.
        :param source: the volume that the tool reads, if it reads one.
        """
        with tempfile.TemporaryFile() as errors:
            with self._lock:
                share = self._share(path, len(self._writers) + 1)
                if share < _MARGIN + (sparse_bytes or 0):
                    raise Full()
                limit = None if sparse_bytes else _size(path) + share
                child = subprocess.Popen(
                    [
                        *('setpriv', '--pdeathsig=KILL', 'prlimit'),
                        *(f'--fsize={limit or "unlimited"}:', *argv),
                    ],
                    stdin=stdin,
                    pass_fds=source.descriptors,
                    stdout=subprocess.DEVNULL,
                    stderr=errors,
                    env={**os.environ, **source.environment, 'LC_ALL': 'C'},
                    # With SIGXFSZ ignored, the limit is an error and no crash.
                    restore_signals=False,
                )
                writer = Writer(path, child, errors, limit)
                _wait_for_first_limit(writer)
                self._writers.add(writer)
            try:
                self.check(writer)
                yield writer
            finally:
                child.kill()
                child.wait()
                with self._lock:
                    self._writers.remove(writer)

    def check(self, writer: Writer) -> bool:
        """Tell whether the tool still runs. Raise if it failed or is full."""
        status = writer.child.poll()
        with self._lock:
            # Sizes come first, or bytes written meanwhile would count twice.
            sizes = {each: _size(each.path) for each in self._writers}
            share = self._share(writer.path, len(sizes))
            for each, size in sizes.items():
                _allot(each, size, share)
        if writer.full:
            raise Full()
        if status:
            writer.errors.seek(0)
            said = writer.errors.read().decode(errors='replace').strip()
            raise process.HostError(
                f'Cannot write the snapshot (status {status}): {said}'
            )
        return status is None

    def wait(self, writer: Writer) -> None:
        retry.until(lambda: not self.check(writer), None, POLL_SECONDS)

    def _share(self, path: str, writers: int) -> int:
        # An unnamed file's path leads to the directory that it was made in.
        free = shutil.disk_usage(os.path.dirname(os.path.realpath(path))).free
        return (free - self._floor) // writers


def _size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except FileNotFoundError:
        return 0


def _wait_for_first_limit(writer: Writer) -> None:
    """The child sets it, and would undo a lower one that came earlier."""
    child = writer.child

    def is_set() -> bool:
        limit, _ = resource.prlimit(child.pid, resource.RLIMIT_FSIZE)
        return limit == writer.limit or child.poll() is not None

    with contextlib.suppress(ProcessLookupError):
        if writer.limit and not retry.until(is_set, _START_SECONDS, 0.01):
            child.kill()


def _allot(writer: Writer, size: int, share: int) -> None:
    room = min(share, writer.limit - size) if writer.limit else share
    writer.full |= room < _MARGIN
    if writer.limit and not writer.full and writer.child.returncode is None:
        writer.limit = size + share
        limits = (writer.limit, resource.RLIM_INFINITY)
        with contextlib.suppress(ProcessLookupError):
            resource.prlimit(writer.child.pid, resource.RLIMIT_FSIZE, limits)
