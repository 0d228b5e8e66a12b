"""Replacing a file, so that a reader finds the old one or the new one."""

import os
import secrets


def replace(path: str, data: bytes, mode: int = 0o666) -> None:
    draft = f'{path}.{secrets.token_hex(4)}'
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with open(os.open(draft, flags, mode), 'wb', buffering=0) as file:
        try:
            while data:
                data = data[file.write(data) :]
            os.fsync(file.fileno())
            os.replace(draft, path)
        except OSError:
            os.unlink(draft)
            raise
    _sync_directory_of(path)


def remove(path: str) -> None:
    if os.path.lexists(path):
        os.unlink(path)
        _sync_directory_of(path)


def _sync_directory_of(path: str) -> None:
    descriptor = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
