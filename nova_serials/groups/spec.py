"""What a volume is to be, from a flavor or a command down to the drive."""

import dataclasses

from nova_serials.flavors import encryption
from nova_serials.flavors import flavor_specs
from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups import naming

MAX_SIZE = 1 << 60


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
        naming.check(self.name)
        check_size(self.size)
        most = flavor_specs.MAX_REPLICAS
        if self.replicas not in (None, *range(1, most + 1)):
            raise errors.InvalidRequest(
                f'A volume cannot have {self.replicas} replicas; ask for 1 to '
                f'{most}'
            )

    @property
    def encrypted(self) -> bool:
        return naming.is_encrypted(self.name)

    @property
    def stored(self) -> 'VolumeSpec':
        """What the layers below the encryption, if any, are asked for."""
        size = encryption.stored_size(self.size, self.encrypted)
        return dataclasses.replace(self, size=size)


@dataclasses.dataclass(frozen=True)
class Order:
    """A volume that one group is asked for."""

    spec: VolumeSpec
    #: The orders of one mirror each get a single drive, and no two the same.
    mirror: str = ''
    #: The ids of drives that must not be used.
    avoid: tuple[str, ...] = ()
    #: Choose a place where it could grow to this size. That is not reserved.
    grows_to: int = 0
    #: It stays a placeholder, which its caller may fill with anything.
    scratch: bool = False


def check_size(size: int) -> None:
    if not 0 < size <= MAX_SIZE or size % model.MIB:
        raise errors.InvalidRequest(
            f'Invalid volume size of {size} bytes; use a whole number of MiB, '
            'from 1 MiB to 1 EiB'
        )


def refuse_shrinking(name: str, has: int, size: int) -> None:
    if size < has:
        raise errors.InvalidRequest(
            f'Volume {name} has {model.format_size(has)} and cannot shrink; '
            'give the new size, not the increase'
        )
