"""Each group of an overview in a few numbers, for the list of every host."""

import collections
from collections.abc import Collection

from nova_serials.flavors import reports
from nova_serials.groups import model
from nova_serials.volumes import faults
from nova_serials.volumes import overview as overviews


def of(
    overview: overviews.Overview, offered: Collection[model.Group], time: int
) -> list[reports.Health]:
    counts = collections.Counter(
        (volume.group.lower(), state) for volume, state in faults.of(overview)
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
            lost_volumes=counts[group.name.lower(), faults.LOST],
            degraded_mirrors=counts[group.name.lower(), faults.DEGRADED],
            cordoned_disks=sum(drive.cordoned for drive in group.drives),
        )

    return list(map(health, overview.groups))
