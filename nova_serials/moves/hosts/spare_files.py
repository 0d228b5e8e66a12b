"""Small files that can be replaced on a full file system.

A folder has a few spare files. When no new file fits, a spare is overwritten
and renamed, and the file that it replaces becomes a spare. No block is ever
freed, since a guest's sparse disk would take it at once. The rest of a spare
is spaces, which JSON ignores. The caller keeps other writers out.
"""

import contextlib
import errno
import os
import pathlib
import secrets

from nova_serials.host import files

_COUNT = 8
_SIZE = 1 << 17
_SPARE = 'spare-'
_FULL = (errno.ENOSPC, errno.EDQUOT)


def provide(folder: pathlib.Path) -> None:
    if not folder.is_dir():
        folder.mkdir(0o700)
        for parent in folder.parents[0], folder.parents[1]:
            files.sync_directory(str(parent))
    for _ in range(_COUNT - len(_spares(folder))):
        files.replace(str(_new_spare(folder)), b' ' * _SIZE, 0o600)


def replace(path: pathlib.Path, data: bytes) -> None:
    try:
        files.replace(str(path), data, 0o600)
    except OSError as error:
        spares = _spares(path.parent) if error.errno in _FULL else []
        if not spares:
            raise
        spare = max(spares, key=lambda each: each.stat().st_size)
        with spare.open('r+b') as file:
            file.write(data.ljust(spare.stat().st_size))
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):
            os.link(path, _new_spare(path.parent))
        _rename(spare, path)


def remove(path: pathlib.Path, kept_as: str | None = None) -> None:
    if kept_as:
        _rename(path, path.with_name(kept_as))
    elif path.stat().st_size >= _SIZE and len(_spares(path.parent)) < _COUNT:
        _rename(path, _new_spare(path.parent))
    else:
        files.remove(str(path))


def _spares(folder: pathlib.Path) -> list[pathlib.Path]:
    # After a crash, one may still be another name of a file that is in use.
    found = folder.glob(f'{_SPARE}*')
    return [path for path in found if path.stat().st_nlink == 1]


def _new_spare(folder: pathlib.Path) -> pathlib.Path:
    return folder / (_SPARE + secrets.token_hex(4))


def _rename(old: pathlib.Path, new: pathlib.Path) -> None:
    old.replace(new)
    files.sync_directory(str(new.parent))
