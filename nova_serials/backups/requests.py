"""Asking this host's nova-compute for a backup.

It answers with lines of progress, and then the manifest or its reason. If the
asker goes away, the backup ends.
"""

from collections.abc import Callable
import json
import selectors
import time
from typing import IO

from nova_serials import exceptions
from nova_serials.backups import manifest
from nova_serials.backups import settings
from nova_serials.host import documents
from nova_serials.moves.hosts import relay
from nova_serials.moves.hosts import transfer_stream

_EVERY_SECONDS = 0.25
# A service that works says so several times a second.
_SILENT_SECONDS = 300


def ask(
    instances_path: str,
    host: str,
    server: str,
    progress: Callable[[int, int], None],
) -> manifest.Backup:
    """:param server: its uuid or its name."""
    line = relay.first_line(relay.BACKUP, server=server)
    return _ask(instances_path, host, line, progress)


def ask_restore(
    instances_path: str,
    host: str,
    server: str,
    backup: str | None,
    progress: Callable[[int, int], None],
) -> manifest.Backup:
    """:param backup: its id, or None for the newest."""
    line = relay.first_line(relay.RESTORE, server=server, backup=backup)
    return _ask(instances_path, host, line, progress)


def _ask(
    instances_path: str,
    host: str,
    line: bytes,
    progress: Callable[[int, int], None],
) -> manifest.Backup:
    try:
        with relay.connected(instances_path, line, _SILENT_SECONDS, host) as (
            _,
            answers,
        ):
            for answer in answers:
                kind, _space, text = answer.partition(b' ')
                if kind == b'progress':
                    progress(*json.loads(text))
                elif kind == b'backup':
                    versions = [manifest.VERSION]
                    return documents.decode(text, manifest.Backup, versions)
                else:
                    raise settings.BackupError(json.loads(text))
    except relay.NoService:
        raise relay.no_service_for_operator(instances_path) from None
    except (OSError, ValueError, documents.UnknownVersion):
        pass
    raise exceptions.Error(
        'nova-compute has stopped, or does not answer; see its log, and run '
        'this again'
    )


class Answer:
    """nova-compute's end, once it has found the server."""

    def __init__(self, sink: IO[bytes]) -> None:
        self._sink = sink
        self._progress = (0, 0)
        self._next = 0.0
        self._send(transfer_stream.OK)

    def progress(self, done: int, total: int) -> None:
        self._progress = done, total

    def check(self) -> None:
        if time.monotonic() >= self._next:
            self._next = time.monotonic() + _EVERY_SECONDS
            # An asker whose terminal hangs must not hold the server's lock.
            with selectors.DefaultSelector() as selector:
                selector.register(self._sink, selectors.EVENT_WRITE)
                if selector.select(0):
                    self._send(b'progress [%d, %d]\n' % self._progress)

    def end(self, backup: manifest.Backup) -> None:
        self._send(b'backup %s\n' % manifest.encode(backup))

    def _send(self, line: bytes) -> None:
        try:
            self._sink.write(line)
            self._sink.flush()
        except OSError:
            raise settings.BackupError('The command was cancelled') from None
