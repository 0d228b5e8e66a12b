"""Each group of an overview in a few numbers, for the list of every host."""

import collections
from collections.abc import Collection

from nova_serials.flavors import reports
from nova_serials.groups import model
from nova_serials.replicas.rules import model as sets
from nova_serials.volumes import overview as overviews


def of(
    overview: overviews.Overview, offered: Collection[model.Group], time: int
) -> list[reports.Health]:
    lost = collections.Counter(v.group.lower() for v in overview.lost)
    degraded = collections.Counter(
        m.group.lower() for m in overview.mirrors if _is_degraded(m)
    )

    def health(group: model.Group) -> reports.Health:
        capacity = group.capacity
        return reports.Health(
            time=time,
            name=group.name,
            policy=group.policy,
            state=group.state,
            offered=group in offered,
            total=capacity.total,
            free=capacity.free,
            largest=group.largest,
            empty_disks=capacity.empty_disks,
            to_erase=group.stock.to_remove
            + sum(overview.backlog(d.id).size for d in group.drives),
            lost_volumes=lost[group.name.lower()],
            degraded_mirrors=degraded[group.name.lower()],
        )

    return list(map(health, overview.groups))


def _is_degraded(mirror: sets.ReplicaSet) -> bool:
    if mirror.lost or mirror.status.phase in (sets.INIT, sets.DELETING):
        return False
    if mirror.device:
        return overviews.VolumeInfo.of(mirror).state != model.READY
    # Every replica of a stopped mirror is offline, and that is no fault.
    sound = {
        replica.id
        for replica in mirror.status.replicas
        if replica.disk and replica.state != sets.FAILED
    }
    return mirror.differs or not sound >= sets.ids(mirror.spec.known)
