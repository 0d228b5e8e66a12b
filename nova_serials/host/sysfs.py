"""The block devices that the kernel knows. Nothing here opens one."""

import collections
from collections.abc import Callable
from collections.abc import Collection
from collections.abc import Sequence
import dataclasses
import os
import re

BLOCK = '/sys/block'
LINK_DIRECTORIES = ('/dev/disk/by-id', '/dev/disk/by-path')
_SECTOR = 512
_REMOTE = re.compile(
    r'/(session\d+|rport-[^/]+|nvme-fabrics)/|/(nbd|rbd|drbd|scini)[^/]*$'
)
_NOT_A_DRIVE = re.compile(r'(zram|ram|sr|fd|zd)\d+')


@dataclasses.dataclass(frozen=True)
class Disk:
    """A whole block device."""

    name: str
    size: int
    sector_size: int = _SECTOR
    rotational: bool = False
    read_only: bool = False
    #: Reached over a network, as the Cinder volumes of a compute host are.
    remote: bool = False
    #: Memory, an optical drive or the like.
    virtual: bool = False
    links: tuple[str, ...] = ()
    #: The kernel names of the devices that are built on this one.
    holders: tuple[str, ...] = ()
    #: The kernel names of the devices that this one is built on.
    slaves: tuple[str, ...] = ()
    partitions: tuple[str, ...] = ()

    @property
    def path(self) -> str:
        return node(self.name)

    @property
    def aliases(self) -> tuple[str, ...]:
        """Everything that a pattern may call this disk."""
        link_names = map(os.path.basename, self.links)
        return (self.name, self.path, *self.links, *link_names)


@dataclasses.dataclass(frozen=True)
class Partition:
    """A partition as the kernel has it, whatever the table says."""

    path: str
    start: int
    size: int


def node(name: str) -> str:
    return '/dev/' + name.replace('!', '/')


def read(*parts: str) -> str:
    """Return an attribute, or nothing if the device lacks it or is gone."""
    try:
        descriptor = os.open('/'.join(parts), os.O_RDONLY)
        try:
            return os.read(descriptor, 65536).decode(errors='replace').strip()
        finally:
            os.close(descriptor)
    except OSError:
        return ''


def entries(*parts: str) -> tuple[str, ...]:
    try:
        return tuple(sorted(os.listdir('/'.join(parts))))
    except OSError:
        return ()


def disks(
    wanted: Callable[[Sequence[str]], bool] = lambda aliases: True,
) -> list[Disk]:
    """Return the devices that have a medium and whose aliases are wanted."""
    links = _links()
    found = []
    for name in sorted(entries(BLOCK), key=lambda name: (len(name), name)):
        disk = Disk(name, 0, links=tuple(links[node(name)]))
        if wanted(disk.aliases) and read(BLOCK, name, 'hidden') != '1':
            found.append(_described(disk))
    return [disk for disk in found if disk.size]


def _described(disk: Disk) -> Disk:
    base = f'{BLOCK}/{disk.name}'
    size = int(read(base, 'size') or 0) * _SECTOR
    if not size:
        return disk
    backing = read(base, 'loop/backing_file')
    looped = backing.startswith('/dev/') and not os.path.isfile(backing)
    return dataclasses.replace(
        disk,
        size=size,
        sector_size=int(read(base, 'queue/logical_block_size') or _SECTOR),
        rotational=read(base, 'queue/rotational') == '1',
        read_only=read(base, 'ro') == '1',
        remote=_is_remote(base),
        virtual=bool(_NOT_A_DRIVE.fullmatch(disk.name)),
        holders=entries(base, 'holders'),
        slaves=(
            (os.path.basename(backing),) if looped else entries(base, 'slaves')
        ),
        partitions=_partition_names(disk.name),
    )


def _is_remote(base: str) -> bool:
    if _REMOTE.search(os.path.realpath(base)):
        return True
    # With native multipath, an NVMe namespace hangs off its subsystem.
    return any(
        read(base, 'device', controller, 'transport') not in ('', 'pcie')
        for controller in entries(base, 'device')
        if controller.startswith('nvme')
    )


def _links() -> dict[str, list[str]]:
    links = collections.defaultdict(list)
    for directory in LINK_DIRECTORIES:
        for name in entries(directory):
            link = f'{directory}/{name}'
            links[os.path.realpath(link)].append(link)
    return links


def _partition_names(disk: str) -> tuple[str, ...]:
    return tuple(n for n in entries(BLOCK, disk) if n.startswith(disk))


def partitions(disk: str) -> dict[int, Partition]:
    """Return the kernel's present partitions of a disk, by number."""
    found = {}
    for name in _partition_names(disk):
        start, size = (read(BLOCK, disk, name, a) for a in ('start', 'size'))
        number = re.search(r'\d+$', name)
        if number and start and size:
            found[int(number[0])] = Partition(
                node(name), int(start) * _SECTOR, int(size) * _SECTOR
            )
    return found


def mapper_uuid(name: str) -> str:
    """Return what device-mapper's user calls a device, as ``LVM-...``."""
    return read(BLOCK, name, 'dm/uuid')


def name_of(number: int) -> str:
    """Return the kernel's name for a device number."""
    link = f'/sys/dev/block/{os.major(number)}:{os.minor(number)}'
    return os.path.basename(os.path.realpath(link))


def lies_on(name: str, paths: Collection[str]) -> bool:
    """Tell whether a device is one of these disks, or is built on one."""
    base = os.path.realpath(f'/sys/class/block/{name}')
    own = (node(os.path.basename(p)) for p in (base, os.path.dirname(base)))
    return any(path in paths for path in own) or any(
        lies_on(slave, paths) for slave in entries(base, 'slaves')
    )


def is_live(path: str, size: int) -> bool:
    """Tell whether a mapped device has this size and is not suspended."""
    base = f'{BLOCK}/{name_of(os.stat(path).st_rdev)}'
    running = read(base, 'dm/suspended') == '0'
    return running and read(base, 'size') == str(size // _SECTOR)


def mapped_devices() -> dict[str, str]:
    """Return the kernel name of each device-mapper device, by its uuid."""
    names = (name for name in entries(BLOCK) if name.startswith('dm-'))
    return {mapper_uuid(name): name for name in names}


def multipath_members() -> set[str]:
    """Return the disks that are one of several paths to the same drive."""
    members = set()
    paths = collections.defaultdict(list)
    for name in entries(BLOCK):
        wwid = read(BLOCK, name, 'wwid') or read(BLOCK, name, 'device/wwid')
        if wwid and read(BLOCK, name, 'hidden') != '1':
            paths[wwid].append(name)
        udev = read('/run/udev/data', 'b' + read(BLOCK, name, 'dev'))
        holders = map(mapper_uuid, entries(BLOCK, name, 'holders'))
        if 'E:DM_MULTIPATH_DEVICE_PATH=1' in udev or any(
            uuid.startswith('mpath-') for uuid in holders
        ):
            members.add(name)
    return members.union(*(same for same in paths.values() if len(same) > 1))
