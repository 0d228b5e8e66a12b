"""A folder of small files that can be written on a full file system.

The folder has a few spare files. When a new file does not fit, its name and
its contents go into a spare, in place. XFS could not even rename that, and a
block that is freed goes at once to a guest's sparse disk.

A spare begins with the line ``SHA256 LENGTH NAME``; with anything else it is
free. After a crash a name may have several holders, and the first one counts.
The caller keeps other writers out.
"""

import errno
import hashlib
import os
import pathlib
import re

from nova_serials.host import files

_COUNT = 12
_SIZE = 1 << 17
_SPARE = re.compile(r'spare-\d+')
_HEADER = re.compile(rb'([0-9a-f]{64}) (\d+) (\S+)\n')
#: How ``files.replace`` names what a crash can leave.
_DRAFT = re.compile(r'.*\.[0-9a-f]{8}')


def prepare(folder: pathlib.Path) -> None:
    if not folder.is_dir():
        folder.mkdir(0o700)
        for parent in folder.parents[0], folder.parents[1]:
            files.sync_directory(str(parent))
    present = os.listdir(folder)
    for name in filter(_DRAFT.fullmatch, present):
        os.unlink(folder / name)
    for name in {f'spare-{n}' for n in range(_COUNT)} - set(present):
        files.replace(str(folder / name), b' ' * _SIZE, 0o600)


def names(folder: pathlib.Path) -> list[str]:
    own = {name for name in os.listdir(folder) if not _SPARE.fullmatch(name)}
    return sorted(own | {name for _, name, _ in _spares(folder) if name})


def read(folder: pathlib.Path, name: str) -> bytes:
    try:
        return (folder / name).read_bytes()
    except FileNotFoundError:
        for _, held, data in _spares(folder):
            if held == name:
                return data
        raise


def write(folder: pathlib.Path, name: str, data: bytes) -> None:
    holder = folder / name
    try:
        files.replace(str(holder), data, 0o600)
    except OSError as error:
        free = [path for path, held, _ in _spares(folder) if not held]
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not free:
            raise
        holder = free[0]
        header = f'{_digest(name, data)} {len(data)} {name}\n'
        _overwrite(holder, header.encode() + data)
    remove(folder, name, but=holder)


def remove(
    folder: pathlib.Path, name: str, but: pathlib.Path | None = None
) -> None:
    # The one that counts goes last, so that no older one ever does.
    for path, held, _ in reversed(_spares(folder)):
        if held == name and path != but:
            _overwrite(path, b' ')
    if folder / name != but:
        files.remove(str(folder / name))


def _spares(folder: pathlib.Path) -> list[tuple[pathlib.Path, str, bytes]]:
    found = sorted(filter(_SPARE.fullmatch, os.listdir(folder)))
    return [(folder / name, *_contents(folder / name)) for name in found]


def _contents(spare: pathlib.Path) -> tuple[str, bytes]:
    with spare.open('rb') as file:
        if header := _HEADER.fullmatch(file.readline(400)):
            name, data = os.fsdecode(header[3]), file.read(int(header[2]))
            if header[1].decode() == _digest(name, data):
                return name, data
    return '', b''


def _digest(name: str, data: bytes) -> str:
    return hashlib.sha256(os.fsencode(name) + b'\n' + data).hexdigest()


def _overwrite(spare: pathlib.Path, data: bytes) -> None:
    with spare.open('r+b') as file:
        file.write(data.ljust(_SIZE))
        file.flush()
        os.fsync(file.fileno())
