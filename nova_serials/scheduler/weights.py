"""The scheduler weigher."""

from collections.abc import Mapping
from collections.abc import Sequence
from typing import Any

import nova.conf
from nova.scheduler import utils
from nova.scheduler import weights

from nova_serials import conf
from nova_serials.groups import flavors
from nova_serials.scheduler import room

CONF = nova.conf.CONF

conf.register_opts(CONF)


class DiskGroupWeigher(weights.BaseHostWeigher):
    """Scores each host by the ``schedulerStrategy`` of its groups file.

    For binpack that is the share of the group's free space that the request
    would take, and for spreadout the share that it would leave.
    """

    minval = 0.0
    maxval = 1.0

    def weight_multiplier(self, host_state: Any) -> Any:
        return utils.get_weight_multiplier(
            host_state,
            'disk_group_weight_multiplier',
            CONF.grouped_disks.weight_multiplier,
        )

    def weigh_objects(
        self, weighed_obj_list: Sequence[Any], weight_properties: Any
    ) -> list[float]:
        needs = _needs(weight_properties)
        return [_score(host.obj, needs) for host in weighed_obj_list]

    def _weigh_object(self, obj: Any, weight_properties: Any) -> float:
        return _score(obj, _needs(weight_properties))


def _needs(spec: Any) -> dict[str, room.Need]:
    try:
        return room.needs(spec)
    except flavors.InvalidFlavor:
        return {}


def _score(host: Any, needs: Mapping[str, room.Need]) -> float:
    total = 0.0
    try:
        for key, need in needs.items():
            total += need.score(host.stats[key]) / len(needs)
    except (AttributeError, KeyError, ValueError):
        return 0.0
    return total
