"""Who is using a block device, or a file."""

from collections.abc import Iterable
from collections.abc import Iterator
import contextlib
import errno
import fcntl
import glob
import os
import signal
import stat
from xml.etree import ElementTree

from nova_serials.host import sysfs

# The kernel gives its first PID namespace this fixed number.
_ALL_PROCESSES = 'pid:[4026531836]'
_RUNNING_GUESTS = '/run/libvirt/qemu/*.xml'


def user_of(path: str) -> str | None:
    """Say how a volume is in use, as in "mounted on /srv", if it is."""
    if os.path.isfile(path):
        return _user_of_file(path)
    path = os.path.realpath(path)
    return users_of([path]).get(path)


def users_of(paths: Iterable[str], claim: bool = True) -> dict[str, str]:
    """Do ``user_of`` for several devices in one pass over the processes.

    :param claim: also open each exclusively for a moment. That finds the
        mounts of other namespaces, and can make another's claim fail.
    """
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
        elif claim and path not in found and _is_claimed(path):
            found[path] = 'open exclusively'
    return found


def is_open_elsewhere(descriptor: int) -> bool:
    """Tell whether another process uses a device that this one has open."""
    ours = os.fstat(descriptor).st_rdev
    return any(number == ours for number, _ in _uses(str(os.getpid())))


def _user_of_file(path: str) -> str | None:
    leased = _can_lease(path)
    if leased:
        return None
    status, name = os.stat(path), os.path.basename(path)

    def is_it(named: str, through: str) -> bool:
        # Other files may be on an NFS server that never answers.
        return os.path.basename(named) == name and os.path.samestat(
            os.stat(through), status
        )

    for loop in sysfs.entries(sysfs.BLOCK):
        backing = sysfs.read(sysfs.BLOCK, loop, 'loop/backing_file')
        if os.path.basename(backing) == name:
            return f'held by {loop}'
    for pid, link in _descriptors():
        with contextlib.suppress(OSError):
            if is_it(os.readlink(link), link):
                return _open_in(pid)
    return None if leased is None else 'open in another process'


def _can_lease(path: str) -> bool | None:
    """Ask the kernel whether nobody has a file open, in any container.

    Return None on a file system that has no leases.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except BlockingIOError:
        return False
    try:
        # An open would now send us SIGIO, which kills. This one is ignored.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except BlockingIOError:
        return False
    except OSError:
        return None
    finally:
        os.close(descriptor)
    return True


def _descriptors() -> Iterator[tuple[str, str]]:
    for pid in filter(str.isdigit, sysfs.entries('/proc')):
        for descriptor in sysfs.entries('/proc', pid, 'fd'):
            yield pid, f'/proc/{pid}/fd/{descriptor}'


def _open_in(pid: str) -> str:
    return f'open in process {pid} ({sysfs.read("/proc", pid, "comm")})'


def _is_claimed(path: str) -> bool:
    """Ask the kernel, which sees the mounts of every namespace."""
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_EXCL))
    except OSError as error:
        return error.errno == errno.EBUSY
    return False


def _uses(ignored_pid: str = '') -> Iterator[tuple[int | None, str]]:
    for source, target, *_ in _table('/proc/self/mounts'):
        yield _number(source), f'mounted on {target}'
    for source, *_ in _table('/proc/swaps'):
        yield _number(source), 'used as swap'
    for name in sysfs.entries(sysfs.BLOCK):
        backing = sysfs.read(sysfs.BLOCK, name, 'loop/backing_file')
        yield _number(backing), f'held by {name}'
    for pid, link in _descriptors():
        if pid != ignored_pid and (number := _opened(link)) is not None:
            yield number, _open_in(pid)
    if os.readlink('/proc/self/ns/pid') != _ALL_PROCESSES:
        yield from _guests()


def _guests() -> Iterator[tuple[int | None, str]]:
    """A container cannot see QEMU, but shares libvirt's notes about it."""
    for path in glob.glob(_RUNNING_GUESTS):
        with contextlib.suppress(OSError, ElementTree.ParseError):
            status = ElementTree.parse(path)
            use = f'open in guest {status.findtext("domain/uuid")}'
            for source in status.iterfind('domain/devices/disk//source[@dev]'):
                yield _number(os.path.realpath(source.attrib['dev'])), use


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
