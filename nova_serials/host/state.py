"""Where the host's records are kept, so that they outlive a container."""

import contextlib
import functools
import os
import pathlib
import secrets
import shutil
import stat

from nova_serials.conf import replicas
from nova_serials.host import files
from nova_serials.host import mounts
from nova_serials.host import process

#: nova-compute's container has libvirt's directory as a volume. Unlike Nova's
#: own, only root can write there, and hosts never share it.
IN_A_CONTAINER = '/var/lib/libvirt/nova-serials'


@functools.cache
@process.as_host_error()
def directory(configured: str) -> str:
    """Return the directory to use, and bring an earlier one's files along."""
    path = _chosen(configured)
    _close_to_others(pathlib.Path(path))
    return path


def _close_to_others(top: pathlib.Path) -> None:
    """The last release's helper had no umask, and left them open to all."""
    with contextlib.suppress(OSError):
        # The top comes first, so that nobody can then swap an entry.
        for found in ([top], top.iterdir()):
            for path in found:
                mode = path.lstat().st_mode
                if mode in (stat.S_IFDIR | 0o777, stat.S_IFREG | 0o666):
                    path.chmod(mode & 0o755)


def _chosen(configured: str) -> str:
    volume = os.path.dirname(IN_A_CONTAINER)
    if (
        configured != replicas.STATE_PATH
        or not os.path.isdir(volume)
        or mounts.is_in_container(volume)
        or not mounts.is_in_container(configured)
    ):
        return configured
    if os.geteuid() == 0 and os.path.isdir(configured):
        _take_over(configured)
    return IN_A_CONTAINER


def _take_over(old: str) -> None:
    # Another process may be doing the same, and the first rename wins.
    if not os.path.exists(IN_A_CONTAINER):
        draft = f'{IN_A_CONTAINER}.{secrets.token_hex(4)}'
        try:
            shutil.copytree(old, draft, copy_function=_copy)
            for parent, _, _ in os.walk(draft):
                files.sync_directory(parent)
            os.rename(draft, IN_A_CONTAINER)
        except OSError:
            shutil.rmtree(draft, ignore_errors=True)
            if not os.path.exists(IN_A_CONTAINER):
                raise
        files.sync_directory(os.path.dirname(IN_A_CONTAINER))
    # So that these records, soon stale, are never taken over again.
    with contextlib.suppress(OSError):
        shutil.move(old, f'{old}.old')


def _copy(source: str, target: str) -> None:
    with open(source, 'rb') as file:
        files.replace(target, file.read(), os.stat(source).st_mode & 0o777)
