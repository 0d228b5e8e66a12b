"""Which volumes are an instance's disks on this host.

The disk list is a file in the instance's directory, so it goes where Nova puts
disk files: a cold move sets it aside in ``<uuid>_resize`` together with the
source's copy, and a revert brings both back. No database write can undo it.
"""

from collections.abc import Iterable
import dataclasses
import json
import os
import re
import secrets
from typing import Any
from typing import NamedTuple

from nova_serials import exceptions
from nova_serials.flavors import flavor_specs
from nova_serials.identity import names
from nova_serials.identity import serial

VERSION = 1
FILE_NAME = 'disk.groups'
#: What Nova appends to the directory of the source's copy.
SET_ASIDE = '_resize'

_VOLUME = re.compile(rf'nova-({serial.PATTERN})-([0-9a-f]{{8}})-(disk.*)')


class InvalidDiskList(exceptions.Error):
    """A list of grouped disks cannot be read."""


class Owner(NamedTuple):
    """What the name of a volume says."""

    instance: str
    #: Differs each time that the instance's disks are laid out.
    generation: str
    disk: str


@dataclasses.dataclass(frozen=True)
class Disk:
    volume: str
    group: str
    size: int
    exclusive: bool = False
    #: The flavor's count, or None for a plain volume.
    replicas: int | None = None


#: By Nova's name for the disk.
DiskList = dict[str, Disk]


def new_generation() -> str:
    return secrets.token_hex(4)


def volume_name(owner: Owner) -> str:
    return f'nova-{owner.instance}-{owner.generation}-{owner.disk}'


def owner_of(volume: str) -> Owner | None:
    match = _VOLUME.fullmatch(volume)
    if match and names.takes_serial(match[3]):
        return Owner(*match.groups())
    return None


def role_of(disk: str) -> str:
    roles = {names.ROOT: flavor_specs.ROOT, names.SWAP: flavor_specs.SWAP}
    return roles.get(disk, flavor_specs.EPHEMERAL)


def volumes(*lists: DiskList) -> set[str]:
    return {disk.volume for each in lists for disk in each.values()}


def to_document(disks: Iterable[Disk]) -> dict[str, Any]:
    return {
        'version': VERSION,
        'disks': [dataclasses.asdict(disk) for disk in disks],
    }


def from_document(document: Any) -> DiskList:
    try:
        if document['version'] != VERSION:
            raise InvalidDiskList(
                f'The list of grouped disks has format {document["version"]}, '
                f'and this release reads format {VERSION}; upgrade '
                'nova-serials on this host'
            )
        disks = [Disk(**fields) for fields in document['disks']]
        disk_list = {_checked_name(disk): disk for disk in disks}
        if len(disk_list) != len(disks):
            raise ValueError('a disk is there twice')
    except (KeyError, TypeError, ValueError) as error:
        raise InvalidDiskList(
            f'The list of grouped disks is damaged ({error})'
        ) from None
    return disk_list


def _checked_name(disk: Disk) -> str:
    owner = owner_of(disk.volume)
    if (
        owner is None
        or not re.fullmatch(flavor_specs.GROUP_NAME, disk.group)
        or type(disk.size) is not int
        or type(disk.exclusive) is not bool
        or disk.replicas
        not in (None, *range(1, flavor_specs.MAX_REPLICAS + 1))
    ):
        raise ValueError(f'{disk.volume!r} is not valid')
    return owner.disk


def load(directory: str) -> DiskList:
    """Return the disk list in a directory, which is empty if there is none."""
    path = os.path.join(directory, FILE_NAME)
    try:
        with open(path) as file:
            return from_document(json.load(file))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, InvalidDiskList) as error:
        raise InvalidDiskList(
            f'Cannot read {path}: {error}. If it is damaged, move it away and '
            'hard reboot the server'
        ) from None


def exists(directory: str) -> bool:
    return os.path.exists(os.path.join(directory, FILE_NAME))


def save(directory: str, disk_list: DiskList) -> None:
    """Replace the disk list at once, or remove it for an empty one."""
    path = os.path.join(directory, FILE_NAME)
    if not disk_list:
        if exists(directory):
            os.unlink(path)
        return
    os.makedirs(directory, exist_ok=True)
    draft = f'{path}.{secrets.token_hex(4)}'
    with open(draft, 'w') as file:
        json.dump(to_document(disk_list.values()), file, indent=2)
        file.flush()
        os.fsync(file.fileno())
    os.replace(draft, path)
