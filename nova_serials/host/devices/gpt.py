"""GUID partition tables: read here, written by sfdisk, announced by partx.

Reading takes no process, and tells a sound table from one that a crash left
half written, which sfdisk's JSON does not.
"""

import contextlib
import dataclasses
import struct
import uuid
import zlib

from nova_serials.host import process
from nova_serials.host import sysfs
from nova_serials.host.devices import blockio

ENTRIES = 128
_HEADER = struct.Struct('<8s4xII4xQQQQ16sQIII')
_ENTRY = struct.Struct('<16s16sQQ8x72s')
_UNUSED = bytes(16)


@dataclasses.dataclass(frozen=True)
class Entry:
    """A partition. Its place is in bytes."""

    number: int
    type: str
    uuid: str
    start: int
    size: int
    name: str


@dataclasses.dataclass(frozen=True)
class Table:
    guid: str
    entries: tuple[Entry, ...] = ()
    #: Both copies and the protective MBR are in place, and agree.
    sound: bool = True


def read(descriptor: int, disk: sysfs.Disk) -> Table | None:
    """Return the table as the kernel would choose it: the primary first."""
    sector = disk.sector_size
    primary = _read_copy(descriptor, sector, 1)
    backup = _read_copy(descriptor, sector, disk.size // sector - 1)
    copy = primary or backup
    if copy is None:
        return None
    mbr = blockio.read(descriptor, 0, 512)
    protective = mbr[450:451] == b'\xee' and mbr[510:] == b'\x55\xaa'
    guid, array = copy
    entries = tuple(
        Entry(
            number,
            _guid(kind),
            _guid(unique),
            first * sector,
            (last - first + 1) * sector,
            name.decode('utf-16-le', 'replace').partition('\0')[0],
        )
        for number, (kind, unique, first, last, name) in enumerate(
            _ENTRY.iter_unpack(array), 1
        )
        if kind != _UNUSED
    )
    return Table(_guid(guid), entries, protective and primary == backup)


def _guid(raw: bytes) -> str:
    return str(uuid.UUID(bytes_le=raw))


def _read_copy(
    descriptor: int, sector: int, lba: int
) -> tuple[bytes, bytes] | None:
    block = blockio.read(descriptor, lba * sector, sector)
    if len(block) < _HEADER.size:
        return None
    magic, length, crc, own_lba, _, _, _, guid, at, count, width, array_crc = (
        _HEADER.unpack_from(block)
    )
    if (
        (magic, own_lba) != (b'EFI PART', lba)
        or (count, width) != (ENTRIES, _ENTRY.size)
        or at > max(lba, 2)
        or zlib.crc32(block[:16] + bytes(4) + block[20:length]) != crc
    ):
        return None
    array = blockio.read(descriptor, at * sector, count * width)
    if len(array) != count * width or zlib.crc32(array) != array_crc:
        return None
    return guid, array


def write(disk: sysfs.Disk, table: Table, first_usable: int) -> None:
    """Replace the whole table, and leave the kernel's partitions alone."""
    sector = disk.sector_size
    script = [
        'label: gpt',
        f'label-id: {table.guid}',
        f'first-lba: {first_usable // sector}',
        *(
            f'{disk.path}p{entry.number} : start={entry.start // sector}, '
            f'size={entry.size // sector}, type={entry.type}, '
            f'uuid={entry.uuid}, name="{_escaped(entry.name)}"'
            for entry in table.entries
        ),
    ]
    process.run(
        [
            'sfdisk',
            '--quiet',
            '--no-reread',
            '--no-tell-kernel',
            '--wipe=never',
            '--wipe-partitions=never',
            disk.path,
        ],
        stdin='\n'.join(script) + '\n',
    )


def _escaped(name: str) -> str:
    return ''.join(f'\\x{byte:02x}' for byte in name.encode())


def tell_kernel(disk: sysfs.Disk, action: str, number: int) -> None:
    """Try to add, update or delete one of the kernel's partitions.

    The caller checks the result: udev may have been quicker, or be in the way.
    """
    with contextlib.suppress(process.HostError):
        process.run(['partx', f'--{action}', '--nr', str(number), disk.path])
