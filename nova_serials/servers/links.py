"""The paths by which domains name grouped disks, the same on every host.

Each disk has two, which lead to the same device. A block copy goes from the
one that QEMU has open to the other, so that a path says which copy it uses.
"""

from collections.abc import Collection
from collections.abc import Mapping
from collections.abc import Sequence
import contextlib
import os
import re
import secrets

from nova_serials.groups import errors
from nova_serials.groups import naming
from nova_serials.host.qemu.access import Access
from nova_serials.identity import serial
from nova_serials.volumes import api
from nova_serials.volumes import gate

_SECOND = 'moved-'


def path(directory: str, instance_uuid: str, disk: str) -> str:
    return os.path.join(directory, instance_uuid, disk)


def other(directory: str, link: str) -> str:
    """Return a disk's second path for its first, and the other way round."""
    home, disk = os.path.split(link)
    uuid = os.path.basename(home).removeprefix(_SECOND)
    first, second = both(directory, uuid, disk)
    if link not in (first, second):
        raise errors.Busy(
            f'The server has its disk as {link}, which is not in {directory}; '
            'hard reboot it first'
        )
    return second if link == first else first


def both(directory: str, instance_uuid: str, disk: str) -> tuple[str, str]:
    return (
        path(directory, instance_uuid, disk),
        path(directory, _SECOND + instance_uuid, disk),
    )


def point(link: str, device: str) -> None:
    """Make or change a link, which is never missing meanwhile."""
    home = os.path.dirname(link)
    _make_directories(home)
    draft = f'{link}.{secrets.token_hex(4)}'
    os.symlink(device, draft)
    os.replace(draft, link)


def restore(volumes: api.Volumes, name: str) -> None:
    """Lead a disk's links to its volume, or remove them if that is lost."""
    owner = naming.owner_of(name)
    assert owner
    paths = both(volumes.links_path, owner.instance, owner.disk)
    if not any(map(os.path.lexists, paths)):
        return
    try:
        device = volumes.device_of(name)
    except (errors.NotFound, errors.Unavailable):
        device = None
    for link in paths:
        if device:
            point(link, device)
        elif os.path.lexists(link):
            os.unlink(link)


def forget(directory: str, owner: naming.Owner, device: str | None) -> None:
    """Remove the links to a device that another volume may get next."""
    for link in both(directory, owner.instance, owner.disk):
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(link) == device:
                os.unlink(link)


def is_link(directory: str, source: str | None) -> bool:
    return (source or '').startswith(os.path.join(directory, ''))


def remove(volumes: api.Volumes, instance_uuid: str) -> None:
    if os.path.lexists(os.path.join(volumes.links_path, instance_uuid)):
        replace(volumes, instance_uuid, ())


@gate.privileged
def replace(
    volumes: api.Volumes, instance_uuid: str, names: Collection[str]
) -> Sequence[Access]:
    """Activate an instance's volumes, and make them its only links.

    A shared one gets none.
    """
    owners = [naming.owner_of(name) for name in names]
    disks = [o.disk for o in owners if o and o.instance == instance_uuid]
    if len(disks) != len(names) or not re.fullmatch(
        serial.PATTERN, instance_uuid
    ):
        raise errors.InvalidRequest('Only the disks of an instance get links')
    active = volumes.activate(names) if names else ()
    devices = {
        disk: access.place
        for disk, access in zip(disks, active, strict=True)
        if not access.shared
    }
    for prefix in (_SECOND, ''):
        _fill(
            os.path.join(volumes.links_path, prefix + instance_uuid), devices
        )
    return active


def _fill(home: str, devices: Mapping[str, str]) -> None:
    _make_directories(home)
    for disk in os.listdir(home):
        if os.readlink(os.path.join(home, disk)) != devices.get(disk):
            os.unlink(os.path.join(home, disk))
    for disk, device in devices.items():
        with contextlib.suppress(FileExistsError):
            os.symlink(device, os.path.join(home, disk))
    if not devices:
        os.rmdir(home)


def _make_directories(home: str) -> None:
    for each in (os.path.dirname(home), home):
        os.makedirs(each, exist_ok=True)
        # QEMU's user must get through, whatever the umask is.
        os.chmod(each, 0o755)
