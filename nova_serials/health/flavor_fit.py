"""Why a flavor's grouped disks fit on no host, by what the hosts report."""

from collections.abc import Callable
from collections.abc import Mapping
from typing import NamedTuple

from nova_serials.flavors import fitting
from nova_serials.flavors import flavor_specs
from nova_serials.flavors import reports
from nova_serials.flavors import room
from nova_serials.health import fleet

_GIB = 1 << 30


class _Host(NamedTuple):
    """What the scheduler's filter sees, and the health of each group."""

    host: str
    stats: Mapping[str, object]
    takes_servers: bool
    groups: Mapping[str, reports.Health]


def obstacle(
    hosts: fleet.Fleet, asked: flavor_specs.FlavorDisks | None
) -> str | None:
    """Name the first condition that leaves no host, as Nova's log would."""
    used = (
        {g for g in asked.groups.values() if asked.gigabytes(g)}
        if asked
        else ()
    )
    if not (asked and used):
        return None
    needs = room.needs_of(asked)
    names = ' and '.join(sorted(used))

    def is_paid_for(host: _Host) -> bool:
        """Placement counts the room of a shared group, and not the filter."""
        return all(
            asked.gigabytes(name) * copies * _GIB
            <= (host.groups[name].free or 0)
            for name, copies in asked.shared.items()
        )

    def has_secret(host: _Host) -> bool:
        secrets = (host.groups[name].secret for name in used)
        return not (asked.encrypted and reports.MISSING in secrets)

    conditions: dict[str, Callable[[_Host], bool]] = {
        f'no host has all of {names}': lambda h: used <= h.groups.keys(),
        f'each host with {names} is down or disabled': lambda h: (
            h.takes_servers
        ),
        f'no host can use {names}, or has its secret and copies': lambda h: (
            has_secret(h)
            and fitting.opens(h, asked)
            and fitting.has_the_copies(h, asked)
        ),
        f'no host has room for its disks in {names}': lambda h: (
            fitting.has_room(h, needs) and is_paid_for(h)
        ),
    }
    left = [
        _Host(
            host.name,
            host.stats,
            host.state not in (fleet.DOWN, fleet.DISABLED),
            {r.health.name.lower(): r.health for r in host.groups},
        )
        for host in hosts.hosts
        if not any(report.unreadable for report in host.groups)
    ]
    for cause, condition in conditions.items():
        if not (left := list(filter(condition, left))):
            return (
                f'It fits on no host now: {cause}. See "nova-serials group '
                'list --all-hosts"'
            )
    return None
