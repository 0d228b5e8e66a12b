"""What a volume's name says. No other module looks inside a name.

A name is out of a tenant's reach, and every policy stores one. So it is the
name that says whose a volume is, and whether it is encrypted::

    nova-INSTANCE-GENERATION-DISK        a server's disk
    nova-INSTANCE-GENERATION-luks-DISK   the same, encrypted
    NAME.r-ID                            a replica of the mirror NAME
    NAME.mID                             the copy that a move of NAME fills
    +free-space.ID, +deleted.ID          a placeholder on one drive

Any other name is that of an operator's own volume.
"""

import dataclasses
import enum
import functools
import re
import secrets
from typing import NamedTuple

from nova_serials.groups import errors
from nova_serials.host.locking import locks
from nova_serials.identity import names
from nova_serials.identity import serial

MAX_LENGTH = 128
#: The placeholder on free space that is being zeroed.
FREE_SPACE = '+free-space'
#: The placeholder on what is left of deleted volumes.
DELETED = '+deleted'


class Role(enum.Enum):
    """Each value matches a whole name, with its ``base`` and its ``id``."""

    REPLICA = re.compile(r'(.+)\.r-([0-9A-F]{32})')
    #: An operator's own volume may end like this too. So only the journal
    #: knows the copy of such a volume.
    MOVE_COPY = re.compile(r'(nova-[-0-9a-f]{36}-.+)\.m([0-9a-f]{8})')
    PLACEHOLDER = re.compile(r'(\+.+)\.([0-9a-f]+)')
    DISK = re.compile(r'(.*)()', re.DOTALL)


_VALID = re.compile(r'[A-Za-z0-9][A-Za-z0-9_.-]*')
_OF_A_SERVER = re.compile(
    r'nova-(?P<instance>[-0-9a-f]{36})'
    r'-(?P<generation>[0-9a-f]{8}(?P<luks>-luks)?)'
    r'-(?P<disk>disk(\.(swap|rescue|local|eph[0-9]+))?)'
)


class Owner(NamedTuple):
    """One disk of a server."""

    instance: str
    #: Differs each time that the instance's disks are laid out. It also says
    #: whether they are encrypted.
    generation: str
    disk: str

    @property
    def volume(self) -> str:
        return f'nova-{self.instance}-{self.generation}-{self.disk}'


@dataclasses.dataclass(frozen=True)
class Name:
    role: Role
    #: The disk's own name, in each of its roles. Or the kind of placeholder.
    base: str
    #: Tells a replica, a copy or a placeholder from others of the same base.
    id: str
    owner: Owner | None = None
    #: It begins with a key. So does each replica and each copy.
    encrypted: bool = False


@functools.lru_cache(maxsize=16384)
def parse(name: str) -> Name:
    role, base, id_ = next(
        (role, match[1], match[2])
        for role in Role
        if (match := role.value.fullmatch(name))
    )
    if not (match := _OF_A_SERVER.fullmatch(base)):
        return Name(role, base, id_)
    owner = Owner(*match.group('instance', 'generation', 'disk'))
    is_uuid = re.fullmatch(serial.PATTERN, owner.instance)
    is_novas = is_uuid and names.takes_serial(owner.disk)
    encrypted = bool(match['luks']) and owner.disk != names.RESCUE
    return Name(role, base, id_, owner if is_novas else None, encrypted)


def owner_of(name: str) -> Owner | None:
    """Return the owner of a disk, but not of its replica or its copy."""
    return parse(name).owner if parse(name).role is Role.DISK else None


def is_encrypted(name: str) -> bool:
    """Tell an encrypted disk, but not its replica or its copy."""
    return parse(name).encrypted and parse(name).role is Role.DISK


def is_swap(name: str) -> bool:
    owner = owner_of(name)
    return owner is not None and owner.disk == names.SWAP


def mirror_of(name: str) -> str | None:
    return parse(name).base if parse(name).role is Role.REPLICA else None


def original_of(name: str) -> str | None:
    """Return the server's disk of which a move has made this copy."""
    return parse(name).base if parse(name).role is Role.MOVE_COPY else None


def new_generation(encrypted: bool = False) -> str:
    return secrets.token_hex(4) + '-luks' * encrypted


def replica(mirror: str, replica_id: str) -> str:
    return f'{mirror}.r-{replica_id}'


def new_move_copy(name: str) -> str:
    """A long name is cut to leave room. No server's is that long."""
    return f'{name[: MAX_LENGTH - 18]}.m{secrets.token_hex(4)}'


def placeholder(kind: str, drive: str) -> str:
    return f'{kind}.{locks.digest(drive)}'


def check(name: str) -> None:
    """Refuse what no volume may be called, a placeholder's name included."""
    if len(name) > MAX_LENGTH or not _VALID.fullmatch(name):
        raise errors.InvalidRequest(
            f'Invalid volume name {errors.quote(name)}; use up to '
            f'{MAX_LENGTH} letters, digits, "-", "_" and ".", starting '
            'with a letter or a digit'
        )
