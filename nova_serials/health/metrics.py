"""What each metric means, and its value in an overview. Pure."""

import collections
from collections.abc import Collection
from collections.abc import Iterable
from collections.abc import Iterator
from collections.abc import Mapping
import dataclasses

from nova_serials.backups import watching
from nova_serials.groups import model
from nova_serials.groups import naming
from nova_serials.groups.pools import space
from nova_serials.health import move_checks
from nova_serials.host.devices import smart
from nova_serials.replicas.rules import model as sets
from nova_serials.volumes import overview as overviews

PREFIX = 'nova_serials_'

#: A metric's name without the prefix, its labels, and its value.
Sample = tuple[str, dict[str, str], float]

#: Every metric is a gauge.
HELP = {
    'reading_fresh': '1 if the drives were read for this scrape, or 0 if the '
    'values are older or absent.',
    'reading_timestamp_seconds': 'When the reading of these values began, or '
    '0 if there is none.',
    'reading_duration_seconds': 'How long that reading took.',
    'reading_complete': '1 if that reading has all of this part.',
    'silent_disks': 'Disks that do not answer, in a group or not.',
    'untrusted_disks': 'Disks that are labelled for a group, but not trusted.',
    'group_state': '1 for the state that the group is in.',
    'group_configured': '1 if the groups file has the group for this host.',
    'group_size_bytes': 'The size of the drives that are present.',
    'group_free_bytes': 'Free space on the drives that take new volumes.',
    'group_available_bytes': 'Free space once retired volumes are erased.',
    'group_largest_volume_bytes': 'The largest volume that fits in the free '
    'space.',
    'group_empty_drives': 'Empty drives that take new volumes.',
    'shared_size_bytes': 'The capacity of a shared group, times copies. Each '
    "host gives the whole cloud's figure.",
    'shared_used_bytes': 'What its volumes take of that.',
    'shared_unpaid_bytes': 'The part of those for which no flavor pays.',
    'shared_removal_backlog_bytes': 'Deleted images that are not removed yet.',
    'pool_copies': 'The copies that the pool keeps, or 0 if that is unknown.',
    'pool_offered': '1 if the pool takes new volumes.',
    'shared_volume_copies': 'The copies of a shared volume of this host.',
    'shared_volume_changing': '1 while it gains or loses a copy.',
    'shared_volume_old_images': 'Its images from before such a change.',
    'drive_info': 'What is printed on the drive, and where it is attached.',
    'drive_state': '1 for the state that the drive is in.',
    'drive_cordoned': '1 if the drive is cordoned.',
    'drive_size_bytes': 'The space that volumes can use on the drive.',
    'drive_free_bytes': 'Free space on the drive.',
    'drive_erase_backlog_bytes': 'What is left to erase on the drive.',
    'drive_erase_rate_bytes_per_second': 'How fast the drive is being erased.',
    'drive_smart_passed': "1 if the drive's own verdict is good, or 0 if it "
    'says that it is failing.',
    'drive_smart_timestamp_seconds': 'When the drive said so.',
    'drive_wear_ratio': "The part of an SSD's rated writes that is used up.",
    'secret_usable': "1 if the host's secret, or that of this shared group, "
    'is there and is the right one. Only where it is needed.',
    'secret_rotating': "1 if a rotation of the host's secret has not ended.",
    'volumes': 'Volumes in this state. A mirror counts once.',
    'volume_info': "The volume's server, and the kernel's name of its device.",
    'volume_share_iops': 'The requests a second that are its share.',
    'volume_share_bytes_per_second': 'The bandwidth that is its share.',
    'orphaned_volumes': 'Volumes that a server has left on this host.',
    'orphaned_bytes': 'The size of those volumes.',
    'mirror_running': '1 if the mirror is started.',
    'mirror_replicas': 'Replicas that the mirror has, without new ones.',
    'mirror_healthy_replicas': 'Those among them that are healthy.',
    'mirror_writes_paused': '1 if writes are held for lack of a quorum.',
    'mirror_rebuild_progress_ratio': 'How far the slowest rebuild is. Only '
    'during a rebuild.',
    'mirror_check_failed': '1 if a check found replicas that differ or cannot '
    'read, and they still count.',
    'mirror_check_timestamp_seconds': 'When the last check ended, or began if '
    'it is unfinished.',
    'mirror_check_progress_ratio': 'How far the last check came.',
    'mirror_check_due_timestamp_seconds': 'When the watcher should check the '
    'mirror next.',
    'backup_timestamp_seconds': "The instant of the server's newest backup, "
    'or 0 if it has none.',
    'backup_interval_seconds': 'The time between backups that its flavor asks '
    'for.',
    'backup_due_timestamp_seconds': 'When it should have a newer backup.',
    'moves': 'Moves to another drive that have begun and not ended.',
    'move_running': '1 if a process works on the move, or 0 if it was '
    'interrupted.',
    'host_moves': 'Migrations and resizes that have not ended on this host.',
    'host_move_state': '1 for the state that such a move is in.',
}

