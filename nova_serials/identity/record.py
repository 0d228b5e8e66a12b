"""The record: which backing disk of an instance has which serial.

It is stored in the instance's ``system_metadata``, one key for each disk::

    nova_serials:disk.eph0 = v=1;serial=<uuid>;bdm=<uuid or ->;state=shown

A USB disk that shows only 20 characters has a second key. It is outside the
prefix of the first, under which older releases refuse all they do not know::

    nova_serials_usb:disk.eph0 = v=1;length=20

The value ends in ``;was=36`` if a QEMU forced a longer serial down to that.
"""

from collections.abc import Container
from collections.abc import Mapping
import dataclasses
import re
from typing import Any

from nova_serials import exceptions
from nova_serials.identity import names
from nova_serials.identity import serial

VERSION = 1

# A snapshot brings the keys back as image_<key>, which this does not match.
KEY_PREFIX = 'nova_serials:'
USB_KEY_PREFIX = 'nova_serials_usb:'
KEY_PREFIXES = (KEY_PREFIX, USB_KEY_PREFIX)

# What is left of the 255 characters of a value.
MAX_TAG_LENGTH = 150

_SHORT_ON_USB = f'v={VERSION};length={serial.SHORT_LENGTH}'
_WAS_WHOLE = ';was=36'
_VALUE = re.compile(
    rf'v={VERSION};serial=({serial.PATTERN});bdm=(?:({serial.PATTERN})|-)'
    r';state=(shown|held)(?:;tag=(.+))?',
    re.DOTALL,
)


@dataclasses.dataclass(frozen=True, slots=True)
class Entry:
    serial: str
    bdm_uuid: str | None = None
    # The disk is older than the driver, and shows no serial until adopted.
    held: bool = False
    # Only for swap, whose mapping a resize deletes along with its tag.
    tag: str | None = None
    short_on_usb: bool = False
    # It is short only because a QEMU refused the 36 characters that it had.
    was_whole: bool = False

    def shown_on(self, bus: str | None) -> str | None:
        """Return what goes into the domain's ``<serial>``."""
        if self.held:
            return None
        short = self.short_on_usb and bus == 'usb'
        return serial.short(self.serial) if short else self.serial


Record = dict[str, Entry]


class RecordError(exceptions.Error):
    """The record cannot be read."""


class DamagedRecord(RecordError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f'The record of disk serials is damaged: {cause}. An operator '
            'can restore it with "nova-serials disk repair".'
        )


class NewerRecord(RecordError):
    def __init__(self, version: int) -> None:
        super().__init__(
            f'The record of disk serials has format {version}, from a newer '
            f'release of nova-serials; this release reads format {VERSION}. '
            'An operator must upgrade nova-serials on this host.'
        )


def stored_values(system_metadata: Mapping[str, str]) -> dict[str, str]:
    """Return each disk's stored text, unchecked."""
    return _under(KEY_PREFIX, system_metadata)


def short_on_usb(system_metadata: Mapping[str, str]) -> set[str]:
    """Name the disks that have the second key, whatever its value."""
    return set(_under(USB_KEY_PREFIX, system_metadata))


def load(system_metadata: Mapping[str, str]) -> Record:
    """Read the record, which is empty if the instance has none."""
    marks = _under(USB_KEY_PREFIX, system_metadata)
    _refuse_newer(marks)
    record = parse(stored_values(system_metadata))
    for name in marks.keys() & record:
        record[name] = dataclasses.replace(
            record[name],
            short_on_usb=True,
            was_whole=_WAS_WHOLE in (marks[name] or ''),
        )
    return record


def dump(record: Record) -> dict[str, str]:
    """Return the ``system_metadata`` items that store the record."""
    return {
        KEY_PREFIX + name: format_entry(entry)
        for name, entry in record.items()
    } | {
        USB_KEY_PREFIX + name: _SHORT_ON_USB
        + (_WAS_WHOLE if entry.was_whole else '')
        for name, entry in record.items()
        if entry.short_on_usb
    }


def parse(values: Mapping[str, str]) -> Record:
    record = {}
    for name, value in values.items():
        match = _VALUE.fullmatch(value or '')
        if match is None or not names.takes_serial(name):
            # Checked first, so that nobody repairs a record that is sound.
            _refuse_newer(values)
            raise DamagedRecord(f'the entry for {name!r} is not valid')
        record[name] = Entry(match[1], match[2], match[3] == 'held', match[4])
    check_distinct(record)
    return record


def format_entry(entry: Entry) -> str:
    return (
        f'v={VERSION};serial={entry.serial};bdm={entry.bdm_uuid or "-"}'
        f';state={"held" if entry.held else "shown"}'
        + (f';tag={entry.tag}' if entry.tag else '')
    )


def version_of(value: str | None) -> int:
    """Return the format that a stored text names, or 0 if it names none."""
    match = re.match(r'v=([0-9]{1,9})(?:;|$)', value or '')
    return int(match[1]) if match else 0


def says_held(value: str) -> bool:
    match = _VALUE.fullmatch(value)
    return match is not None and match[3] == 'held'


def check_distinct(record: Record) -> None:
    owners: dict[str, str] = {}
    for name, entry in record.items():
        other = owners.setdefault(serial.short(entry.serial), name)
        if other != name:
            raise DamagedRecord(f'{other} and {name} share a serial')


def changed(record: Record, disks: Container[str], **flags: Any) -> Record:
    """Return the record with other flags in these disks' entries."""
    return {
        name: dataclasses.replace(entry, **flags) if name in disks else entry
        for name, entry in record.items()
    }


def adopt(record: Record) -> Record:
    """Return the record with no disk held back."""
    return changed(record, record, held=False)


def _under(prefix: str, items: Mapping[str, str]) -> dict[str, str]:
    return {
        key[len(prefix) :]: value
        for key, value in items.items()
        if key.startswith(prefix)
    }


def _refuse_newer(values: Mapping[str, str]) -> None:
    for value in values.values():
        if (version := version_of(value)) > VERSION:
            raise NewerRecord(version)
