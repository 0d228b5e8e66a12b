"""``Access``: how QEMU and its tools reach the disk in an active volume."""

import dataclasses
import enum

RAW = 'raw'
QCOW2 = 'qcow2'
#: Together, these options bound each call of a Ceph client.
CEPH_LIMITS = (
    'client_mount_timeout',
    'rados_mon_op_timeout',
    'rados_osd_op_timeout',
)


class Kind(enum.Enum):
    """What a place is. Each value is libvirt's type for such a disk."""

    BLOCK = 'block'
    FILE = 'file'
    #: An image on Ceph. Its place is ``POOL/IMAGE``.
    RBD = 'network'


@dataclasses.dataclass(frozen=True)
class Cluster:
    """What a client needs to reach Ceph, without its key."""

    #: The path of ceph.conf, by which a tool finds the monitors and the key.
    conf: str = ''
    #: Without ``client.``. Empty if the cluster has no cephx.
    user: str = ''
    #: The secret in which libvirt has that user's key, for a guest.
    secret_uuid: str = ''
    #: For a guest: each one's address, without brackets, and its port.
    monitors: tuple[tuple[str, int], ...] = ()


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
    #: Where the place is, if it is not on this host.
    cluster: Cluster | None = None

    @property
    def shared(self) -> bool:
        """Tell a disk that every host reaches, with no device and no link."""
        return self.kind is Kind.RBD

    @property
    def is_bare(self) -> bool:
        """Tell a device that has the guest's bytes as they are.

        Any tool can write it, and no request makes it free its room.
        """
        return (self.kind, self.format) == (Kind.BLOCK, RAW)
