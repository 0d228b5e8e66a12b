"""Linux md RAID1: mdadm, the arrays in sysfs, and version 1.2 superblocks."""

from collections.abc import Sequence
import contextlib
import dataclasses
import errno
import os
import pathlib
import struct
import tempfile

from nova_serials.host import process
from nova_serials.host import retry
from nova_serials.host import sysfs

STATUS = '/proc/mdstat'
SUPERBLOCK_OFFSET = 4096
SUPERBLOCK_SIZE = 4096

_PREFIX = 'md_'
_SECTOR = 512
_LEAST_KIB = 1000
_BUSY_ATTEMPTS = 1500
_RUNNING = ('clean', 'active', 'active-idle', 'write-pending', 'broken')
_READ_ONLY = ('readonly', 'read-auto')
# In place of the host's mdadm.conf. An array then has a name, not a number
# that another one may have after a reboot.
_CONFIG = 'CREATE names=yes\nHOMEHOST nova-serials'

_MAGIC = 0xA92B4EFC
_HEAD = struct.Struct('<III4x16s128xI4x16s16xQ8xII32x')
_REBUILDING = 0x2
_FIRST_SPECIAL_ROLE = 0xFF00


@dataclasses.dataclass(frozen=True)
class Member:
    #: The kernel's name for the device.
    name: str
    faulty: bool
    in_sync: bool
    #: md lists some of its sectors as bad, without failing it.
    bad_blocks: bool
    #: False once its drive is gone, which an idle array does not notice.
    present: bool
    rebuilding: bool = False


@dataclasses.dataclass(frozen=True)
class Array:
    """A running array."""

    name: str
    size: int
    slots: int
    members: tuple[Member, ...]
    #: A rebuild, a resync or a check runs, so the shape cannot change.
    syncing: bool
    writes_held: bool


@dataclasses.dataclass(frozen=True)
class Superblock:
    array_uuid: str
    device_uuid: str
    number: int
    #: Counts the updates, which reach every working member.
    events: int
    #: The numbers of the members that were being written to.
    active: frozenset[int]
    #: It is not a spare, nor halfway through a rebuild.
    complete: bool


def parse_superblock(block: bytes) -> Superblock | None:
    fields = _HEAD.unpack_from(block)
    magic, major, features, array, number, device, events, total, count = (
        fields
    )
    end = _HEAD.size + 2 * count
    if (magic, major) != (_MAGIC, 1) or end > len(block):
        return None
    words = block[:end] + bytes(-end % 4)
    summed = sum(struct.unpack(f'<{len(words) // 4}I', words)) - total
    if ((summed & 0xFFFFFFFF) + (summed >> 32)) & 0xFFFFFFFF != total:
        return None
    roles = struct.unpack_from(f'<{count}H', block, _HEAD.size)
    active = frozenset(
        n for n, role in enumerate(roles) if role < _FIRST_SPECIAL_ROLE
    )
    complete = number in active and not features & _REBUILDING
    return Superblock(
        array.hex(), device.hex(), number, events, active, complete
    )


def available() -> bool:
    """Tell whether the kernel has md, after loading it if need be."""
    if not os.path.exists(STATUS):
        with contextlib.suppress(process.HostError):
            process.run(['modprobe', 'raid1'])
    return os.path.exists(STATUS)


def _get(array: str, *attribute: str) -> str:
    return sysfs.read(sysfs.BLOCK, array, 'md', *attribute)


def _number(array: str, attribute: str) -> int:
    return int(_get(array, attribute).partition(' ')[0] or 0)


def _set(array: str, attribute: str, value: object) -> None:
    path = pathlib.Path(sysfs.BLOCK, array, 'md', attribute)
    try:
        # md's own thread needs a moment after each change.
        retry.call(
            lambda: path.write_bytes(str(value).encode()),
            when=lambda error: getattr(error, 'errno', 0) == errno.EBUSY,
            attempts=_BUSY_ATTEMPTS,
            longest_pause=0.01,
        )
    except OSError as error:
        raise process.HostError(
            f'Cannot write {value} to {path}: {error.strerror}; see the '
            'kernel log'
        ) from error


def read(name: str) -> Array | None:
    """Return an array, if it is running."""
    # Its attributes are read one by one, and may change meanwhile.
    before = _read(name)
    while (array := _read(name)) != before:
        before = array
    return array


def _read(name: str) -> Array | None:
    if _get(name, 'array_state') not in _RUNNING + _READ_ONLY:
        return None
    entries = sysfs.entries(sysfs.BLOCK, name, 'md')
    return Array(
        name,
        int(sysfs.read(sysfs.BLOCK, name, 'size') or 0) * _SECTOR,
        _number(name, 'raid_disks'),
        tuple(_member(name, e) for e in entries if e.startswith('dev-')),
        _get(name, 'sync_completed') != 'none',
        _number(name, 'suspend_hi') > 0,
    )


def _member(array: str, entry: str) -> Member:
    flags = _get(array, entry, 'state').split(',')
    device = f'{sysfs.BLOCK}/{array}/md/{entry}/block'
    return Member(
        entry.removeprefix('dev-'),
        faulty='faulty' in flags,
        in_sync='in_sync' in flags and 'faulty' not in flags,
        bad_blocks=bool(_get(array, entry, 'bad_blocks')),
        present=sysfs.is_present(device, array),
        rebuilding='spare' in flags and _get(array, entry, 'slot') != 'none',
    )


def bad_blocks(array: str) -> str:
    """Return the members' lists of bad blocks, which /proc/mdstat omits."""
    entries = sysfs.entries(sysfs.BLOCK, array, 'md')
    return ';'.join(
        _get(array, e, 'bad_blocks') for e in entries if e.startswith('dev-')
    )


