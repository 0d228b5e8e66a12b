"""Passing disks, or a request, from SSH to this host's nova-compute.

SSH may end in a container with no drives, no rights and no configuration. It
always has the instances directory, so each service listens on a socket there.

The service answers with lines: ``ok`` as in the stream, or at last ``failed``
or ``unexpected`` with a reason in JSON.

A first line that begins with the key ``request`` names a handler in place of
the stream. After the handler's ``ok``, bytes pass both ways unread.
"""

from collections.abc import Callable
from collections.abc import Iterator
import contextlib
import hashlib
import io
import json
import logging
import os
import socket
import threading
from typing import IO
from typing import Any

from nova_serials import exceptions
from nova_serials.host import process
from nova_serials.moves import transfer
from nova_serials.moves.hosts import transfer_stream
from nova_serials.servers import open_moves

LOG = logging.getLogger(__name__)

DIRECTORY = open_moves.DIRECTORY
#: The operator's requests, which no other host may make.
RECOVER = 'recover'
BACKUP = 'backup'
RESTORE = 'restore'
NAMED = 'named'
_PIECE = 1 << 20
_REQUEST = b'{"request": '
# No stream has this version, so a release that knows only those refuses it.
_VERSION = 100

#: Takes in a stream, and answers it.
Serve = Callable[[IO[bytes], IO[bytes]], None]
#: Takes the first line and the connection. It raises, or writes ``ok``.
Handler = Callable[[dict[str, Any], IO[bytes], IO[bytes]], None]


class Unexpected(transfer.CopyFailed):
    """Nova has no such move under way to this service."""


class NoService(transfer.CopyFailed):
    """No nova-compute has a socket that this user can reach."""


def no_service_for_operator(instances_path: str) -> NoService:
    return NoService(
        f'No nova-compute listens in {instances_path}. Start it; if it runs, '
        'use sudo, and pass its --config-file'
    )


def name_of(host: str) -> str:
    """Hosts may share the directory, so each has names of its own there."""
    return hashlib.sha256(host.encode()).hexdigest()[:16]


def first_line(request: str, **fields: Any) -> bytes:
    document = {'request': request, 'version': _VERSION, **fields}
    return json.dumps(document).encode() + b'\n'


def _parse(line: bytes) -> dict[str, Any]:
    document: Any = transfer_stream.decode(line)
    match document:
        case {'request': str(), 'version': version} if version == _VERSION:
            return dict(document)
    raise unknown_request()


def unknown_request() -> transfer.CopyFailed:
    return transfer.CopyFailed(
        'This release does not know the request; upgrade nova-serials on this '
        'host, and restart nova-compute'
    )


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
        self._name = name_of(host)
        self._serve = serve
        #: By the name of their request.
        self.handlers: dict[str, Handler] = {}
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
                    if source.peek().startswith(_REQUEST):
                        self._dispatch(source, sink)
                    else:
                        self._serve(source, sink)
            except Unexpected as error:
                sink.write(_refusal('unexpected', str(error)))
            except exceptions.Error as error:
                LOG.error('A move or a request has failed: %s', error)
                sink.write(_refusal('failed', str(error)))
            except Exception:
                LOG.exception('A move or a request has failed.')
                sink.write(_refusal('failed', "See nova-compute's log there"))

    def _dispatch(self, source: IO[bytes], sink: IO[bytes]) -> None:
        document = _parse(source.readline(transfer_stream.MAX_LINE))
        if document['request'] not in self.handlers:
            raise unknown_request()
        self.handlers[document['request']](document, source, sink)


def _refusal(kind: str, reason: str) -> bytes:
    return f'{kind} {json.dumps(reason)}\n'.encode()


def relay(instances_path: str, source: IO[bytes], sink: IO[bytes]) -> None:
    """Join SSH to the service that expects it. ``source`` has no buffer."""
    line = source.readline(transfer_stream.MAX_LINE)
    is_request = line.startswith(_REQUEST)
    if not is_request:
        transfer_stream.parse_request(transfer_stream.decode(line))
    elif _parse(line)['request'] == RECOVER:
        raise transfer.CopyFailed(
            'A move is recovered only on its own hosts, with "nova-serials '
            'disk recover"'
        )
    elif _parse(line)['request'] in (BACKUP, RESTORE):
        raise transfer.CopyFailed(
            "A backup is taken or restored only on the server's host"
        )
    with connected(instances_path, line) as (connection, answers):
        _pass_on(transfer_stream.OK, sink)
        threading.Thread(
            target=_pump, args=[source, connection], daemon=True
        ).start()
        # A service that has failed leaves the rest of the stream unread.
        with contextlib.suppress(ConnectionResetError):
            while is_request and (piece := answers.read1(_PIECE)):
                sink.write(piece)
                sink.flush()
            for answer in answers:
                _pass_on(answer, sink)


@contextlib.contextmanager
def connected(
    instances_path: str,
    line: bytes,
    seconds: float | None = None,
    host: str = '',
) -> Iterator[tuple[socket.socket, io.BufferedReader]]:
    """Offer a first line to each service in turn, until one says ``ok``.

    :param host: only its service is asked, if it has a socket here.
    """
    refusal: transfer.CopyFailed = NoService(
        f'No nova-compute listens in {instances_path} for this user. It must '
        'run, with serials.LibvirtDriver; restart it after an upgrade'
    )
    for connection in _services(instances_path, name_of(host)):
        connection.settimeout(seconds)
        with connection, connection.makefile('rb') as answers:
            connection.sendall(line)
            try:
                _require_ok(answers.readline())
            except Unexpected as error:
                refusal = error
                continue
            yield connection, answers
            return
    raise refusal


def _services(instances_path: str, own: str) -> Iterator[socket.socket]:
    with (
        contextlib.suppress(FileNotFoundError, PermissionError),
        _short_path(instances_path) as short,
    ):
        names = sorted(os.listdir(short))
        for name in [own] if own in names else names:
            connection = socket.socket(socket.AF_UNIX)
            # That of another host, or of a stopped service, refuses.
            if connection.connect_ex(f'{short}/{name}'):
                connection.close()
            else:
                yield connection


def _require_ok(answer: bytes) -> None:
    kind, _, reason = answer.partition(b' ')
    if answer != transfer_stream.OK:
        error = Unexpected if kind == b'unexpected' else transfer.CopyFailed
        raise error(json.loads(reason or '"nova-compute has stopped"'))


def _pass_on(answer: bytes, sink: IO[bytes]) -> None:
    _require_ok(answer)
    sink.write(answer)
    sink.flush()


def _pump(source: IO[bytes], connection: socket.socket) -> None:
    transfer_stream.widen(source)
    with contextlib.suppress(OSError):
        while piece := source.read(_PIECE):
            connection.sendall(piece)
        connection.shutdown(socket.SHUT_WR)
