"""Holding servers, volumes and allocations against each other. Pure.

Each host holds its volumes against its servers, and reports where they differ.
Here those reports are checked against the present, and the servers are held
against placement. That second half needs nothing of a host, so it also covers
shared groups and the hosts of older releases.
"""

import collections
from collections.abc import Iterator
import functools
from typing import NamedTuple

from nova_serials.db import activity
from nova_serials.db.allocations import Allocation
from nova_serials.flavors import flavor_specs
from nova_serials.flavors import volume_reports
from nova_serials.groups import naming
from nova_serials.health import books as bookkeeping
from nova_serials.health import fleet
from nova_serials.identity import names
from nova_serials.volumes import faults

#: A move has not ended.
UNENDED = 'unended'
#: An allocation has no volume.
UNUSED = 'unused'
#: No allocation pays for a volume.
UNPAID = 'unpaid'
#: A server has its allocation, and has lost a volume.
LOST = faults.LOST

# A server's fixes work in this order.
_ORDER = (UNENDED, UNUSED, UNPAID, LOST)
_IN_FLUX = ('building', 'resized')
_EVACUATION = 'evacuation'
_ALLOCATION = 'openstack resource provider allocation'
_REBUILD = 'Restore its backup, or run "openstack server rebuild {}".'
_GIB = 1 << 30


class Finding(NamedTuple):
    status: str
    #: None for the allocation of a shared group.
    host: fleet.Host | None
    server: str
    #: The cause, and then what to do.
    fix: str
    group: str | None = None
    volume: str | None = None
    size: int | None = None


class _Charge(NamedTuple):
    group: str
    gigabytes: int
    shared: bool


@functools.lru_cache(maxsize=4096)
def _charges(specs: activity.Specs) -> dict[str, _Charge]:
    """Return what a flavor pays for its groups, by resource class."""
    found = dict(specs)
    groups = (found.get(flavor_specs.PREFIX + r) for r in flavor_specs.ROLES)
    return {
        flavor_specs.resource_class(group): _Charge(group, int(paid), shared)
        for group in filter(None, groups)
        for shared in (False, True)
        if (paid := found.get(flavor_specs.charge(group, shared), '0'))
        if paid.isdecimal() and int(paid)
    }


