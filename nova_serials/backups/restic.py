"""Running restic on one repository, with or without eventlet.

restic dies with its caller, and is killed when it makes no progress. Nothing
here touches the repository itself, so a dead mount hangs only the child.
"""

from collections.abc import Callable
from collections.abc import Collection
from collections.abc import Generator
from collections.abc import Iterable
from collections.abc import Iterator
from collections.abc import Sequence
import contextlib
import fcntl
from io import FileIO
import logging
import os
import pwd
import re
import selectors
import signal
import subprocess
import time

import psutil

from nova_serials.backups import settings as options
from nova_serials.host import process
from nova_serials.host import retry

LOG = logging.getLogger(__name__)

Chunks = Iterable[bytes | bytearray | memoryview]

_CHUNK = 1 << 20
_TICK = 0.1
#: An idle restic still reads and writes a little, as for its lock.
_PROGRESS = 1 << 15
_INHERITED = re.compile(r'TMPDIR|SSL_CERT_\w+|(?i:(https?|no)_proxy)')
# Before 0.17, every failure has the status 1.
_MISSING = re.compile(
    r'unable to open config file: .*(no such file|does not exist|not found)',
    re.I,
)
_SPOILED = re.compile(r'config or key \S+ is damaged|config file has zero')
_TAKEN = re.compile(r'already (initialized|exists|contains)')
_FULL = re.compile(r'no space left|quota|insufficient storage', re.I)
#: A kill during ``init`` leaves a key with no config, and no later ``init``
#: mends that. Only in a directory can we remove it; elsewhere the next name is
#: used.
_SUFFIXES = ('', '.2', '.3')
_CLEAR_KEYS = """
    cd "$1" 2>/dev/null && test ! -e config || exit 0
    test -z "$(ls -A snapshots 2>/dev/null)" && exec rm -rf keys
    echo 'it has lost its config file' >&2; exit 1
"""
# restic names a file by its sum.
_CLEAR_CORRUPT = """
    cd "$1/snapshots" && shift || exit
    for name; do
        sum=$(sha256sum "./$name") || exit
        test "${sum%% *}" = "$name" || rm -f "./$name"
    done
"""
_CLEAR_LOCKS = 'find "$1/locks" -type f ! -readable -delete; true'
_FIXES = {
    'cannot be read': 'try again, or move that file out of its "snapshots"',
    'lost its config': 'put that back, or move the repository away',
    'wrong password': 'use the same [backups] password_file on all hosts',
    'no space left': 'make room there, or lower [backups] keep',
    'permission denied': "give nova-compute's user access",
    'already locked': 'try again later',
    'was killed': "see the kernel's log for a lack of memory",
}


class Missing(options.BackupError):
    """The place answers, and has no such repository."""


class Full(options.BackupError):
    """The place has no room."""


class Locked(options.BackupError):
    """Another restic uses the repository, or was killed while it did."""