def bad_ranges(array: str, member: str) -> list[tuple[int, int]]:
    """Return the start and size of a member's bad blocks, in its bytes."""
    lines = _get(array, f'dev-{member}', 'bad_blocks').splitlines()
    return [
        (int(start) * _SECTOR, int(count) * _SECTOR)
        for start, count in map(str.split, lines)
    ]


def is_repairing(array: str) -> bool:
    """Tell whether md is making the members equal, or is about to."""
    return _get(array, 'sync_action') not in ('idle', 'check')


def is_busy(array: str) -> bool:
    """Tell whether md is repairing or checking an array that runs."""
    return _get(array, 'sync_action') not in ('', 'idle')


def end_check(array: str) -> bool:
    """End a check of md's own, such as the distribution's monthly one."""
    checking = _get(array, 'sync_action') == 'check'
    if checking:
        _set(array, 'sync_action', 'idle')
    return checking


def progress(array: str) -> int:
    """Return how many percent of the present rebuild are done."""
    done, _, total = _get(array, 'sync_completed').partition(' / ')
    return 100 * int(done) // int(total) if total.strip('0') else 0


def system_limit() -> int:
    """Return the most bytes a second for an array with no limit of its own."""
    return int(sysfs.read('/proc/sys/dev/raid/speed_limit_max') or 0) << 10


def limit_rebuild(array: str, rate: int | None) -> None:
    """Set the most bytes a second, or go back to the system's limits."""
    kib = max(rate >> 10, 1) if rate else None
    _set(array, 'sync_speed_max', kib or 'system')
    # md keeps to the maximum only while it is above the minimum.
    _set(array, 'sync_speed_min', min(kib, _LEAST_KIB) if kib else 'system')


def rebuild_limit(array: str) -> int | None:
    """Return what ``limit_rebuild`` has set, and not an operator's limit."""
    kib = _number(array, 'sync_speed_max')
    ours = _get(array, 'sync_speed_min') == f'{min(kib, _LEAST_KIB)} (local)'
    return kib << 10 if ours else None


def holding(device: str) -> list[str]:
    """Return the arrays, running or not, that have taken a device."""
    try:
        name = sysfs.kernel_name(device)
    except FileNotFoundError:
        return []
    holders = sysfs.holders(name)
    return [holder for holder in holders if holder.startswith('md')]


def _mdadm(*args: str) -> None:
    process.run(['mdadm', *args])


def _start(mode: str, name: str, *args: str) -> None:
    # mdadm ignores a configuration that is not a regular file.
    with tempfile.NamedTemporaryFile('w', suffix='.conf') as config:
        print(_CONFIG, file=config, flush=True)
        link = '/dev/md/' + name.removeprefix(_PREFIX)
        _mdadm(mode, link, f'--config={config.name}', '--run', *args)
    if read(name) is None:
        raise process.HostError(
            f'mdadm did not start {name}; see /proc/mdstat and the kernel log'
        )


def create(
    name: str, uuid: str, devices: Sequence[str], size: int, data_offset: int
) -> None:
    """Start a new mirror over devices that hold the same bytes."""
    _start(
        '--create',
        name,
        '--force',
        '--level=1',
        '--metadata=1.2',
        '--bitmap=internal',
        '--assume-clean',
        f'--name=set-{uuid[:16]}',
        f'--uuid={uuid}',
        f'--size={size >> 10}K',
        f'--data-offset={data_offset >> 10}K',
        f'--raid-devices={len(devices)}',
        *devices,
    )


def assemble(name: str, uuid: str, devices: Sequence[str]) -> None:
    """Start an array from exactly these devices, however few they are."""
    _start('--assemble', name, f'--uuid={uuid}', *devices)


def make_writable(array: str) -> None:
    """End the state, Debian's default, in which md rebuilds nothing."""
    if _get(array, 'array_state') == 'read-auto':
        _set(array, 'array_state', 'active')


def stop(array: str) -> None:
    """Stop an array, running or half assembled. md refuses an open one."""
    if not sysfs.entries(sysfs.BLOCK, array):
        return
    process.settle()
    try:
        _mdadm('--stop', sysfs.node(array))
    except process.HostError:
        # An empty one may have been on its way out.
        if sysfs.entries(sysfs.BLOCK, array, 'slaves'):
            raise


def add(array: str, device: str) -> None:
    """Add a device that has no superblock, to be rebuilt in full."""
    _mdadm('--manage', sysfs.node(array), '--add', device)


def fail(array: str, member: str) -> None:
    """Stop using a member. Failing the last one would break the array."""
    # mdadm cannot name a device whose node is gone.
    _set(array, f'dev-{member}/state', 'faulty')


def remove(array: str, member: str) -> None:
    """Let go of a failed member."""
    try:
        _set(array, f'dev-{member}/state', 'remove')
    except process.HostError:
        # udev removes a member whose drive was pulled.
        if _get(array, f'dev-{member}/state'):
            raise


def set_slots(array: str, slots: int) -> None:
    _set(array, 'raid_disks', slots)


def grow(array: Array, size: int) -> None:
    """Take in new space, which holds the same bytes on every member."""
    for member in array.members:
        # Zero means all that the device has now.
        _set(array.name, f'dev-{member.name}/size', 0)
    node = sysfs.node(array.name)
    _mdadm('--grow', node, f'--size={size >> 10}K', '--assume-clean')


def hold_writes(array: str, hold: bool) -> None:
    """Make every write wait in the kernel, or let them continue."""
    _set(array, 'suspend_hi', 1 << 62 if hold else 0)