class Audit:
    def __init__(self, books: bookkeeping.Books) -> None:
        self._books = books
        self._hosts = {host.name: host for host in books.hosts}
        self._owners = {host.provider: host for host in books.hosts}
        providers, self._allocations = books.placement or ({}, {})
        self._providers = providers
        #: The provider of each shared group, by its resource class.
        self._shared = {
            flavor_specs.resource_class(name.partition(':')[2]): uuid
            for uuid, name in providers.items()
            if name.startswith(flavor_specs.PREFIX)
        }
        self._groups = {
            flavor_specs.resource_class(name): name
            for name in {g.health.name for h in books.hosts for g in h.groups}
        }
        self._by_uuid = {move.uuid: move for move in books.migrations}
        self._moves = collections.defaultdict(list)
        for move in sorted(books.migrations, key=lambda move: move.changed):
            self._moves[move.server].append(move)
        self._in_journal = {
            entry.name
            for _, report in books.reports
            for entry in report.entries
            if entry.kind in (volume_reports.MOVING, volume_reports.STUCK)
        }

    def findings(self) -> list[Finding]:
        found = [*self._of_reports(), *self._cut_off()]
        for consumer, held in self._allocations.items():
            found += self._unused(consumer, held)
        for server in self._books.servers.values():
            found += self._unpaid(server)
        return sorted(
            found, key=lambda f: (f.server, _ORDER.index(f.status), f.fix)
        )

    def in_flux(self) -> set[str]:
        """Return the servers on groups that cannot be judged now."""
        return {
            server.uuid
            for server in self._books.servers.values()
            if _charges(server.specs) and not server.deleted
            if not self._is_still(server.uuid, self._books.time)
        }

    def has_strangers(self) -> bool:
        """Tell whether these hosts have a consumer that is not known."""
        return any(
            each.provider in self._owners
            for consumer, held in self._allocations.items()
            if consumer not in self._books.servers
            and consumer not in self._by_uuid
            for each in held
        )

    def without_provider(self) -> list[str]:
        """Name the hosts with groups that this placement does not know."""
        return [
            host.name
            for host in self._books.hosts
            if self._books.placement and host.groups
            if host.provider not in self._providers
            and host.state != fleet.DOWN
        ]

    def _changed(self, uuid: str) -> float:
        server, moves = self._books.servers.get(uuid), self._moves.get(uuid)
        return max(
            server.changed if server else 0, moves[-1].changed if moves else 0
        )

    def _is_still(self, uuid: str, since: float) -> bool:
        """Tell whether what was seen of a server at that time still holds."""
        server = self._books.servers.get(uuid)
        if server and not server.deleted:
            is_busy = server.task_state or server.vm_state in _IN_FLUX
            if is_busy or server.hidden:
                return False
        return (
            uuid not in self._in_journal
            and uuid not in self._books.being_scheduled
            and self._changed(uuid) + bookkeeping.QUIET_SECONDS < since
        )

    def _is_evacuated(self, uuid: str, host: fleet.Host) -> bool:
        """Nova leaves the source's part until that host starts again."""
        return any(
            (move.kind, move.source, move.status)
            == (_EVACUATION, host.name, 'done')
            for move in self._moves.get(uuid, ())
        )

    def _live(self, uuid: str) -> activity.Server | None:
        server = self._books.servers.get(uuid)
        return None if not server or server.deleted else server

    # What the hosts have reported.

    def _of_reports(self) -> Iterator[Finding]:
        for host, report in self._books.reports:
            for entry in report.entries:
                if not (uuid := bookkeeping.server_of(entry)):
                    continue
                if entry.kind == volume_reports.STUCK:
                    if self._changed(uuid) < report.time:
                        yield _stuck(host, entry)
                elif self._is_still(uuid, report.time):
                    yield from self._of_entry(host, uuid, entry)

    def _of_entry(
        self, host: fleet.Host, uuid: str, entry: volume_reports.Entry
    ) -> Iterator[Finding]:
        server, kind = self._live(uuid), entry.kind
        about = entry.group or None, entry.name, entry.size
        if kind == volume_reports.STRAY:
            is_shared = any(
                group.offer and group.health.name == entry.group
                for group in host.groups
            )
            # Any host of any cell may have the server of a shared volume.
            if is_shared and (server or not self._books.whole):
                return
            if not self._is_evacuated(uuid, host):
                fix = _stray(host, uuid, server)
                yield Finding(UNPAID, host, uuid, fix, *about)
        elif not (server and server.launched and server.host == host.name):
            return
        elif kind in (faults.LOST, volume_reports.MISSING):
            yield Finding(LOST, host, uuid, _lost(host, entry), *about)
        elif kind == volume_reports.BARE:
            rebuild = _REBUILD.format(uuid)
            fix = f'{host.name} has none of its volumes. {rebuild}'
            for group, gigabytes, shared in _charges(server.specs).values():
                if not shared:
                    size = gigabytes * _GIB
                    yield Finding(LOST, host, uuid, fix, group, size=size)

    def _cut_off(self) -> Iterator[Finding]:
        """Find the moves that have lost one host, and that no host names."""
        for uuid, (*_, move) in self._moves.items():
            server = self._live(uuid)
            if not (server and server.task_state and _charges(server.specs)):
                continue
            if (
                move.kind == _EVACUATION
                or move.status in (*activity.ENDED, 'finished')
                or uuid in self._in_journal
                or move.changed + bookkeeping.QUIET_SECONDS > self._books.time
            ):
                continue
            ends = [
                self._hosts[name]
                for name in {move.source, move.destination}
                if name in self._hosts
            ]
            down = [host for host in ends if host.state == fleet.DOWN]
            if len(down) == 1 and len(ends) == 2:
                (other,) = (host for host in ends if host.name != down[0].name)
                fix = (
                    f'Its move from {move.source} to {move.destination} waits '
                    f'for {down[0].name}, which is down. Start nova-compute '
                    f'there. If that cannot be done, {_recover(other, uuid)}.'
                )
                yield Finding(UNENDED, other, uuid, fix)

    # What placement has.

    def _unused(
        self, consumer: str, held: list[Allocation]
    ) -> Iterator[Finding]:
        move, server = self._by_uuid.get(consumer), self._live(consumer)
        uuid = move.server if move else consumer
        is_known = bool(move) or uuid in self._books.servers
        for each in held:
            host = self._owners.get(each.provider)
            if host:
                is_own = bool(server and server.host == host.name)
                # A host that is down cannot let go of anything.
                can_tell = host.state != fleet.DOWN and (
                    is_known or self._books.whole
                )
            elif each.provider == self._shared.get(each.resource_class):
                is_own = bool(server and server.host)
                can_tell = bool(server) or self._books.whole
            else:
                continue
            paid_for = _charges(server.specs) if server and is_own else {}
            if (
                each.resource_class not in paid_for
                and can_tell
                and self._is_still(uuid, self._books.time)
                and (verdict := self._why_unused(consumer, each, is_own))
            ):
                yield Finding(
                    *(verdict[0], host, uuid, verdict[1]),
                    group=self._groups.get(each.resource_class),
                    size=each.used * _GIB,
                )

    def _why_unused(
        self, consumer: str, held: Allocation, is_own: bool
    ) -> tuple[str, str] | None:
        host = self._owners.get(held.provider)
        what = f'{held.used} GB of {held.resource_class}'
        what += f' on {host.name}' if host else ''
        delete = f'"{_ALLOCATION} delete {consumer}"'
        unset = f'{_ALLOCATION} unset --provider {held.provider}'
        if move := self._by_uuid.get(consumer):
            cause = f'Its migration is "{move.status}", and still has {what}.'
            if move.status in activity.ENDED:
                return UNUSED, f'{cause} Run {delete}.'
            source = self._hosts.get(move.source or '')
            first = (
                f'First {_recover(source, move.server)}. ' if source else ''
            )
            return UNENDED, f'{cause} {first}If that stays so, run {delete}.'
        server = self._live(consumer)
        if not (server and server.host):
            state = 'has no host' if server else 'is gone'
            return UNUSED, f'It {state}, and still has {what}. Run {delete}.'
        if is_own:
            return UNUSED, (
                f'It has {what}, and no disk in that group. Run "{unset} '
                f'--resource-class {held.resource_class} {consumer}".'
            )
        if host and self._is_evacuated(consumer, host):
            # Without its state, the host is most likely down.
            if host.state is None:
                return None
            return UNENDED, (
                f'It was evacuated, and still has {what}. Restart '
                'nova-compute there, which removes the old guest and disks.'
            )
        return UNUSED, (
            f'It is on {server.host}, and still has {what}. Run "{unset} '
            f'{consumer}".'
        )

    def _unpaid(self, server: activity.Server) -> Iterator[Finding]:
        host = self._hosts.get(server.host or '')
        if server.deleted or not server.launched:
            return
        if not (host and host.provider in self._providers):
            return
        charges = _charges(server.specs)
        for name, (group, gigabytes, shared) in charges.items():
            provider = self._shared.get(name) if shared else host.provider
            paid = sum(
                each.used
                for each in self._allocations.get(server.uuid, ())
                if (each.provider, each.resource_class) == (provider, name)
            )
            if paid >= gigabytes or not provider:
                continue
            if not self._is_still(server.uuid, self._books.time):
                return
            cause = f'It pays for {paid} of its {gigabytes} GB in {group}'
            cause += '.' if shared else f' on {host.name}.'
            if any(each.shared for each in charges.values()):
                # Nova's healing would look for that group on the host.
                fix = (
                    f'Run "{_ALLOCATION} set {server.uuid}" with '
                    f'"--allocation rp={provider},{name}={gigabytes}", and '
                    'with all else that its flavor takes; the host is '
                    f'rp={host.provider}.'
                )
            else:
                fix = (
                    'Run "nova-manage placement heal_allocations --instance '
                    f'{server.uuid} --force".'
                )
            yield Finding(
                *(UNPAID, host, server.uuid, f'{cause} {fix}', group),
                size=(gigabytes - paid) * _GIB,
            )


