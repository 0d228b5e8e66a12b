"""The record: which backing disk of an instance has which serial.

It is stored in the instance's ``system_metadata``, one key for each disk::

    nova_serials:disk.eph0 = v=1;serial=<uuid>;bdm=<uuid or ->;state=shown
"""

from collections.abc import Mapping
import dataclasses
import re

from nova_serials import exceptions
from nova_serials.identity import names
from nova_serials.identity import serial

VERSION = 1

# A snapshot brings the keys back as image_<key>, which this does not match.
KEY_PREFIX = 'nova_serials:'

# What is left of the 255 characters of a value.
MAX_TAG_LENGTH = 150

_VERSION = re.compile(r'v=([0-9]{1,9})(?:;|$)')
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

    @property
    def shown_serial(self) -> str | None:
        return None if self.held else self.serial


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
    return {
        key[len(KEY_PREFIX) :]: value
        for key, value in system_metadata.items()
        if key.startswith(KEY_PREFIX)
    }


def load(system_metadata: Mapping[str, str]) -> Record:
    """Read the record, which is empty if the instance has none."""
    return parse(stored_values(system_metadata))


def dump(record: Record) -> dict[str, str]:
    """Return the ``system_metadata`` items that store the record."""
    return {
        KEY_PREFIX + name: format_entry(entry)
        for name, entry in record.items()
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


def check_distinct(record: Record) -> None:
    owners: dict[str, str] = {}
    for name, entry in record.items():
        other = owners.setdefault(serial.short(entry.serial), name)
        if other != name:
            raise DamagedRecord(f'{other} and {name} share a serial')


def adopt(record: Record) -> Record:
    """Return the record with no disk held back."""
    return {
        name: dataclasses.replace(entry, held=False)
        for name, entry in record.items()
    }


def _refuse_newer(values: Mapping[str, str]) -> None:
    for value in values.values():
        match = _VERSION.match(value or '')
        if match and int(match[1]) > VERSION:
            raise NewerRecord(int(match[1]))
