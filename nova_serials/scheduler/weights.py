"""The scheduler weigher."""

from collections.abc import Iterable
from collections.abc import Mapping
from collections.abc import Sequence
from typing import Any
from typing import NamedTuple

import nova.conf
from nova.scheduler import utils
from nova.scheduler import weights
from nova.scheduler.weights import affinity
import nova.weights

from nova_serials import conf
from nova_serials.flavors import flavor_specs
from nova_serials.flavors import room

CONF = nova.conf.CONF

conf.register_opts(CONF)

# By default Nova's weighers of RAM, CPU, disk, I/O, PCI and hypervisor version
# give one point each. One place in our order must be worth more than all six.
_POINTS_PER_PLACE = 10.0
# A failed build and a move to another cell cost a million points.
_MAX_POINTS = 100_000.0


class _Score(NamedTuple):
    #: The disks would have to wait for an erase.
    waits: bool
    value: float


class DiskGroupWeigher(weights.BaseHostWeigher):
    """Puts the hosts in order, by the ``schedulerStrategy`` of their groups.

    With binpack the least free space comes first, and with spreadout the most.
    A host on which the disks would wait for an erase comes after the others.
    Points go by the place in that order, because one disk is too small a share
    of a large group to count beside Nova's weighers.
    """

    # With these bounds, Nova's normalization leaves our points as they are.
    minval = 0.0
    maxval = 1.0

    def __init__(self) -> None:
        self._soft_policies = _enabled(
            affinity.ServerGroupSoftAffinityWeigher,
            affinity.ServerGroupSoftAntiAffinityWeigher,
        )

    def weight_multiplier(self, host_state: Any) -> Any:
        return utils.get_weight_multiplier(
            host_state,
            'disk_group_weight_multiplier',
            CONF.grouped_disks.weight_multiplier,
        )

    def weigh_objects(
        self, weighed_obj_list: Sequence[Any], weight_properties: Any
    ) -> list[float]:
        hosts, spec = weighed_obj_list, weight_properties
        needs = _needs(spec)
        multipliers = [self.weight_multiplier(h.obj) for h in hosts if needs]
        if not any(multipliers):
            return [0.0] * len(hosts)
        return _points(
            [_score(host.obj, needs) for host in hosts],
            self._affinities(hosts, spec),
            multipliers,
        )

    def _weigh_object(self, obj: Any, weight_properties: Any) -> float:
        return _score(obj, _needs(weight_properties)).value

    def _affinities(self, hosts: Sequence[Any], spec: Any) -> list[float]:
        """Return Nova's points for the soft policy of the server's group."""
        points = [0.0] * len(hosts)
        if 'instance_group' in spec and spec.instance_group:
            for weigher in self._soft_policies:
                for i, weight in enumerate(_normalized(weigher, hosts, spec)):
                    multiplier = weigher.weight_multiplier(hosts[i].obj)
                    points[i] += weight * multiplier
        return points


def _enabled(*wanted: type) -> list[Any]:
    classes = weights.HostWeightHandler().get_matching_classes(
        CONF.filter_scheduler.weight_classes
    )
    return [each() for each in classes if issubclass(each, wanted)]


def _normalized(weigher: Any, hosts: Sequence[Any], spec: Any) -> list[float]:
    raw = weigher.weigh_objects(hosts, spec)
    return list(nova.weights.normalize(raw, weigher.minval, weigher.maxval))


def _points(
    scores: Iterable[_Score],
    affinities: Sequence[float],
    multipliers: Sequence[float],
) -> list[float]:
    """Order the hosts by the tenant's soft policy, a wait, and the score."""
    if len(set(affinities)) > 1 and len(set(multipliers)) > 1:
        # Unequal multipliers would upset the order, and overrule the tenant.
        return [0.0] * len(multipliers)
    # A negative multiplier reverses only the strategy.
    sign = -1 if multipliers[0] < 0 else 1
    keys = [
        (sign * points, -sign * score.waits, score.value)
        for points, score in zip(affinities, scores, strict=True)
    ]
    places = {key: place for place, key in enumerate(sorted(set(keys)), 1)}
    highest = len(places) * max(map(abs, multipliers))
    step = min(_POINTS_PER_PLACE, _MAX_POINTS / highest)
    return [places[key] * step for key in keys]


def _needs(spec: Any) -> dict[str, room.Need]:
    try:
        return room.needs(spec)
    except flavor_specs.InvalidFlavor:
        return {}


def _score(host: Any, needs: Mapping[str, room.Need]) -> _Score:
    stats = room.stats_of(host)
    earlier = room.chosen_already(host)
    total, waits = 0.0, False
    try:
        for key, need in needs.items():
            total += need.score(stats[key], earlier) / len(needs)
            waits |= need.waits(stats.get(room.ready_key(key), ''), earlier)
    except (KeyError, ValueError):
        return _Score(waits=False, value=0.0)
    return _Score(waits, total)
