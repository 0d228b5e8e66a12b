"""Looking instances and disks up across cells, some of which may be down."""

from collections.abc import Callable
from collections.abc import Collection
from collections.abc import Iterable
import dataclasses
import logging
import re

import sqlalchemy as sa

from nova_serials import exceptions
from nova_serials.db import cells
from nova_serials.db import errors
from nova_serials.db import instances
from nova_serials.disks import forecast
from nova_serials.identity import record as records
from nova_serials.identity import rules
from nova_serials.identity import serial as serials
from nova_serials.identity import server_names
from nova_serials.identity import size_record
from nova_serials.identity import tags

LOG = logging.getLogger(__name__)

MAX_TEXT_LENGTH = 1024

_LOWEST = '00000000-0000-0000-0000-000000000000'
_HIGHEST = _LOWEST.replace('0', 'f')
# From the first 20 characters of a uuid to all 36.
_SERIAL = re.compile(
    r'(?<![0-9a-f])[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-'
    r'(?:[0-9a-f]{4}-[0-9a-f]{1,12}|[0-9a-f]{1,4})(?![0-9a-f])'
)
# systemd writes a hyphen in a unit's name as \x2d. Each JSON log or quoted
# string on the way doubles the backslash, and a shell may drop it.
_SYSTEMD_ESCAPE = re.compile(r'\\+x([0-9a-f]{2})|x(2d)')

_Search = Callable[[sa.Connection], Collection[str]]


@dataclasses.dataclass(frozen=True)
class Located:
    cell: cells.Cell
    instance: instances.Instance


class Directory:
    def __init__(self, all_cells: Iterable[cells.Cell]) -> None:
        self._cells = list(all_cells)
        self._failures: list[errors.DatabaseError] = []

    def locate(self, uuids: Collection[str]) -> dict[str, Located]:
        """Return the instances that exist, in three queries a cell.

        :raises errors.DatabaseError: if one may be in a cell that is down.
        """
        found = self._search(lambda connection: uuids) if uuids else {}
        self._report_failures(matters=len(found) < len(set(uuids)))
        return found

    def resolve(self, text: str) -> str:
        """Return the uuid that a name or a uuid stands for."""
        return server_names.resolve(text, self._named, 'The cloud')

    def _named(self, name: str) -> Collection[str]:
        found = self._search(lambda c: instances.with_name(c, name))
        # A cell that is down may have another of that name.
        self._report_failures(matters=not serials.canonical(name.strip()))
        return found

    def find(
        self, prefix: str, existing_instances: str, exhaustive: bool = False
    ) -> list[tuple[Located, forecast.Disk]]:
        """Return the disks whose serials start with ``serial_in``'s result.

        The records have no index, so they are searched only if no mapping
        leads to a disk, or if ``exhaustive``.
        """
        first, last = (
            prefix + end[len(prefix) :] for end in (_LOWEST, _HIGHEST)
        )
        searches: list[_Search] = [
            lambda c: instances.with_mapping_between(c, first, last),
            lambda c: instances.with_metadata_containing(
                c, records.KEY_PREFIX, f';serial={prefix}'
            ),
        ]
        seen: set[str] = set()
        matches = []
        for search in searches:
            found = self._search(search)
            matches += [
                (found[uuid], disk)
                for uuid in sorted(found.keys() - seen)
                for disk in _disks(found[uuid].instance, existing_instances)
                if (disk.serial or '').lower().startswith(prefix)
            ]
            seen.update(found)
            if matches and not exhaustive:
                break
        self._report_failures(matters=not matches)
        return matches

    def _search(self, search: _Search) -> dict[str, Located]:
        found: dict[str, Located] = {}
        for cell in list(self._cells):
            try:
                with cell.reader() as connection:
                    uuids = search(connection)
                    here = load(connection, uuids) if uuids else {}
            except errors.DatabaseError as error:
                self._failures.append(error)
                self._cells.remove(cell)
            else:
                found |= {uuid: Located(cell, here[uuid]) for uuid in here}
        return found

    def _report_failures(self, matters: bool) -> None:
        fatal = self._failures[-1] if matters and self._failures else None
        for failure in self._failures:
            if failure is not fatal:
                LOG.warning('%s', failure)
        if fatal:
            raise fatal


def load(
    connection: sa.Connection, uuids: Collection[str]
) -> dict[str, instances.Instance]:
    prefixes = (*records.KEY_PREFIXES, tags.KEY_PREFIX, size_record.KEY_PREFIX)
    return instances.load(connection, uuids, *prefixes)


def not_found(uuid: str) -> exceptions.Error:
    return exceptions.Error(
        f'There is no instance {uuid}. Check the uuid, and that the '
        'configuration leads to its cell.'
    )


def serial_in(text: str) -> str:
    """Pick the whole or truncated serial out of what a tenant pasted."""
    if len(text) > MAX_TEXT_LENGTH:
        raise exceptions.Error(
            f'The text is over {MAX_TEXT_LENGTH} characters. Give one serial '
            'or one path.'
        )
    text = _SYSTEMD_ESCAPE.sub(
        lambda match: chr(int(match[1] or match[2], 16)), text.lower()
    )
    text = serials.canonical(text.strip()) or text
    found: list[str] = sorted(_SERIAL.findall(text), key=len)
    if not found:
        raise exceptions.Error(
            f'There is no serial in that text. Give at least the first '
            f'{serials.SHORT_LENGTH} characters of one, with its hyphens. '
            'QM00001 and drive-scsi0-0-0-0 are made up by QEMU for disks that '
            'have none.'
        )
    if not all(found[-1].startswith(other) for other in found):
        raise exceptions.Error(
            'There is more than one serial in that text. Give one at a time.'
        )
    return found[-1]


def _disks(
    instance: instances.Instance, existing_instances: str
) -> list[forecast.Disk]:
    """List what can be known, for a broken instance is the one asked about."""
    try:
        stored = records.load(instance.system_metadata)
        outlook = forecast.make(instance, stored, None, existing_instances)
        local = list(outlook.local_disks.values())
    except exceptions.Error as error:
        LOG.warning('Instance %s: %s', instance.uuid, error)
        local = _despite_damage(instance)
    return local + forecast.volumes(instance)


def _despite_damage(instance: instances.Instance) -> list[forecast.Disk]:
    values = records.stored_values(instance.system_metadata)
    disks = [
        forecast.Disk(name, 'damaged', serial)
        for name, value in values.items()
        for serial in re.findall(f';serial=({serials.PATTERN})', value)[:1]
    ]
    recorded = {disk.serial for disk in disks}
    bound = rules.bind(forecast.local_bdms(instance), {}, None)
    return disks + [
        forecast.Disk(name, 'damaged', bdm.uuid, tag=bdm.tag)
        for name, bdm in bound.items()
        if bdm.uuid not in recorded
    ]
