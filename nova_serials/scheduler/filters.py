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

from nova_serials.flavors import flavor_specs
from nova_serials.flavors import room
from nova_serials.identity import size_record

LOG = logging.getLogger(__name__)


class DiskGroupFilter(filters.BaseHostFilter):
    """Passes the hosts on whose drives the flavor's grouped disks fit."""

    def filter_all(
        self, filter_obj_list: Iterable[Any], spec_obj: Any
    ) -> Iterable[Any]:
        if utils.request_is_rebuild(spec_obj):
            return filter_obj_list
        try:
            if not room.needs(spec_obj):
                return filter_obj_list
        except flavor_specs.InvalidFlavor as error:
            # A filter cannot tell the user why. The driver will.
            LOG.warning('%s', error, instance_uuid=spec_obj.instance_uuid)
            return [host for host in filter_obj_list if _has_groups(host)]
        needs = functools.cache(
            functools.partial(room.needs, spec_obj, grown=_grown(spec_obj))
        )
        return [
            host
            for host in filter_obj_list
            if _fits(host, needs(1 + room.chosen_already(host)))
        ]

    def host_passes(self, host_state: Any, spec_obj: Any) -> bool:
        return bool(self.filter_all([host_state], spec_obj))


def _grown(spec: Any) -> Mapping[str, int]:
    """Return the bytes of a moving server's grown disks, for each role."""
    # Only the request of a server that exists names a cell.
    there = 'requested_destination' in spec and spec.requested_destination
    if not (there and 'cell' in there and there.cell):
        return {}
    context = nova_context.get_admin_context()
    try:
        with nova_context.target_cell(context, there.cell) as in_cell:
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
    return any(
        key.startswith(flavor_specs.PREFIX) for key in room.stats_of(host)
    )


def _fits(host: Any, needs: Mapping[str, room.Need]) -> bool:
    stats = room.stats_of(host)
    for key, need in needs.items():
        try:
            if key not in stats or not need.fits(stats[key]):
                return False
        except ValueError as error:
            LOG.warning(
                'Cannot read %s of host %s (%s); upgrade nova-serials on the '
                'scheduler.',
                key,
                host.host,
                error,
            )
            return False
    return True
