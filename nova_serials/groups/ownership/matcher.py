"""The program that compiles and matches patterns, within a time limit.

Only a signal to the main thread can stop ``re``, so it gets a process of its
own. Each line of input is a question, and each line of output its answer.
Only the standard library is there to import.
"""

import collections
from collections.abc import Sequence
import functools
import json
import re
import resource
import signal
import sys
import time
import warnings

# Backtracking can take gigabytes in a second.
_MAX_MEMORY = 256 << 20
# A letter, unless a backslash makes it a class such as \d.
_OPEN_ENDED = re.compile(r'(?<!\\)[A-Za-z][*+]$')
# Carina's regular expressions are Go's, which have these.
_POSIX_CLASSES = {
    '[:alnum:]': 'A-Za-z0-9',
    '[:alpha:]': 'A-Za-z',
    '[:digit:]': '0-9',
    '[:lower:]': 'a-z',
    '[:upper:]': 'A-Z',
    '[:xdigit:]': '0-9A-Fa-f',
}


@functools.cache
def _compile(pattern: str) -> re.Pattern[str]:
    for name, members in _POSIX_CLASSES.items():
        pattern = pattern.replace(name, members)
    return re.compile(pattern)


def _fault(pattern: str, names: Sequence[str]) -> str | None:
    try:
        _compile(pattern)
    except (re.error, OverflowError, ValueError, Warning) as error:
        return str(error)
    return None


@functools.cache
def _widened(pattern: str) -> re.Pattern[str]:
    if _OPEN_ENDED.search(pattern):
        pattern = pattern[:-1] + '.*'
    return _compile(pattern)


def _whole(pattern: str, names: Sequence[str]) -> str | None:
    return pattern if any(map(_widened(pattern).fullmatch, names)) else None


def _anywhere(pattern: str, names: Sequence[str]) -> str | None:
    return pattern if any(map(_compile(pattern).search, names)) else None


_TESTS = {'fault': _fault, 'whole': _whole, 'anywhere': _anywhere}


def _time_out(*_: object) -> None:
    raise TimeoutError


def _limit(kind: int, most: int) -> None:
    soft, _ = resource.getrlimit(kind)
    if soft == resource.RLIM_INFINITY or soft > most:
        resource.setrlimit(kind, (most, most))


def main(seconds: float) -> None:
    warnings.simplefilter('error')
    _limit(resource.RLIMIT_DATA, _MAX_MEMORY)
    # The kernel ends us if the signal should go unheard.
    _limit(resource.RLIMIT_CPU, int(seconds) + 2)
    spent: dict[str, float] = collections.defaultdict(float)
    pattern = ''
    try:
        # This timer counts CPU time, so a busy host does not set it off.
        signal.signal(signal.SIGPROF, _time_out)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        for line in sys.stdin:
            test, patterns, names = json.loads(line)
            answer = None
            for pattern in patterns:
                start = time.thread_time()
                try:
                    answer = _TESTS[test](pattern, names)
                finally:
                    spent[pattern] += time.thread_time() - start
                if answer:
                    break
            print(json.dumps({'answer': answer}), flush=True)
    except TimeoutError:
        # The one that was running may have had only the last moment.
        slowest = max(spent, key=spent.__getitem__, default=pattern)
        print(json.dumps({'slow': slowest}))
    except MemoryError:
        print(json.dumps({'slow': pattern}))


if __name__ == '__main__':
    main(float(sys.argv[1]))
