"""Telling placement, the scheduler and operators of this host's groups."""

import collections
from collections.abc import Callable
from collections.abc import Iterable
from collections.abc import Mapping
import dataclasses
import itertools
import os
import threading
import time
from typing import Any

from nova import context as nova_context
import nova.conf
from oslo_log import log as logging

from nova_serials import exceptions
from nova_serials.flavors import allocator
from nova_serials.flavors import flavor_specs
from nova_serials.flavors import reports
from nova_serials.flavors import room
from nova_serials.flavors import sharing
from nova_serials.groups import model
from nova_serials.groups import naming
from nova_serials.groups.pools import space
from nova_serials.host import mounts
from nova_serials.host.devices import lvm
from nova_serials.moves.drives import sweeper
from nova_serials.servers import disk_lists
from nova_serials.servers import lost_disks
from nova_serials.virt import compat
from nova_serials.virt.grouped import ledger
from nova_serials.virt.grouped import providers
from nova_serials.virt.grouped import shared_room
from nova_serials.virt.grouped import shared_upkeep
from nova_serials.volumes import api
from nova_serials.volumes import eraser
from nova_serials.volumes import overview as overviews
from nova_serials.volumes import summary

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)

_GIB = 1 << 30
_DISK_GB = 'DISK_GB'

Inventories = dict[str, dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Supply:
    """A group's gigabytes."""

    total: int = 0
    #: Free, or taken by disks that placement has charged for.
    offered: int = 0
    #: Of a group that may share its room, what its volumes take, and whose
    #: room it is: a file system's or a volume group's.
    filled: int = 0
    store: str | None = None
    #: The bytes in the offer that are taken, by server. The key is empty for
    #: those that have two copies here.
    held: Mapping[str, int] = dataclasses.field(default_factory=dict)
    #: The bytes that were rounded off the offer.
    spare: int = 0


def supply(group: model.Group, copies: Mapping[str, int | None]) -> Supply:
    """Size a group up. ``copies`` has the flavor's count for each mirror.

    Whatever else takes room is left out of the offer: replicas beyond that
    count, the rest of an exclusive drive, and volumes made by hand.
    """
    total = group.capacity.total // _GIB
    filled = sum(v.size for v in group.volumes if v.state != model.FOREIGN)
    closed = Supply(total, 0, -(-filled // _GIB), group.store or None)
    if not group.configured or group.broken:
        return closed
    group = space.later(group)
    charged = 0
    counted: dict[str, int] = {}
    held: dict[tuple[str, str], int] = collections.Counter()
    for volume in group.volumes:
        mirror = naming.mirror_of(volume.name)
        owner = naming.owner_of(mirror or volume.name)
        if volume.state in (model.LOST, model.STALE) or volume.unerasable:
            continue
        if mirror:
            counted[mirror] = counted.get(mirror, 0) + 1
            if counted[mirror] > (
                copies.get(mirror) or flavor_specs.MAX_REPLICAS
            ):
                continue
        if owner:
            charged += volume.size
            header = allocator.REPLICA_HEADER if mirror else 0
            held[owner.instance, owner.generation] += volume.size - header
    generations = collections.Counter(server for server, _ in held)
    by_server: dict[str, int] = collections.Counter()
    for (server, _), size in held.items():
        by_server[server if generations[server] == 1 else ''] += size
    available = group.capacity.free + charged
    offered = min(total, available // _GIB)
    return dataclasses.replace(
        closed,
        offered=offered,
        held=by_server,
        spare=available - offered * _GIB,
    )


def without_unpaid(offer: Supply, paid: Mapping[str, int]) -> Supply:
    """Take out of the offer what disks have beyond their allocations.

    ``paid`` has each consumer's gigabytes. A migration pays under its own
    name, so all that is not one server's for certain is added up.
    """
    alone = offer.held.keys() & paid.keys()
    balances = [offer.held[name] - paid[name] * _GIB for name in alone]
    balances.append(
        sum(offer.held[name] for name in offer.held.keys() - alone)
        - sum(paid[name] * _GIB for name in paid.keys() - alone)
    )
    unpaid = sum(max(balance, 0) for balance in balances)
    lost = max(-((offer.spare - unpaid) // _GIB), 0)
    return dataclasses.replace(offer, offered=max(offer.offered - lost, 0))


def shared_out(
    supplies: Mapping[str, Supply],
    used: Mapping[str, int],
    disk: dict[str, Any] | None,
    novas_store: str | None,
) -> Inventories:
    """Return the groups' inventories, and ``DISK_GB`` if it must make way."""
    result = {n: inventory(s, used.get(n, 0)) for n, s in supplies.items()}
    for store in {s.store for s in supplies.values()} - {None}:
        there = {
            name: sharing.Party(
                max(each.filled, used.get(name, 0)),
                max(each.offered - used.get(name, 0), 0),
            )
            for name, each in supplies.items()
            if each.store == store
        }
        novas = None
        if disk and store == novas_store:
            taken = used.get(_DISK_GB, 0)
            free = disk['total'] - disk['reserved'] - taken
            novas = sharing.Party(taken, free)
        share = sharing.share(list(there.values()), novas)
        for name, party in there.items():
            result[name]['reserved'] += max(party.free - share, 0)
        if disk and novas:
            ours = sum(p.taken + min(p.free, share) for p in there.values())
            reserved = disk['reserved'] + min(ours, max(novas.free, 0))
            result[_DISK_GB] = disk | {'reserved': reserved}
    return result


def inventory(offer: Supply, used: int) -> dict[str, Any]:
    return providers.inventory(offer.total, offer.offered, used)


class Reporter:
    """Nothing that goes wrong with a group gets past this class."""

    def __init__(self, driver: Any, volumes: api.Volumes) -> None:
        self._driver = driver
        self._volumes = volumes
        self._host = CONF.host
        self._applied: model.GroupsFile | None = None
        self._applied_at = 0.0
        self.eraser = eraser.Eraser(volumes, self.changed)
        self.sweeper = sweeper.Sweeper(volumes)
        self._ledger = ledger.Ledger(driver)
        self._shared = shared_room.SharedRoom(driver, volumes)
        self._upkeep = shared_upkeep.SharedUpkeep(driver, volumes)
        self._surveying = threading.Lock()
        self._publishing = threading.Lock()
        # It orders the changes and the beginnings of their reports.
        self._clock = itertools.count()
        self._published_at = -1
        # These are kept, so that Nova's claims never wait for the drives.
        self._supplies: dict[str, Supply] = {}
        self._room: dict[str, str] = {}
        self._shared_groups: list[model.Group] = []
        self._health: list[reports.Health] = []
        self._reported: set[str] = set()

    def periodic_stats(
        self, tidy: Callable[[overviews.Overview, bool], None]
    ) -> dict[str, str]:
        """:param tidy: gets the overview, and whether this was a rescan."""
        if self._volumes.groups.enabled:
            self.sweeper.start()
            rescanned = False
            try:
                rescanned = self._rescan_if_due()
            except exceptions.Error as error:
                LOG.error('Cannot rescan the disk groups: %s', error)
            overview = self._survey()
            if rescanned:
                listed = (g.name for g in overview.groups if g.configured)
                for names in flavor_specs.collisions(listed):
                    LOG.error('%s', flavor_specs.describe_collision(names))
            tidy(overview, rescanned)
            upkeep = self._upkeep
            for follow in upkeep.for_this_host, upkeep.for_lost_hosts:
                try:
                    if follow(overview):
                        self._survey()
                except exceptions.Error as error:
                    LOG.warning('Cannot follow the shared disks: %s', error)
                except Exception:
                    LOG.exception('Cannot follow the shared disks.')
            self._shared.offer(self._shared_groups)
            if overview.groups:
                self._ledger.examine()
        return self._stats()

    def _stats(self) -> dict[str, str]:
        keyed = self._driver._grouped.keys.keyed_groups
        health = (
            each._replace(offered=False)
            if each.name in self._shared.obstacles
            else each
            for each in map(self._ledger.with_secret, self._health)
        )
        shared = self._shared.stats(self._shared_groups, keyed)
        volumes = self._ledger.stats()
        return self._room | shared | reports.items(health) | volumes

    def changed(self) -> None:
        """Report now, so that the scheduler need not wait a minute.

        A report keeps Nova's claims waiting, so the changes that come during
        one share the next.
        """
        changed_at = next(self._clock)
        with self._publishing:
            if self._published_at > changed_at:
                return
            self._published_at = next(self._clock)
            try:
                self._survey()
                compat.publish_stats(self._driver, self._stats)
            except Exception:
                LOG.exception('The next periodic task will report the groups.')

    def add_inventories(
        self, provider_tree: Any, nodename: str, before: Iterable[str]
    ) -> None:
        self._shared.add_aggregates(
            provider_tree, nodename, self._shared_groups
        )
        # Placement refuses to drop a class that is allocated, and nova-compute
        # would not start; so that of a group which is gone stays, closed.
        supplies = {
            name: Supply()
            for name in before
            if name.startswith(flavor_specs.CLASS_PREFIX)
        }
        supplies |= {n: s for n, s in self._supplies.items() if s.total}
        if not supplies:
            return
        provider = provider_tree.data(nodename)
        paid = self._paid(provider.uuid)
        used = {name: sum(each.values()) for name, each in paid.items()}
        supplies = {
            name: without_unpaid(offer, paid.get(name, {}))
            for name, offer in supplies.items()
        }
        disk = provider.inventory.get(_DISK_GB)
        shares = any(each.store for each in supplies.values())
        novas = _novas_store() if shares else None
        ours = shared_out(supplies, used, disk, novas)
        provider_tree.update_inventory(nodename, provider.inventory | ours)

    def _paid(self, provider_uuid: str) -> dict[str, dict[str, int]]:
        """Return the allocations, by resource class and then by consumer."""
        client = self._driver.virtapi.reportclient
        found = client.get_allocations_for_resource_provider(
            nova_context.get_admin_context(), provider_uuid
        )
        paid: dict[str, dict[str, int]] = {}
        for consumer, allocation in found.allocations.items():
            for name, amount in allocation['resources'].items():
                paid.setdefault(name, {})[consumer] = amount
        return paid

    def _rescan_if_due(self) -> bool:
        file = self._volumes.groups.file
        waited = time.monotonic() - self._applied_at
        if file == self._applied and not 0 < file.scan_interval <= waited:
            return False
        plan = self._volumes.rescan()
        self._applied, self._applied_at = file, time.monotonic()
        for failure in plan.failures:
            LOG.error('%s', failure)
        return True

    def _log_once(self, overview: overviews.Overview) -> None:
        """Log each trouble when it begins, not on every periodic task."""
        troubles = [
            *(
                f'Disk group {group.name}: {group.problem}. See "nova-serials '
                'group show".'
                for group in overview.groups
                if group.problem
            ),
            *(lost_disks.describe(v.name, overview) for v in overview.lost),
            *(f'{path} {reason}.' for path, reason in overview.untrusted),
        ]
        for trouble in troubles:
            if trouble not in self._reported:
                LOG.error('%s', trouble)
        self._reported = set(troubles)

    def _survey(self) -> overviews.Overview:
        with self._surveying:
            began = int(time.time())
            try:
                overview = self._volumes.overview()
            except exceptions.Error as error:
                LOG.error('Cannot read the disk groups: %s', error)
                overview = overviews.Overview()
                # Or the host would leave the fleet's list when it matters.
                self._health = [each.unknown() for each in self._health]
                self._shared_groups = [
                    dataclasses.replace(group, broken=str(error))
                    for group in self._shared_groups
                ]
            else:
                self._log_once(overview)
                self._health = _health(overview)
                self._ledger.notice(overview, began)
                self._shared_groups = [
                    g for g in _distinct(overview.groups) if g.shared
                ]
            groups = [g for g in _distinct(overview.groups) if not g.shared]
            copies = _flavor_counts(groups)
            strategy = (self._applied or model.GroupsFile()).strategy
            self._supplies = {
                flavor_specs.resource_class(group.name): supply(group, copies)
                for group in groups
            }
            self._room = {
                key: text
                for group in groups
                for key, text in _room(overview, group, strategy).items()
            }
        self.eraser.notice(overview)
        return overview


def _room(
    overview: overviews.Overview, group: model.Group, strategy: str
) -> dict[str, str]:
    erasing = {backlog.drive for backlog in overview.backlogs}
    later = space.later(group)
    ready = space.ready(later, erasing)
    key = room.key(group.name)
    return {
        key: room.dumps(later.capacity, strategy),
        room.ready_key(key): ''
        if ready.capacity == later.capacity
        else room.dumps(ready.capacity, strategy),
    }


def _novas_store() -> str | None:
    if CONF.libvirt.images_type == 'lvm':
        return lvm.store(str(CONF.libvirt.images_volume_group))
    if CONF.libvirt.images_type == 'rbd':
        return None
    return mounts.room_of(CONF.instances_path)


def _health(overview: overviews.Overview) -> list[reports.Health]:
    offered = [g for g in _distinct(overview.groups) if g.configured]
    return summary.of(overview, offered, int(time.time()))


def _distinct(groups: Iterable[model.Group]) -> list[model.Group]:
    """Leave out the groups that a resource class would not name alone."""
    groups = list(groups)
    listed = [group.name.lower() for group in groups if group.configured]
    classes = [flavor_specs.resource_class(name) for name in listed]
    return [
        group
        for group in groups
        if classes.count(flavor_specs.resource_class(group.name))
        == int(group.configured)
    ]


def _flavor_counts(groups: Iterable[model.Group]) -> dict[str, int | None]:
    instances = {
        owner.instance
        for group in groups
        for volume in group.volumes
        if (owner := naming.owner_of(naming.mirror_of(volume.name) or ''))
    }
    counts: dict[str, int | None] = {}
    for instance in instances:
        for suffix in ('', disk_lists.SET_ASIDE):
            directory = os.path.join(CONF.instances_path, instance + suffix)
            try:
                disks = disk_lists.load(directory).values()
            except disk_lists.InvalidDiskList as error:
                LOG.warning('%s', error)
            else:
                counts |= {disk.name: disk.replicas for disk in disks}
    return counts