# A state that nothing is in has a 0, so that its series does not come and go.
_GROUP_STATES = ('ok', 'empty', 'degraded', 'broken')
_SHARED_STATES = ('ok', 'degraded', 'unavailable')
_DRIVE_STATES = ('ok', 'failing', 'unusable', 'failed', 'missing')
_VOLUME_STATES = (
    *(model.READY, model.ERASING, model.LOST, model.STALE, model.COPY),
    *(model.FOREIGN, 'degraded', 'offline', 'init', 'deleting'),
    overviews.UNERASED,
)


@dataclasses.dataclass(frozen=True)
class Facts:
    overview: overviews.Overview
    #: None if they could not be looked for.
    orphans: Collection[overviews.VolumeInfo] | None = ()
    #: The volumes whose move has a process.
    moving: Collection[str] = ()
    #: Seconds from one check of a mirror to the next, or 0 for never.
    check_interval: int = 0
    #: The kernel's name for what holds each volume, by its ``device``.
    devices: Mapping[str, str] = dataclasses.field(default_factory=dict)
    backups: Collection[watching.Server] = ()
    #: By the id of the drive.
    health: Mapping[str, smart.Health] = dataclasses.field(
        default_factory=dict
    )
    #: Whether each is usable, by its shared group. The host's own has none.
    secrets: Mapping[str, bool] = dataclasses.field(default_factory=dict)
    rotating: bool = False
    #: None if the journal could not be read.
    host_moves: Collection[move_checks.Move] | None = ()


def samples(facts: Facts) -> Iterator[Sample]:
    overview = facts.overview
    yield from _completeness(facts)
    yield 'silent_disks', {}, len(overview.unresponsive)
    yield 'untrusted_disks', {}, len(overview.untrusted)
    for group in overview.groups:
        yield from _shared(group) if group.shared else _group(group)
        for drive in group.drives:
            yield from _drive(group, drive, overview.backlog(drive.id))
            if health := facts.health.get(drive.id):
                yield from _smart(group, drive, health)
    for name, usable in facts.secrets.items():
        yield 'secret_usable', {'group': name} if name else {}, usable
    if '' in facts.secrets:
        yield 'secret_rotating', {}, facts.rotating
    # A mirror's record keeps the spelling that its group had at first.
    spelled = {
        group.name.lower(): group.name
        for group in overview.groups
        if not (group.shared and group.broken)
    }
    yield from _volumes(facts, spelled)
    yield from _each_volume(facts, spelled)
    for entry in filter(None, (volume.entry for volume in overview.shared)):
        yield from _labelled(
            {'group': entry.group, 'volume': entry.name},
            {
                'shared_volume_copies': entry.image.copies,
                'shared_volume_changing': entry.change is not None,
                'shared_volume_old_images': len(entry.old),
            },
        )
    for mirror in overview.mirrors:
        name = spelled.get(mirror.group.lower(), mirror.group)
        labels = {'group': name, 'volume': mirror.name}
        yield from _labelled(labels, _mirror(mirror, facts.check_interval))
    for server in facts.backups:
        labels = {'server': server.uuid}
        yield 'backup_timestamp_seconds', labels, server.newest or 0
        if server.interval:
            yield 'backup_interval_seconds', labels, server.interval
            yield 'backup_due_timestamp_seconds', labels, server.due
    yield 'moves', {}, len(overview.moves)
    for move in overview.moves:
        yield 'move_running', {'volume': move.name}, move.name in facts.moving
    if facts.host_moves is not None:
        yield 'host_moves', {}, len(facts.host_moves)
        for each in facts.host_moves:
            yield from _host_move(each)


