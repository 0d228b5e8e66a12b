"""What a host tells operators of its groups, through the node's ``stats``.

Beside its room (see ``room``), each group has one item that no scheduler
reads. It is a JSON list of the format's number and the fields of ``Health``::

    disk_group_health:fast = [1,1767225600,"fast","RAW","ok",true,...]

A later release may append fields and keep the number.
"""

from collections.abc import Iterable
from collections.abc import Mapping
import json
import typing

from nova_serials.flavors import flavor_specs
from nova_serials.flavors import offers
from nova_serials.flavors import room

#: Schedulers take each key that starts with "disk_group:" for room.
HEALTH_PREFIX = 'disk_group_health:'
#: The states of a secret. One that is damaged or wrong counts as missing.
OK = 'ok'
MISSING = 'missing'
UNUSED = 'unused'
_UNKNOWN = 'unknown'
_FORMAT = 1


class Health(typing.NamedTuple):
    """Sizes are bytes, as "group list" has them. None is "not known"."""

    #: When the host read the drives, in seconds since 1970. The row's own time
    #: will not do: Nova skips a write that changes nothing, and a claim writes
    #: the old stats again.
    time: int | None
    name: str
    policy: str | None = None
    state: str | None = None
    #: The groups file offers it to flavors.
    offered: bool | None = None
    total: int | None = None
    free: int | None = None
    largest: int | None = None
    empty_disks: int | None = None
    to_erase: int | None = None
    lost_volumes: int | None = None
    degraded_mirrors: int | None = None
    cordoned_disks: int | None = None
    #: The host's, or a shared group's own.
    secret: str | None = None

    def unknown(self) -> 'Health':
        """Return what stays true when the drives can no longer be read."""
        return Health(
            self.time, self.name, self.policy, _UNKNOWN, self.offered
        )


_TYPES = tuple(typing.get_type_hints(Health).values())


class Report(typing.NamedTuple):
    health: Health
    #: The scheduler's item, unless there is none that this release can read.
    room_item: str | None
    #: Some of it is damaged, or from a newer release.
    unreadable: bool
    #: None unless the group is shared.
    offer: offers.Offer | None = None

    def fits(self, need: room.Need) -> bool:
        """Answer as the scheduler does."""
        if self.offer:
            size = sum(request.size for request in need.requests)
            return bool(self.offer.copies) and size <= (
                self.health.largest or 0
            )
        try:
            return self.room_item is not None and need.fits(self.room_item)
        except ValueError:
            return False


def items(groups: Iterable[Health]) -> dict[str, str]:
    # Of two groups with one name, the one that flavors get is written last.
    return {
        HEALTH_PREFIX + health.name.lower(): json.dumps(
            [_FORMAT, *health], separators=(',', ':')
        )
        for health in sorted(groups, key=lambda health: bool(health.offered))
    }


def read(stats: Mapping[str, object]) -> list[Report]:
    """Return each group of a host, in order of name."""
    names = {
        key.partition(':')[2]
        for key in stats
        if key.startswith((flavor_specs.PREFIX, HEALTH_PREFIX))
    }
    return [_report(name, stats) for name in sorted(names)]


def _report(name: str, stats: Mapping[str, object]) -> Report:
    health, text, unreadable = Health(None, name), None, False
    if room.key(name) in stats:
        try:
            text = str(stats[room.key(name)])
            capacity = room.capacity_of(text)
        except ValueError:
            text, unreadable = None, True
        else:
            health = health._replace(
                total=capacity.total,
                free=capacity.free,
                largest=capacity.largest,
                empty_disks=capacity.empty_disks,
            )
    if HEALTH_PREFIX + name in stats:
        try:
            health = _health(str(stats[HEALTH_PREFIX + name]))
        except (TypeError, ValueError):
            unreadable = True
    try:
        return Report(health, text, unreadable, offers.find(stats, name))
    except ValueError:
        return Report(health, text, True, offers.Offer())


def _health(text: str) -> Health:
    version, *fields = json.loads(text)
    if version != _FORMAT or not all(map(isinstance, fields, _TYPES)):
        raise ValueError(text)
    return Health(*fields[: len(_TYPES)])
