"""What a backup holds, and which of a repository's snapshots make one.

restic stores a stream that breaks off as a good snapshot. So a backup exists
only through its manifest, which is stored after all of its disks. The manifest
is a file in a snapshot of its own. That snapshot's tag repeats it, so that a
listing is one call of restic.
"""

import base64
from collections.abc import Sequence
import dataclasses
from typing import NamedTuple

from nova_serials.backups import settings
from nova_serials.host import documents

VERSION = 1
FILE_NAME = 'manifest.json'
#: On the snapshot of each disk. Pruning leaves alone what has neither tag.
DISK_TAG = 'nova-serials-disk'
_TAG = 'nova-serials-manifest='
#: Before the id of a backup that was given up away from its server's host. The
#: server's record may still name it, and only this tells that from a loss.
DROPPED_TAG = 'nova-serials-dropped-v1='


@dataclasses.dataclass(frozen=True)
class Disk:
    #: Nova's name for it, such as ``disk`` or ``disk.eph0``.
    name: str
    serial: str | None
    #: In bytes, as the guest sees it.
    size: int
    #: restic's id, or its first characters.
    snapshot: str


@dataclasses.dataclass(frozen=True)
class Backup:
    id: str
    server: str
    #: It orders a server's backups, since hosts' clocks may differ.
    number: int
    #: The instant of the data, in seconds since 1970.
    time: float
    #: Whether the guest's file systems were frozen, or the guest was off.
    frozen: bool
    host: str
    disks: tuple[Disk, ...]


class Snapshot(NamedTuple):
    id: str
    tags: Sequence[str]


def encode(backup: Backup) -> bytes:
    return documents.encode(VERSION, vars(backup))


def tag(backup: Backup) -> str:
    # restic splits a tag at its commas.
    return _TAG + base64.urlsafe_b64encode(encode(backup)).decode()


def whole(snapshots: Sequence[Snapshot], server: str) -> dict[str, Backup]:
    """Return the server's backups by their manifests' ids, oldest first."""
    gone = dropped(snapshots)
    found = [
        (snapshot.id, backup)
        for snapshot in snapshots
        if (backup := _decode(snapshot))
        and backup.server == server
        and backup.id not in gone
        and all(_named(snapshots, disk) for disk in backup.disks)
    ]
    return dict(sorted(found, key=lambda x: (x[1].number, x[1].time)))


def dropped(snapshots: Sequence[Snapshot]) -> set[str]:
    return {
        text.removeprefix(DROPPED_TAG)
        for snapshot in snapshots
        for text in snapshot.tags
        if text.startswith(DROPPED_TAG)
    }


def unneeded(
    snapshots: Sequence[Snapshot], kept: dict[str, Backup]
) -> list[str]:
    """Return our snapshots that are no part of these backups."""
    needed = set(kept).union(
        *(_named(snapshots, d) for each in kept.values() for d in each.disks)
    )
    return [
        snapshot.id
        for snapshot in snapshots
        if snapshot.id not in needed
        and any(tag.startswith((DISK_TAG, _TAG)) for tag in snapshot.tags)
    ]


def _named(snapshots: Sequence[Snapshot], disk: Disk) -> list[str]:
    return [each.id for each in snapshots if each.id.startswith(disk.snapshot)]


def _decode(snapshot: Snapshot) -> Backup | None:
    for text in snapshot.tags:
        if text.startswith(_TAG):
            try:
                data = base64.urlsafe_b64decode(text.removeprefix(_TAG))
                return documents.decode(data, Backup, [VERSION])
            except documents.UnknownVersion as version:
                # To pass over it would restore older data, or prune it.
                raise settings.BackupError(
                    f'A backup has format {version}, which this release '
                    'cannot read; upgrade nova-serials on this host'
                ) from None
            except ValueError:
                pass
    return None
