"""Which host may hold a server's shared disks, and which they are. No I/O."""

from collections.abc import Container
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


def disks_in(
    entries: Iterable[records.Entry], wanted: Container[str] = ()
) -> disk_lists.DiskList:
    """Return a server's present disks.

    :param wanted: for these, one that is kept for a revert will do, if there
        is no other.
    """
    return {
        owner.disk: specs.VolumeSpec(
            e.name, e.group.lower(), e.guest_size, replicas=e.image.copies
        )
        for e in sorted(entries, key=lambda e: e.state == records.CURRENT)
        if (owner := naming.owner_of(e.name))
        and (
            e.state == records.CURRENT
            or (e.state == records.KEPT and owner.disk in wanted)
        )
    }
