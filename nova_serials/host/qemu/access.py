"""``Access``: how QEMU and its tools reach the disk in an active volume."""

import dataclasses
import enum

RAW = 'raw'
QCOW2 = 'qcow2'


class Kind(enum.Enum):
    """What a place is. Each value is libvirt's type for such a disk."""

    BLOCK = 'block'
    FILE = 'file'


@dataclasses.dataclass(frozen=True)
class Access:
    """It holds no key, so it may be logged, and may cross the privsep gate."""

    #: The volume's name.
    name: str
    #: The bytes that a guest sees.
    size: int
    kind: Kind
    place: str
    format: str = RAW
    #: The name under which ``Volumes`` has the passphrase, if one is needed.
    secret: str | None = None
    #: It replaces a lost volume, and nothing has formatted it yet.
    unformatted: bool = False

    @property
    def is_bare(self) -> bool:
        """Tell a device that has the guest's bytes as they are.

        Any tool can write it, and no request makes it free its room.
        """
        return (self.kind, self.format) == (Kind.BLOCK, RAW)
