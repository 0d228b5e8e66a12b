"""What a volume is to be, from a flavor or a command down to the drive."""

import dataclasses
import re

from nova_serials.flavors import encryption
from nova_serials.flavors import flavor_specs
from nova_serials.groups import errors
from nova_serials.groups import model

MAX_NAME_LENGTH = 128
MAX_SIZE = 1 << 60
_NAME = re.compile(r'[A-Za-z0-9][A-Za-z0-9_.-]*')
#: It ends the generation in the name of a server's encrypted volume. A name
#: is out of a tenant's reach, and every policy stores one.
ENCRYPTED_MARK = '-luks'
_ENCRYPTED = re.compile(
    rf'nova-[-0-9a-f]{{36}}-[0-9a-f]{{8}}{ENCRYPTED_MARK}-'
    r'disk(\.(swap|local|eph[0-9]+))?'
)
# Only these endings, since an operator may give a plain volume any other.
_KEYED = re.compile(
    rf'{_ENCRYPTED.pattern}(\.r-[0-9A-F]{{32}}|\.m[0-9a-f]{{8}})?'
)


@dataclasses.dataclass(frozen=True)
class VolumeSpec:
    name: str
    group: str
    #: In bytes, and a whole number of MiB.
    size: int
    #: It shares its drive with no other volume.
    exclusive: bool = False
    #: None for a plain volume. A mirror of one can gain replicas later.
    replicas: int | None = None

    def __post_init__(self) -> None:
        check_name(self.name)
        check_size(self.size)
        most = flavor_specs.MAX_REPLICAS
        if self.replicas not in (None, *range(1, most + 1)):
            raise errors.InvalidRequest(
                f'A volume cannot have {self.replicas} replicas; ask for 1 to '
                f'{most}'
            )

    @property
    def encrypted(self) -> bool:
        return is_encrypted(self.name)

    @property
    def stored(self) -> 'VolumeSpec':
        """What the layers below the encryption, if any, are asked for."""
        if not self.encrypted:
            return self
        size = encryption.stored_size(self.size)
        return dataclasses.replace(self, size=size)


def is_encrypted(name: str) -> bool:
    return _ENCRYPTED.fullmatch(name) is not None


def holds_key(name: str) -> bool:
    """Tell an encrypted volume, each of its replicas, and a move's copy."""
    return _KEYED.fullmatch(name) is not None


def check_name(name: str) -> None:
    if len(name) > MAX_NAME_LENGTH or not _NAME.fullmatch(name):
        raise errors.InvalidRequest(
            f'Invalid volume name {errors.quote(name)}; use up to '
            f'{MAX_NAME_LENGTH} letters, digits, "-", "_" and ".", starting '
            'with a letter or a digit'
        )


def check_size(size: int) -> None:
    if not 0 < size <= MAX_SIZE or size % model.MIB:
        raise errors.InvalidRequest(
            f'Invalid volume size of {size} bytes; use a whole number of MiB, '
            'from 1 MiB to 1 EiB'
        )
