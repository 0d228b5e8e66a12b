"""The label of a physical volume, read without LVM.

It tells which devices LVM need be shown. LVM then never reads one that a
tenant may have written, nor a neighbour's whose damage would fail the command.
"""

import dataclasses
import re
import struct

from nova_serials.host.devices import blockio

_SECTOR = 512
_LABEL = struct.Struct('<8s12xI')
# The uuid, in the parts that LVM writes with dashes between them.
_PV_HEADER = struct.Struct('<6s4s4s4s4s4s6s8x')
_AREA = struct.Struct('<QQ')
_EXTENSION = struct.Struct('<II')
_IN_A_GROUP = 0x1
_AREA_HEADER = struct.Struct('<32xQQQ')
# The volume group's tags and drives come first, and take far less.
_LONGEST_HEAD = 256 << 10
_LINES = re.MULTILINE | re.ASCII


@dataclasses.dataclass(frozen=True)
class Label:
    uuid: str
    #: It is in no volume group.
    orphan: bool
    #: These are empty if its metadata is absent or damaged.
    vg_name: str = ''
    vg_tags: tuple[str, ...] = ()
    #: The physical volumes of its volume group.
    members: frozenset[str] = frozenset()
    #: LVM hides the volume group from a host that has another one.
    system_id: str = ''
    #: Of the last change that has reached it, or 0.
    seqno: int = 0


def read(path: str) -> Label | None:
    """Return None if a device has no label, or cannot be read."""
    try:
        with blockio.opened(path) as descriptor:
            head = blockio.read(descriptor, 0, 4 * _SECTOR)
            for start in range(0, len(head), _SECTOR):
                if head.startswith(b'LABELONE', start):
                    return _label(descriptor, head[start : start + _SECTOR])
    except (OSError, struct.error):
        pass
    return None


def _label(descriptor: int, sector: bytes) -> Label:
    _, at = _LABEL.unpack_from(sector)
    uuid = _PV_HEADER.unpack_from(sector, at)
    _, at = _areas(sector, at + _PV_HEADER.size)
    metadata_areas, at = _areas(sector, at)
    _, flags = _EXTENSION.unpack_from(sector, at)
    text = ''.join(_metadata(descriptor, at) for at in metadata_areas[:1])
    head = text.partition('logical_volumes {')[0]
    group, _, drives = head.partition('physical_volumes {')
    name = re.match(r'([\w+.-]+) \{', group, re.ASCII)
    tags = re.search(r'^[ \t]{0,9}tags = \[(.*)\]$', group, re.MULTILINE)
    members = re.findall(r'^[ \t]{0,9}id = "(.*)"$', drives, re.MULTILINE)
    owner = re.search(r'^[ \t]{0,9}system_id = "([\w+.-]+)"$', group, _LINES)
    seqno = re.search(r'^[ \t]{0,9}seqno = (\d{1,19})$', group, _LINES)
    return Label(
        b'-'.join(uuid).decode('latin-1'),
        not (text or flags & _IN_A_GROUP),
        name[1] if name else '',
        tuple(re.findall(r'"([^"]*)"', tags[1])) if tags else (),
        frozenset(members),
        owner[1] if owner else '',
        int(seqno[1]) if seqno else 0,
    )


def _areas(sector: bytes, at: int) -> tuple[list[int], int]:
    """Return the offsets in a list of areas, and where the list ends."""
    offsets = []
    while offset := _AREA.unpack_from(sector, at)[0]:
        offsets.append(offset)
        at += _AREA.size
    return offsets, at + _AREA.size


def _metadata(descriptor: int, area: int) -> str:
    """Return the start of the newest text in a metadata area's ring."""
    try:
        header = blockio.read(descriptor, area, _SECTOR)
        area_size, offset, size = _AREA_HEADER.unpack_from(header)
        size = min(size, _LONGEST_HEAD)
        first = max(min(size, area_size - offset), 0)
        text = blockio.read(descriptor, area + offset, first)
        text += blockio.read(descriptor, area + _SECTOR, size - first)
    except (OSError, OverflowError, struct.error):
        # LVM can still use the copy on another drive.
        return ''
    return text.decode('latin-1')