class Restic:
    """:param check: is called several times a second, and raises to cancel.
    :param sole_writer: whether any lock in the way is known to be stale.
    """

    def __init__(
        self,
        settings: options.Settings,
        name: str,
        check: Callable[[], object] = lambda: None,
        sole_writer: bool = False,
    ) -> None:
        self.settings = settings
        self.location = self._first = settings.location(name)
        self.check = check
        self.sole_writer = sole_writer
        #: What the last run has warned of.
        self.warnings = ''
        self._located = settings.is_directory

    @property
    def shown(self) -> str:
        return options.masked(self.location)

    def run(self, *arguments: str) -> bytes:
        self._locate()
        return self._run(*arguments)

    def feed(self, chunks: Chunks, *arguments: str) -> bytes:
        """If ``chunks`` raises, restic is killed before its input ends."""
        self._locate()
        with (
            _pipe() as (reader, writer),
            _Child(self, _restic(self.settings, arguments), reader) as child,
            selectors.DefaultSelector() as selector,
        ):
            os.set_blocking(writer.fileno(), False)
            selector.register(writer, selectors.EVENT_WRITE)
            for chunk in chunks:
                rest = memoryview(chunk)
                child.expect_progress()
                while rest:
                    if not child.runs():
                        raise self.error('restic has not read the whole disk')
                    if selector.select(_TICK):
                        with contextlib.suppress(BlockingIOError):
                            rest = rest[os.writev(writer.fileno(), [rest]) :]
            selector.unregister(writer)
            writer.close()
            return child.finish()

    def stream(self, *arguments: str) -> Generator[bytes, None, None]:
        self._locate()
        argv = _restic(self.settings, arguments)
        with (
            _pipe() as (reader, writer),
            _Child(self, argv, None, writer) as child,
            selectors.DefaultSelector() as selector,
        ):
            writer.close()
            selector.register(reader, selectors.EVENT_READ)
            while True:
                child.runs()
                if selector.select(_TICK):
                    if not (chunk := os.read(reader.fileno(), _CHUNK)):
                        break
                    yield chunk
                    child.expect_progress()
            child.finish()

    def create(self) -> None:
        """Make the repository, which a listing has found missing."""
        if self.settings.is_directory:
            self.tool('ls', '-d', f'{self.settings.place}/')
            self.tool('sh', '-c', _CLEAR_KEYS, 'sh', self.location)
            self._run('init')
            return
        self._located = False
        for suffix in _SUFFIXES:
            self.location = self._first + suffix
            try:
                self._run('init')
            except options.BackupError as error:
                if not _TAKEN.search(str(error)):
                    raise
            with contextlib.suppress(Missing):
                return self._locate()
        raise self.error('no repository that restic makes there can be opened')

    def remove_unreadable(self, snapshots: Collection[str]) -> None:
        """Try to. Outside a directory, only the newest restic can."""
        if self.settings.is_directory:
            self.tool(
                'sh', '-c', _CLEAR_CORRUPT, 'sh', self.location, *snapshots
            )
        else:
            with contextlib.suppress(options.BackupError):
                self.run('repair', 'snapshots', '--forget', *snapshots)

    def remove_unreadable_locks(self) -> None:
        """Root's restic leaves one if it is cut off. Ours would not say so,
        but try to read it for minutes, in each run.
        """
        if self.settings.is_directory:
            self.tool('sh', '-c', _CLEAR_LOCKS, 'sh', self.location)

    def remove_directory(self) -> None:
        """restic cannot remove a repository, so other places keep its key."""
        if self.settings.is_directory:
            self.tool('rm', '-rf', '--one-file-system', self.location)

    def error(self, said: str, status: int = 1) -> options.BackupError:
        kind = options.BackupError
        spoiled = _SPOILED.search(said) and not self.settings.is_directory
        if status == 10 or _MISSING.search(said) or spoiled:
            kind = Missing
        elif _FULL.search(said):
            kind = Full
        elif 'already locked' in said:
            kind = Locked
        fixes = (fix for cause, fix in _FIXES.items() if cause in said.lower())
        fix = next(fixes, 'check that place, and [backups] in nova.conf')
        return kind(
            f'Cannot use the backups in {self.shown}: {_cause(said)}; {fix}'
        )

    def tool(self, *argv: str) -> bytes:
        """Run any program as restic is run."""
        with _Child(self, argv) as child:
            output = child.finish()
            self.warnings = child.said()
        return output

    def _run(self, *arguments: str) -> bytes:
        return self.tool(*_restic(self.settings, arguments))

    def _locate(self) -> None:
        """Take the first of its names that opens."""
        errors = []
        for suffix in () if self._located else _SUFFIXES:
            self.location = self._first + suffix
            try:
                self._run('cat', '--no-lock', 'config')
            except Missing as error:
                errors.append(error)
            else:
                self._located = True
                return
        if errors:
            self.location = self._first
            raise errors[0]


