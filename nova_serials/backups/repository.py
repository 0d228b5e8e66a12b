"""One server's backups: a restic repository at ``PLACE/SERVER-UUID``.

Any host may list and read, which takes no lock. Only the server's host may
store, prune or delete, and its caller lets one of these run at a time. A lock
in the repository is therefore one that a kill has left, and is removed.
"""

from collections.abc import Callable
from collections.abc import Collection
from collections.abc import Generator
from collections.abc import Sequence
import contextlib
import dataclasses
import json
import logging
import secrets
from typing import NamedTuple

from oslo_utils import uuidutils

from nova_serials.backups import manifest
from nova_serials.backups import record
from nova_serials.backups import restic
from nova_serials.backups import settings as options

LOG = logging.getLogger(__name__)

#: The repository that all hosts share. ``doctor`` makes it.
COMMON = 'deleted'


class Listing(NamedTuple):
    found: list[manifest.Snapshot]
    #: The ids of those that restic cannot read, and leaves out.
    unreadable: list[str]


@dataclasses.dataclass(frozen=True)
class Source:
    """A disk to store. See ``manifest.Disk``."""

    name: str
    serial: str | None
    size: int
    #: All of its bytes, in order. A chunk's buffer may be reused for the next.
    chunks: restic.Chunks


class Repository:
    """Each method raises ``BackupError``, or what the caller's code raises.

    :param check: is called several times a second, and raises to cancel.
    """

    def __init__(
        self,
        settings: options.Settings,
        server: str,
        check: Callable[[], object] = lambda: None,
    ) -> None:
        if not uuidutils.is_uuid_like(server):
            raise options.BackupError(f"{server!r} is not a server's id")
        self._server = server
        self._settings = settings
        self._restic = restic.Restic(settings, server, check, sole_writer=True)
        self._number: int | None = None

    def backups(self, expected: bool = False) -> list[manifest.Backup]:
        """Return the whole backups, oldest first.

        :param expected: whether the server's record names a backup. Then a
            missing repository is an error: its mount may be missing.
        """
        listing = self._list(expected)
        if listing.unreadable:
            LOG.warning('%s', self._unreadable(listing))
        return self._backups(listing)

    def newest(self, known: record.Record | None) -> manifest.Backup | None:
        """Return the backup to restore, and never an older one in its place.

        :param known: the server's record. It may lag behind the repository.
        """
        recorded = known.id if known else None
        listing = self._list(bool(recorded))
        found = self._backups(listing)
        last = found[-1] if found else None
        dropped = manifest.dropped(listing.found)
        if recorded in dropped.union(each.id for each in found):
            return last
        which = f"The server's newest backup, {recorded},"
        if listing.unreadable:
            error = self._unreadable(listing)
            lead = f'{which} is not whole. ' if recorded else ''
            raise options.BackupError(f'{lead}{error}')
        if known and known.time and not (last and last.time > known.time):
            raise options.BackupError(
                f'{which} is not in {self._restic.shown}; give all hosts the '
                'same place, or see "nova-serials backup delete --lost"'
            )
        return last

    def has_place(self) -> bool:
        """Tell a place that is set up from an empty mount point."""
        common = restic.Restic(self._settings, COMMON, self._restic.check)
        try:
            common.run('cat', '--no-lock', 'config')
        except restic.Missing:
            return False
        return True

    def prepare(self, expected: bool = False) -> None:
        """Open or make the repository. Call it before touching the guest.

        :param expected: as for ``backups``. A new repository under a missing
            mount would take the backups where no other host finds them.
        """
        try:
            listing = self._list(True)
        except restic.Missing:
            if expected:
                self._require_place()
            self._restic.create()
            listing = Listing([], [])
        self._restic.remove_unreadable_locks()
        self._number = self._next(listing)

    def store(
        self,
        disks: Sequence[Source],
        *,
        time: float,
        frozen: bool,
        host: str,
        confirm: Callable[[], object] = lambda: None,
    ) -> manifest.Backup:
        """Store the disks in turn, and then the manifest.

        :param confirm: is called between the two. It raises if the data is not
            to be trusted, or the server is no longer this host's.
        """
        if self._number is None:
            self.prepare()
        number, self._number = self._number or 1, None
        stored = tuple(self._store(disk, host) for disk in disks)
        confirm()
        backup = manifest.Backup(
            secrets.token_hex(4), self._server, number, time, frozen, host,
            stored,
        )  # fmt: skip
        return self._save(backup)

    def make_newest(self, backup: manifest.Backup) -> manifest.Backup:
        """List a backup once more, as the newest. No data is copied."""
        listing = self._list(True)
        if self._backups(listing)[-1:] == [backup] and not listing.unreadable:
            return backup
        return self._save(
            dataclasses.replace(
                backup, id=secrets.token_hex(4), number=self._next(listing)
            )
        )

    def read(
        self, backup: manifest.Backup, disk: manifest.Disk
    ) -> Generator[bytes, None, None]:
        """Yield a disk's bytes, which are good only if no error follows.

        Use it in one thread, and close it if you stop early.
        """
        if backup.server != self._server or disk not in backup.disks:
            raise options.BackupError(
                f'Backup {backup.id} is not of server {self._server}'
            )
        left = disk.size
        dump = ('dump', '--no-lock', disk.snapshot, f'/{disk.name}')
        with contextlib.closing(self._restic.stream(*dump)) as chunks:
            for chunk in chunks:
                if (left := left - len(chunk)) < 0:
                    break
                yield chunk
        if left:
            raise options.BackupError(
                f'{disk.name} in backup {backup.id} does not have its '
                f'{disk.size} bytes; use another backup'
            )

    def prune(self, newest: manifest.Backup | None = None) -> None:
        """Keep the newest backups. Remove the others, and what broke off.

        :param newest: one that was just stored. While it can be read, a
            damaged snapshot is an older one, and may go.
        """
        listing = self._list(True)
        found = self._all(listing, newest in self._backups(listing))
        kept = list(self._whole(found).items())[-self._settings.keep :]
        self._remove(manifest.unneeded(found, dict(kept)), '10%')

    def delete(self, ids: Collection[str]) -> list[manifest.Backup]:
        """Remove these backups and any damaged one, and return the others."""
        found = self._all(self._list(True), True)
        kept = {k: b for k, b in self._whole(found).items() if b.id not in ids}
        self._remove(manifest.unneeded(found, kept), '0')
        return list(kept.values())

    def drop(self, ids: Collection[str], host: str) -> None:
        """Have restores pass over these backups, whether or not they exist."""
        self.prepare()
        for each in ids:
            tag = manifest.DROPPED_TAG + each
            save(self._restic, [b'\n'], 'dropped', tag, host)

    def destroy(self) -> None:
        """Remove all that a deleted server has left. It can be repeated."""
        with contextlib.suppress(restic.Missing):
            found = self._all(self._list(True), True)
            self._remove([each.id for each in found], '0')
        self._restic.remove_directory()

    def _list(self, expected: bool) -> Listing:
        try:
            return snapshots(self._restic)
        except restic.Missing:
            if expected:
                raise
            return Listing([], [])

    def _all(self, listing: Listing, mend: bool) -> list[manifest.Snapshot]:
        """The rest of a backup that is left out would pass for waste."""
        if listing.unreadable and mend:
            self._restic.remove_unreadable(listing.unreadable)
            listing = self._list(True)
        if listing.unreadable:
            raise self._unreadable(listing)
        return listing.found

    def _unreadable(self, listing: Listing) -> options.BackupError:
        name = listing.unreadable[0]
        return self._restic.error(f'snapshot {name} cannot be read')

    def _require_place(self) -> None:
        if not self.has_place():
            raise options.BackupError(
                f"The server's earlier backups are not in {self._restic.shown}"
                '; mount that place, or run "nova-serials doctor" if it is new'
            )

    def _backups(self, listing: Listing) -> list[manifest.Backup]:
        return list(self._whole(listing.found).values())

    def _next(self, listing: Listing) -> int:
        """It must also follow those that may become readable again."""
        numbers = (each.number for each in self._backups(listing))
        return max(numbers, default=0) + len(listing.unreadable) + 1

    def _save(self, backup: manifest.Backup) -> manifest.Backup:
        data, tag = manifest.encode(backup), manifest.tag(backup)
        save(self._restic, [data], manifest.FILE_NAME, tag, backup.host)
        return backup

    def _whole(
        self, found: Sequence[manifest.Snapshot]
    ) -> dict[str, manifest.Backup]:
        return manifest.whole(found, self._server)

    def _store(self, disk: Source, host: str) -> manifest.Disk:
        snapshot, size = save(
            self._restic, disk.chunks, disk.name, manifest.DISK_TAG, host
        )
        if size != disk.size:
            raise options.BackupError(
                f'{disk.name} gave {size} of its {disk.size} bytes; check its '
                'drive, and try again'
            )
        return manifest.Disk(disk.name, disk.serial, size, snapshot)

    def _remove(self, ids: Sequence[str], unused: str) -> None:
        """A restic that was killed leaves data but no snapshot."""
        self._restic.remove_unreadable_locks()
        command = ('forget', '--prune', *ids) if ids else ('prune',)
        self._restic.run(*command, f'--max-unused={unused}')


def snapshots(repository: restic.Restic) -> Listing:
    output = repository.run('snapshots', '--no-lock', '--json')
    try:
        found = [
            manifest.Snapshot(each['id'], each.get('tags') or ())
            for each in json.loads(output) or ()
        ]
    except (ValueError, LookupError, TypeError):
        raise repository.error('restic gave no list of snapshots') from None
    # It only warns of one that it leaves out, and has the status 0.
    if 'snapshot' not in repository.warnings:
        return Listing(found, [])
    stored = repository.run('list', '--no-lock', 'snapshots').decode().split()
    return Listing(found, sorted({*stored} - {each.id for each in found}))


def save(
    repository: restic.Restic,
    chunks: restic.Chunks,
    name: str,
    tag: str,
    host: str,
) -> tuple[str, int]:
    """Store one file as a snapshot, and return its id and the file's size."""
    output = repository.feed(
        chunks,
        *('backup', '--json', '--force', f'--host={host}', f'--tag={tag}'),
        *('--stdin', f'--stdin-filename={name}'),
    )
    try:
        summary = json.loads(output.splitlines()[-1])
        return summary['snapshot_id'], summary['total_bytes_processed']
    except (ValueError, LookupError):
        raise repository.error('restic named no snapshot') from None
