"""What a backup does to a running guest, and undoing it after a kill.

Each step is first noted in the server's directory. QEMU's nodes do the guest
no harm once their scratch room is gone, but a block copy or a resize of the
disk must not meet them.
"""

from collections.abc import Callable
from collections.abc import Iterator
import contextlib
import importlib
import logging
import os
import shutil
import threading
from typing import Any

from nova_serials.host import files
from nova_serials.host import retry
from nova_serials.host import threads
from nova_serials.host.qemu import agent
from nova_serials.host.qemu import instant
from nova_serials.host.qemu import monitor

LOG = logging.getLogger(__name__)

#: The directory of QEMU's sockets. While it exists, QEMU may have the nodes.
SOCKETS = 'backup'
#: While this file exists, the guest may be frozen.
FROZEN = 'backup.frozen'
FREEZE_SECONDS = 15

_THAW_SECONDS = 120
# QEMU cannot let go of a disk while a request to it hangs.
_REMOVE_SECONDS = 10


def has_nodes(directory: str) -> bool:
    return os.path.exists(os.path.join(directory, SOCKETS))


def is_frozen(directory: str) -> bool:
    return os.path.exists(os.path.join(directory, FROZEN))


@contextlib.contextmanager
def with_nodes(directory: str, domain: Any) -> Iterator[str]:
    """Yield a directory where QEMU's user can make a socket for ours.

    The socket gets our group, and QEMU's umask keeps all others out.
    """
    remove_nodes(directory, domain)
    path = os.path.join(directory, SOCKETS)
    os.mkdir(path, 0o700)
    try:
        os.chown(path, -1, os.getegid())
        os.chmod(path, 0o3733)
        yield path
    finally:
        remove_nodes(directory, domain)


def remove_nodes(directory: str, domain: Any) -> None:
    """It neither fails nor hangs. The note stays if the nodes do."""

    def remove() -> None:
        failed = importlib.import_module('libvirt').libvirtError
        try:
            if domain and threads.offload(domain.isActive):
                instant.remove(domain)
        except (failed, monitor.Refused) as error:
            LOG.warning('Cannot end the backup in %s: %s', directory, error)
        else:
            shutil.rmtree(os.path.join(directory, SOCKETS), ignore_errors=True)

    if has_nodes(directory):
        thread = threading.Thread(target=remove, daemon=True)
        thread.start()
        thread.join(_REMOVE_SECONDS)


def while_frozen(directory: str, domain: Any, act: Callable[[], None]) -> bool:
    """Act, and tell whether the agent had the file systems frozen for it."""
    thaw(directory, domain)
    # Whoever else has frozen the guest must also be the one to thaw it.
    if not (
        agent.is_connected(domain)
        and agent.ask(domain, 'guest-fsfreeze-status') == 'thawed'
    ):
        act()
        return False
    files.replace(os.path.join(directory, FROZEN), b'')
    try:
        frozen = agent.ask(domain, 'guest-fsfreeze-freeze', FREEZE_SECONDS)
        act()
    finally:
        thawed = thaw(directory, domain)
        if is_frozen(directory):
            # An agent that is still freezing does not answer yet.
            threading.Thread(
                target=keep_thawing, args=(directory, domain), daemon=True
            ).start()
    return type(frozen) is int and frozen > 0 and thawed == frozen


def thaw(directory: str, domain: Any) -> object:
    """Return the agent's count of file systems, or None."""
    if not is_frozen(directory):
        return None
    answer = agent.ask(domain, 'guest-fsfreeze-thaw')
    if answer is not None:
        files.remove(os.path.join(directory, FROZEN))
    return answer


def keep_thawing(directory: str, domain: Any) -> None:
    def is_thawed() -> bool:
        thaw(directory, domain)
        return not is_frozen(directory)

    retry.until(is_thawed, _THAW_SECONDS, longest_pause=2)
