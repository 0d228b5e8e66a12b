"""A destination at the other end of a pipe: ``nova-serials volume receive``.

The sender writes lines of JSON. The first is the disk list, whose version is
the stream's too. Only if some disks are to become files, it is version 2: the
disk list under ``volumes``, and those disks under ``files``. In any
version, ``ceph`` may say whether the source's default storage is Ceph.

The other lines are ``["write", disk, offset, length]`` followed by the data,
``["verify", disk, size, digest]``, ``["keep"]`` and ``["abort"]``. The
receiver answers the first line, verify and keep with ``ok``.
It fails by retiring its volumes, saying why on standard error, and exiting.

Version 4 is for the disks of a running guest. It is version 2, in which
``files`` may be null, with two more lines that are answered with ``ok``:
``["zero", disk, offset, length]``, and ``["flush", disk]`` in place of verify.

Version 5 is version 4 with ``staying``: the listed disks that are on a shared
group already. The receiver makes no volume for them, and gets no data.

In a cold move of any version, ``["hand over", disk_info, shared]`` may follow
keep, once Nova has sent its own files. It ends the stream. An older receiver
hangs up with no ``ok``.
"""

from collections.abc import Callable
from collections.abc import Collection
from collections.abc import Sequence
import contextlib
import fcntl
import json
import subprocess
import tempfile
from typing import IO
from typing import Any

from nova_serials.host import process
from nova_serials.moves import transfer
from nova_serials.servers import disk_lists
from nova_serials.servers.access import disk_files

OK = b'ok\n'
MAX_LINE = 1 << 16
_EXIT_SECONDS = 30
_RUNNING = 4
_STAYING = 5


class OlderReceiver(transfer.CopyFailed):
    """It takes only the disks of a guest that is off."""


def request(
    disk_list: disk_lists.DiskList,
    files: disk_files.Incoming | None,
    running: bool = False,
    staying: Collection[str] = (),
) -> dict[str, Any]:
    """Return the first line of a stream."""
    listed = disk_lists.to_document(disk_list.values())
    if not (files or running or staying):
        return listed
    disks = {'volumes': listed, 'files': files and vars(files)}
    if staying:
        return {'version': _STAYING, **disks, 'staying': sorted(staying)}
    return {'version': _RUNNING if running else 2, **disks}


def parse_request(
    document: Any,
) -> tuple[disk_lists.DiskList, disk_files.Incoming | None, list[str]]:
    match document:
        case {'version': 5, 'staying': list(named)}:
            disks, files, _ = parse_request(document | {'version': _RUNNING})
            return disks, files, [name for name in disks if name in named]
        case {'version': 4, 'volumes': listed, 'files': None}:
            return disk_lists.from_document(listed), None, []
        case {'version': 2 | 4, 'volumes': listed, 'files': files}:
            incoming = disk_files.Incoming.from_document(files)
            return disk_lists.from_document(listed), incoming, []
        case dict():
            return disk_lists.from_document(document), None, []
    raise _not_a_stream()


def receive(
    source: IO[bytes],
    sink: IO[bytes],
    admit: Callable[
        [disk_lists.DiskList, disk_files.Incoming | None, list[str]],
        transfer.Blank,
    ],
    ceph: bool = False,
    handed_over: Callable[[str, bool], None] = lambda *said: None,
) -> None:
    """``admit`` returns the place for the disks, or refuses them."""
    document: Any = _read_message(source)
    disks = parse_request(document)
    # Nova would recreate the disks of the default storage, blank.
    if document.get('ceph', ceph) != ceph:
        raise transfer.CopyFailed(
            'Only one of the two hosts has images_type = rbd; use another host'
        )
    with admit(*disks) as intake:
        _acknowledge(sink)
        while (message := _read_message(source)) != ['keep']:
            _obey(message, intake, source, sink)
        intake.keep()
        _acknowledge(sink)
        # A connection that breaks from here on must not cost the volumes.
        if (line := source.readline(MAX_LINE)).endswith(b'\n'):
            match decode(line):
                case ['hand over', str(disk_info), bool(shared)]:
                    handed_over(disk_info, shared)
                    _acknowledge(sink)
                case ['abort']:
                    raise _cancelled()


