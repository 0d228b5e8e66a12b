"""Passing a stream of disks from SSH to this host's nova-compute.

SSH may end in a container with no drives, no rights and no configuration. It
always has the instances directory, so each service listens on a socket there.

The service answers with lines: ``ok`` as in the stream, or at last ``failed``
or ``unexpected`` with a reason in JSON.
"""

from collections.abc import Callable
from collections.abc import Iterator
import contextlib
import hashlib
import json
import logging
import os
import socket
import threading
from typing import IO

from nova_serials import exceptions
from nova_serials.host import process
from nova_serials.moves import transfer
from nova_serials.moves.hosts import transfer_stream

LOG = logging.getLogger(__name__)

DIRECTORY = 'nova-serials'
_PIECE = 1 << 20

#: Takes in a stream, and answers it.
Serve = Callable[[IO[bytes], IO[bytes]], None]


class Unexpected(transfer.CopyFailed):
    """Nova has no such move under way to this service."""


@contextlib.contextmanager
def _short_path(instances_path: str) -> Iterator[str]:
    """A socket's path may have only 107 bytes."""
    descriptor = os.open(os.path.join(instances_path, DIRECTORY), os.O_RDONLY)
    try:
        yield f'/proc/self/fd/{descriptor}'
    finally:
        os.close(descriptor)


class Listener:
    """Only the service's own user, and root, can connect to it."""

    def __init__(self, instances_path: str, host: str, serve: Serve) -> None:
        self._instances_path = instances_path
        # Hosts may share the directory.
        self._name = hashlib.sha256(host.encode()).hexdigest()[:16]
        self._serve = serve
        self._stopping = threading.Event()

    def start(self) -> None:
        directory = os.path.join(self._instances_path, DIRECTORY)
        with contextlib.suppress(FileExistsError):
            os.mkdir(directory)
        os.chmod(directory, 0o700)
        with _short_path(self._instances_path) as short:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f'{short}/{self._name}')
            listener = socket.create_server(
                f'{short}/{self._name}', family=socket.AF_UNIX
            )
        threading.Thread(
            target=self._accept, args=[listener], daemon=True
        ).start()

    def stop(self) -> None:
        """Take no more moves. Those that have begun continue."""
        self._stopping.set()
        with (
            contextlib.suppress(OSError),
            _short_path(self._instances_path) as short,
            socket.socket(socket.AF_UNIX) as waker,
        ):
            waker.connect(f'{short}/{self._name}')

    def _accept(self, listener: socket.socket) -> None:
        with listener:
            while not self._stopping.is_set():
                try:
                    connection, _ = listener.accept()
                except OSError as error:
                    LOG.error('Cannot take in a move: %s', error)
                    self._stopping.wait(1)
                    continue
                if self._stopping.is_set():
                    connection.close()
                    return
                threading.Thread(
                    target=self._answer, args=[connection], daemon=True
                ).start()

    def _answer(self, connection: socket.socket) -> None:
        with (
            contextlib.suppress(OSError),
            connection,
            connection.makefile('rb') as source,
            connection.makefile('wb') as sink,
        ):
            try:
                with process.as_host_error():
                    self._serve(source, sink)
            except Unexpected as error:
                sink.write(_refusal('unexpected', str(error)))
            except exceptions.Error as error:
                LOG.error('A move to this host has failed: %s', error)
                sink.write(_refusal('failed', str(error)))
            except Exception:
                LOG.exception('A move to this host has failed.')
                sink.write(_refusal('failed', "See nova-compute's log there"))


def _refusal(kind: str, reason: str) -> bytes:
    return f'{kind} {json.dumps(reason)}\n'.encode()


def relay(instances_path: str, source: IO[bytes], sink: IO[bytes]) -> None:
    """Offer a move to each service in turn. ``source`` has no buffer."""
    request = source.readline(transfer_stream.MAX_LINE)
    transfer_stream.parse_request(transfer_stream.decode(request))
    refusal = transfer.CopyFailed(
        f'No nova-compute listens in {instances_path} for this user. It must '
        'run, with serials.LibvirtDriver; restart it after an upgrade'
    )
    for connection in _services(instances_path):
        with connection, connection.makefile('rb') as answers:
            connection.sendall(request)
            try:
                _pass_on(answers.readline(), sink)
            except Unexpected as error:
                refusal = error
                continue
            threading.Thread(
                target=_pump, args=[source, connection], daemon=True
            ).start()
            # A service that has failed leaves the rest of the stream unread.
            with contextlib.suppress(ConnectionResetError):
                for answer in answers:
                    _pass_on(answer, sink)
            return
    raise refusal


def _services(instances_path: str) -> Iterator[socket.socket]:
    with (
        contextlib.suppress(FileNotFoundError, PermissionError),
        _short_path(instances_path) as short,
    ):
        for name in sorted(os.listdir(short)):
            connection = socket.socket(socket.AF_UNIX)
            # That of another host, or of a stopped service, refuses.
            if connection.connect_ex(f'{short}/{name}'):
                connection.close()
            else:
                yield connection


def _pass_on(answer: bytes, sink: IO[bytes]) -> None:
    kind, _, reason = answer.partition(b' ')
    if answer != transfer_stream.OK:
        error = Unexpected if kind == b'unexpected' else transfer.CopyFailed
        raise error(json.loads(reason or '"nova-compute has stopped"'))
    sink.write(answer)
    sink.flush()


def _pump(source: IO[bytes], connection: socket.socket) -> None:
    transfer_stream.widen(source)
    with contextlib.suppress(OSError):
        while piece := source.read(_PIECE):
            connection.sendall(piece)
        connection.shutdown(socket.SHUT_WR)
