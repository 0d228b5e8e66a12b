"""The room in a host's groups, on its way from the driver to the scheduler.

Each group is one item of the compute node's ``stats``::

    disk_group:fast = 1;<strategy>;<free MiB>;<sure MiB>;<capacity>

Most questions are answered by the two numbers, without parsing the capacity.
The room includes what is being erased. While that makes a difference, the item
``disk_group_ready:fast`` has the same form, and only the room that needs no
wait. Otherwise it is empty.
"""

from collections.abc import Iterable
from collections.abc import Mapping
import dataclasses
import functools
from typing import Any

from nova_serials.flavors import allocator
from nova_serials.flavors import flavor_specs

_FORMAT = '1'
# So many volumes surely fit on a drive that counts towards "sure".
_SURE_VOLUMES = 16

Requests = tuple[allocator.Request, ...]


def key(group: str) -> str:
    return flavor_specs.PREFIX + group.lower()


def ready_key(group_key: str) -> str:
    return group_key.replace(':', '_ready:', 1)


def dumps(capacity: allocator.Capacity, strategy: str) -> str:
    roomy = tuple(
        drive
        for drive in capacity.drives
        if drive.slots is None or drive.slots >= _SURE_VOLUMES
    )
    sure = allocator.Capacity(0, capacity.pooled, roomy).largest
    return (
        f'{_FORMAT};{strategy};{capacity.free // allocator.MIB};'
        f'{sure // allocator.MIB};{capacity.dumps()}'
    )


def capacity_of(text: str) -> allocator.Capacity:
    """Raise ValueError for a text that cannot be read."""
    _, _, _, capacity = _fields(text)
    return allocator.Capacity.loads(capacity)


def request(
    size: int, exclusive: bool, replica_count: int | None
) -> allocator.Request:
    if not replica_count:
        return allocator.Request(size, exclusive)
    return allocator.Request(
        size + allocator.REPLICA_HEADER, exclusive, replica_count, True
    )


class Need:
    """What one or more instances ask of one group.

    The methods raise ValueError for a text that they cannot read.
    """

    def __init__(self, requests: Iterable[allocator.Request]) -> None:
        # The driver creates the largest first, too.
        self.requests = tuple(sorted(requests, reverse=True))
        self._mib = (
            sum(r.size * r.copies for r in self.requests) // allocator.MIB
        )
        self._simple = len(self.requests) <= _SURE_VOLUMES and not any(
            r.exclusive or r.single_drive for r in self.requests
        )

    def fits(self, text: str) -> bool:
        _, free, sure, capacity = _fields(text)
        if self._mib > int(free):
            return False
        if self._simple and self._mib <= int(sure):
            return True
        return _fits(capacity, self.requests)

    def waits(self, ready: str, earlier: int = 0) -> bool:
        """Tell whether the disks would have to wait for an erase."""
        return bool(ready) and not Need(self.requests * (earlier + 1)).fits(
            ready
        )

    def score(self, text: str, earlier: int = 0) -> float:
        """Return 0 to 1, the higher the better by the host's strategy.

        The host has been chosen for ``earlier`` such instances since it
        reported.
        """
        strategy, reported, _, capacity = _fields(text)
        free = int(reported)
        if earlier:
            # An exclusive disk takes more than its size.
            left = allocator.remaining(
                allocator.Capacity.loads(capacity), self.requests * earlier
            )
            free = left.free // allocator.MIB if left else 0
        taken = self._mib / max(free, self._mib)
        return taken if strategy == 'binpack' else 1 - taken


def needs(
    spec: Any, instances: int = 1, grown: Mapping[str, int] | None = None
) -> dict[str, Need]:
    """Return what a request spec needs of each local group, by its key.

    The scheduler is not told how the ephemeral space is split, and takes it
    for one disk.

    :param grown: for each role, the bytes of its disks that have grown.
    """
    asked = disks_of(spec.flavor)
    if asked is None:
        return {}
    if grown:
        sizes = {
            role: mib and max(mib, grown.get(role, 0) // allocator.MIB)
            for role, mib in asked.sizes.items()
        }
        asked = dataclasses.replace(asked, sizes=sizes)
    return needs_of(asked, instances, 'is_bfv' in spec and spec.is_bfv)


def needs_of(
    asked: flavor_specs.FlavorDisks,
    instances: int = 1,
    from_volume: bool = False,
) -> dict[str, Need]:
    requests: dict[str, list[allocator.Request]] = {}
    for role, group in asked.groups.items():
        size = 0 if group in asked.shared else asked.stored_size(role)
        if size and not (from_volume and role == flavor_specs.ROOT):
            requests.setdefault(key(group), []).extend(
                [request(size, asked.exclusive, asked.replicas)] * instances
            )
    return {name: Need(each) for name, each in requests.items()}


def stats_of(host: Any) -> Mapping[str, str]:
    # A host that has not reported yet lacks the attribute.
    return getattr(host, 'stats', {})


def chosen_already(host: Any) -> int:
    """Count this request's earlier instances that went to the host."""
    reported = int(stats_of(host).get('num_instances', 0))
    return max(0, int(host.num_instances) - reported)


def disks_of(flavor: Any) -> flavor_specs.FlavorDisks | None:
    if 'extra_specs' not in flavor:
        return None
    return flavor_specs.parse(
        flavor.extra_specs, flavor.root_gb, flavor.ephemeral_gb, flavor.swap
    )


def _fields(text: str) -> list[str]:
    version, *fields = text.split(';', 4)
    if version != _FORMAT:
        raise ValueError(f'format {version!r} is unknown')
    return fields


@functools.lru_cache(maxsize=1 << 15)
def _fits(capacity: str, requests: Requests) -> bool:
    return allocator.fits(allocator.Capacity.loads(capacity), requests)