def _recover(host: fleet.Host, uuid: str) -> str:
    return f'run "nova-serials disk recover {uuid}" on {host.name}'


def _stuck(host: fleet.Host, entry: volume_reports.Entry) -> Finding:
    reason, recover = entry.reason.rstrip('.'), _recover(host, entry.name)
    fix = f'{reason}. If it stays so, {recover}.'
    return Finding(UNENDED, host, entry.name, fix)


def _stray(host: fleet.Host, uuid: str, server: activity.Server | None) -> str:
    if not server:
        why = 'It is gone'
    elif server.host == host.name:
        why = 'It has other disks now'
    else:
        why = f'It is on {server.host or "no host"}'
    return (
        f'{why}, and has left a volume on {host.name}. See "nova-serials '
        'volume orphans" there, and erase an orphan with --erase. For any '
        f'other state, {_recover(host, uuid)}.'
    )


def _lost(host: fleet.Host, entry: volume_reports.Entry) -> str:
    owner = naming.parse(entry.name).owner
    assert owner
    rebuild = _REBUILD.format(owner.instance)
    if entry.kind == volume_reports.MISSING:
        return f'{host.name} has no volume for its {owner.disk}. {rebuild}'
    cause = f'Its {owner.disk} on {host.name} is lost.'
    if owner.disk == names.ROOT:
        return f'{cause} Bring the drive back if you can. {rebuild}'
    return (
        f'{cause} Bring the drive back, or run "nova-serials volume recreate '
        f'{entry.name}" there.'
    )
