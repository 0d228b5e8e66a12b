"""Every host's groups, as the hosts have reported them to their cells."""

import collections
from collections.abc import Iterable
from collections.abc import Mapping
from collections.abc import Sequence
import contextlib
import dataclasses
import datetime
from typing import NamedTuple

from oslo_config import cfg
from oslo_utils import timeutils

from nova_serials import exceptions
from nova_serials.db import cells
from nova_serials.db import errors
from nova_serials.db import nodes
from nova_serials.flavors import flavor_specs
from nova_serials.flavors import reports
from nova_serials.flavors import room
from nova_serials.flavors import volume_reports

#: The cell and the host of a shared group's own row.
EVERY = '*'
#: The states of a host. One that is down and disabled is down.
UP = 'up'
DOWN = 'down'
DISABLED = 'disabled'

_HOSTS_NAMED = 5
# Nova's own, with its defaults.
_HEARTBEAT_OPTS = [
    cfg.IntOpt('service_down_time', default=60),
    cfg.IntOpt('report_interval', default=10),
    cfg.StrOpt('servicegroup_driver', default='db'),
]


class Host(NamedTuple):
    cell: str
    name: str
    #: None if the account may not read the services.
    state: str | None
    stats: Mapping[str, object]
    #: The uuid of its provider in placement.
    provider: str | None = None
    groups: Sequence[reports.Report] = ()

    def local(self, group: str = '') -> list[reports.Health]:
        """Return its groups that are not shared, or the one of them."""
        return [
            each.health
            for each in self.groups
            if not each.offer and group in ('', each.health.name.lower())
        ]


class Group(NamedTuple):
    cell: str
    host: str
    report: reports.Report
    host_state: str | None = None

    def takes(self, need: room.Need) -> bool:
        """Tell whether the scheduler could send such a disk here."""
        return (
            self.host_state not in (DOWN, DISABLED)
            and self.report.health.offered is not False
            and self.report.fits(need)
        )


@dataclasses.dataclass(frozen=True)
class Fleet:
    hosts: list[Host]
    #: One line for each reason why this may not be all.
    gaps: list[str]
    #: One line for each cell whose hosts have no state.
    warnings: list[str]

    @property
    def groups(self) -> list[Group]:
        return [
            Group(host.cell, host.name, report, host.state)
            for host in self.hosts
            for report in host.groups
        ]

    @property
    def down(self) -> list[str]:
        return [h.name for h in self.hosts if h.groups and h.state == DOWN]

    def unread(self, group: str = '') -> list[str]:
        """Return the gap of the groups that list no volumes, if any."""
        hosts = [
            host.name
            for host in self.hosts
            if host.state != DOWN
            and any(
                h.state in ('broken', 'unknown') for h in host.local(group)
            )
        ]
        if not hosts:
            return []
        return [
            f'A group cannot be read on {some(hosts)}, so its volumes are not '
            'known. Run "nova-serials doctor" there.'
        ]

    def of_volumes(self, key: str) -> 'VolumeReports':
        """Return one item of each host that has groups."""
        found, older, unreadable, cut = [], [], [], []
        for host in self.hosts:
            try:
                report = volume_reports.find(host.stats, key)
            except ValueError:
                unreadable.append(host.name)
                continue
            if report:
                found.append((host, report))
                if report.left_out and host.state != DOWN:
                    cut.append(f'{host.name} ({report.left_out} more)')
            elif host.groups and host.state != DOWN:
                older.append(host)
        gaps = _unreadable(unreadable)
        if cut:
            gaps.append(
                f'There was no room for all in the report of {some(cut)}. Run '
                '"nova-serials doctor" there.'
            )
        return VolumeReports(found, older, gaps)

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

        A host that sees a shared group otherwise than the best report does
        keeps a row, without sizes.
        """
        rows, shared = [], collections.defaultdict(list)
        for group in self.groups:
            if group.report.offer:
                shared[group.report.health.name.lower()].append(group)
            else:
                rows.append(group)
        for _, seen in sorted(shared.items()):
            if any(_secret(group) == reports.OK for group in seen):
                seen = list(map(_needing_secret, seen))
            best = max(seen, key=_rank)
            rows.append(best._replace(cell=EVERY, host=EVERY))
            rows += (_sizeless(g) for g in seen if _view(g) != _view(best))
        return rows


class VolumeReports(NamedTuple):
    found: list[tuple[Host, volume_reports.Report]]
    #: These are not down, and run an older release.
    silent: list[Host]
    gaps: list[str]


def _secret(group: Group) -> str | None:
    return group.report.health.secret


def _with_health(group: Group, health: reports.Health) -> Group:
    return group._replace(report=group.report._replace(health=health))


def _needing_secret(group: Group) -> Group:
    """Once one host has a shared group's secret, each host needs it."""
    if _secret(group) != reports.UNUSED:
        return group
    health = group.report.health._replace(secret=reports.MISSING)
    return _with_health(group, health)


