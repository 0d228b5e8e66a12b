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
import secrets

from oslo_utils import uuidutils

from nova_serials.backups import manifest
from nova_serials.backups import restic
from nova_serials.backups import settings as options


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
        self._keep = settings.keep
        self._restic = restic.Restic(settings, server, check, sole_writer=True)
        self._number: int | None = None

    def backups(self, expected: bool = False) -> list[manifest.Backup]:
        """Return the whole backups, oldest first.

        :param expected: whether the server's record names a backup. Then a
            missing repository is an error: its mount may be missing.
        """
        try:
            return list(self._whole(snapshots(self._restic)).values())
        except restic.Missing:
            if expected:
                raise
            return []

    def newest(self, recorded: str | None) -> manifest.Backup | None:
        """Return the backup to restore, and never pass over a damaged one.

        :param recorded: the id that the server's record names.
        """
        found = self.backups(expected=bool(recorded))
        if recorded and recorded not in (each.id for each in found):
            # restic leaves a snapshot that it cannot read out of its list.
            stored = self._restic.run('list', '--no-lock', 'snapshots')
            listed = {each.id for each in snapshots(self._restic)}
            if damaged := set(stored.decode().split()) - listed:
                raise self._restic.error(
                    f'snapshot {min(damaged)[:8]} is damaged'
                )
        return found[-1] if found else None

    def prepare(self) -> None:
        """Open or make the repository. Call it before touching the guest."""
        try:
            last = self.backups(expected=True)[-1:]
        except restic.Missing:
            self._restic.create()
            last = []
        self._number = last[0].number + 1 if last else 1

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
        data, tag = manifest.encode(backup), manifest.tag(backup)
        save(self._restic, [data], manifest.FILE_NAME, tag, host)
        return backup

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

    def prune(self) -> None:
        """Keep the newest backups. Remove the others, and what broke off."""
        found = snapshots(self._restic)
        kept = list(self._whole(found).items())[-self._keep :]
        self._remove(manifest.unneeded(found, dict(kept)), '10%')

    def delete(self, ids: Collection[str]) -> list[manifest.Backup]:
        """Remove these backups with their data, and return the others."""
        found = snapshots(self._restic)
        kept = {k: b for k, b in self._whole(found).items() if b.id not in ids}
        self._remove(manifest.unneeded(found, kept), '0')
        return list(kept.values())

    def destroy(self) -> None:
        """Remove all that a deleted server has left. It can be repeated."""
        with contextlib.suppress(restic.Missing):
            self._remove([each.id for each in snapshots(self._restic)], '0')
        self._restic.remove_directory()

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
        command = ('forget', '--prune', *ids) if ids else ('prune',)
        self._restic.run(*command, f'--max-unused={unused}')


def snapshots(repository: restic.Restic) -> list[manifest.Snapshot]:
    output = repository.run('snapshots', '--no-lock', '--json')
    try:
        return [
            manifest.Snapshot(each['id'], each.get('tags') or ())
            for each in json.loads(output) or ()
        ]
    except (ValueError, LookupError, TypeError):
        raise repository.error('restic gave no list of snapshots') from None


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