def _labelled(
    labels: dict[str, str], values: dict[str, float]
) -> Iterator[Sample]:
    return ((name, labels, value) for name, value in values.items())


def _state(
    name: str, labels: dict[str, str], states: Iterable[str], present: str
) -> Iterator[Sample]:
    return ((name, labels | {'state': s}, s == present) for s in states)


def _completeness(facts: Facts) -> Iterator[Sample]:
    overview = facts.overview
    # A mirror whose record cannot be read shows only as its replicas.
    mirrors = {
        naming.mirror_of(volume.name)
        for group in overview.groups
        for volume in group.volumes
        if volume.state == model.READY
    }
    parts = {
        'drives': not overview.unresponsive,
        # A shared group would raise this alert on every host at once.
        'groups': not any(g.broken and not g.shared for g in overview.groups),
        'mirrors': mirrors <= {None, *(m.name for m in overview.mirrors)},
        'orphans': facts.orphans is not None,
        'moves': facts.host_moves is not None,
    }
    for part, complete in parts.items():
        yield 'reading_complete', {'part': part}, complete


def _group(group: model.Group) -> Iterator[Sample]:
    # Drives can hold two groups of one name, each with its own policy.
    labels = {'group': group.name, 'policy': group.policy}
    yield from _state('group_state', labels, _GROUP_STATES, group.state)
    room = group.capacity
    yield from _labelled(
        labels,
        {
            'group_configured': group.configured,
            'group_size_bytes': room.total,
            'group_free_bytes': room.free,
            'group_available_bytes': space.later(group).capacity.free,
            'group_largest_volume_bytes': room.largest,
            'group_empty_drives': room.empty_disks,
        },
    )


def _shared(group: model.Group) -> Iterator[Sample]:
    """Its sizes have their own names, to keep them out of sums over hosts."""
    labels = {'group': group.name, 'policy': group.policy}
    yield from _state('group_state', labels, _SHARED_STATES, group.state)
    yield 'group_configured', labels, group.configured
    if group.broken:
        return
    yield from _labelled(
        {'group': group.name},
        {
            'shared_size_bytes': group.stock.total,
            'shared_used_bytes': group.stock.used,
            'shared_unpaid_bytes': group.stock.unpaid,
            'shared_removal_backlog_bytes': group.stock.to_remove,
        },
    )
    for place in group.places:
        yield from _labelled(
            {'group': group.name, 'pool': place.name},
            {'pool_copies': place.copies, 'pool_offered': not place.problem},
        )


def _drive(
    group: model.Group, drive: model.Drive, backlog: overviews.Backlog
) -> Iterator[Sample]:
    labels = {'group': group.name, 'drive': drive.id}
    yield 'drive_info', labels | vars(drive.hardware), 1
    yield from _state('drive_state', labels, _DRIVE_STATES, drive.state)
    yield from _labelled(
        labels,
        {
            'drive_cordoned': drive.cordoned,
            'drive_size_bytes': drive.size,
            'drive_free_bytes': sum(drive.gaps),
            'drive_erase_backlog_bytes': backlog.size,
            'drive_erase_rate_bytes_per_second': backlog.rate or 0,
        },
    )


