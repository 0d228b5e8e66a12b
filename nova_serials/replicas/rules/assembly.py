"""Which replicas a stopped set may be started from. Pure.

md runs on any one member, so a majority proves nothing: the replica that
is missing may be the one that took the last writes. But md acknowledges a
write without a member only after the others' superblocks say that it failed.
"""

from collections.abc import Mapping
import dataclasses

from nova_serials.host.devices import mdadm
from nova_serials.replicas.rules import errors
from nova_serials.replicas.rules import model

#: The superblock of each replica that is present, by the replica's id.
Found = Mapping[str, mdadm.Superblock]


def guid_of(superblock: mdadm.Superblock) -> str:
    """Return what tells this copy of the data from any other."""
    return str(int(superblock.device_uuid[:16], 16))


def _genuine(record: model.ReplicaSet, found: Found) -> Found:
    guids = dict(record.status.known)
    return {
        replica_id: block
        for replica_id, block in found.items()
        if replica_id in record.states
        and block.array_uuid == record.uid
        and guids.get(replica_id, guid_of(block)) == guid_of(block)
    }


def _unfailed(record: model.ReplicaSet, found: Found) -> Found:
    return {i: b for i, b in found.items() if record.states[i] != model.FAILED}


def _newest(found: Found) -> mdadm.Superblock:
    # md counts down as well as up, so a failure can leave two counts equal.
    return max(found.values(), key=lambda b: (b.events, -len(b.active)))


def _peers(found: Found) -> Found:
    """Return the newest replica, and those that were keeping up with it."""
    if not found:
        return {}
    newest = _newest(found)
    # A power cut can come between two members' superblocks.
    return {
        replica_id: block
        for replica_id, block in found.items()
        if block.number in newest.active and block.events >= newest.events - 1
    }


def _whole(peers: Found) -> bool:
    """Tell whether nobody is absent who could have continued alone."""
    numbers = {block.number for block in peers.values()}
    return bool(peers) and _newest(peers).active <= numbers


def _usable(peers: Found) -> bool:
    return any(block.complete for block in peers.values())


def current(record: model.ReplicaSet, found: Found) -> list[str]:
    """Return the replicas that are shown to be current, or raise."""
    found = _unfailed(record, _genuine(record, found))
    peers = _peers(found)
    absent = [
        replica_id
        for replica_id, state in record.states.items()
        if state != model.FAILED and replica_id not in found
    ]
    others = {i: block for i, block in found.items() if i not in peers}
    if not _usable(peers) or (absent and not _whole(peers)):
        raise errors.NotCurrent(
            f'No replica of {record.name} can be shown to be current, since '
            f'the last writes may be on {", ".join(absent) or "another"}, '
            'which is missing; bring its drive back, or accept the loss with '
            f'"nova-serials replica start {record.name} --force"'
        )
    if _whole(_peers(others)):
        raise errors.NotCurrent(
            f'The replicas of {record.name} were used apart, and differ; '
            'detach the drives of those to discard, and run "nova-serials '
            f'replica start {record.name} --force"'
        )
    return sorted(peers)


def unchanged(
    record: model.ReplicaSet, found: Found, at_stop: Mapping[str, int]
) -> list[str]:
    """Return the replicas that are just as a clean stop has left them."""
    found = _unfailed(record, _genuine(record, found))
    peers = _peers(found)
    # A start counts up, and so does a replica that has continued elsewhere.
    same = all(at_stop.get(i) == block.events for i, block in peers.items())
    return sorted(peers) if same and _usable(peers) else []


def without_missing(record: model.ReplicaSet, found: Found) -> list[str]:
    """Return the newest replicas, unless some are known to be out of date."""
    found = _unfailed(record, _genuine(record, found))
    peers = _peers(found)
    others = {i: block for i, block in found.items() if i not in peers}
    used_apart = _whole(_peers(others))
    return sorted(peers) if _usable(peers) and not used_apart else []


def best(record: model.ReplicaSet, found: Found) -> list[str]:
    """Return the newest replicas that are here, current or not."""
    found = _genuine(record, found)
    complete = {i: block for i, block in found.items() if block.complete}
    peers = _peers(_unfailed(record, complete) or complete)
    if not peers:
        raise errors.NotCurrent(
            f'No whole replica of {record.name} is present; bring a drive '
            'back, or delete the volume'
        )
    return sorted(peers)


def only(
    record: model.ReplicaSet, chosen: list[str], now: float, sure: bool
) -> model.ReplicaSet:
    """Return a record in which no other replica can ever be current.

    :param sure: the chosen ones are proved to have every write.
    """
    left_out = sorted(record.states.keys() - set(chosen))
    for replica_id in record.states:
        state = model.HEALTHY if replica_id in chosen else model.FAILED
        record = record.with_replica(replica_id, state=state)
    # By the clock, so that the later of two forced starts wins.
    record = dataclasses.replace(record, epoch=max(record.epoch + 1, int(now)))
    if sure:
        return record.with_event(
            now,
            model.WARNING,
            'ReplicaFailed',
            f'Started without {", ".join(left_out)} after a clean stop, and '
            'no write is lost; remove what has failed, and add a replica',
        )
    return record.with_event(
        now,
        model.WARNING,
        'Forced',
        f'Started by force from {", ".join(chosen)}; writes that only other '
        'replicas had are lost',
    )
