"""One connection to Ceph, on which no call waits for ever.

Each operation has its own. So no connection outlives a fork, and a fence that
hits one ends only that operation.
"""

from collections.abc import Callable
import contextlib
import errno
import functools
import importlib
import json
import os
import pathlib
import time
from typing import Any
from typing import TypeVar

from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups.policies.rbd import offer
from nova_serials.host import files
from nova_serials.host import threads
from nova_serials.host.locking import locks
from nova_serials.host.qemu.access import CEPH_LIMITS

_T = TypeVar('_T')

#: An operation outlasts the time in which Ceph gives up a frozen OSD.
PATIENT_SECONDS = 40
#: For a listing, and when an operation has just had no answer.
HURRIED_SECONDS = 5
#: For so long after that, a listing does not ask again.
REMEMBERED_SECONDS = 30
# An OSD refuses at once, and a sick pool must not hold a listing up.
_REFUSAL_SECONDS = 2
FENCE_SECONDS = 10 * 365 * 24 * 3600

_OPTIONS = {
    'rbd_cache': 'false',
    # Breaking a lock sets the time of the owner's fence again.
    'rbd_blocklist_expire_seconds': str(FENCE_SECONDS),
    'admin_socket': '',
    'log_file': '',
    'log_to_stderr': 'false',
    'err_to_stderr': 'false',
}


def module(name: str) -> Any:
    """Import ``rados`` or ``rbd``, which only a host with such a group has."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise errors.Unavailable(
            f"Ceph's Python modules cannot be imported ({error}); install "
            "the packages python3-rados and python3-rbd for Nova's Python"
        ) from None


def _recent(note: pathlib.Path) -> str | None:
    with contextlib.suppress(OSError):
        if abs(time.time() - note.stat().st_mtime) < REMEMBERED_SECONDS:
            return note.read_text(errors='replace')
    return None


class Client:
    def __init__(
        self, settings: model.Settings, group: str, hurried: bool
    ) -> None:
        self._cluster = settings.cluster
        self._hurried = hurried
        # Other processes, such as those of scrapes, learn of it by these.
        name = f'unavailable-{locks.digest(group.lower())}'
        self._any_failure = pathlib.Path(settings.lock_path, name)
        self._long_failure = self._any_failure.with_suffix('.long')
        self._seconds = 0
        self._open = contextlib.ExitStack()
        self._contexts: dict[str, Any] = {}

    def close(self) -> None:
        threads.offload(self._open.close)

    @functools.cached_property
    def rados(self) -> Any:
        if self._hurried and (failure := _recent(self._any_failure)):
            raise errors.Unavailable(failure)
        hurry = self._hurried or _recent(self._long_failure)
        self._seconds = HURRIED_SECONDS if hurry else PATIENT_SECONDS
        limits = dict.fromkeys(CEPH_LIMITS, str(self._seconds))
        user, conf = self._cluster.user, self._cluster.conf
        rados = module('rados')

        def connect() -> Any:
            connection = rados.Rados(
                rados_id=user or None, conffile=conf, conf=_OPTIONS | limits
            )
            self._open.callback(connection.shutdown)
            connection.connect()
            return connection

        try:
            return self.call(connect, vital=True)
        except errors.NoAnswer:
            raise
        except errors.Unavailable as error:
            raise errors.Unavailable(
                f'Cannot log in to Ceph as client.{user or "admin"} with '
                f'{conf or "/etc/ceph/ceph.conf"} ({error.__cause__}); check '
                '[libvirt] images_rbd_ceph_conf and rbd_user, and that '
                "user's keyring"
            ) from None

    def call(
        self, function: Callable[[], _T], pool: str = '', vital: bool = False
    ) -> _T:
        """Run calls to the libraries, away from any green threads.

        :param vital: if it gets no answer, the whole group is unavailable.
        """
        failures = (module('rados').Error, module('rbd').Error)
        try:
            return threads.offload(function)
        except failures as error:
            refusal = self._explained(error, pool)
            if vital and isinstance(refusal, errors.NoAnswer):
                self._note_failure(str(refusal).encode())
            raise refusal from error

    def _explained(self, error: Exception, pool: str) -> errors.Unavailable:
        number = abs(getattr(error, 'errno', None) or 0)
        who = f"Ceph's pool {pool}" if pool else 'Ceph'
        if number == errno.ETIMEDOUT:
            return errors.NoAnswer(
                f'{who} does not answer within {self._seconds} seconds; see '
                '"ceph status"'
            )
        if number in (errno.EPERM, errno.EACCES):
            user = self._cluster.user
            return errors.Unavailable(
                f'{who} {offer.lacks_caps(pool, user)}'
                if pool
                else f'Ceph refuses client.{user}; give that user the cap '
                '"profile rbd" for mon'
            )
        if number in (errno.ENOSPC, errno.EDQUOT):
            return errors.Unavailable(f'{who} is full; see "ceph df"')
        if number == errno.ESHUTDOWN:
            return errors.Unavailable(
                'Another host has taken the volume over, and has fenced this '
                'operation; act on that host'
            )
        return errors.Unavailable(f'{who} failed: {error}; see "ceph status"')

    def _note_failure(self, cause: bytes) -> None:
        # A full file system must not hide the cause.
        with contextlib.suppress(OSError):
            files.replace(str(self._any_failure), cause)
            if not self._hurried:
                files.replace(str(self._long_failure), cause)

    def note_answer(self) -> None:
        for note in (self._any_failure, self._long_failure):
            with contextlib.suppress(OSError):
                note.unlink()

    def in_pool(
        self, pool: str, function: Callable[[Any], _T], vital: bool = False
    ) -> _T:
        """Do as ``call`` does, with a pool's I/O context."""
        rados = self.rados

        def run() -> _T:
            if pool not in self._contexts:
                try:
                    context = self._open.enter_context(rados.open_ioctx(pool))
                except module('rados').ObjectNotFound:
                    raise errors.Unavailable(
                        f"Ceph's pool {pool} is gone; rename it back, or "
                        'create it again'
                    ) from None
                # A full pool then refuses what would fill it, at once, and
                # still lets a disk be deleted.
                context.set_osdmap_full_try()
                self._contexts[pool] = context
            return function(self._contexts[pool])

        return self.call(run, pool, vital)

    def is_refused(self, pool: str) -> bool:
        """Ask to remove an object that never exists. It changes nothing."""
        rados, limit = module('rados'), 'rados_osd_op_timeout'

        def refused(context: Any) -> bool:
            self.rados.conf_set(limit, str(_REFUSAL_SECONDS))
            try:
                context.remove_object('nova-serials.absent')
            except rados.Error as error:
                return abs(error.errno or 0) in (errno.EPERM, errno.EACCES)
            finally:
                self.rados.conf_set(limit, str(self._seconds))
            return False

        return self.in_pool(pool, refused)

    def ask(self, prefix: str, vital: bool = True, **arguments: object) -> Any:
        """Send a command to the monitors."""
        rados = self.rados
        command = json.dumps({'prefix': prefix, 'format': 'json', **arguments})

        def send() -> bytes:
            code, answer, cause = rados.mon_command(command, b'')
            if code:
                cause = cause or os.strerror(-code)
                raise module('rados').OSError(f'{prefix}: {cause}', -code)
            return bytes(answer)

        return json.loads(self.call(send, vital=vital).strip() or 'null')
