"""The files that a host needs beside the package.

The last line of each has a sum of the others. So a file says by itself whether
an operator has edited it, and no list of installed files is kept.
"""

import codecs
from collections.abc import Iterator
import contextlib
import dataclasses
import enum
import glob
import hashlib
from importlib import metadata
from importlib import resources
import itertools
import os
import re
from typing import NamedTuple

from nova_serials import exceptions
from nova_serials.host import files

RULES = '/etc/udev/rules.d/63-nova-serials.rules'
WATCH_UNIT = '/etc/systemd/system/nova-serials-replica-watch.service'
SHARE = '/usr/local/share/nova-serials'
ALERTS = f'{SHARE}/prometheus/nova-serials.rules.yml'
#: Added to the name of an edited file that is replaced or removed.
BACKUP = '.edited'

_SOURCES = {
    RULES: 'etc/udev/63-nova-serials.rules',
    '/etc/dracut.conf.d/nova-serials.conf': 'etc/dracut/nova-serials.conf',
    WATCH_UNIT: 'etc/systemd/nova-serials-replica-watch.service',
    f'{SHARE}/disk-groups.yaml.sample': 'etc/disk-groups.yaml.sample',
    f'{SHARE}/nova-serials.conf.sample': 'etc/nova-serials.conf.sample',
    ALERTS: 'etc/prometheus/nova-serials.rules.yml',
    f'{SHARE}/guest/nova-serials-guest': 'guest.py',
    **{
        f'{SHARE}/guest/{name}': f'etc/guest/{name}'
        for name in (
            '61-nova-serials-guest.rules',
            'nova-serials-guest.service',
        )
    },
}
_STAMP = b'# Installed by "nova-serials host install". Unedited, its sum is '
# The files that earlier releases had operators copy by hand.
_UNSTAMPED = {
    '9bc8a413da5a4b26',
    'ba6d74c3534a4d8f',
    '37652157016a487c',
    'fd0983400863cbaa',
}


class CannotInstall(exceptions.Error):
    """A file cannot be read, made or written."""


class State(enum.Enum):
    MISSING = 'missing'
    CURRENT = 'current'
    OUTDATED = 'outdated'
    EDITED = 'edited'


@dataclasses.dataclass(frozen=True)
class File:
    path: str
    wanted: bytes
    state: State


class Change(NamedTuple):
    file: str
    result: str
    #: Where the operator's version of the file is now.
    backup: str | None = None


def survey(root: str = '/') -> list[File]:
    if not os.path.isdir(root):
        raise CannotInstall(f'There is no directory {root}')
    found = []
    for target, source in _SOURCES.items():
        path = os.path.join(root, target.lstrip('/'))
        _refuse_outside(root, os.path.dirname(path))
        text = _shipped(source)
        if target == WATCH_UNIT:
            text = text.replace(b'ExecStart=nova-serials ', exec_start())
        wanted = text + _stamp(text)
        with _as_error(path):
            found.append(File(path, wanted, _state(path, wanted)))
    return found


def install(root: str, force: bool) -> Iterator[Change]:
    for file in survey(root):
        if file.state is State.CURRENT:
            yield Change(file.path, 'unchanged')
        elif file.state is State.EDITED and not force:
            yield Change(file.path, 'kept')
        else:
            with _as_error(file.path):
                backup = _set_aside(file)
                _write(file)
            new = file.state is State.MISSING
            yield Change(file.path, 'installed' if new else 'updated', backup)


def uninstall(root: str, force: bool) -> Iterator[Change]:
    for file in survey(root):
        if file.state is State.EDITED and not force:
            yield Change(file.path, 'kept')
        elif file.state is not State.MISSING:
            with _as_error(file.path):
                backup = _set_aside(file)
                for path in (*_enabling_links(file.path), file.path):
                    files.remove(path)
            yield Change(file.path, 'removed', backup)
    for directory in (f'{SHARE}/guest', os.path.dirname(ALERTS), SHARE):
        with contextlib.suppress(OSError):
            os.rmdir(os.path.join(root, directory.lstrip('/')))


def exec_start() -> bytes:
    """Return how the unit's line for our command begins."""
    return f'ExecStart={_quoted(_command())} '.encode()


def _refuse_outside(root: str, directory: str) -> None:
    top, real = os.path.realpath(root), os.path.realpath(directory)
    if os.path.commonpath([top, real]) != top:
        raise CannotInstall(
            f'A link leads {directory} out of {root}, to {real}; make that '
            'link relative'
        )


def is_enabled(unit: str) -> bool:
    return bool(_enabling_links(unit))


def _enabling_links(unit: str) -> list[str]:
    directory, name = map(glob.escape, os.path.split(unit))
    return glob.glob(f'{directory}/*.wants/{name}')


def _shipped(source: str) -> bytes:
    # An editable install has "etc" elsewhere, as a package of its own.
    package, _, rest = source.partition('/')
    if rest:
        return (
            resources.files(f'nova_serials.{package}')
            .joinpath(rest)
            .read_bytes()
        )
    return resources.files('nova_serials').joinpath(source).read_bytes()


def _command() -> str:
    """Return the path that the installer of this very package has recorded."""
    for file in metadata.files('nova-serials') or ():
        if file.name == 'nova-serials':
            return os.path.normpath(file.locate())
    return 'nova-serials'


def _quoted(path: str) -> str:
    """systemd expands "%" in a program's path, and refuses some characters."""
    if re.search(r"""["'\\\x00-\x1f]""", path):
        raise CannotInstall(
            f'systemd cannot run {path!r}; install nova-serials in a '
            'directory with a plainer name'
        )
    path = path.replace('%', '%%')
    return f'"{path}"' if ' ' in path else path


def _sum(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:16]


def _stamp(text: bytes) -> bytes:
    return _STAMP + f'{_sum(text)}\n'.encode()


def _state(path: str, wanted: bytes) -> State:
    # A link to /dev/null is how an operator turns a rule or a unit off.
    if os.path.islink(path):
        return State.EDITED
    try:
        with open(path, 'rb') as file:
            found = file.read()
    except FileNotFoundError:
        return State.MISSING
    if found == wanted:
        runs = os.stat(path).st_mode & 0o100 or not wanted.startswith(b'#!')
        return State.CURRENT if runs else State.OUTDATED
    # What an editor changes by itself is not an operator's edit.
    found = found.removeprefix(codecs.BOM_UTF8).replace(b'\r\n', b'\n')
    found = found.rstrip() + b'\n'
    text = found.rpartition(_STAMP)[0]
    ours = found == text + _stamp(text) or _sum(found) in _UNSTAMPED
    return State.OUTDATED if ours else State.EDITED


def _write(file: File) -> None:
    with files.readable_by_all():
        os.makedirs(os.path.dirname(file.path), exist_ok=True)
        mode = 0o755 if file.wanted.startswith(b'#!') else 0o644
        files.replace(file.path, file.wanted, mode)


def _set_aside(file: File) -> str | None:
    if file.state is not State.EDITED:
        return None
    ends = itertools.chain([''], (f'.{n}' for n in itertools.count(2)))
    names = (f'{file.path}{BACKUP}{end}' for end in ends)
    backup = next(name for name in names if not os.path.lexists(name))
    os.rename(file.path, backup)
    return backup


@contextlib.contextmanager
def _as_error(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = '; run this as root' if os.geteuid() else ''
        raise CannotInstall(
            f'Cannot use {path}: {error.strerror}{advice}'
        ) from None
