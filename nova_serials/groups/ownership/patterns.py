"""The patterns that select disks. ``matcher.py`` runs them."""

from collections.abc import Iterable
from collections.abc import Iterator
import contextlib
import contextvars
import functools
import json
import os
import subprocess
import sys

from nova_serials.groups import errors
from nova_serials.host import process

MAX_LENGTH = 256
#: The CPU time that all the patterns of one ``budget`` share.
MAX_SECONDS = 3.0

_PROGRAM = os.path.join(os.path.dirname(__file__), 'matcher.py')


class _Matcher:
    """One process, started by the first question."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._slow: str | None = None

    def ask(self, *question: object) -> str | None:
        if self._slow is None:
            reply = self._exchange(json.dumps(question))
            if 'answer' in reply:
                return reply['answer']
            self._slow = reply['slow']
        raise errors.SlowPattern(
            f'The disk patterns need more than {MAX_SECONDS:g} seconds of CPU '
            f'time, or too much memory. The slowest is "{self._slow}"; '
            'simplify it in the groups file or in [disk_groups] devices'
        )

    def _exchange(self, question: str) -> dict[str, str | None]:
        try:
            if self._child is None:
                self._child = subprocess.Popen(
                    [sys.executable, '-I', '-S', _PROGRAM, str(MAX_SECONDS)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                )
            assert self._child.stdin and self._child.stdout
            # If its time has just run out, it has left that answer behind.
            with contextlib.suppress(BrokenPipeError):
                process.write(self._child.stdin, f'{question}\n'.encode())
            return dict(json.loads(self._child.stdout.readline()))
        except (OSError, ValueError) as error:
            cause = error if isinstance(error, OSError) else 'it has stopped'
            raise process.HostError(
                f'Cannot match the disk patterns with {_PROGRAM}: {cause}; '
                "check the installation and the host's free memory"
            ) from None

    def close(self) -> None:
        if self._child:
            with contextlib.suppress(BrokenPipeError), self._child:
                self._child.kill()


_current = contextvars.ContextVar[_Matcher | None]('matcher', default=None)


@contextlib.contextmanager
def budget() -> Iterator[_Matcher]:
    """Let all that this thread asks meanwhile share one time limit.

    Past it, a question raises ``SlowPattern``. That is never "no match",
    which could leave the disk to another group.
    """
    if outer := _current.get():
        yield outer
        return
    with contextlib.closing(_Matcher()) as matcher:
        token = _current.set(matcher)
        try:
            yield matcher
        finally:
            _current.reset(token)


# A service asks the same at every scan, and then needs no process.
@functools.lru_cache(maxsize=32768)
def _ask(
    test: str, patterns: tuple[str, ...], names: tuple[str, ...] = ()
) -> str | None:
    if not patterns:
        return None
    with budget() as matcher:
        return matcher.ask(test, patterns, names)


def fault(pattern: str) -> str | None:
    """Say what is wrong with a pattern, if anything."""
    if not pattern:
        return 'is empty; write a disk name or a regular expression'
    if len(pattern) > MAX_LENGTH:
        return f'is longer than {MAX_LENGTH} characters; shorten it'
    error = _ask('fault', (pattern,))
    return error and f'is not a valid regular expression: {error}'


def matches(patterns: Iterable[str], aliases: Iterable[str]) -> bool:
    """Tell whether a pattern matches the whole of one of a disk's names."""
    return bool(_ask('whole', tuple(patterns), tuple(aliases)))


def carina_match(patterns: Iterable[str], path: str) -> str | None:
    """Return a pattern that Carina, which searches in the path, would find."""
    return _ask('anywhere', tuple(patterns), (path,))