def _obey(
    message: object,
    intake: transfer.Blank,
    source: IO[bytes],
    sink: IO[bytes],
) -> None:
    match message:
        case ['write', str(disk), int(offset), int(length)] if (
            0 < length <= transfer.CHUNK
        ):
            data = source.read(length)
            if len(data) != length:
                raise _cancelled()
            intake.write(disk, offset, memoryview(data))
        case ['verify', str(disk), int(size), str(digest)]:
            intake.verify(disk, size, digest)
            _acknowledge(sink)
        case ['zero', str(disk), int(offset), int(length)] if (
            0 < length <= transfer.CHUNK
        ):
            intake.zero(disk, offset, length)
            _acknowledge(sink)
        case ['flush', str(disk)]:
            intake.flush(disk)
            _acknowledge(sink)
        case ['abort']:
            raise _cancelled()
        case _:
            raise _not_a_stream()


def _read_message(source: IO[bytes]) -> object:
    return decode(source.readline(MAX_LINE))


def decode(line: bytes) -> object:
    if not line:
        raise _cancelled()
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        raise _not_a_stream() from None


def widen(pipe: IO[bytes]) -> None:
    # In a pipe of the usual size, a chunk takes 64 exchanges with SSH.
    with contextlib.suppress(OSError):
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 1 << 20)


def _acknowledge(sink: IO[bytes]) -> None:
    sink.write(OK)
    sink.flush()


def _encode(message: object) -> bytes:
    return json.dumps(message).encode() + b'\n'


def _cancelled() -> transfer.CopyFailed:
    return transfer.CopyFailed(
        'The source cancelled the move, and nothing was kept; see its log'
    )


def _not_a_stream() -> transfer.CopyFailed:
    return transfer.CopyFailed(
        'This is not a stream of disks; only nova-compute runs this command'
    )


class Sender:
    """Runs a receiver. Enter it to reserve the volumes there."""

    def __init__(
        self,
        argv: Sequence[str],
        host: str,
        disk_list: disk_lists.DiskList,
        files: disk_files.Incoming | None = None,
        ceph: bool | None = None,
        running: bool = False,
        staying: Collection[str] = (),
    ) -> None:
        self._argv = argv
        self._host = host
        self._request = request(disk_list, files, running, staying)
        if ceph is not None:
            self._request['ceph'] = ceph

    def __enter__(self) -> 'Sender':
        with contextlib.ExitStack() as stack:
            self._said = stack.enter_context(tempfile.TemporaryFile())
            try:
                self._process = subprocess.Popen(
                    self._argv,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=self._said,
                )
            except OSError as error:
                raise transfer.CopyFailed(
                    f'Cannot run {self._argv[0]}: {error.strerror}; install it'
                ) from error
            stack.callback(self._hang_up)
            assert self._process.stdin
            widen(self._process.stdin)
            self._ask(self._request)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with self._cleanup:
            if failure:
                with contextlib.suppress(transfer.CopyFailed):
                    self._send(['abort'])

    def write(self, disk: str, offset: int, data: memoryview) -> None:
        self._send(['write', disk, offset, len(data)], data)

    def verify(self, disk: str, size: int, digest: str) -> None:
        self._ask(['verify', disk, size, digest])

    def zero(self, disk: str, offset: int, size: int) -> None:
        # With no answer, the pipe could hide gigabytes of work.
        self._ask(['zero', disk, offset, size])

    def flush(self, disk: str) -> None:
        self._ask(['flush', disk])

    def keep(self) -> None:
        self._ask(['keep'])

    def hand_over(self, disk_info: str, shared: bool) -> None:
        """:param shared: the hosts share the server's directory."""
        self._ask(['hand over', disk_info, shared])

    def interrupt(self) -> None:
        self._process.kill()

    def _ask(self, message: object) -> None:
        self._send(message)
        assert self._process.stdout
        if self._process.stdout.readline(MAX_LINE) != OK:
            raise self._failure()

    def _send(self, message: object, data: memoryview | bytes = b'') -> None:
        assert self._process.stdin
        try:
            for part in (_encode(message), data):
                process.write(self._process.stdin, part)
        except (OSError, ValueError):
            raise self._failure() from None

    def _hang_up(self) -> None:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        try:
            self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            # This ends ssh alone. The receiver still retires its volumes.
            self._process.kill()
            self._process.wait()
        self._process.stdout.close()

    def _failure(self) -> transfer.CopyFailed:
        self._hang_up()
        self._said.seek(0)
        lines = self._said.read().decode(errors='replace').strip().splitlines()
        if lines:
            reason = lines[-1].removeprefix('nova-serials: ')
        elif status := self._process.returncode:
            reason = f'the receiver ended with status {status}'
        else:
            reason = 'its nova-compute hung up; see the log there'
        is_older = f'has format {_RUNNING},' in reason
        error = OlderReceiver if is_older else transfer.CopyFailed
        return error(f'Cannot copy disks to {self._host}: {reason}')
