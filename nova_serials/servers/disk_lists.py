"""Which volumes are an instance's disks on this host.

The disk list is a file in the instance's directory, so it goes where Nova puts
disk files: a cold move sets it aside in ``<uuid>_resize`` together with the
source's copy, and a revert brings both back. No database write can undo it.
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
from nova_serials.identity import names
from nova_serials.volumes import snapshot as snapshots

VERSION = 1
# A release that cannot encrypt must refuse such a list. The version is also
# that of a cold move's stream, where 2 is taken.
_VERSION_ENCRYPTED = 3
FILE_NAME = 'disk.groups'
#: What Nova appends to the directory of the source's copy.
SET_ASIDE = '_resize'

_KEYS = ('volume', 'group', 'size', 'exclusive', 'replicas')


class InvalidDiskList(exceptions.Error):
    """A list of grouped disks cannot be read."""


class _Damaged(InvalidDiskList):
    pass


#: By Nova's name for the disk.
DiskList = dict[str, specs.VolumeSpec]


def role_of(disk: str) -> str:
    roles = {names.ROOT: flavor_specs.ROOT, names.SWAP: flavor_specs.SWAP}
    return roles.get(disk, flavor_specs.EPHEMERAL)


def volumes(*lists: DiskList) -> set[str]:
    return {disk.name for each in lists for disk in each.values()}


def owned(
    snapshot: snapshots.Snapshot, instance_uuid: str | None = None
) -> dict[naming.Owner, snapshots.Volume]:
    """Return the volumes that are named after an instance's disks."""
    return {
        owner: volume
        for volume in snapshot.volumes
        if (
            volume.reserved
            or volume.state not in (model.FOREIGN, model.ERASING, model.STALE)
        )
        and (owner := naming.owner_of(volume.name))
        and instance_uuid in (None, owner.instance)
    }


def with_copies(
    snapshot: snapshots.Snapshot, instance_uuid: str | None = None
) -> list[tuple[naming.Owner, snapshots.Volume]]:
    """Return the owned volumes, and the copies of moves that are forgotten."""
    return [*owned(snapshot, instance_uuid).items()] + [
        (owner, volume)
        for volume in snapshot.volumes
        if volume.state == model.STALE
        and (owner := naming.owner_of(naming.original_of(volume.name) or ''))
        and instance_uuid in (None, owner.instance)
    ]


def to_document(disks: Collection[specs.VolumeSpec]) -> dict[str, Any]:
    encrypted = any(disk.encrypted for disk in disks)
    return {
        'version': _VERSION_ENCRYPTED if encrypted else VERSION,
        'disks': [
            dict(zip(_KEYS, dataclasses.astuple(disk), strict=True))
            for disk in disks
        ],
    }


def from_document(document: Any) -> DiskList:
    try:
        version = documents.shaped(document['version'], int)
        if version not in (VERSION, _VERSION_ENCRYPTED):
            raise InvalidDiskList(
                f'The list of grouped disks has format {version}, '
                'which this release cannot read; upgrade nova-serials on this '
                'host'
            )
        disks = [_disk(**fields) for fields in document['disks']]
        disk_list = {_checked_name(disk): disk for disk in disks}
        if len(disk_list) != len(disks):
            raise ValueError('a disk is there twice')
    except (*documents.DAMAGE, errors.InvalidRequest):
        raise _Damaged('The list of grouped disks is damaged') from None
    return disk_list


def _disk(volume: str, **fields: Any) -> specs.VolumeSpec:
    return specs.VolumeSpec(volume, **fields)


def _checked_name(disk: specs.VolumeSpec) -> str:
    owner = naming.owner_of(disk.name)
    if (
        owner is None
        or not re.fullmatch(flavor_specs.GROUP_NAME, disk.group)
        or type(disk.size) is not int
        or type(disk.exclusive) is not bool
    ):
        raise ValueError(f'{disk.name!r} is not valid')
    return owner.disk


def load(directory: str) -> DiskList:
    """Return the disk list in a directory, which is empty if there is none."""
    path = os.path.join(directory, FILE_NAME)
    try:
        with open(path) as file:
            return from_document(json.load(file))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (*documents.DAMAGE, _Damaged):
        raise InvalidDiskList(
            f'{path} is damaged; move it away, and hard reboot the server'
        ) from None
    except (OSError, InvalidDiskList) as error:
        cause = getattr(error, 'strerror', error)
        raise InvalidDiskList(f'Cannot read {path}: {cause}') from None


def exists(directory: str) -> bool:
    return os.path.exists(os.path.join(directory, FILE_NAME))


def save(directory: str, disk_list: DiskList) -> None:
    """Replace the disk list at once, or remove it for an empty one."""
    path = os.path.join(directory, FILE_NAME)
    if not disk_list:
        files.remove(path)
        return
    os.makedirs(directory, exist_ok=True)
    document = to_document(disk_list.values())
    files.replace(path, json.dumps(document, indent=2).encode())
