"""Seeing a delete whose row Nova has archived before any host has read it.

No nova-compute hears of the delete of a server that is shelved, or whose host
is down. But such a server cannot leave the cell either. So each host remembers
those of a few others, and takes one that has vanished for deleted.
"""

from collections.abc import Callable
from collections.abc import Mapping
from typing import Any

from nova import objects
from nova import servicegroup

from nova_serials.virt.grouped.moving import remains

#: Of the hosts that are up, and of those that are down.
_NEIGHBOURS = 3


def look(
    context: Any,
    host: str,
    before: Mapping[str, str],
    has_backups: Callable[[Any], bool],
) -> tuple[dict[str, str], list[str]]:
    """Return the servers to remember, and those that have vanished.

    :param before: each server's host at the last look; empty if it had none.
    """
    is_up = servicegroup.API().service_is_up
    services = objects.ServiceList.get_by_binary(
        context, 'nova-compute', include_disabled=True
    )
    up = {service.host for service in services if is_up(service)} | {host}
    down = {service.host for service in services} - up
    seen = {
        server.uuid: other
        for other in (*_after(host, up - {host}), *_after(host, down))
        for server in objects.InstanceList.get_by_host(
            context, other, ['flavor', 'system_metadata']
        )
        if has_backups(server)
    }
    gone = []
    for uuid in sorted(before.keys() - seen.keys()):
        server = remains.find(uuid)
        if server and not server.deleted:
            if not server.host:
                seen[uuid] = ''
        elif before[uuid] not in up:
            gone.append(uuid)
    return seen, gone


def _after(host: str, others: set[str]) -> list[str]:
    """The hosts stand in a ring, so each is watched by those before it."""
    return sorted(others, key=lambda name: (name < host, name))[:_NEIGHBOURS]
