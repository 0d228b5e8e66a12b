"""Who is using a block device, or a file."""

from collections.abc import Collection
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
    """Say how a device is in use, as in "mounted on /srv", if it is."""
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


def user_of_file(path: str) -> str | None:
    leased = _can_lease(path)
    if leased:
        return None
    unseen = None if leased is None else 'open in another process'
    return users_of_files([path]).get(path, unseen)


def users_of_files(paths: Iterable[str]) -> dict[str, str]:
    """Find who uses files of different names, without opening them."""
    named = {os.path.basename(p): p for p in paths if os.path.isfile(p)}
    found: dict[str, str] = {}
    for name, through, use in _uses_of_files(named) if named else ():
        # Other files may be on an NFS server that never answers.
        if path := named.get(os.path.basename(name)):
            with contextlib.suppress(OSError):
                if through is None or os.path.samefile(through, path):
                    found.setdefault(path, use)
    return found


def _uses_of_files(
    names: Collection[str],
) -> Iterator[tuple[str, str | None, str]]:
    """Yield a file's path, a way to it if there is one, and its use."""
    for loop in sysfs.entries(sysfs.BLOCK):
        backing = sysfs.read(sysfs.BLOCK, loop, 'loop/backing_file')
        yield backing, None, f'held by {loop}'
    for pid, link in _descriptors():
        with contextlib.suppress(OSError):
            if os.path.basename(path := os.readlink(link)) in names:
                yield path, link, _open_in(pid)
    for guest, source in _guests('file'):
        # A server names its files through links, and they have its uuid.
        own = any(guest in name for name in names)
        path = os.path.realpath(source) if own else source
        yield path, path, f'open in guest {guest}'


def _can_lease(path: str) -> bool | None:
    """Ask the kernel whether nobody has a file open, in any container.

    Return None on a file system that has no leases, and in the privsep
    helper, which may not lease a file of QEMU's.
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
    for guest, source in _guests('dev'):
        yield _number(os.path.realpath(source)), f'open in guest {guest}'


def _guests(kind: str) -> Iterator[tuple[str, str]]:
    """A container cannot see QEMU, but shares libvirt's notes about it."""
    if os.readlink('/proc/self/ns/pid') == _ALL_PROCESSES:
        return
    for path in glob.glob(_RUNNING_GUESTS):
        with contextlib.suppress(OSError, ElementTree.ParseError):
            status = ElementTree.parse(path)
            sources = f'domain/devices/disk//source[@{kind}]'
            for source in status.iterfind(sources):
                yield str(status.findtext('domain/uuid')), source.attrib[kind]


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
