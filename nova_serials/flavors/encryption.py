"""The room that an encrypted disk takes, and the hosts that can have one."""

from nova_serials.flavors import allocator

#: A host reports it to placement while it can encrypt.
TRAIT = 'CUSTOM_DISK_GROUP_ENCRYPTION'
#: The tables of a larger disk could push its key out of ``KEY_AREA``.
MAX_SIZE = 128 << 40
#: The key is within so many bytes of the start of a volume or a replica.
KEY_AREA = 8 * allocator.MIB

_FIXED_MIB = 16
# qcow2's tables take one byte in 6,553. The rest is a margin, since a full
# container would stop the guest.
_ONE_IN = 1024


def stored_size(size: int, encrypted: bool = True) -> int:
    """Return the bytes that hold a disk of this size, however full it is."""
    if not (size and encrypted):
        return size
    mib = size // allocator.MIB
    return (mib + -(-mib // _ONE_IN) + _FIXED_MIB) * allocator.MIB


def guest_size(stored: int, encrypted: bool = True) -> int:
    """This is the inverse of ``stored_size``."""
    if not encrypted:
        return stored
    mib = stored // allocator.MIB - _FIXED_MIB
    return (mib - -(-mib // (_ONE_IN + 1))) * allocator.MIB
