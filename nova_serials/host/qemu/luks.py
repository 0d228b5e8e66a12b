"""The LUKS header in a qcow2 image: making it, and changing its passphrase.

Each of its slots can hold the data's key, encrypted with one passphrase.
cryptsetup works on a copy of the header in memory, and what it has changed is
written back. A guest may run meanwhile: QEMU never writes there, and reads it
only to open the image.
"""

from collections.abc import Iterator
import contextlib
import dataclasses
import logging
import os
import struct

from nova_serials.host import process
from nova_serials.host.devices import blockio
from nova_serials.host.qemu import qemu_images

LOG = logging.getLogger(__name__)

TOOL = 'cryptsetup'
#: How a LUKS header begins.
MAGIC = b'LUKS\xba\xbe'

_QCOW2 = b'QFI\xfb\0\0\0\3'
# Fields of qcow2's header. Its extensions begin where its length says.
_METHOD_AT, _COUNTS_AT, _LENGTH_AT = 32, 48, 100
_BY_LUKS = 2
_EXTENSION = struct.Struct('>II')
_POINTS_TO_LUKS = 0x0537BE77
# No header of ours ends behind this.
_END = 8 << 20
# The first block has the table of slots, and the others have their keys.
_BLOCK = 4096
_SLOTS = range(208, 592, 48)
_ACTIVE = bytes.fromhex('00ac71f3')
# A random passphrase needs no slow derivation, and this is the least allowed.
_QUICK = '--pbkdf-force-iterations=1000'
_FORMAT = ['--cipher=aes-xts-plain64', '--key-size=512', '--hash=sha512']
# With eight slots for such a key, and no gap behind them.
_SIZE = 4040 * 512
# An exit code of cryptsetup.
_WRONG_PASSPHRASE = 2


@dataclasses.dataclass
class Header:
    """A kill at any point of a change leaves the other slots as they are."""

    _descriptor: int
    _start: int
    _data: bytes = dataclasses.field(repr=False)

    @property
    def slots(self) -> list[int]:
        return [
            slot
            for slot, at in enumerate(_SLOTS)
            if self._data.startswith(_ACTIVE, at)
        ]

    def slot_of(self, passphrase: str) -> int | None:
        return next(
            (s for s in self.slots if self._opens(s, passphrase)), None
        )

    def _opens(self, slot: int, passphrase: str) -> bool:
        options = ['--test-passphrase', f'--key-slot={slot}']
        try:
            _run('open', options, self._data, passphrase)
        except process.HostError as error:
            if f'with status {_WRONG_PASSPHRASE}:' not in str(error):
                raise
            return False
        return True

    def add(self, known: str, new: str) -> None:
        with qemu_images.in_memory(new.encode()) as file:
            self._store(_run('luksAddKey', [_QUICK], self._data, known, file))

    def keep_only(self, passphrase: str) -> None:
        """Overwrite every other slot, once this one is proved on the drive."""
        self._data = blockio.read(
            self._descriptor, self._start, len(self._data)
        )
        kept = self.slot_of(passphrase)
        if kept is None:
            raise process.HostError(
                'The drive has not stored the new key slot; check the drive'
            )
        for slot in self.slots:
            if slot != kept:
                data = self._data
                self._store(
                    _run('luksKillSlot', [], data, passphrase, slot=slot)
                )

    def _store(self, new: bytes) -> None:
        """The table comes last, once a slot has its key or has lost it."""
        changed = [
            at
            for at in range(_BLOCK, len(self._data), _BLOCK)
            if new[at : at + _BLOCK] != self._data[at : at + _BLOCK]
        ]
        if changed:
            keys = new[changed[0] : changed[-1] + _BLOCK]
            blockio.write(self._descriptor, self._start + changed[0], keys)
        blockio.write(self._descriptor, self._start, new[:_BLOCK])
        self._data = new


def new_image(size: int, passphrase: str) -> bytes:
    """Return what ``qemu_images.new_encrypted`` does, in a moment.

    QEMU spends two seconds on timing the key's derivation, and has no option
    against that. So it makes only the tables, and cryptsetup the header.
    """
    options = [*_FORMAT, _QUICK, f'--offset={_SIZE // 512}']
    try:
        header = _run('luksFormat', options, bytes(_SIZE), passphrase)
    except process.HostError as error:
        LOG.info('QEMU makes the key, which is slower: %s', error)
        return qemu_images.new_encrypted(size, passphrase)
    plain = _in_clusters(qemu_images.new_plain(size))
    image = bytearray(plain + _in_clusters(header))
    struct.pack_into('>I', image, _METHOD_AT, _BY_LUKS)
    (at,) = struct.unpack_from('>I', image, _LENGTH_AT)
    pointer = struct.pack('>IIQQ', _POINTS_TO_LUKS, 16, len(plain), _SIZE)
    image[at:_BLOCK] = pointer + plain[at : _BLOCK - len(pointer)]
    # Each cluster is in use once. The first block of counts covers them all.
    (table,) = struct.unpack_from('>Q', image, _COUNTS_AT)
    (block,) = struct.unpack_from('>Q', image, table)
    counts = b'\0\1' * (len(image) // qemu_images.CLUSTER)
    image[block : block + len(counts)] = counts
    return bytes(image)


def _in_clusters(data: bytes) -> bytes:
    return data + bytes(-len(data) % qemu_images.CLUSTER)


def find(descriptor: int, offset: int = 0) -> Header | None:
    """Return the header of the image at an offset, or None for no image."""
    first = blockio.read(descriptor, offset, _BLOCK)
    if not first.startswith(_QCOW2):
        return None
    with contextlib.suppress(struct.error):
        for kind, at in _extensions(first):
            if kind == _POINTS_TO_LUKS:
                start, size = struct.unpack_from('>QQ', first, at)
                if start + size > _END or (start | size) % _BLOCK:
                    break
                data = blockio.read(descriptor, offset + start, size)
                if data.startswith(MAGIC):
                    return Header(descriptor, offset + start, data)
    # It must not pass for one that needs no passphrase.
    raise process.HostError(
        'Its LUKS header cannot be read; wait if it is being made, or else '
        'delete the volume'
    )


def _extensions(first: bytes) -> Iterator[tuple[int, int]]:
    """Yield the kind of each, and where its data is."""
    (at,) = struct.unpack_from('>I', first, _LENGTH_AT)
    while True:
        kind, size = _EXTENSION.unpack_from(first, at)
        if not kind:
            return
        yield kind, at + _EXTENSION.size
        at += _EXTENSION.size + size + -size % 8


def _run(
    action: str,
    options: list[str],
    header: bytes,
    passphrase: str,
    *files: int,
    slot: int | None = None,
) -> bytes:
    """Return the header as cryptsetup has left it."""
    with (
        qemu_images.in_memory(header) as copy,
        qemu_images.in_memory(passphrase.encode()) as key,
    ):
        argv = [
            *(TOOL, action, '--batch-mode', '--type=luks1', *options),
            f'--key-file=/dev/fd/{key}',
            *(f'/dev/fd/{each}' for each in (copy, *files)),
            *([] if slot is None else [str(slot)]),
        ]
        process.run(argv, descriptors=(copy, key, *files))
        return os.pread(copy, len(header), 0)
