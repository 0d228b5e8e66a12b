"""An NBD server for one client: the target of a block copy, or a tool's disk.

Its socket is open to QEMU's user alone, and only until QEMU has connected.
"""

from collections.abc import Callable
from collections.abc import Iterator
import contextlib
import errno
import mmap
import os
import selectors
import socket
import struct
import tempfile
import threading
from typing import Any
from typing import Protocol
from xml.etree import ElementTree

from nova_serials.host.qemu import nbd
from nova_serials.host.qemu import qemu_images

#: By this name, a domain's XML shows that a disk has pivoted to a sink.
EXPORT = 'nova-serials-copy'
#: The most that ``Target.write`` gets at once.
PIECE = 1 << 20

# Fixed newstyle, with no padding.
_GREETING = struct.pack('>8s8sH', b'NBDMAGIC', b'IHAVEOPT', 3)
_CLIENT_FLAGS = struct.Struct('>I')
_OPTION = struct.Struct('>8sII')
_OPTION_REPLY = struct.Struct('>QIII')
_OPTION_REPLY_MAGIC = 0x3E889045565A9
_EXPORT_NAME = 1
_UNSUPPORTED = 1 << 31 | 1
_EXPORT = struct.Struct('>QH')
# It offers no flush, which would make a guest's pause wait for the target.
_TAKES_ZEROS = 1 | 1 << 6
_REQUEST = struct.Struct('>IHHQQI')
_REPLY = struct.Struct('>IIQ')
_REPLY_MAGIC = 0x67446698
_READ, _WRITE, _DISCONNECT, _WRITE_ZEROS = 0, 1, 2, 6


class Target(Protocol):
    """An exception in either call hangs up on QEMU, which ends its job."""

    size: int

    def write(self, offset: int, data: memoryview) -> None: ...

    def zero(self, offset: int, size: int) -> None: ...


class Sink:
    """It refuses to be read, unless it is given ``read``.

    :param failed: gets what has ended the connection, in another thread.
    """

    def __init__(
        self,
        target: Target,
        failed: Callable[[Exception], None],
        read: Callable[[memoryview, int], None] | None = None,
    ) -> None:
        self._read = read
        self._target = target
        self._failed = failed
        # Direct I/O needs whole pages.
        self._buffer = memoryview(mmap.mmap(-1, PIECE))
        self._thread: threading.Thread | None = None
        self._connection: socket.socket | None = None

    @contextlib.contextmanager
    def listening(self, path: str, give: Callable[[], None]) -> Iterator[str]:
        """Yield the XML of the disk, for a block that has QEMU connect.

        :param give: makes QEMU's user the owner of ``path``.
        """
        with contextlib.ExitStack() as stack:
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(path)
            stack.callback(os.unlink, path)
            # Nobody can connect before it listens.
            os.chmod(path, 0o600)
            give()
            listener.listen(1)
            self._thread = threading.Thread(
                target=self._serve, args=[listener.dup()], daemon=True
            )
            self._thread.start()
            # This wakes the thread if nobody has come.
            stack.callback(listener.shutdown, socket.SHUT_RDWR)
            yield _disk_xml(path)

    def hang_up(self) -> None:
        """Fail each request that QEMU waits for, and each later one."""
        if self._connection:
            with contextlib.suppress(OSError):
                self._connection.shutdown(socket.SHUT_RDWR)

    def join(self) -> None:
        """Hang up, and wait until the target has had its last call."""
        self.hang_up()
        if self._thread:
            self._thread.join()

    def _serve(self, listener: socket.socket) -> None:
        try:
            # Under eventlet, accept() would spin once it is shut down.
            with listener, selectors.DefaultSelector() as selector:
                selector.register(listener, selectors.EVENT_READ)
                selector.select()
                listener.setblocking(False)
                accepted, _ = listener.accept()
        except OSError:
            return
        # What eventlet has returned there would block every green thread.
        with socket.socket(fileno=accepted.detach()) as connection:
            self._connection = connection
            try:
                connection.setblocking(True)
                self._greet(connection)
                while self._obey(connection):
                    pass
            except ConnectionError:
                # Whether QEMU had sent everything is for its pivot to say.
                pass
            except Exception as error:
                self._failed(error)

    def _greet(self, connection: socket.socket) -> None:
        connection.sendall(_GREETING)
        self._unpack(connection, _CLIENT_FLAGS)
        while True:
            _, option, size = self._unpack(connection, _OPTION)
            self._receive(connection, size)
            if option == _EXPORT_NAME:
                break
            connection.sendall(
                _OPTION_REPLY.pack(
                    _OPTION_REPLY_MAGIC, option, _UNSUPPORTED, 0
                )
            )
        connection.sendall(_EXPORT.pack(self._target.size, _TAKES_ZEROS))

    def _obey(self, connection: socket.socket) -> bool:
        _, _, kind, cookie, offset, size = self._unpack(connection, _REQUEST)
        end, code = offset + size, 0
        if kind == _DISCONNECT:
            return False
        if end > self._target.size:
            raise OSError('QEMU has written past the end of the disk')
        if kind == _WRITE:
            for start in range(offset, end, PIECE):
                data = self._receive(connection, min(PIECE, end - start))
                self._target.write(start, data)
        elif kind == _WRITE_ZEROS:
            self._target.zero(offset, size)
        elif not (kind == _READ and self._read):
            code = errno.EPERM
        connection.sendall(_REPLY.pack(_REPLY_MAGIC, code, cookie))
        if kind == _READ and self._read:
            for start in range(offset, end, PIECE):
                data = self._buffer[: end - start]
                self._read(data, start)
                connection.sendall(data)
        return True

    def _unpack(
        self, connection: socket.socket, layout: struct.Struct
    ) -> tuple[Any, ...]:
        return layout.unpack(self._receive(connection, layout.size))

    def _receive(self, connection: socket.socket, size: int) -> memoryview:
        data = self._buffer[:size]
        nbd.fill(connection, data)
        return data


@contextlib.contextmanager
def serving(
    target: Target, read: Callable[[memoryview, int], None] | None = None
) -> Iterator[qemu_images.Image]:
    """Yield the image for one run of a tool, which must end in the block."""
    failures: list[Exception] = []
    sink = Sink(target, failures.append, read)
    try:
        with tempfile.TemporaryDirectory() as directory:
            path = os.path.join(directory, 'nbd')
            server = {'type': 'unix', 'path': path}
            file = {'driver': 'nbd', 'server': server, 'export': EXPORT}
            with sink.listening(path, lambda: None):
                yield qemu_images.Image(
                    {'driver': 'raw', 'file': file}, in_order=True
                )
    finally:
        sink.join()
        # The tool only knows that we have hung up.
        if failures:
            raise failures[0]


def _disk_xml(path: str) -> str:
    add = ElementTree.SubElement
    disk = ElementTree.Element('disk', type='network')
    add(disk, 'driver', type='raw')
    source = add(disk, 'source', protocol='nbd', name=EXPORT)
    add(source, 'host', transport='unix', socket=path)
    return ElementTree.tostring(disk, encoding='unicode')