class _Child:
    def __init__(
        self,
        restic: Restic,
        argv: Sequence[str],
        stdin: FileIO | None = None,
        stdout: FileIO | None = None,
    ) -> None:
        self._restic = restic
        self._argv = argv
        self._stdin = stdin
        self._stdout = stdout
        self._may_unlock = restic.sole_writer and 'unlock' not in argv

    def __enter__(self) -> '_Child':
        with contextlib.ExitStack() as stack:
            self._out = stack.enter_context(process.as_input(b''))
            self._err = stack.enter_context(process.as_input(b''))
            self._start()
            self._files = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._files:
            if self._process.poll() is None:
                # The group has its ssh too.
                os.killpg(self._process.pid, signal.SIGKILL)
                retry.until(lambda: self._process.poll() is not None, 2)

    def expect_progress(self) -> None:
        """The time that the caller took is not restic's."""
        self._deadline = time.monotonic() + self._restic.settings.timeout

    def runs(self) -> bool:
        """Raise an error if it has failed, hangs, or is cancelled."""
        if time.monotonic() >= self._next_look:
            self._look()
        status = self._process.poll()
        if not status:
            return status is None
        said = self.said() or f'{self._argv[0]} ended with status {status}'
        if status == -signal.SIGKILL:
            said = f'{self._argv[0]} was killed'
        error = self._restic.error(said, status)
        if not (isinstance(error, Locked) and self._may_unlock):
            raise error
        # restic takes its lock before it reads any input.
        self._may_unlock = False
        self._restic.run('unlock', '--remove-all')
        self._start()
        return True

    def finish(self) -> bytes:
        self.expect_progress()
        retry.until(lambda: not self.runs(), None, 0.02)
        self._out.seek(0)
        return self._out.read()

    def _start(self) -> None:
        self._restic.check()
        settings = self._restic.settings
        become, home = _user(settings, self._restic.location)
        environment = {
            **{k: v for k, v in os.environ.items() if _INHERITED.fullmatch(k)},
            'PATH': process.search_path(),
            'HOME': home,
            **settings.environment(),
            'RESTIC_REPOSITORY': self._restic.location,
        }
        for file in self._out, self._err:
            file.seek(0)
            file.truncate()
        LOG.debug('Running %s on %s', self._argv, self._restic.shown)
        self._process = subprocess.Popen(
            ['setpriv', *become, '--pdeathsig=KILL', *self._argv],
            stdin=self._stdin or subprocess.DEVNULL,
            stdout=self._stdout or self._out,
            stderr=self._err,
            env=environment,
            cwd='/',
            start_new_session=True,
        )
        self._moved = self._next_look = 0.0
        self.expect_progress()

    def _look(self) -> None:
        self._next_look = time.monotonic() + _TICK
        self._restic.check()
        # Let other green threads run, however fast the pipe is.
        time.sleep(0)
        moved = _moved(self._process.pid)
        if moved >= self._moved + _PROGRESS:
            self._moved = moved
            self.expect_progress()
        elif time.monotonic() > self._deadline:
            seconds = self._restic.settings.timeout
            last = f' ({_cause(said)})' if (said := self.said()) else ''
            raise self._restic.error(
                f'no progress for {seconds:g} seconds{last}'
            )

    def said(self) -> str:
        descriptor = self._err.fileno()
        start = max(os.fstat(descriptor).st_size - 16384, 0)
        return os.pread(descriptor, 16384, start).decode(errors='replace')


def _restic(settings: options.Settings, arguments: Sequence[str]) -> list[str]:
    limit = f'--limit-upload={settings.rate_mb * 1024}'
    return ['restic', '--no-cache', '--quiet', limit, *arguments]


def _user(settings: options.Settings, location: str) -> tuple[list[str], str]:
    """Return setpriv's arguments, and the home.

    What root wrote in a directory, nova-compute could not read. And SFTP
    needs the same SSH key for both.
    """
    uid, become = os.geteuid(), []
    if uid == 0:
        uid, gid = _owner(settings, location)
        become = [f'--reuid={uid}', f'--regid={gid}'] if uid else []
    try:
        user = pwd.getpwuid(uid)
    except KeyError:
        return become and [*become, '--clear-groups'], '/'
    return become and [*become, '--init-groups'], user.pw_dir


def _owner(settings: options.Settings, location: str) -> tuple[int, int]:
    """A control node has no instances, but a directory tells who writes it."""
    with contextlib.suppress(OSError):
        found = os.stat(settings.instances_path)
        return found.st_uid, found.st_gid
    if not settings.is_directory:
        return 0, 0
    argv = ['timeout', '--signal=KILL', str(settings.timeout)]
    argv += ['stat', '-L', '-c', '%u %g', location, settings.place]
    try:
        owners = process.run(argv, harmless=[1])
    except process.HostError:
        raise options.BackupError(
            f'{settings.place} does not answer; check its mount'
        ) from None
    uid, gid, *_ = map(int, f'{owners} 0 0'.split())
    return uid, gid


def _moved(pid: int) -> float:
    """Return a count that grows while a process works."""
    with contextlib.suppress(psutil.NoSuchProcess):
        child = psutil.Process(pid)
        try:
            counters = child.io_counters()
            return float(counters.read_chars + counters.write_chars)
        except (psutil.AccessDenied, AttributeError):
            # In a container, root may not look at another user's.
            return float(sum(child.cpu_times()[:2]) * _PROGRESS)
    return 0


def _cause(said: str) -> str:
    """Pick the line that says why, out of retries, hints and a stack trace."""
    with_json = re.sub(r'(?m)^{.*"message":"(.*)"}$', r'\1', said)
    lines = with_json.replace('\\n', '\n').strip().splitlines() or ['']
    fatal = [line for line in lines if 'Fatal: ' in line]
    # What ssh says comes first, and is more use than restic's "EOF".
    ssh = [line for line in lines if line.startswith('subprocess ')]
    line = (ssh or fatal)[-1] if ssh or fatal else lines[0]
    return options.masked(line.replace('Fatal: ', '').strip(' .'))[:400]


@contextlib.contextmanager
def _pipe() -> Iterator[tuple[FileIO, FileIO]]:
    ends = os.pipe()
    with FileIO(ends[0], 'r') as reader, FileIO(ends[1], 'w') as writer:
        with contextlib.suppress(OSError):
            fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _CHUNK)
        yield reader, writer
