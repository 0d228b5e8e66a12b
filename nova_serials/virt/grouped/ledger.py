"""What this host tells the fleet's commands of its volumes, moves and secrets.

It holds its volumes against its servers, and reports where they differ. They
also differ during any build or move. Only the reader sorts those out, since it
must ask the database anyway whether the report still applies.
"""

from collections.abc import Collection
from collections.abc import Iterator
import contextlib
import os
import time
from typing import Any

from nova import context as nova_context
from nova import objects
import nova.conf
from oslo_log import log as logging

from nova_serials.backups import replacing
from nova_serials.flavors import reports
from nova_serials.flavors import volume_reports
from nova_serials.flavors.volume_reports import Entry
from nova_serials.groups import model
from nova_serials.groups import naming
from nova_serials.moves.hosts import journal
from nova_serials.servers import disk_lists
from nova_serials.servers import lost_disks
from nova_serials.servers import preserved
from nova_serials.volumes import faults
from nova_serials.volumes import keys
from nova_serials.volumes import overview as overviews

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)

#: A move that has been at one step for less is not called stuck.
PATIENCE = 60

_WORST_FIRST = (faults.LOST, faults.DEGRADED, faults.FAILING)
_LONGEST_REASON = 300


class Ledger:
    """Only ``examine`` waits for anything."""

    def __init__(self, driver: Any) -> None:
        self._driver = driver
        self._host = CONF.host
        self._overview = overviews.Overview()
        self._read_at = 0
        self._faults: dict[str, str] = {}
        self._present: set[str] = set()
        #: The groups with encrypted volumes. The local ones are all ''.
        self._encrypting: set[str] = set()
        self._audit: volume_reports.Report | None = None

    def notice(self, overview: overviews.Overview, read_at: int) -> None:
        """:param read_at: when the reading began."""
        found = sorted(
            faults.of(overview),
            key=lambda f: (_WORST_FIRST.index(f.state), f.volume.name),
        )
        entries = [_entry(state, volume) for volume, state in found]
        # A host with no groups reports nothing, unless it has had some.
        if overview.groups or self._faults:
            self._faults = volume_reports.item(
                volume_reports.FAULTS, read_at, entries
            )
        self._present = {volume.name for _, volume in _owned(overview)}
        self._encrypting = {'' for _ in keys.encrypted(overview)} | {
            volume.group.lower()
            for volume in overview.shared
            if naming.is_encrypted(volume.name)
        }
        self._overview, self._read_at = overview, read_at

    def examine(self) -> None:
        """Hold the last overview against the database and the journal."""
        # In this order, so that the time is never later than the overview.
        read_at, overview = self._read_at, self._overview
        try:
            here = objects.InstanceList.get_uuids_by_host(
                nova_context.get_admin_context(), self._host
            )
            moves = self._driver._recoverer.journal.entries()
            moving = {move.server for move in moves}
            entries = [self._move(m) for m in moves if not m.resting]
            entries += _differences(overview, set(here), moving)
        except Exception:
            LOG.exception('Cannot hold the volumes against the servers.')
        else:
            self._audit = volume_reports.Report(read_at, entries)

    def stats(self) -> dict[str, str]:
        if not (audit := self._audit):
            return self._faults
        # What has been retired since must not wait for the next audit.
        entries = [
            entry
            for entry in audit.entries
            if entry.kind != volume_reports.STRAY
            or entry.name in self._present
        ]
        return self._faults | volume_reports.item(
            volume_reports.AUDIT, audit.time, entries
        )

    def with_secret(self, health: reports.Health) -> reports.Health:
        """Say whether this host has the secret that the group's disks need."""
        known, name = self._driver._grouped.keys, health.name.lower()
        shared = (g.name.lower() for g in self._overview.groups if g.shared)
        if name in shared:
            needed, has = name in self._encrypting, name in known.keyed_groups
        else:
            needed = '' in self._encrypting
            has = needed and not known.lacks_secret
        # Only a group that can be read says whether it needs one, and which.
        if health.state in ('broken', 'unavailable', 'unknown'):
            return health
        lacking = reports.MISSING if needed else reports.UNUSED
        return health._replace(secret=reports.OK if has else lacking)

    def _move(self, move: journal.Entry) -> Entry:
        recoverer = self._driver._recoverer
        obstacle = recoverer.obstacles.get(move.migration)
        if (
            not obstacle
            or obstacle.expected
            or recoverer.is_driven(move.server)
            or time.time() - move.written < PATIENCE
        ):
            return Entry(volume_reports.MOVING, move.server)
        reason = f'The {move.title} has not ended. {obstacle.reason}'
        return Entry(
            volume_reports.STUCK, move.server, reason=reason[:_LONGEST_REASON]
        )


def _entry(kind: str, volume: overviews.VolumeInfo) -> Entry:
    return Entry(kind, volume.name, volume.group, volume.size)


def _owned(
    overview: overviews.Overview,
) -> list[tuple[naming.Owner, overviews.VolumeInfo]]:
    return disk_lists.with_copies(overview) + [
        (owner, volume)
        for volume in overview.shared
        if (owner := naming.owner_of(volume.name))
    ]


def _differences(
    overview: overviews.Overview, here: set[str], moving: Collection[str]
) -> Iterator[Entry]:
    owned = _owned(overview)
    owners = {owner.instance for owner, _ in owned}
    all_read = not any(g.broken and not g.shared for g in overview.groups)
    lists: dict[str, disk_lists.DiskList] = {}
    wanted: set[str] = set()
    for server in sorted(here.difference(moving)):
        directory = os.path.join(CONF.instances_path, server)
        if all_read and server not in owners and not os.path.isdir(directory):
            yield Entry(volume_reports.BARE, server)
        # The server's own start reports a list that cannot be read.
        with contextlib.suppress(disk_lists.InvalidDiskList):
            listed = disk_lists.load(directory)
            wanted |= disk_lists.volumes(listed, preserved.load(directory))
            if listed and not replacing.is_open(directory):
                lists[server] = listed
    lost = {volume.name for volume in overview.lost}
    lacking = lost_disks.of_servers(overview, CONF.instances_path, lists)
    for (server, disk), name in lacking.items():
        if name not in lost and (spec := lists[server].get(disk)):
            yield Entry(volume_reports.MISSING, name, spec.group, spec.size)
    for owner, volume in owned:
        if owner.instance in moving or volume.state == model.LOST:
            continue
        # Only its record says which shared volumes a server here has.
        if owner.instance not in here or (
            owner.instance in lists
            and owner.volume not in wanted
            and not volume.shared
        ):
            yield _entry(volume_reports.STRAY, volume)
