"""Running the host's tools."""

from collections.abc import Container
from collections.abc import Iterator
from collections.abc import Mapping
from collections.abc import Sequence
import contextlib
import contextvars
import logging
import os
import select
import shlex
import shutil
import subprocess
from typing import IO

from nova_serials import exceptions

LOG = logging.getLogger(__name__)

_SYSTEM_PATH = '/usr/sbin:/usr/bin:/sbin:/bin'
_UDEV_SOCKET = '/run/udev/control'
# Green threads would share a thread-local that was made before eventlet's
# monkey patching.
_inherited = contextvars.ContextVar[tuple[int, ...]]('inherited', default=())


class HostError(exceptions.Error):
    """A tool or a device of the host failed."""


@contextlib.contextmanager
def inheriting(descriptor: int) -> Iterator[None]:
    """Hand a descriptor to every tool that this thread runs meanwhile."""
    before = _inherited.get()
    _inherited.set((*before, descriptor))
    try:
        yield
    finally:
        _inherited.set(before)


@contextlib.contextmanager
def as_host_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HostError(
            f'Cannot use {error.filename or "a drive"}: '
            f'{error.strerror or error}; check it, and the kernel log'
        ) from error


def has_udev() -> bool:
    return os.path.exists(_UDEV_SOCKET)


def search_path() -> str:
    return f'{os.environ.get("PATH") or _SYSTEM_PATH}:{_SYSTEM_PATH}'


def _environment() -> dict[str, str]:
    environment = {
        **os.environ,
        'PATH': search_path(),
        'LC_ALL': 'C',
        'LVM_SUPPRESS_FD_WARNINGS': '1',
    }
    if not has_udev():
        # mdadm would wait for links that nothing makes.
        environment['MDADM_NO_UDEV'] = '1'
    return environment


def is_installed(tool: str) -> bool:
    return bool(shutil.which(tool, path=search_path()))


def start(
    argv: Sequence[str], *descriptors: int, to: IO[bytes] | None = None
) -> 'subprocess.Popen[bytes]':
    """Start a tool that gets these descriptors, and none of the others."""
    return subprocess.Popen(
        argv,
        stdin=subprocess.DEVNULL,
        stdout=to or subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=_environment(),
        pass_fds=descriptors,
    )


def write(pipe: IO[bytes], data: memoryview | bytes) -> None:
    """eventlet's ``write`` retries for ever when the reader has gone."""
    if pipe.closed:
        raise BrokenPipeError
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.writev(pipe.fileno(), [rest]) :]
        except BlockingIOError:
            # Only eventlet makes the pipe so, and its select lets others run.
            select.select([], [pipe], [])


@contextlib.contextmanager
def as_input(data: bytes) -> Iterator[IO[bytes]]:
    """Yield a tool's standard input. A pipe would have the fault above."""
    with open(os.memfd_create('input'), 'w+b') as file:
        file.write(data)
        file.seek(0)
        yield file


def run(
    argv: Sequence[str],
    stdin: str | None = None,
    descriptors: Sequence[int] = (),
    environment: Mapping[str, str] | None = None,
    harmless: Container[int] = (),
) -> str:
    """Run a tool, which can never wait at a prompt, and return its output.

    :param harmless: the exit codes, beside 0, that are no failure.
    """
    LOG.debug('Running %s', shlex.join(argv))
    inherited = _inherited.get()
    # LVM closes all but the standard descriptors, so the innermost lock, an
    # empty file, also stands in for /dev/null.
    no_input = inherited[-1] if inherited else subprocess.DEVNULL
    try:
        with (
            contextlib.nullcontext(no_input)
            if stdin is None
            else as_input(stdin.encode())
        ) as source:
            result = subprocess.run(
                argv,
                stdin=source,
                capture_output=True,
                encoding='utf-8',
                errors='replace',
                env={**_environment(), **(environment or {})},
                pass_fds=(*inherited, *descriptors),
            )
    except FileNotFoundError:
        raise HostError(f'{argv[0]} is not installed; install it') from None
    if result.returncode and result.returncode not in harmless:
        tool = ' '.join(argv[:2]) if argv[0] == 'lvm' else argv[0]
        said = ' '.join(result.stderr.split())[-600:]
        raise HostError(
            f'{tool} failed with status {result.returncode}: {said}'
        )
    return result.stdout


def settle() -> None:
    """Wait for udev, which opens a device and remakes nodes after a write."""
    if has_udev():
        # Another device's stuck event must not fail the caller.
        with contextlib.suppress(HostError):
            run(['udevadm', 'settle', '--timeout=10'])
