"""The shared volumes that a host holds, held against the cell's database.

Each host looks after its own, and after those of the hosts that are down,
which may never return. The database is asked after the records, and a volume
changes only if no host has taken it since.
"""

import collections
from collections.abc import Iterable
from collections.abc import Mapping
import time
from typing import Any

from nova import context as nova_context
from nova import exception
from nova import objects
from nova import servicegroup
from nova.compute import vm_states
import nova.conf
from oslo_log import log as logging

from nova_serials.flavors import room
from nova_serials.groups import naming
from nova_serials.groups.pools.shared import record as records
from nova_serials.moves.hosts import sharing
from nova_serials.servers import payment
from nova_serials.virt.grouped import disks as group_disks
from nova_serials.volumes import api
from nova_serials.volumes import overview as overviews

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)

_SECONDS = 600
# In these, the flavor may not be that of the disks which the server will have.
_IN_DOUBT = (vm_states.ERROR, vm_states.RESIZED, vm_states.BUILDING)

#: By server and group.
_Held = Mapping[tuple[str, str], list[records.Entry]]


class SharedUpkeep:
    def __init__(self, driver: Any, volumes: api.Volumes) -> None:
        self._driver = driver
        self._volumes = volumes
        self._host = CONF.host
        self._next = 0.0

    def for_this_host(self, overview: overviews.Overview) -> bool:
        """Retire what servers have left, and note what the others pay.

        Tell whether a payment has changed.
        """
        if not (held := _sorted(v.entry for v in overview.shared if v.entry)):
            return False
        found = objects.InstanceList.get_by_host(
            nova_context.get_admin_context(), self._host, ['flavor']
        )
        here = {instance.uuid: instance for instance in found}
        self._clear_up({k: held[k] for k in held if k[0] not in here})
        changed = False
        for (uuid, _), entries in held.items():
            changed |= uuid in here and self._cover(here[uuid], entries)
        return changed

    def for_lost_hosts(self, overview: overviews.Overview) -> None:
        groups = [g.name for g in overview.groups if g.shared and not g.broken]
        if not groups or time.monotonic() < self._next:
            return
        self._next = time.monotonic() + _SECONDS
        lost = sorted(_lost_hosts() - {self._host})
        entries = [
            entry
            for group in (groups if lost else ())
            for entry in sharing.left_on(self._volumes, lost, group)
        ]
        context = nova_context.get_admin_context()
        for host in {entry.host for entry in entries}:
            held = _sorted(entry for entry in entries if entry.host == host)
            there = objects.InstanceList.get_uuids_by_host(context, host)
            self._clear_up({k: held[k] for k in held if k[0] not in there})

    def _clear_up(self, held: _Held) -> None:
        context = nova_context.get_admin_context().elevated(read_deleted='yes')
        for (uuid, _), entries in held.items():
            try:
                instance = objects.Instance.get_by_uuid(
                    context, uuid, ['flavor', 'migration_context']
                )
            except exception.InstanceNotFound:
                # Another cell or cloud may have it.
                continue
            names = [entry.name for entry in entries]
            with group_disks.logged(instance):
                if _is_unwanted(instance, entries[0]) and not any(
                    map(self._volumes.in_use, names)
                ):
                    self._driver._grouped.shared.discard(entries)
                    LOG.info('Retired %s.', names, instance=instance)

    def _cover(self, instance: Any, entries: list[records.Entry]) -> bool:
        # A migration pays for what it keeps.
        current = [each for each in entries if each.state == records.CURRENT]
        if instance.task_state or not current:
            return False
        right = payment.corrected(current, room.disks_of(instance.flavor))
        for old, new in zip(current, right, strict=True):
            if old != new:
                self._volumes.shared.swap(old, new)
        return right != current


def _sorted(entries: Iterable[records.Entry]) -> _Held:
    held = collections.defaultdict(list)
    for entry in entries:
        if owner := naming.owner_of(entry.name):
            held[owner.instance, entry.group].append(entry)
    return held


def _lost_hosts() -> set[str]:
    """Name those that are down, and those whose service is deleted."""
    services = objects.ServiceList.get_by_binary(
        nova_context.get_admin_context().elevated(read_deleted='yes'),
        'nova-compute',
        include_disabled=True,
    )
    is_up = servicegroup.API().service_is_up
    up = {s.host for s in services if not s.deleted and is_up(s)}
    return {service.host for service in services} - up


def _is_unwanted(instance: Any, entry: records.Entry) -> bool:
    if instance.deleted:
        return True
    if instance.task_state:
        return False
    if not instance.host:
        failed = instance.vm_state == vm_states.ERROR
        offloaded = instance.vm_state == vm_states.SHELVED_OFFLOADED
        return bool(offloaded or (failed and not instance.launched_at))
    if instance.migration_context or instance.vm_state in _IN_DOUBT:
        return False
    # A host without the group has ended a resize, and could not say so.
    asked = room.disks_of(instance.flavor)
    paid = asked.shared if asked else {}
    return instance.host != entry.host and entry.group.lower() not in paid
