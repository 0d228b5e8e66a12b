"""The file systems that this process sees."""

import os
import re
from typing import NamedTuple

_CONTAINER = ('overlay', 'fuse.fuse-overlayfs')
#: File systems whose files are lost with a reboot, or with their container.
NOT_PERSISTENT = ('tmpfs', *_CONTAINER)


class Mount(NamedTuple):
    source: str = ''
    target: str = ''
    kind: str = ''


def mount_of(path: str) -> Mount:
    """Return the one that has a path, or would have it."""
    path = os.path.realpath(path)
    # psutil before 6 touches every mount, and so hangs on a dead NFS server.
    with open('/proc/self/mounts', errors='replace') as table:
        every = (Mount(*map(_unescaped, row.split(' ')[:3])) for row in table)
        found = {mount.target: mount for mount in every}
    above = (m for m in found if os.path.commonpath([m, path]) == m)
    return found.get(max(above, key=len, default=''), Mount())


def _unescaped(field: str) -> str:
    return re.sub(r'\\([0-7]{3})', lambda code: chr(int(code[1], 8)), field)


def file_system_of(path: str) -> str:
    """Return the type of the one that has a path, or would have it."""
    return mount_of(path).kind


def is_in_container(path: str) -> bool:
    """Tell a path that is lost when this container is replaced."""
    return file_system_of(path) in _CONTAINER


def room_of(path: str) -> str:
    """Return a text that is equal for paths that share their free space."""
    mount = mount_of(path)
    # Each dataset and each subvolume has a device number of its own.
    if mount.kind == 'zfs':
        return f'zfs {mount.source.partition("/")[0]}'
    if mount.kind == 'btrfs':
        return f'btrfs {mount.source}'
    return f'device {os.stat(path).st_dev}'
