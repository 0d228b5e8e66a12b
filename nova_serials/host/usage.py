"""Who is using a block device."""

from collections.abc import Iterable
from collections.abc import Iterator
import contextlib
import errno
import os
import stat

from nova_serials.host import sysfs


def user_of(path: str) -> str | None:
    """Say how a device is in use, as in "mounted on /srv", if it is."""
    path = os.path.realpath(path)
    return users_of([path]).get(path)


def users_of(paths: Iterable[str]) -> dict[str, str]:
    """Do ``user_of`` for several devices in one pass over the processes."""
    numbers = {n: path for path in paths if (n := _number(path)) is not None}
    if not numbers:
        return {}
    found: dict[str, str] = {}
    for number, use in _uses():
        if number in numbers:
            found.setdefault(numbers[number], use)
    for number, path in numbers.items():
        name = sysfs.name_of(number)
        holders = sysfs.holders(name)
        if holders:
            found[path] = f'held by {", ".join(holders)}'
        elif path not in found and _is_claimed(path):
            found[path] = 'open exclusively'
    return found


def _is_claimed(path: str) -> bool:
    """Ask the kernel, which sees the mounts of every namespace."""
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_EXCL))
    except OSError as error:
        return error.errno == errno.EBUSY
    return False


def _uses() -> Iterator[tuple[int | None, str]]:
    for source, target, *_ in _table('/proc/self/mounts'):
        yield _number(source), f'mounted on {target}'
    for source, *_ in _table('/proc/swaps'):
        yield _number(source), 'used as swap'
    for name in sysfs.entries(sysfs.BLOCK):
        backing = sysfs.read(sysfs.BLOCK, name, 'loop/backing_file')
        yield _number(backing), f'held by {name}'
    for pid in filter(str.isdigit, sysfs.entries('/proc')):
        for descriptor in sysfs.entries('/proc', pid, 'fd'):
            number = _opened(f'/proc/{pid}/fd/{descriptor}')
            if number is not None:
                command = sysfs.read('/proc', pid, 'comm')
                yield number, f'open in process {pid} ({command})'


def _table(path: str) -> list[list[str]]:
    try:
        with open(path, errors='replace') as lines:
            return [line.rstrip('\n').split(' ') for line in lines]
    except FileNotFoundError:
        return []


def _opened(link: str) -> int | None:
    try:
        return _number(os.readlink(link), link)
    except OSError:
        return None


def _number(path: str, through: str | None = None) -> int | None:
    # Files elsewhere may be on an NFS server that never answers.
    if path.startswith('/dev/'):
        with contextlib.suppress(OSError):
            status = os.stat(through or path)
            if stat.S_ISBLK(status.st_mode):
                return status.st_rdev
    return None
