"""An open directory of root's, whose files are reached through no link."""

from collections.abc import Iterator
import contextlib
import ctypes
import errno
import fcntl
import os
import pathlib
import stat
import sys

from nova_serials.host import files
from nova_serials.host import threads
from nova_serials.host.devices import blockio

_LIBC = ctypes.CDLL(None, use_errno=True)
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH
# FS_IOC_GETFLAGS and FS_IOC_SETFLAGS; FS_NOCOW_FL and FS_COMPR_FL.
_GET_FLAGS, _SET_FLAGS = 0x80086601, 0x40086602
_IN_PLACE, _COMPRESSED = 0x00800000, 0x4


class Unsafe(OSError):
    """Somebody other than root may have chosen what a path leads to."""

    def __init__(self, reason: str, path: str) -> None:
        super().__init__(errno.EPERM, reason, path)


def is_only_roots(status: os.stat_result) -> bool:
    return status.st_uid == 0 and not status.st_mode & _OTHERS_WRITE


class Folder:
    """It stays the same directory, whatever is mounted or renamed."""

    def __init__(self, path: str, descriptor: int) -> None:
        self.path = path
        self.descriptor = descriptor

    def _inside(self, name: str) -> str:
        return f'/proc/self/fd/{self.descriptor}/{name}'

    def has(self, name: str) -> bool:
        try:
            os.lstat(name, dir_fd=self.descriptor)
        except FileNotFoundError:
            return False
        return True

    def status(self, name: str) -> os.stat_result | None:
        """Return None unless it is a regular file with no second name."""
        try:
            status = os.lstat(name, dir_fd=self.descriptor)
        except FileNotFoundError:
            return None
        return status if _is_plain(status) else None

    @contextlib.contextmanager
    def opened(self, name: str, flags: int = os.O_RDONLY) -> Iterator[int]:
        """Open such a file, past the page cache."""
        refusal = Unsafe(
            f'{name} is gone, or is a link or a special file', self.path
        )
        # The first look spares a device from being opened at all.
        if not self.status(name):
            raise refusal
        flags |= os.O_NOFOLLOW | os.O_NONBLOCK
        with blockio.opened(self._inside(name), flags) as descriptor:
            if not _is_plain(os.fstat(descriptor)):
                raise refusal
            os.set_blocking(descriptor, True)
            yield descriptor

    def create(self, name: str) -> None:
        """Make an empty file that only its owner can use."""
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        os.close(os.open(name, flags, 0o600, dir_fd=self.descriptor))

    def replace(self, name: str, data: bytes) -> None:
        files.replace(self._inside(name), data, 0o600)

    def remove(self, name: str) -> None:
        """Take a name away. What a link leads to stays as it is."""
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):
            os.unlink(name, dir_fd=self.descriptor)
            os.fsync(self.descriptor)

    def sync(self) -> None:
        """Commit the whole file system's changes."""
        threads.offload(_LIBC.syncfs, self.descriptor)

    def names(self) -> list[str]:
        return os.listdir(self.descriptor)

    def available(self) -> int:
        """Return the bytes that a user other than root could still write."""
        figures = os.fstatvfs(self.descriptor)
        return figures.f_bavail * figures.f_frsize


def _is_plain(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_nlink == 1


@contextlib.contextmanager
def opened(path: str) -> Iterator[Folder]:
    """Open a directory by its absolute path, one step at a time."""
    descriptor = os.open('/', _DIRECTORY)
    try:
        for name in pathlib.PurePath(path).parts[1:]:
            if stat.S_ISLNK(os.lstat(name, dir_fd=descriptor).st_mode):
                raise Unsafe(
                    f'{name} is a symbolic link; name the real path, or use '
                    'a bind mount',
                    path,
                )
            above = descriptor
            descriptor = os.open(name, _DIRECTORY, dir_fd=above)
            os.close(above)
        if not is_only_roots(os.fstat(descriptor)):
            raise Unsafe(
                'users other than root can write in it; run "chown root" and '
                '"chmod go-w" on it',
                path,
            )
        yield Folder(path, descriptor)
    finally:
        os.close(descriptor)


def write_in_place(descriptor: int) -> None:
    """Keep btrfs from copying on write. It works only on an empty file."""
    plain = _flags(descriptor) & ~_COMPRESSED
    # btrfs refuses to do both in one step.
    for flags in (plain, plain | _IN_PLACE):
        fcntl.ioctl(descriptor, _SET_FLAGS, flags.to_bytes(4, sys.byteorder))


def is_written_in_place(descriptor: int) -> bool:
    return bool(_flags(descriptor) & _IN_PLACE)


def _flags(descriptor: int) -> int:
    flags = fcntl.ioctl(descriptor, _GET_FLAGS, bytes(4))
    return int.from_bytes(flags, sys.byteorder)


def preallocate(descriptor: int, start: int, size: int) -> None:
    """Give blocks to the holes in a range, if the file system can."""
    threads.offload(_preallocate, descriptor, start, size)


def _preallocate(descriptor: int, start: int, size: int) -> None:
    # Where the kernel cannot, posix_fallocate writes into every block. That
    # takes hours, and can undo a write of the guest's.
    span = (ctypes.c_int64(start), ctypes.c_int64(size))
    while _LIBC.fallocate64(descriptor, 0, *span):
        if (code := ctypes.get_errno()) == errno.EOPNOTSUPP:
            return
        if code != errno.EINTR:
            raise OSError(code, os.strerror(code))
