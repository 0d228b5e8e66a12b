"""Every host's groups, as the hosts have reported them to their cells."""

import collections
from collections.abc import Iterable
import contextlib
import dataclasses
from typing import NamedTuple

from nova_serials.db import cells
from nova_serials.db import errors
from nova_serials.db import nodes
from nova_serials.flavors import flavor_specs
from nova_serials.flavors import reports

#: The cell and the host of a shared group's own row.
EVERY = '*'
_HOSTS_NAMED = 5


class Group(NamedTuple):
    cell: str
    host: str
    report: reports.Report


@dataclasses.dataclass(frozen=True)
class Fleet:
    groups: list[Group]
    #: One line for each reason why this may not be all.
    gaps: list[str]

    def copies(self) -> dict[str, set[int]]:
        """Return the groups that some host has for flavors, in lower case.

        Each has the copies of its pools as a shared group, and ``LOCAL`` if
        it is a local one on some host.

        A group that is full or broken counts: that is not a flavor's fault.
        One that is only a line in a groups file, with no drive, does not.
        """
        found: dict[str, set[int]] = {}
        for report in (group.report for group in self.groups):
            health = report.health
            exists = health.state != 'empty' if health.state else health.total
            if report.offer or (exists and health.offered is not False):
                found.setdefault(health.name.lower(), set()).update(
                    report.offer.pools
                    if report.offer
                    else [flavor_specs.LOCAL]
                )
        return found

    def rows(self) -> list[Group]:
        """Return each local group, and each shared one only once.

        A host that sees a shared group otherwise than the newest report does
        keeps a row, without sizes.
        """
        rows = [group for group in self.groups if not group.report.offer]
        shared = collections.defaultdict(list)
        for group in self.groups:
            if group.report.offer:
                shared[group.report.health.name.lower()].append(group.report)
        for name, seen in sorted(shared.items()):
            best = max(seen, key=_rank)
            rows.append(Group(EVERY, EVERY, best))
            rows += (
                group._replace(report=_without_sizes(group.report))
                for group in self.groups
                if group.report.offer
                and group.report.health.name.lower() == name
                and _view(group.report) != _view(best)
            )
        return rows


def _rank(report: reports.Report) -> tuple[bool, int]:
    return bool(report.offer and report.offer.copies), report.health.time or 0


def _view(report: reports.Report) -> object:
    health = report.health
    return health.state, health.offered, health.total, report.offer


def _without_sizes(report: reports.Report) -> reports.Report:
    health = report.health
    return report._replace(
        health=health.unknown()._replace(state=health.state)
    )


def read(all_cells: Iterable[cells.Cell]) -> Fleet:
    """Ask each cell once, and continue past one that is down."""
    groups: list[Group] = []
    gaps, unreadable = [], []
    for cell in all_cells:
        # It has no hosts, so nothing is missed while it is down.
        if cell.uuid == cells.CELL0_UUID:
            continue
        try:
            with contextlib.closing(cell), cell.reader() as connection:
                found = nodes.load(connection)
        except errors.DatabaseError as error:
            gaps.append(str(error))
            continue
        for node in found:
            here = reports.read(node.stats or {})
            groups += (Group(cell.name, node.host, each) for each in here)
            if node.stats is None or any(r.unreadable for r in here):
                unreadable.append(node.host)
    if unreadable:
        more = len(unreadable) - _HOSTS_NAMED
        gaps.append(
            f'Cannot read all that {", ".join(unreadable[:_HOSTS_NAMED])}'
            f'{f" and {more} more" if more > 0 else ""} reported. Upgrade '
            'nova-serials here, or run "nova-serials doctor" there.'
        )
    return Fleet(groups, gaps)