def _rank(group: Group) -> tuple[bool | int, ...]:
    offer = group.report.offer
    assert offer
    return (
        group.host_state != DOWN,
        bool(offer.copies),
        group.host_state != DISABLED,
        offer.encrypts,
        group.report.health.time or 0,
    )


def _view(group: Group) -> object:
    health, offer = group.report.health, group.report.offer
    return group.host_state, health.state, health.offered, health.total, offer


def _sizeless(group: Group) -> Group:
    health = group.report.health
    kept = health.unknown()._replace(state=health.state, secret=health.secret)
    return _with_health(group, kept)


def some(names: Sequence[str]) -> str:
    """Name the first few hosts."""
    more = len(names) - _HOSTS_NAMED
    return ', '.join(names[:_HOSTS_NAMED]) + f' and {more} more' * (more > 0)


def read(
    all_cells: Iterable[cells.Cell], config: cfg.ConfigOpts | None = None
) -> Fleet:
    """Ask each cell once, and continue past one that is down.

    :param config: Nova's, which says when a host counts as down.
    """
    down_after = _down_after(cfg.ConfigOpts() if config is None else config)
    fleet, unreadable = Fleet([], [], []), []
    for cell in all_cells:
        # It has no hosts, so nothing is missed while it is down.
        if cell.uuid == cells.CELL0_UUID:
            continue
        try:
            with contextlib.closing(cell):
                with cell.reader() as connection:
                    found = nodes.load(connection)
                states = _states(cell, down_after, fleet.warnings)
        except errors.DatabaseError as error:
            fleet.gaps.append(str(error))
            continue
        for node in found:
            # The scheduler passes by a node that has no service.
            state = None if states is None else states.get(node.host, DOWN)
            stats = node.stats or {}
            here = reports.read(stats)
            fleet.hosts.append(
                Host(cell.name, node.host, state, stats, node.uuid, here)
            )
            if node.stats is None or any(r.unreadable for r in here):
                unreadable.append(node.host)
    fleet.gaps.extend(_unreadable(unreadable))
    return fleet


def _unreadable(hosts: Sequence[str]) -> list[str]:
    if not hosts:
        return []
    return [
        f'Cannot read all that {some(hosts)} reported. Upgrade nova-serials '
        'here, or run "nova-serials doctor" there.'
    ]


def _down_after(config: cfg.ConfigOpts) -> datetime.timedelta:
    """Return the silence after which Nova takes a host for down."""
    try:
        config.register_opts(_HEARTBEAT_OPTS)
        # The other driver keeps the heartbeats in memcached.
        if config.servicegroup_driver != 'db':
            return datetime.timedelta.max
        seconds, interval = config.service_down_time, config.report_interval
    except (cfg.Error, ValueError) as error:
        raise exceptions.Error(f'Correct [DEFAULT]: {error}') from None
    return datetime.timedelta(
        seconds=seconds if seconds > interval else int(interval * 2.5)
    )


def _states(
    cell: cells.Cell, down_after: datetime.timedelta, warnings: list[str]
) -> dict[str, str] | None:
    """An account that may read only the nodes still gets their groups."""
    try:
        with cell.reader() as connection:
            services = nodes.services(connection)
    except errors.DatabaseError as error:
        warnings.append(
            'Cannot tell which hosts are down or disabled, which needs SELECT '
            f'on services. {error}'
        )
        return None
    now = timeutils.utcnow()

    def state(service: nodes.Service) -> str:
        is_late = not service.seen or abs(now - service.seen) > down_after
        if service.forced_down or is_late:
            return DOWN
        return DISABLED if service.disabled else UP

    return {host: state(service) for host, service in services.items()}
