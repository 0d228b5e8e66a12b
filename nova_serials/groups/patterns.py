"""The patterns that select disks."""

from collections.abc import Iterable
import functools
import re
import warnings

MAX_LENGTH = 256

# A letter, unless a backslash makes it a class such as \d.
_OPEN_ENDED = re.compile(r'(?<!\\)[A-Za-z][*+]$')
_NESTED_REPEAT = re.compile(r'\([^()]*(?:[*+|]|,\})[^()]*\)+(?:[*+]|\{\d*,)')
# Carina's regular expressions are Go's, which have these.
_POSIX_CLASSES = {
    '[:alnum:]': 'A-Za-z0-9',
    '[:alpha:]': 'A-Za-z',
    '[:digit:]': '0-9',
    '[:lower:]': 'a-z',
    '[:upper:]': 'A-Z',
    '[:xdigit:]': '0-9A-Fa-f',
}


def _compile(pattern: str) -> re.Pattern[str]:
    for name, members in _POSIX_CLASSES.items():
        pattern = pattern.replace(name, members)
    with warnings.catch_warnings():
        warnings.simplefilter('error')
        return re.compile(pattern)


@functools.lru_cache(maxsize=4096)
def _strict(pattern: str) -> re.Pattern[str]:
    if _OPEN_ENDED.search(pattern):
        pattern = pattern[:-1] + '.*'
    return _compile(pattern)


def fault(pattern: str) -> str | None:
    """Say what is wrong with a pattern, if anything."""
    if not pattern:
        return 'is empty; write a disk name or a regular expression'
    if len(pattern) > MAX_LENGTH:
        return f'is longer than {MAX_LENGTH} characters; shorten it'
    if _NESTED_REPEAT.search(pattern):
        return (
            'repeats a group that holds a repeat or a choice, which can take '
            'for ever to match; simplify it'
        )
    try:
        _compile(pattern)
    except (re.error, OverflowError, Warning) as error:
        return f'is not a valid regular expression: {error}'
    return None


def matches(patterns: Iterable[str], aliases: Iterable[str]) -> bool:
    """Tell whether a pattern matches the whole of one of a disk's names."""
    names = tuple(aliases)
    return any(any(map(_strict(p).fullmatch, names)) for p in patterns)


def carina_matches(pattern: str, path: str) -> bool:
    """Tell whether Carina, which searches in the path, would take a disk."""
    return _compile(pattern).search(path) is not None
