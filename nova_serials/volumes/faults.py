"""Which of a host's volumes are lost, degraded or on a failing drive. Pure."""

from typing import NamedTuple

from nova_serials.groups import model
from nova_serials.replicas.rules import model as sets
from nova_serials.volumes import overview as overviews

#: Its data cannot be read.
LOST = model.LOST
#: A mirror lacks a replica, or its replicas differ.
DEGRADED = 'degraded'
#: It is on a drive that has failed a write.
FAILING = 'failing'


class Fault(NamedTuple):
    volume: overviews.VolumeInfo
    #: The worst that applies, in the order above.
    state: str


def of(overview: overviews.Overview) -> list[Fault]:
    """Return the local volumes that have a fault.

    A deleted volume has none, and neither has the copy that a move fills. A
    broken group lists no volumes, so nothing is known of them.
    """
    degraded = {m.name for m in overview.mirrors if _is_degraded(m)}
    failing = {
        drive.disk
        for group in overview.groups
        for drive in group.drives
        if drive.failing
    }
    unused = (model.ERASING, model.STALE, model.FOREIGN, model.COPY)
    found = []
    for volume in overview.volumes:
        if volume.state in (*unused, sets.DELETING.lower()):
            continue
        if volume.state == model.LOST:
            found.append(Fault(volume, LOST))
        elif volume.name in degraded:
            found.append(Fault(volume, DEGRADED))
        elif not failing.isdisjoint(volume.disks):
            found.append(Fault(volume, FAILING))
    return found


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
