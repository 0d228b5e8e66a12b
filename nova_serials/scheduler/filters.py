"""The scheduler filter."""

import collections
from collections.abc import Iterable
from collections.abc import Mapping
import functools
from typing import Any

from nova import context as nova_context
from nova import exception
from nova import objects
from nova.scheduler import filters
from nova.scheduler import utils
from oslo_log import log as logging

from nova_serials.flavors import fitting
from nova_serials.flavors import flavor_specs
from nova_serials.flavors import offers
from nova_serials.flavors import room
from nova_serials.identity import size_record

LOG = logging.getLogger(__name__)


class DiskGroupFilter(filters.BaseHostFilter):
    """Passes the hosts that can have the flavor's grouped disks.

    They must fit on its drives. Placement counts the room of a shared group.
    """

    def filter_all(
        self, filter_obj_list: Iterable[Any], spec_obj: Any
    ) -> Iterable[Any]:
        if utils.request_is_rebuild(spec_obj):
            return filter_obj_list
        try:
            asked = room.disks_of(spec_obj.flavor)
            if not (asked and (asked.shared or room.needs(spec_obj))):
                return filter_obj_list
            if asked.shared:
                asked.accounting()
        except flavor_specs.InvalidFlavor as error:
            # A filter cannot tell the user why. The driver will.
            LOG.warning('%s', error, instance_uuid=spec_obj.instance_uuid)
            return [host for host in filter_obj_list if _has_groups(host)]
        needs = functools.cache(
            functools.partial(room.needs, spec_obj, grown=_grown(spec_obj))
        )
        hosts, cell = list(filter_obj_list), _cell(spec_obj)
        passed = [
            host
            for host in hosts
            if fitting.has_room(host, needs(1 + room.chosen_already(host)))
            and _shares(host, asked, cell)
        ]
        exact = [h for h in passed if fitting.has_the_copies(h, asked)]
        if exact or cell:
            # A server that moves keeps its copies, whatever is offered now.
            return exact or passed
        return [host for host in hosts if _is_paid_wrongly(host, asked)]

    def host_passes(self, host_state: Any, spec_obj: Any) -> bool:
        return bool(self.filter_all([host_state], spec_obj))


def _cell(spec: Any) -> Any:
    """Only the request of a server that exists names a cell."""
    there = 'requested_destination' in spec and spec.requested_destination
    return there.cell if there and 'cell' in there else None


def _grown(spec: Any) -> Mapping[str, int]:
    """Return the bytes of a moving server's grown disks, for each role."""
    if not (cell := _cell(spec)):
        return {}
    context = nova_context.get_admin_context()
    try:
        with nova_context.target_cell(context, cell) as in_cell:
            instance = objects.Instance.get_by_uuid(
                in_cell, spec.instance_uuid, ['system_metadata']
            )
    except exception.InstanceNotFound:
        return {}
    grown: dict[str, int] = collections.Counter()
    for name, size in size_record.load(instance.system_metadata).items():
        grown[flavor_specs.role_of(name)] += size
    return grown


def _has_groups(host: Any) -> bool:
    prefixes = (flavor_specs.PREFIX, offers.PREFIX)
    return any(key.startswith(prefixes) for key in room.stats_of(host))


def _shares(host: Any, asked: flavor_specs.FlavorDisks, cell: Any) -> bool:
    """A server with shared disks stays in its cell."""
    if asked.shared and cell and cell.uuid != host.cell_uuid:
        return False
    return fitting.opens(host, asked)


def _is_paid_wrongly(host: Any, asked: flavor_specs.FlavorDisks) -> bool:
    """Such a host refuses the build, and tells the user the right specs."""
    most = {
        group: max(offer.pools, default=0)
        for group in asked.groups.values()
        if (offer := fitting.offer(host, group)).copies
    }
    return asked.on(most) != asked