def _smart(
    group: model.Group, drive: model.Drive, health: smart.Health
) -> Iterator[Sample]:
    labels = {'group': group.name, 'drive': drive.id}
    yield 'drive_smart_passed', labels, health.verdict == smart.PASSED
    yield 'drive_smart_timestamp_seconds', labels, health.time
    if health.wear is not None:
        yield 'drive_wear_ratio', labels, health.wear


def _host_move(move: move_checks.Move) -> Iterator[Sample]:
    labels = {
        'server': move.entry.server,
        'migration': move.entry.migration,
        'kind': move.entry.kind.value,
        'role': move.entry.role.value,
        'other_host': move.entry.other_host,
    }
    return _state('host_move_state', labels, move_checks.STATES, move.state)


def _volumes(facts: Facts, spelled: dict[str, str]) -> Iterator[Sample]:
    counts = collections.Counter(
        {(name, s): 0 for name in spelled.values() for s in _VOLUME_STATES}
    )
    counts.update(
        (spelled.get(volume.group.lower(), volume.group), volume.shown_state)
        for volume in facts.overview.volumes
    )
    for (name, state), count in counts.items():
        yield 'volumes', {'group': name, 'state': state}, count
    if facts.orphans is not None:
        # No host can tell those of a shared group by itself.
        groups = facts.overview.groups
        local = {group.name.lower() for group in groups if not group.shared}
        for lower, name in (e for e in spelled.items() if e[0] in local):
            sizes = [v.size for v in facts.orphans if v.group.lower() == lower]
            yield 'orphaned_volumes', {'group': name}, len(sizes)
            yield 'orphaned_bytes', {'group': name}, sum(sizes)


def _each_volume(facts: Facts, spelled: dict[str, str]) -> Iterator[Sample]:
    given = facts.overview.division().volumes
    # By name, since a series that comes twice fails the whole scrape.
    current = {
        volume.name: volume
        for volume in facts.overview.volumes
        if volume.state not in (model.ERASING, model.STALE, model.COPY)
    }
    for name, volume in current.items():
        group = spelled.get(volume.group.lower(), volume.group)
        labels = {'group': group, 'volume': name}
        owner = naming.owner_of(name)
        more = {
            'server': owner.instance if owner else '',
            'server_disk': owner.disk if owner else '',
            'device': facts.devices.get(volume.device or '', ''),
        }
        yield 'volume_info', labels | more, 1
        share = given.get(name)
        if share and share.iops:
            yield 'volume_share_iops', labels, share.iops
        if share and share.bandwidth:
            yield 'volume_share_bytes_per_second', labels, share.bandwidth


def _mirror(mirror: sets.ReplicaSet, interval: int) -> dict[str, float]:
    values: dict[str, float] = {
        'mirror_running': mirror.device is not None,
        'mirror_replicas': len(mirror.spec.known),
        'mirror_healthy_replicas': mirror.healthy,
        'mirror_writes_paused': mirror.status.paused,
        'mirror_check_failed': mirror.differs or mirror.cannot_read,
    }
    rebuilds = [
        replica.progress or 0
        for replica in mirror.status.replicas
        if replica.state in (sets.PENDING, sets.REBUILDING)
    ]
    if rebuilds and mirror.device:
        values['mirror_rebuild_progress_ratio'] = min(rebuilds) / 100
    # Before its first check, the watcher counts from the mirror's epoch.
    due: float = mirror.epoch + interval
    if check := mirror.check:
        due = check.finished + interval if check.finished else check.started
        values['mirror_check_timestamp_seconds'] = (
            check.finished or check.started
        )
        values['mirror_check_progress_ratio'] = (
            1 if check.finished else check.done / mirror.size
        )
    if interval and mirror.healthy > 1:
        values['mirror_check_due_timestamp_seconds'] = due
    return values
