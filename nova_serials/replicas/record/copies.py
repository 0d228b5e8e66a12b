"""Where a set's record is kept: on each replica, and in a file of the host.

The first MiB of a replica is out of the guest's reach. md has its start and
its end, and in between lie a label, written once, and two slots for the
record. The older slot is overwritten, so a torn write leaves the other.

The host's copy remembers a set whose drives are missing, and a replica that
was discarded while its drive was out.
"""

import dataclasses
import errno
import os
import struct

from nova_serials.groups import errors
from nova_serials.groups import frames
from nova_serials.groups import naming
from nova_serials.host import files
from nova_serials.host.devices import blockio
from nova_serials.host.devices import mdadm
from nova_serials.replicas.rules import model

_MAGIC = b'nova-replica'
_VERSION = struct.Struct('<QQ')
_BLOCK = 4096
_LABEL = 512 << 10
_SLOT_SIZE = 64 << 10
_SLOTS = (_LABEL + _BLOCK, _LABEL + _BLOCK + _SLOT_SIZE)
#: What a dead drive answers, as opposed to a host that is short of something.
_DEAD = {'EIO', 'ENXIO', 'ENODEV', 'ENOENT', 'ENODATA', 'EREMOTEIO'}


@dataclasses.dataclass(frozen=True, order=True)
class Copy:
    """A record, which is decoded only if it is the newest."""

    version: tuple[int, int]
    data: bytes

    @classmethod
    def of(cls, record: model.ReplicaSet) -> 'Copy':
        # Versioned objects take long to import, and most hosts have no sets.
        from nova_serials.replicas.record import codec

        return cls(record.version, codec.dumps(record))

    def record(self) -> model.ReplicaSet:
        from nova_serials.replicas.record import codec

        return codec.loads(self.data)


@dataclasses.dataclass(frozen=True)
class Header:
    """What the first MiB of a replica holds."""

    uid: str
    volume: str
    superblock: mdadm.Superblock | None
    copy: Copy | None
    spare_slot: int


def _unframe(data: bytes) -> bytes | None:
    return frames.unpack(_MAGIC, data, "A replica set's record is")


def _pack(copy: Copy) -> bytes:
    return frames.pack(_MAGIC, _VERSION.pack(*copy.version) + copy.data)


def _unpack(data: bytes) -> Copy | None:
    body = _unframe(data)
    if not body:
        return None
    epoch, generation = _VERSION.unpack_from(body)
    return Copy((epoch, generation), body[_VERSION.size :])


def _write(device: str, offset: int, data: bytes) -> None:
    with blockio.opened(device, os.O_RDWR) as descriptor:
        blockio.write(descriptor, offset, data)


def is_dead(error: OSError) -> bool:
    return errno.errorcode.get(error.errno or 0) in _DEAD


def _read_slot(descriptor: int, offset: int) -> Copy | None:
    """One bad sector must not cost the other slot, or the replica."""
    try:
        return _unpack(blockio.read(descriptor, offset, _SLOT_SIZE))
    except OSError as error:
        if is_dead(error):
            return None
        raise


def read_header(device: str, start: int = 0) -> Header | None:
    """Return the header at this byte, unless it is absent or unreadable."""
    try:
        with blockio.opened(device) as descriptor:
            block = blockio.read(
                descriptor,
                start + mdadm.SUPERBLOCK_OFFSET,
                mdadm.SUPERBLOCK_SIZE,
            )
            label = _unframe(blockio.read(descriptor, start + _LABEL, _BLOCK))
            if not label:
                return None
            first, second = (_read_slot(descriptor, start + s) for s in _SLOTS)
    except OSError as error:
        if is_dead(error):
            return None
        raise
    uid, _, volume = label.decode().partition(' ')
    first_is_newer = first and (not second or first.version > second.version)
    return Header(
        uid,
        volume,
        mdadm.parse_superblock(block),
        first if first_is_newer else second,
        _SLOTS[1] if first_is_newer else _SLOTS[0],
    )


def write_label(device: str, uid: str, volume: str) -> None:
    _write(device, _LABEL, frames.pack(_MAGIC, f'{uid} {volume}'.encode()))


def write_copy(device: str, header: Header, copy: Copy) -> None:
    data = _pack(copy)
    if len(data) > _SLOT_SIZE:
        raise errors.NoSpace(f'The record is too large for {device}')
    _write(device, header.spare_slot, data)


def empty_bad_block_list(device: str) -> None:
    """Fill each place where mdadm may put the list with its end mark.

    Before 4.5, mdadm gives a newcomer another member's flag for "has a list",
    and writes none. Linux 6.7 and later refuse the zeros that are there.
    """
    start = mdadm.SUPERBLOCK_OFFSET + mdadm.SUPERBLOCK_SIZE
    _write(device, start, b'\xff' * (_LABEL - start))
    _write(device, model.HEADER_SIZE - _BLOCK, b'\xff' * _BLOCK)


def wipe_superblock(device: str) -> None:
    """Make sure that md never takes a replica again. Its data stays."""
    _write(device, mdadm.SUPERBLOCK_OFFSET, bytes(mdadm.SUPERBLOCK_SIZE))


def try_wipe_superblock(device: str) -> None:
    """Wipe the superblock, unless the drive is too dead to take that."""
    try:
        wipe_superblock(device)
    except OSError as error:
        if not is_dead(error):
            raise


class HostFiles:
    """The host's files of one kind, one for each set."""

    def __init__(self, state_path: str, suffix: str) -> None:
        self._directory = os.path.join(state_path, 'replicas')
        self._suffix = suffix

    def _path(self, name: str) -> str:
        naming.check(name)
        return os.path.join(self._directory, name + self._suffix)

    def names(self) -> set[str]:
        try:
            found = os.listdir(self._directory)
        except FileNotFoundError:
            return set()
        ours = (name for name in found if name.endswith(self._suffix))
        return {name.removesuffix(self._suffix) for name in ours}

    def has(self, name: str) -> bool:
        return os.path.exists(self._path(name))

    def read(self, name: str) -> bytes:
        try:
            with open(self._path(name), 'rb') as file:
                return file.read()
        except FileNotFoundError:
            return b''

    def write(self, name: str, data: bytes) -> None:
        os.makedirs(self._directory, mode=0o700, exist_ok=True)
        files.replace(self._path(name), data, 0o600)

    def remove(self, name: str) -> None:
        files.remove(self._path(name))


class HostCopies:
    def __init__(self, state_path: str) -> None:
        self._files = HostFiles(state_path, '.record')
        self.names = self._files.names
        self.has = self._files.has
        self.remove = self._files.remove

    def read(self, name: str) -> Copy | None:
        return _unpack(self._files.read(name))

    def write(self, name: str, copy: Copy) -> None:
        self._files.write(name, _pack(copy))
