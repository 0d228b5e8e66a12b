"""Shared volumes whose server no cell has any more.

No host's directory can show that, since any host may have the server.
"""

from collections.abc import Callable
from collections.abc import Iterable
from collections.abc import Iterator

from nova_serials.db import cells
from nova_serials.db import servers
from nova_serials.groups import naming
from nova_serials.servers import orphans
from nova_serials.volumes import api
from nova_serials.volumes import overview as overviews


def find(
    volumes: api.Volumes, all_cells: Iterable[cells.Cell]
) -> list[orphans.Stray]:
    """Raise an error unless every shared group and every cell answers."""
    cluster = volumes.groups.settings().cluster
    # A server has its row before its volumes, so the cells are asked last.
    owned = [
        (owner, overviews.VolumeInfo.of_shared(entry, cluster))
        for group in volumes.shared.groups
        for record in volumes.shared.everything(group.name)
        for entry in record.entries
        if (owner := naming.owner_of(entry.name))
    ]
    census = servers.census(all_cells, {owner.instance for owner, _ in owned})
    return list(judge(owned, census, volumes.in_use))


def judge(
    owned: Iterable[tuple[naming.Owner, overviews.VolumeInfo]],
    census: servers.Census,
    in_use: Callable[[str], str | None],
) -> Iterator[orphans.Stray]:
    for owner, volume in owned:
        if owner.instance in census.alive:
            continue
        assert volume.entry
        host = volume.entry.host
        if owner.instance not in census.deleted and host not in census.hosts:
            state = orphans.UNSURE
            reason = f'no cell knows it or its host {host}; another cloud may'
        elif user := in_use(volume.name):
            state, reason = orphans.UNSURE, f'it is {user}'
        else:
            state, reason = orphans.ORPHAN, 'no cell has its server'
        yield orphans.Stray(volume, owner, state, reason)
