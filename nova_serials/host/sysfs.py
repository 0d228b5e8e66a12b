"""The block devices that the kernel knows. Nothing here opens one."""

import collections
from collections.abc import Callable
from collections.abc import Collection
from collections.abc import Sequence
import dataclasses
import os
import re

from nova_serials.host import transports

BLOCK = '/sys/block'
LINK_DIRECTORIES = ('/dev/disk/by-id', '/dev/disk/by-path')
_SECTOR = 512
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
    transport: str = ''
    #: Its transport is one that only the host's own drives have.
    local: bool = True
    #: It takes writes only in order, zone by zone.
    zoned: bool = False

    @property
    def path(self) -> str:
        return node(self.name)

    @property
    def nodes(self) -> tuple[str, ...]:
        """Its own path, and those of its partitions."""
        return (self.path, *map(node, self.partitions))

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


def may_spin(path: str) -> bool:
    """Tell whether a device, or what a file lies on, may be a hard disk."""
    status = os.stat(path)
    number = status.st_rdev or status.st_dev
    base = f'/sys/dev/block/{os.major(number)}:{os.minor(number)}'
    # A partition has no queue of its own.
    said = read(base, 'queue/rotational') or read(base, '../queue/rotational')
    return said != '0'


def disks(
    wanted: Callable[[Sequence[str]], bool] = lambda aliases: True,
    also_local: Collection[str] = (),
) -> list[Disk]:
    """Return the devices that have a medium and whose aliases are wanted."""
    links = _links()
    found = []
    for name in sorted(entries(BLOCK), key=lambda name: (len(name), name)):
        disk = Disk(name, 0, links=tuple(links[node(name)]))
        if wanted(disk.aliases) and read(BLOCK, name, 'hidden') != '1':
            found.append(_described(disk, also_local))
    return [disk for disk in found if disk.size]


def _described(disk: Disk, also_local: Collection[str]) -> Disk:
    base = f'{BLOCK}/{disk.name}'
    size = int(read(base, 'size') or 0) * _SECTOR
    if not size:
        return disk
    backing = read(base, 'loop/backing_file')
    looped = backing.startswith('/dev/') and not os.path.isfile(backing)
    transport = _transport(base)
    return dataclasses.replace(
        disk,
        size=size,
        sector_size=int(read(base, 'queue/logical_block_size') or _SECTOR),
        rotational=read(base, 'queue/rotational') == '1',
        read_only=read(base, 'ro') == '1',
        remote=transport == transports.NETWORK,
        virtual=bool(_NOT_A_DRIVE.fullmatch(disk.name)),
        holders=entries(base, 'holders'),
        slaves=(
            (os.path.basename(backing),) if looped else entries(base, 'slaves')
        ),
        partitions=_partition_names(disk.name),
        transport=transport,
        local=transport in transports.LOCAL or transport in also_local,
        zoned=read(base, 'queue/zoned') == 'host-managed',
    )


def _transport(base: str) -> str:
    path = os.path.realpath(base)
    scsi_host = re.search(r'^(.*/(host\d+))/target', path)
    return transports.of(
        path,
        read(scsi_host[1], 'scsi_host', scsi_host[2], 'proc_name')
        if scsi_host
        else '',
        [
            read(base, 'device', controller, 'transport')
            for controller in entries(base, 'device')
            if controller.startswith('nvme')
        ],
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


def kernel_name(device: str) -> str:
    return name_of(os.stat(device).st_rdev)


def holders(name: str) -> tuple[str, ...]:
    """Return the devices that are built on a device or on a partition."""
    return entries('/sys/class/block', name, 'holders')


def sector_size(name: str) -> int:
    """Return the logical sector size of a device or of a partition."""
    base, attribute = f'/sys/class/block/{name}', 'queue/logical_block_size'
    return int(read(base, attribute) or read(base, '..', attribute) or 0)


def written(name: str) -> tuple[str, ...]:
    """Return the counts of a device's written and discarded sectors."""
    fields = read('/sys/class/block', name, 'stat').split()
    return (*fields[6:7], *fields[13:14])


def lies_on(name: str, paths: Collection[str]) -> bool:
    """Tell whether a device is one of these disks, or is built on one."""
    base = os.path.realpath(f'/sys/class/block/{name}')
    own = (node(os.path.basename(p)) for p in (base, os.path.dirname(base)))
    return any(path in paths for path in own) or any(
        lies_on(slave, paths) for slave in entries(base, 'slaves')
    )


def is_live(path: str, size: int) -> bool:
    """Tell whether a mapped device has this size, and can do I/O."""
    name = kernel_name(path)
    base = f'{BLOCK}/{name}'
    running = read(base, 'dm/suspended') == '0' and not has_lost_a_drive(name)
    return running and read(base, 'size') == str(size // _SECTOR)


def is_present(device: str, holder: str) -> bool:
    """Tell whether a device's drives are there, by its path in sysfs."""
    # A drive that came back under its old name has no holder.
    held = os.path.lexists(f'{device}/holders/{holder}')
    return held and _has_drives(device)


def has_lost_a_drive(name: str) -> bool:
    """Tell whether a mapped device points at a drive that was pulled."""
    return not _has_drives(f'{BLOCK}/{name}')


def _has_drives(device: str) -> bool:
    name = os.path.basename(os.path.realpath(device))
    slaves = entries(device, 'slaves')
    return all(is_present(f'{device}/slaves/{s}', name) for s in slaves)


def is_writing(names: Collection[str]) -> bool:
    """Tell whether a write to one of these devices has yet to end."""
    counts = (read('/sys/class/block', name, 'inflight') for name in names)
    return any(count.split()[1:] != ['0'] for count in counts)


def mapped_devices() -> dict[str, str]:
    """Return the kernel name of each device-mapper device, by its uuid."""
    names = (name for name in entries(BLOCK) if name.startswith('dm-'))
    return {mapper_uuid(name): name for name in names}


def udev_data(name: str) -> list[str]:
    """Return what udev has recorded of a device, as in ``E:KEY=value``."""
    number = read('/sys/class/block', name, 'dev')
    return read('/run/udev/data', f'b{number}').splitlines()
