"""The paths by which domains name grouped disks, the same on every host."""

from collections.abc import Collection
from collections.abc import Sequence
import contextlib
import os
import re

from nova_serials.groups import errors
from nova_serials.identity import serial
from nova_serials.servers import disk_lists
from nova_serials.volumes import api
from nova_serials.volumes import gate
from nova_serials.volumes import snapshot


def path(directory: str, instance_uuid: str, disk: str) -> str:
    return os.path.join(directory, instance_uuid, disk)


def is_link(directory: str, source: str | None) -> bool:
    return (source or '').startswith(os.path.join(directory, ''))


def remove(volumes: api.Volumes, instance_uuid: str) -> None:
    if os.path.lexists(os.path.join(volumes.links_path, instance_uuid)):
        replace(volumes, instance_uuid, ())


@gate.privileged
def replace(
    volumes: api.Volumes, instance_uuid: str, names: Collection[str]
) -> Sequence[snapshot.Volume]:
    """Activate an instance's volumes, and make them its only links."""
    owners = [disk_lists.owner_of(name) for name in names]
    disks = [o.disk for o in owners if o and o.instance == instance_uuid]
    if len(disks) != len(names) or not re.fullmatch(
        serial.PATTERN, instance_uuid
    ):
        raise errors.InvalidRequest('Only the disks of an instance get links')
    active = volumes.activate(names) if names else ()
    devices = {d: str(v.device) for d, v in zip(disks, active, strict=True)}
    home = os.path.join(volumes.links_path, instance_uuid)
    for each in (volumes.links_path, home):
        os.makedirs(each, exist_ok=True)
        # QEMU's user must get through, whatever the umask is.
        os.chmod(each, 0o755)
    for disk in os.listdir(home):
        if os.readlink(os.path.join(home, disk)) != devices.get(disk):
            os.unlink(os.path.join(home, disk))
    for disk, device in devices.items():
        with contextlib.suppress(FileExistsError):
            os.symlink(device, os.path.join(home, disk))
    if not devices:
        os.rmdir(home)
    return active
