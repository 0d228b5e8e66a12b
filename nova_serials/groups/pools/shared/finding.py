"""Finding the shared groups, and the one that has a volume.

This host notes the group of each shared volume that it has taken. So while a
pool does not answer, it still knows which names must wait for that pool.
"""

from collections.abc import Iterator
import contextlib
import dataclasses
import os
import pathlib
import time

from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups import naming
from nova_serials.groups import policy as policies
from nova_serials.groups.pools.shared import pool as pools
from nova_serials.groups.pools.shared import record as records
from nova_serials.host import files

_FOLDER = 'shared'
# A note is written before its volume is in the record.
_NEW_SECONDS = 3600


@contextlib.contextmanager
def opened(
    settings: model.Settings, spec: model.GroupSpec, hurried: bool = False
) -> Iterator[pools.SharedPool]:
    pool = policies.shared()[spec.policy](settings, spec, hurried)
    with contextlib.closing(pool):
        yield pool


def _note_of(settings: model.Settings, name: str) -> str:
    naming.check(name)
    return os.path.join(settings.state_path, _FOLDER, name)


def note(settings: model.Settings, name: str, spec: model.GroupSpec) -> None:
    path = _note_of(settings, name)
    if noted(settings, name) == spec:
        os.utime(path)
    else:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        files.replace(path, f'1:{spec.name}\n'.encode())


def forget(settings: model.Settings, name: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        files.remove(_note_of(settings, name))


def noted(settings: model.Settings, name: str) -> model.GroupSpec | None:
    if not settings.shared:
        return None
    try:
        text = pathlib.Path(_note_of(settings, name)).read_text('latin-1')
    except FileNotFoundError:
        return None
    return settings.shared_group(text.strip().removeprefix('1:'))


def tidy(settings: model.Settings) -> None:
    """Forget the volumes that other hosts have taken or deleted."""
    folder = pathlib.Path(settings.state_path, _FOLDER)
    for spec in settings.shared if folder.is_dir() else ():
        group, entries = look(settings, spec)
        ours = {entry.name for entry in entries}
        for path in () if group.broken else folder.iterdir():
            with contextlib.suppress(OSError, errors.InvalidRequest):
                is_old = time.time() - path.stat().st_mtime > _NEW_SECONDS
                gone = is_old and path.name not in ours
                if gone and noted(settings, path.name) == spec:
                    path.unlink()


def require_new(settings: model.Settings, name: str) -> None:
    """Refuse the name of a shared volume that this host has taken."""
    if spec := noted(settings, name):
        with opened(settings, spec) as pool:
            if pool.read(records.owner_of(name)).entry(name):
                raise errors.exists(name)
        forget(settings, name)


def search(settings: model.Settings, name: str) -> model.GroupSpec | None:
    """Ask each group. One that does not answer may be the one."""
    failures = []
    for spec in settings.shared:
        try:
            with opened(settings, spec) as pool:
                if pool.read(records.owner_of(name)).entry(name):
                    return spec
        except errors.Unavailable as error:
            failures.append(error)
    if failures:
        raise failures[0]
    return None


def group_of(settings: model.Settings, name: str) -> model.GroupSpec:
    if spec := noted(settings, name) or search(settings, name):
        return spec
    raise errors.VolumeNotFound(
        f'No shared group of this host has a volume {name}; check the groups '
        'file'
    )


def look(
    settings: model.Settings, spec: model.GroupSpec
) -> tuple[model.Group, list[records.Entry]]:
    """Return a group and this host's volumes in it, in a few round trips."""
    group = model.Group(spec.name, spec.policy, pooled=True, shared=True)
    group = dataclasses.replace(
        group, medium=model.NETWORK, stock=model.Stock(spec.capacity)
    )
    try:
        with opened(settings, spec, hurried=True) as pool:
            group = dataclasses.replace(group, places=pool.places())
            totals, here = pool.totals(), pool.of_host(settings.host)
    except errors.Unavailable as error:
        return dataclasses.replace(group, broken=str(error)), []
    stock = model.Stock(spec.capacity, **vars(totals))
    entries = [e for r in here for e in r.entries if e.host == settings.host]
    return dataclasses.replace(group, stock=stock), entries
