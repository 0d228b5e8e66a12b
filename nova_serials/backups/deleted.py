"""The deleted servers whose backups still wait to be removed.

Nova may archive a server's row before the time is over, and restic cannot list
repositories. So each delete is a snapshot in the repository ``PLACE/deleted``.
All hosts write there, under restic's own locks. Only the tags are read.
"""

from collections.abc import Callable
from collections.abc import Collection
import contextlib
import logging
import re
import time
from typing import NamedTuple

from nova_serials.backups import repository
from nova_serials.backups import restic
from nova_serials.backups import settings as options

LOG = logging.getLogger(__name__)

_PREFIX = 'nova-serials-deleted=v1'
_TAG = re.compile(rf'{_PREFIX};([-0-9a-f]{{36}});([0-9]{{1,12}})')
_DAY = 86400
# The clocks of two hosts differ by less.
_SKEW = 3600


class Entry(NamedTuple):
    snapshot: str
    server: str
    time: int


class Deleted:
    def __init__(self, settings: options.Settings) -> None:
        self._settings = settings
        self._restic = restic.Restic(settings, repository.COMMON)

    def entries(self) -> list[Entry]:
        try:
            found = repository.snapshots(self._restic).found
        except restic.Missing:
            return []
        return [
            Entry(snapshot.id, match[1], int(match[2]))
            for snapshot in found
            for match in filter(None, map(_TAG.fullmatch, snapshot.tags))
        ]

    def open(self) -> None:
        """Prove that this host can write, and has the others' password."""
        try:
            # It writes a lock.
            self._restic.run('cat', 'config')
        except restic.Missing:
            self._restic.create()
        except restic.Locked:
            self._restic.run('unlock')

    def add(self, servers: Collection[str], host: str) -> None:
        """The caller has proof that these are deleted."""
        self.open()
        for server in {*servers} - {each.server for each in self.entries()}:
            tag = f'{_PREFIX};{server};{int(time.time())}'
            repository.save(self._restic, [b'\n'], server, tag, host)

    def sweep(self, is_alive: Callable[[str], bool]) -> None:
        """Remove the backups whose time is over, and then their entries.

        :param is_alive: a database from a backup can bring a server back.
        """
        entries = self.entries()
        last = time.time() - self._settings.keep_deleted_days * _DAY
        waiting = {each.server for each in entries if each.time > last}
        done = set()
        times = {each.server: each.time for each in entries}
        for server in sorted(times.keys() - waiting):
            try:
                if not is_alive(server):
                    self._destroy(server, times[server])
                done.add(server)
            except options.BackupError as error:
                LOG.warning('Server %s is deleted. %s', server, error)
        if ids := [each.snapshot for each in entries if each.server in done]:
            # Only locks that restic itself takes for stale.
            self._restic.run('unlock')
            with contextlib.suppress(restic.Locked):
                self._restic.run('forget', '--prune', *ids)

    def _destroy(self, server: str, deleted: int) -> None:
        place = repository.Repository(self._settings, server)
        if any(each.time > deleted + _SKEW for each in place.backups()):
            LOG.info('Server %s is still backed up in another cell.', server)
        else:
            place.destroy()
            LOG.info('Removed the backups of server %s.', server)
