"""What is printed on a drive's label, so that the right one gets pulled."""

import dataclasses
import os

from nova_serials.host import sysfs

_VPD_HEADER = 4


@dataclasses.dataclass(frozen=True)
class Hardware:
    """Each field is empty if the drive does not tell."""

    #: The device's path when the drive was last seen.
    disk: str = ''
    model: str = ''
    serial: str = ''
    wwn: str = ''
    by_path: str = ''

    @property
    def device(self) -> str:
        """What fails as one: a disk, or all namespaces of an NVMe drive."""
        # Elsewhere a serial may be that of a RAID controller or a USB bridge.
        if self.serial and self.disk.startswith('/dev/nvme'):
            return f'{self.model} {self.serial}'
        return self.disk

    def is_same(self, other: 'Hardware') -> bool:
        """Tell whether this is the same drive, without reading either."""
        if self.serial or self.wwn:
            return (self.serial, self.wwn) == (other.serial, other.wwn)
        return self == other


def of(disk: sysfs.Disk) -> Hardware:
    """Ask the kernel, which remembers what a drive said when it came."""
    by_path = (link for link in disk.links if '/by-path/' in link)
    return Hardware(
        disk.path,
        sysfs.read(sysfs.BLOCK, disk.name, 'device/model'),
        _serial(disk.name),
        _wwn(disk.name),
        os.path.basename(min(by_path, key=len, default='')),
    )


def place(disk: sysfs.Disk) -> str:
    """Say where a drive is attached, whatever the kernel calls it."""
    base = f'{sysfs.BLOCK}/{disk.name}'
    return (
        sysfs.read(base, 'loop/backing_file')
        or of(disk).by_path
        or sysfs.mapper_uuid(disk.name)
        or os.path.realpath(f'{base}/device')
    )


def _wwn(name: str) -> str:
    base = f'{sysfs.BLOCK}/{name}'
    return sysfs.read(base, 'wwid') or sysfs.read(base, 'device/wwid')


def _serial(name: str) -> str:
    base = f'{sysfs.BLOCK}/{name}'
    page = sysfs.read(base, 'device/vpd_pg80')[_VPD_HEADER:].strip('\0 ')
    return (
        sysfs.read(base, 'serial') or sysfs.read(base, 'device/serial') or page
    )


def multipath_members() -> set[str]:
    """Return the disks that are one of several paths to the same drive."""
    members = set()
    paths: dict[tuple[str, ...], list[str]] = {}
    for name in sysfs.entries(sysfs.BLOCK):
        base = f'{sysfs.BLOCK}/{name}'
        if (wwn := _wwn(name)) and sysfs.read(base, 'hidden') != '1':
            # Cheap drives and bridges all report one made-up WWN.
            drive = (wwn, _serial(name), sysfs.read(base, 'size'))
            paths.setdefault(drive, []).append(name)
        holders = map(sysfs.mapper_uuid, sysfs.entries(base, 'holders'))
        if 'E:DM_MULTIPATH_DEVICE_PATH=1' in sysfs.udev_data(name) or any(
            uuid.startswith('mpath-') for uuid in holders
        ):
            members.add(name)
    return members.union(*(same for same in paths.values() if len(same) > 1))
