"""What a serial is, and what a guest sees of it."""

import re
import uuid

# virtio, SATA and IDE cut a serial to this length, with no warning.
SHORT_LENGTH = 20

PATTERN = '[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}'

_CANONICAL = re.compile(PATTERN)
_SHORT = re.compile('[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]')
_BY_ID = {
    'virtio': 'virtio-{short}',
    'scsi': 'scsi-0QEMU_QEMU_HARDDISK_{whole}',
    'sata': 'ata-QEMU_HARDDISK_{short}',
    'ide': 'ata-QEMU_HARDDISK_{short}',
    'usb': 'usb-QEMU_QEMU_HARDDISK_{whole}-0:0',
}

# The buses that can carry a serial. A floppy drive cannot.
BUSES = frozenset(_BY_ID)


def canonical(text: str | None) -> str | None:
    """Return a uuid in lower case with hyphens; None if text is no uuid.

    A tenant can choose the uuid of a mapping, in any spelling.
    """
    if not text or _CANONICAL.fullmatch(text):
        return text or None
    try:
        return str(uuid.UUID(text.lower()))
    except ValueError:
        return None


def derived(instance_uuid: str, disk: str, attempt: int = 0) -> str:
    """Return the serial of a disk that cannot use the uuid of a mapping."""
    name = f'{disk}#{attempt}' if attempt else disk
    return str(uuid.uuid5(uuid.UUID(instance_uuid), name))


def short(serial: str) -> str:
    """Return the part that must differ between the disks of a guest."""
    return serial[:SHORT_LENGTH].lower()


def is_short(text: str | None) -> bool:
    """Tell the first 20 characters of a canonical serial."""
    return _SHORT.fullmatch(text or '') is not None


def lengthen(start: str, instance_uuid: str, disk: str) -> str:
    """Make up a serial for a disk of which only the start is known."""
    return start + derived(instance_uuid, disk)[SHORT_LENGTH:]


def by_id_path(serial: str, bus: str) -> str | None:
    """Return the link that udev makes for a hard disk in a Linux guest."""
    if bus not in _BY_ID:
        return None
    name = _BY_ID[bus].format(whole=serial, short=serial[:SHORT_LENGTH])
    return f'/dev/disk/by-id/{name}'
