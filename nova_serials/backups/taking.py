"""Taking one backup of a server. The caller holds its ``backup_lock``."""

from collections.abc import Callable
from collections.abc import Iterator
from collections.abc import Mapping
import contextlib
import dataclasses
import logging
import mmap
from typing import Any

from nova_serials import exceptions
from nova_serials.backups import manifest
from nova_serials.backups import record
from nova_serials.backups import repository as repositories
from nova_serials.backups import restic
from nova_serials.backups import settings as options
from nova_serials.backups import sources
from nova_serials.host import threads
from nova_serials.identity import names
from nova_serials.servers import disk_lists
from nova_serials.volumes import api

LOG = logging.getLogger(__name__)

# As much as the pipe to restic holds, so that it works while we read.
_CHUNK = 1 << 20
#: What a failed backup has sent makes the next try faster, so that a large
#: disk gets its first backup in the end. It is pruned after so many failures.
TRIES = 8

#: Gets the bytes that have been read, and their total. It may raise to cancel.
Progress = Callable[[int, int], None]


@dataclasses.dataclass(frozen=True)
class Server:
    uuid: str
    host: str
    directory: str
    disk_list: disk_lists.DiskList
    #: By disk.
    serials: Mapping[str, str]
    #: libvirt's handle, if it has the server.
    domain: Any
    #: Raises if the server is no longer this host's, or these disks are not.
    confirm: Callable[[], object]
    #: Whether its record names a backup.
    has_backup: bool = False
    #: How many of its backups have just failed.
    failures: int = 0


def chosen(disk_list: disk_lists.DiskList) -> disk_lists.DiskList:
    """Return the disks to back up, in order. Those that wait need scratch."""
    ordered = sorted(disk_list.items(), key=lambda item: item[1].size)
    return {name: disk for name, disk in ordered if name != names.SWAP}


def take(
    settings: options.Settings,
    volumes: api.Volumes,
    room: sources.Room,
    server: Server,
    check: Callable[[], None],
    progress: Progress,
) -> manifest.Backup:
    """:param check: is called several times a second, and raises to cancel."""
    checks = [check]
    repository = repositories.Repository(
        settings, server.uuid, lambda: [each() for each in checks]
    )
    repository.prepare(server.has_backup)

    def prune(newest: manifest.Backup | None) -> None:
        try:
            check()
            server.confirm()
            repository.prune(newest)
        except exceptions.Error as error:
            LOG.warning(
                'The backups of %s stay unpruned: %s', server.uuid, error
            )

    try:
        opening = _opened(volumes, room, server)
        backup = _store(repository, server, opening, checks, progress)
    except exceptions.Error as error:
        if isinstance(error, restic.Full) or not (server.failures + 1) % TRIES:
            prune(None)
        raise
    record.note(server.directory, backup)
    prune(backup)
    return backup


def _store(
    repository: repositories.Repository,
    server: Server,
    opening: contextlib.AbstractContextManager[sources.Instant],
    checks: list[Callable[[], None]],
    progress: Progress,
) -> manifest.Backup:
    with contextlib.ExitStack() as stack:
        instant = stack.enter_context(opening)
        checks.append(instant.check)
        stack.callback(checks.remove, instant.check)
        total, done = sum(disk.size for disk in instant.disks.values()), 0

        def chunks(disk: sources.Disk) -> Iterator[memoryview]:
            nonlocal done
            # A direct read needs whole pages.
            buffer, offset = memoryview(mmap.mmap(-1, _CHUNK)), 0
            while offset < disk.size:
                size = instant.allowed.take(min(_CHUNK, disk.size - offset))
                piece = buffer[:size]
                disk.read(piece, offset)
                offset, done = offset + size, done + size
                progress(done, total)
                yield piece

        def confirm() -> None:
            # restic checks once more before it stores the manifest.
            stack.close()
            server.confirm()

        return repository.store(
            [
                repositories.Source(
                    name, server.serials.get(name), disk.size, chunks(disk)
                )
                for name, disk in instant.disks.items()
            ],
            time=instant.time,
            frozen=instant.frozen,
            host=server.host,
            confirm=confirm,
        )


def _opened(
    volumes: api.Volumes, room: sources.Room, server: Server
) -> contextlib.AbstractContextManager[sources.Instant]:
    disks, domain = server.disk_list, server.domain
    if domain and threads.offload(domain.isActive):
        return sources.running(volumes, disks, server.directory, domain, room)
    saved = domain and threads.offload(domain.hasManagedSaveImage, 0)
    return sources.idle(volumes, disks, is_off=not saved)
