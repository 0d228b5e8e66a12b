"""Reading and writing an image as a guest sees it, through qemu-nbd."""

from collections.abc import Callable
from collections.abc import Iterator
import contextlib
import dataclasses
import errno
import itertools
import os
import socket
import struct
import subprocess
import tempfile
from typing import Any
from xml.etree import ElementTree

from nova_serials.host import process
from nova_serials.host import retry
from nova_serials.host.qemu import qemu_images

#: qemu-nbd takes a listening socket in the way that systemd passes one.
ON_STDIN = (
    *('sh', '-c', 'LISTEN_PID=$$ LISTEN_FDS=1 exec "$@" 3<&0 </dev/null'),
    *('sh', 'qemu-nbd'),
)

_GREETING = struct.Struct('>8s8sH')
# Our flags, and the option that asks for an export, whose name follows.
_ASK_FOR_EXPORT = struct.pack('>I8sI', 3, b'IHAVEOPT', 1)
# The longest path that fits in a socket's address.
_MAX_SOCKET_PATH = 107
_EXPORT = struct.Struct('>QH')
_REQUEST = struct.Struct('>IHHQQI')
_REQUEST_MAGIC = 0x25609513
_REPLY = struct.Struct('>IIQ')
_READ, _WRITE, _FLUSH = 0, 1, 3
_TRIM = 4
# With Ceph's objects of 4 MiB, so many OSDs work at once.
_READS_AHEAD = 8
# NBD has no code for a time limit, and would call it an invalid argument.
_CEPH_FAILED = 'Ceph has refused, or has not answered in time'


class Client:
    """It takes one request at a time. A failure raises ``OSError``.

    :param failure: what that says, in place of the server's code.
    """

    def __init__(
        self, connection: socket.socket, failure: str = '', export: str = ''
    ) -> None:
        self._failure = failure
        self._connection = connection
        self._receive(_GREETING)
        name = export.encode()
        connection.sendall(
            _ASK_FOR_EXPORT + len(name).to_bytes(4, 'big') + name
        )
        self.size: int = self._receive(_EXPORT)[0]

    def read(self, buffer: memoryview, offset: int) -> None:
        self._ask(_READ, offset, len(buffer))
        fill(self._connection, buffer)

    def read_split(self, buffer: memoryview, offset: int, unit: int) -> None:
        """Read with requests at once, of which none spans two such units.

        After a failure the client cannot be used.
        """
        end = offset + len(buffer)
        cuts = [offset, *range(offset - offset % unit + unit, end, unit), end]
        asked = dict(itertools.pairwise(cuts))
        for start, stop in asked.items():
            self._send(_READ, start, stop - start)
        while asked:
            _, code, start = self._receive(_REPLY)
            if not code and start not in asked:
                code = errno.EPROTO
            self._check(code)
            stop = asked.pop(start)
            fill(self._connection, buffer[start - offset : stop - offset])

    @contextlib.contextmanager
    def reading_ahead(self) -> Iterator[Callable[[memoryview, int], None]]:
        """Yield a ``read`` that asks early for what follows in sequence.

        No other request may be made in the block.
        """
        # By offset: the size of each open request, and each early answer.
        asked: dict[int, int] = {}
        come: dict[int, tuple[int, bytearray]] = {}

        def receive() -> None:
            _, code, offset = self._receive(_REPLY)
            data = bytearray(asked.pop(offset))
            if not code:
                fill(self._connection, memoryview(data))
            come[offset] = code, data

        def forget() -> None:
            while asked:
                receive()
            come.clear()

        def read(buffer: memoryview, offset: int) -> None:
            size = len(buffer)
            if size != (
                len(come[offset][1]) if offset in come else asked.get(offset)
            ):
                forget()
            for skipped in [start for start in come if start < offset]:
                del come[skipped]
            ahead = range(offset + size, self.size - size + 1, size)
            for start in (offset, *ahead[:_READS_AHEAD]):
                if start not in asked and start not in come:
                    self._send(_READ, start, size)
                    asked[start] = size
            while offset not in come:
                receive()
            code, buffer[:] = come.pop(offset)
            self._check(code)

        try:
            yield read
            forget()
        except BaseException:
            # Answers may still come, and would be taken for later ones.
            self._connection.close()
            raise

    def write(self, data: memoryview, offset: int) -> None:
        self._ask(_WRITE, offset, len(data), data)

    def trim(self, offset: int, size: int) -> None:
        self._ask(_TRIM, offset, size)

    def flush(self) -> None:
        self._ask(_FLUSH, 0, 0)

    def _ask(
        self, kind: int, offset: int, size: int, data: memoryview | None = None
    ) -> None:
        self._send(kind, offset, size)
        if data:
            self._connection.sendall(data)
        self._check(self._receive(_REPLY)[1])

    def _check(self, code: int) -> None:
        if code:
            raise OSError(code, self._failure or os.strerror(code))

    def _send(self, kind: int, offset: int, size: int) -> None:
        """The reply names the request by its offset."""
        request = _REQUEST.pack(_REQUEST_MAGIC, 0, kind, offset, offset, size)
        self._connection.sendall(request)

    def _receive(self, layout: struct.Struct) -> tuple[Any, ...]:
        buffer = bytearray(layout.size)
        fill(self._connection, memoryview(buffer))
        return layout.unpack(buffer)


