"""How much of its serial a USB disk shows.

QEMU's USB disk also uses its serial as its SCSI device id, which holds 20
characters. QEMU used to cut the id, and since 9.1 refuses to start instead.
"""

from collections.abc import Collection

from nova_serials.identity import domain as domains
from nova_serials.identity import names
from nova_serials.identity import record as records
from nova_serials.identity import serial

# 9.1.0, as libvirt numbers versions.
_FIRST_STRICT_QEMU = 9_001_000


def refuses_whole_serials(qemu_version: int) -> bool:
    return qemu_version >= _FIRST_STRICT_QEMU


def is_whole(disk: domains.Disk) -> bool:
    """Tell a disk, local or a volume, that QEMU 9.1 would refuse."""
    return disk.bus == 'usb' and len(disk.serial or '') > serial.SHORT_LENGTH


def is_short(disk: domains.Disk) -> bool:
    return disk.bus == 'usb' and serial.is_short(disk.serial)


def never_shown_whole(
    on_usb: Collection[str],
    known: records.Record,
    domain: domains.Domain | None,
) -> set[str]:
    """Choose the USB disks whose guest cannot rely on 36 characters.

    :param known: the record, before it was completed.
    """
    # A legacy rescue moves the root disk to the rescue image's bus.
    seen = domain.local_disks if domain and not domain.is_rescue else {}

    def is_new(name: str) -> bool:
        if name not in known or known[name].held:
            return True
        if domain is None or name not in seen:
            return False
        # The domain's copy tells of a disk that was adopted since it started.
        was_held = records.says_held(domain.copied.get(name, ''))
        return seen[name].bus != 'usb' or (was_held and not seen[name].serial)

    return {name for name in on_usb if name != names.RESCUE and is_new(name)}


def shorten(record: records.Record, disks: Collection[str]) -> records.Record:
    return records.changed(record, disks, short_on_usb=True)


def force_short(
    record: records.Record, disks: Collection[str]
) -> records.Record:
    """Shorten serials that the guest has seen whole."""
    return records.changed(record, disks, short_on_usb=True, was_whole=True)


def undo_forced(
    record: records.Record, domain: domains.Domain | None
) -> records.Record:
    """Follow a guest that went back to its 36 characters, as in a revert.

    A disk that began with 20 stays so, whatever its domain has shown.
    """
    forced = {name: entry for name, entry in record.items() if entry.was_whole}
    return record | as_in_domain(forced, domain) if domain else record


def as_in_domain(
    record: records.Record, domain: domains.Domain
) -> records.Record:
    """Give the disks that a domain shows with 36 characters those again."""
    whole = [n for n, disk in domain.local_disks.items() if is_whole(disk)]
    return records.changed(record, whole, short_on_usb=False, was_whole=False)
