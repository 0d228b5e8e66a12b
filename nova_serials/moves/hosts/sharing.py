"""What a move between hosts does to the volumes that both hosts reach.

A disk that stays in its pool is not copied. In a cold move, the destination
takes a snapshot before its guest starts, and a revert rolls back to it. In a
live migration both hosts' QEMUs have the image open, until one host takes it.
"""

from collections.abc import Collection
from collections.abc import Sequence
import dataclasses

from nova_serials.groups.pools.shared import finding
from nova_serials.groups.pools.shared import lifecycle
from nova_serials.groups.pools.shared import record as records
from nova_serials.identity import names
from nova_serials.servers import disk_lists
from nova_serials.volumes import api
from nova_serials.volumes import gate


def staying(
    present: disk_lists.DiskList,
    entries: Collection[records.Entry],
    arriving: disk_lists.DiskList,
    paid: dict[str, int],
) -> disk_lists.DiskList:
    """Return the arriving disks that keep their volumes, in their new sizes.

    A disk keeps the copies that an operator has given it, unless the new
    flavor asks for another number than the old one.

    :param paid: by shared group, the copies of the old flavor.
    """
    found = {entry.name: entry for entry in entries}
    return {
        name: dataclasses.replace(new, name=old.name)
        for name, new in arriving.items()
        if (old := present.get(name)) and (entry := found.get(old.name))
        if (old.group, old.encrypted) == (new.group, new.encrypted)
        and new.replicas in (paid.get(old.group), entry.image.copies)
        # Swap is recreated in its new size.
        and (name != names.SWAP or new.size == entry.guest_size)
    }


@gate.privileged
def left_on(
    volumes: api.Volumes, hosts: Collection[str], group: str
) -> Sequence[records.Entry]:
    """Return the volumes that these hosts were the last to take."""
    with volumes.shared.pool(group) as pool:
        return [
            entry
            for host in hosts
            for record in pool.of_host(host)
            for entry in record.entries
            if entry.host == host
        ]


# Cold moves.


@dataclasses.dataclass(frozen=True)
class Ending:
    """One host's last step in a cold move."""

    server: str
    move: str
    #: The volumes that the move has replaced, or has made in vain.
    names: tuple[str, ...]
    #: No revert can follow, on either host.
    is_last: bool
    #: Nova has no task for the server, so no build is taking its volumes up.
    is_idle: bool


def unwanted(record: records.Record, ending: Ending, host: str) -> set[str]:
    """This may come late, after an evacuation or beside a later move."""

    def is_unwanted(entry: records.Entry) -> bool:
        named = entry.name in ending.names
        if entry.state == records.CURRENT:
            # The other host has no such group, and could not say so.
            return named and entry.host == host and ending.is_idle
        if entry.state != records.KEPT:
            return named
        if record.move == ending.move:
            return named or ending.is_last
        return named and not record.move

    return {entry.name for entry in record.entries if is_unwanted(entry)}


@gate.privileged
def begin(
    volumes: api.Volumes, server: str, move: str, groups: Collection[str]
) -> None:
    """Say which move keeps the volumes that are replaced from now on."""

    def begun(record: records.Record) -> records.Record:
        return dataclasses.replace(record, move=move * bool(record.entries))

    for group in groups:
        with volumes.shared.pool(group) as pool:
            lifecycle.change(pool, records.of_server(server), begun)


@gate.privileged
def grow(volumes: api.Volumes, name: str, size: int) -> None:
    if volumes.activate([name])[0].size < size:
        volumes.extend(name, size)


@gate.privileged
def end(volumes: api.Volumes, ending: Ending, group: str) -> None:
    """Retire what the move has left in a group."""

    def ended(record: records.Record) -> records.Record:
        record = record.without(unwanted(record, ending, pool.settings.host))
        if ending.is_last and record.move == ending.move:
            return dataclasses.replace(record, move='')
        return record

    with volumes.shared.pool(group) as pool:
        left = lifecycle.change(pool, records.of_server(ending.server), ended)
        for entry in left.entries:
            if ending.is_last and entry.snapshot == ending.move:
                lifecycle.keep_snapshot(pool, entry.name, '')


# Live migration.


@dataclasses.dataclass(frozen=True)
class Before:
    """A volume before the destination's QEMU opens it."""

    name: str
    term: int
    #: The source's addresses. Any other is the destination's.
    addresses: tuple[str, ...]


@gate.privileged
def look(volumes: api.Volumes, name: str) -> Before:
    with volumes.shared.pool_of(name) as pool:
        entry = lifecycle.get(pool, name)
        addresses = {*entry.addresses, *pool.clients(entry.image)}
    return Before(name, entry.term, tuple(sorted(addresses)))


@gate.privileged
def decide(
    volumes: api.Volumes,
    before: Before,
    arriving: bool,
    fence: bool,
    lost_host: str,
) -> None:
    """Let this host hold a volume, and leave its own QEMU alone.

    The new term keeps the other host from deciding otherwise.

    :param fence: the other host's QEMU is not known to have ended.
    :param lost_host: an operator has given it up, whatever it has decided.
    """

    def decided(entry: records.Entry) -> records.Entry:
        clients = pool.clients(entry.image)
        every = clients.union(entry.addresses)
        own = {a for a in every if (a in before.addresses) != arriving}
        if entry.term != before.term and entry.host != host:
            if entry.host != lost_host:
                raise entry.elsewhere()
            # It has fenced this host's QEMU.
            own = set()
        if fence:
            # These must not be the clients of a host that took it meanwhile.
            if (now := lifecycle.get(pool, entry.name)).term != entry.term:
                raise now.elsewhere()
            pool.fence(entry.images, every - own)
        # The record keeps only the last few.
        ranked = sorted(own, key=clients.__contains__)
        return entry.taken_by(host).opened_by(ranked)

    with volumes.shared.pool_of(before.name) as pool:
        host = pool.settings.host
        finding.note(pool.settings, before.name, pool.spec)
        lifecycle.update(pool, before.name, decided)