def is_confined(domain_xml: str) -> bool:
    """Tell a QEMU that may use TCP, and no socket file of ours."""
    domain = ElementTree.fromstring(domain_xml)
    return any(
        domain.find(f'seclabel[@model="{model}"]/label') is not None
        for model in ('apparmor', 'selinux')
    )


def fits(socket_path: str) -> bool:
    return len(os.fsencode(socket_path)) <= _MAX_SOCKET_PATH


def listen(path: str, confined: bool) -> socket.socket:
    """Return a socket that a guest's QEMU can reach, at the path if it can."""
    if confined or not fits(path):
        return socket.create_server(('127.0.0.1', 0))
    listener = socket.create_server(path, family=socket.AF_UNIX)
    # QEMU runs as another user.
    os.chmod(path, 0o666)
    return listener


def fill(connection: socket.socket, buffer: memoryview) -> None:
    while buffer:
        if not (count := connection.recv_into(buffer)):
            raise ConnectionResetError('qemu-nbd has ended')
        buffer = buffer[count:]


@contextlib.contextmanager
def opened(image: qemu_images.Image, *options: str) -> Iterator[Client]:
    with _serving(image, *options) as (client, _):
        yield client


@contextlib.contextmanager
def relayed(image: qemu_images.Image) -> Iterator[qemu_images.Image]:
    """Open what holds an image now, and let later tools go through that.

    They then have no connection to Ceph but this one.
    """
    stored = qemu_images.Image(
        {'driver': 'raw', 'file': image.options['file']},
        environment=image.environment,
    )
    # A tool may connect before the end of the last one has been noticed.
    with _serving(stored, '--cache=none', '--shared=3') as (_, path):
        file = {'driver': 'nbd', 'server': {'type': 'unix', 'path': path}}
        options = {**image.options, 'file': file}
        try:
            yield dataclasses.replace(image, options=options)
        except process.HostError as error:
            if not str(error).endswith(('Invalid argument', 'output error')):
                raise
            raise process.HostError(f'{_CEPH_FAILED} ({error})') from error


@contextlib.contextmanager
def _serving(
    image: qemu_images.Image, *options: str
) -> Iterator[tuple[Client, str]]:
    with contextlib.ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        said = stack.enter_context(tempfile.TemporaryFile())
        address = os.path.join(directory, 'nbd')
        # Only the server keeps it open, or we could wait for a dead one.
        with socket.create_server(address, family=socket.AF_UNIX) as listener:
            connection = socket.socket(socket.AF_UNIX)
            connection.connect(address)
            server = subprocess.Popen(
                [*ON_STDIN, *options, *image.arguments, image.name],
                pass_fds=image.descriptors,
                env={**os.environ, **image.environment},
                stdin=listener.fileno(),
                stdout=said,
                stderr=said,
            )
        # It ends when its last client has gone.
        patience = qemu_images.CEPH_SECONDS if image.is_remote else None
        stack.callback(_wait_or_kill, server, patience)
        stack.enter_context(connection)
        try:
            client = Client(connection, _CEPH_FAILED * image.is_remote)
        except OSError:
            server.kill()
            said.seek(0)
            reason = said.read().decode(errors='replace').strip()
            raise OSError(reason or 'qemu-nbd did not start') from None
        yield client, address


def _wait_or_kill(
    server: 'subprocess.Popen[bytes]', seconds: float | None
) -> None:
    """On a sick Ceph, each step of closing would wait for its time limit."""
    if seconds and not retry.until(lambda: server.poll() is not None, seconds):
        server.kill()
    server.wait()
