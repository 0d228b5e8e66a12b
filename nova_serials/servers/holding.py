"""Which host may hold a server's shared disks, and which they are. No I/O."""

from collections.abc import Iterable
import dataclasses

from nova_serials.groups import naming
from nova_serials.groups import spec as specs
from nova_serials.groups.pools.shared import record as records
from nova_serials.servers import disk_lists

_UNDER_WAY = ('accepted', 'pre-migrating')
_FAILED = ('failed', 'error')


@dataclasses.dataclass(frozen=True)
class Evacuation:
    destination: str | None
    status: str


@dataclasses.dataclass(frozen=True)
class Whereabouts:
    """What Nova's database says of a server."""

    host: str | None
    deleted: bool = False
    rebuilding: bool = False
    #: Its latest migration, if that is an evacuation.
    evacuation: Evacuation | None = None


def may_take(host: str, server: Whereabouts, evacuating: bool) -> bool:
    """Tell whether a host may take the disks from another, and fence that.

    Nova names the old host until an evacuation has ended. When that host
    returns, it calls even an evacuation that still runs "completed".
    """
    last = server.evacuation
    if evacuating:
        return bool(
            last
            and last.destination == host
            and last.status not in _FAILED
            and not server.deleted
        )
    leaving = server.rebuilding and last and last.status in _UNDER_WAY
    return server.host == host and not (leaving or server.deleted)


def disks_in(entries: Iterable[records.Entry]) -> disk_lists.DiskList:
    """Return a server's present disks."""
    return _listed(e for e in entries if e.state == records.CURRENT)


def inherited(
    entries: Iterable[records.Entry], wanted: disk_lists.DiskList
) -> disk_lists.DiskList:
    """Return the disks that an evacuation keeps.

    One that is kept for a revert will do, if there is no other. One in a group
    that the flavor has left counts as such: the destination of that resize
    may have lacked the group, and could not say that it has replaced it.

    :param wanted: the flavor's disks on shared groups.
    """
    paid = {disk.group for disk in wanted.values()}
    filled = [e for e in entries if e.state != records.FILLING]
    spare = _listed(sorted(filled, key=lambda e: e.state == records.CURRENT))
    present = disks_in(e for e in filled if e.group.lower() in paid)
    return {name: spare[name] for name in spare if name in wanted} | present


def _listed(entries: Iterable[records.Entry]) -> disk_lists.DiskList:
    return {
        owner.disk: specs.VolumeSpec(
            e.name, e.group.lower(), e.guest_size, replicas=e.image.copies
        )
        for e in entries
        if (owner := naming.owner_of(e.name))
    }
