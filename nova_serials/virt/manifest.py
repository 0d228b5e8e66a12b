"""Which volumes are an instance's disks on this host.

The manifest is a file in the instance's directory, so it goes where Nova puts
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
from nova_serials.groups import flavors
from nova_serials.identity import names
from nova_serials.identity import serial

VERSION = 1
FILE_NAME = 'disk.groups'
#: What Nova appends to the directory of the source's copy.
SET_ASIDE = '_resize'

_VOLUME = re.compile(rf'nova-({serial.PATTERN})-([0-9a-f]{{8}})-(disk.*)')


class InvalidManifest(exceptions.Error):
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
Manifest = dict[str, Disk]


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
    roles = {names.ROOT: flavors.ROOT, names.SWAP: flavors.SWAP}
    return roles.get(disk, flavors.EPHEMERAL)


def volumes(*manifests: Manifest) -> set[str]:
    return {disk.volume for each in manifests for disk in each.values()}


def to_document(disks: Iterable[Disk]) -> dict[str, Any]:
    return {
        'version': VERSION,
        'disks': [dataclasses.asdict(disk) for disk in disks],
    }


def from_document(document: Any) -> Manifest:
    try:
        if document['version'] != VERSION:
            raise InvalidManifest(
                f'The list of grouped disks has format {document["version"]}, '
                f'and this release reads format {VERSION}; upgrade '
                'nova-serials on this host'
            )
        disks = [Disk(**fields) for fields in document['disks']]
        manifest = {_checked_name(disk): disk for disk in disks}
        if len(manifest) != len(disks):
            raise ValueError('a disk is there twice')
    except (KeyError, TypeError, ValueError) as error:
        raise InvalidManifest(
            f'The list of grouped disks is damaged ({error})'
        ) from None
    return manifest


def _checked_name(disk: Disk) -> str:
    owner = owner_of(disk.volume)
    if (
        owner is None
        or not re.fullmatch(flavors.GROUP_NAME, disk.group)
        or type(disk.size) is not int
        or type(disk.exclusive) is not bool
        or disk.replicas not in (None, *range(1, flavors.MAX_REPLICAS + 1))
    ):
        raise ValueError(f'{disk.volume!r} is not valid')
    return owner.disk


def load(directory: str) -> Manifest:
    """Return the manifest in a directory, which is empty if there is none."""
    path = os.path.join(directory, FILE_NAME)
    try:
        with open(path) as file:
            return from_document(json.load(file))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, InvalidManifest) as error:
        raise InvalidManifest(
            f'Cannot read {path}: {error}. If it is damaged, move it away and '
            'hard reboot the server'
        ) from None


def exists(directory: str) -> bool:
    return os.path.exists(os.path.join(directory, FILE_NAME))


def save(directory: str, manifest: Manifest) -> None:
    """Replace the manifest at once, or remove it for an empty one."""
    path = os.path.join(directory, FILE_NAME)
    if not manifest:
        if exists(directory):
            os.unlink(path)
        return
    os.makedirs(directory, exist_ok=True)
    draft = f'{path}.{secrets.token_hex(4)}'
    with open(draft, 'w') as file:
        json.dump(to_document(manifest.values()), file, indent=2)
        file.flush()
        os.fsync(file.fileno())
    os.replace(draft, path)
