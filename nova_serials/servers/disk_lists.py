"""Which volumes are an instance's disks on this host.

The disk list is a file in the instance's directory, so it goes where Nova puts
disk files: a cold move sets it aside in ``<uuid>_resize`` together with the
source's copy, and a revert brings both back. No database write can undo it.

It also names the shared volumes. Only their record says which image each has.
"""

from collections.abc import Collection
import dataclasses
import json
import os
import re
from typing import Any

from nova_serials import exceptions
from nova_serials.flavors import flavor_specs
from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups import naming
from nova_serials.groups import spec as specs
from nova_serials.host import documents
from nova_serials.host import files
from nova_serials.volumes import overview as overviews

VERSION = 1
# A release that cannot encrypt must refuse such a list. The version is also
# that of a cold move's stream, where 2 is taken.
_VERSION_ENCRYPTED = 3
FILE_NAME = 'disk.groups'
#: What Nova appends to the directory of the source's copy.
SET_ASIDE = '_resize'


class InvalidDiskList(exceptions.Error):
    """A list of grouped disks cannot be read."""


class _Damaged(InvalidDiskList):
    pass


@dataclasses.dataclass(frozen=True)
class _Disk:
    """A ``VolumeSpec`` as it is stored."""

    volume: str
    group: str
    size: int
    exclusive: bool
    replicas: int | None


@dataclasses.dataclass(frozen=True)
class _Document:
    disks: tuple[_Disk, ...]


#: By Nova's name for the disk.
DiskList = dict[str, specs.VolumeSpec]


def volumes(*lists: DiskList) -> set[str]:
    return {disk.name for each in lists for disk in each.values()}


def owned(
    overview: overviews.Overview, instance_uuid: str | None = None
) -> dict[naming.Owner, overviews.VolumeInfo]:
    """Return the local volumes that are named after an instance's disks."""
    return {
        owner: volume
        for volume in overview.volumes
        if not volume.shared
        if (
            volume.reserved
            or volume.state not in (model.FOREIGN, model.ERASING, model.STALE)
        )
        and (owner := naming.owner_of(volume.name))
        and instance_uuid in (None, owner.instance)
    }


def with_copies(
    overview: overviews.Overview, instance_uuid: str | None = None
) -> list[tuple[naming.Owner, overviews.VolumeInfo]]:
    """Return the owned volumes, and the copies of moves that are forgotten."""
    return [*owned(overview, instance_uuid).items()] + [
        (owner, volume)
        for volume in overview.volumes
        if volume.state == model.STALE
        and (owner := naming.owner_of(naming.original_of(volume.name) or ''))
        and instance_uuid in (None, owner.instance)
    ]


def to_document(disks: Collection[specs.VolumeSpec]) -> dict[str, Any]:
    encrypted = any(disk.encrypted for disk in disks)
    return {
        'version': _VERSION_ENCRYPTED if encrypted else VERSION,
        'disks': [vars(_Disk(*dataclasses.astuple(disk))) for disk in disks],
    }


def from_document(document: Any) -> DiskList:
    try:
        versions = (VERSION, _VERSION_ENCRYPTED)
        disks = documents.unpack(document, _Document, versions).disks
        disk_list = {
            owner.disk: specs.VolumeSpec(*dataclasses.astuple(disk))
            for disk in disks
            if (owner := naming.owner_of(disk.volume))
            and re.fullmatch(flavor_specs.GROUP_NAME, disk.group)
        }
        if len(disk_list) != len(disks):
            raise documents.Damaged('a disk is not valid, or is there twice')
    except documents.UnknownVersion as version:
        raise InvalidDiskList(
            f'The list of grouped disks has format {version}, which this '
            'release cannot read; upgrade nova-serials on this host'
        ) from None
    except (documents.Damaged, errors.InvalidRequest):
        raise _Damaged('The list of grouped disks is damaged') from None
    return disk_list


def load(directory: str) -> DiskList:
    """Return the disk list in a directory, which is empty if there is none."""
    return read(os.path.join(directory, FILE_NAME))


def read(path: str) -> DiskList:
    try:
        with open(path, 'rb') as file:
            return from_document(documents.parse(file.read()))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (documents.Damaged, _Damaged):
        raise InvalidDiskList(
            f'{path} is damaged; move it away, and hard reboot the server'
        ) from None
    except (OSError, InvalidDiskList) as error:
        cause = getattr(error, 'strerror', error)
        raise InvalidDiskList(f'Cannot read {path}: {cause}') from None


def require_present(instances_path: str, owner: naming.Owner) -> None:
    """Refuse a volume that is kept for a revert, is arriving, or is stray."""
    listed = load(os.path.join(instances_path, owner.instance))
    if owner.volume not in volumes(listed):
        raise errors.Busy(
            f'{owner.volume} is not a present disk of a server in '
            f'{instances_path}; confirm the resize that keeps it, or see '
            '"nova-serials volume orphans"'
        )


def exists(directory: str) -> bool:
    return os.path.exists(os.path.join(directory, FILE_NAME))


def is_used(directory: str) -> bool:
    """Tell whether a guest has been started from a server's directory."""
    console = os.path.join(directory, 'console.log')
    return exists(directory) or os.path.exists(console)


def save(directory: str, disk_list: DiskList) -> None:
    write(os.path.join(directory, FILE_NAME), disk_list)


def write(path: str, disk_list: DiskList) -> None:
    """Replace a disk list at once, or remove it for an empty one."""
    if not disk_list:
        files.remove(path)
        return
    os.makedirs(os.path.dirname(path), exist_ok=True)
    document = to_document(disk_list.values())
    files.replace(path, json.dumps(document, indent=2).encode())
