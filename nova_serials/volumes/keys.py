"""The host's secret, which protects the key of each encrypted volume.

A volume's key is random, and lies in its LUKS header. The passphrase of that
header is derived from the secret and the volume's name, so a QEMU that is
given one learns nothing of the others. A shared group has a secret of its own:
see ``group_keys``.

During a rotation the host has two: the old one, and beside it the new one,
which new volumes get. Each volume opens with one of them, or with both.
"""

from collections.abc import Iterator
import contextlib
import dataclasses
import hmac
import itertools
import logging
import os
import pathlib
import re
import secrets

from nova_serials.flavors import encryption
from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups import naming
from nova_serials.host import files
from nova_serials.host import mounts
from nova_serials.host import process
from nova_serials.host.locking import locks
from nova_serials.host.qemu import luks
from nova_serials.host.qemu import qemu_images
from nova_serials.host.qemu.access import QCOW2
from nova_serials.host.qemu.access import Access
from nova_serials.volumes import overview as overviews

LOG = logging.getLogger(__name__)

NEW_SUFFIX = '.new'

_FILE_NAME = 'secret'
_CHECK_SUFFIX = '.check'
_FORM = re.compile(r'nova-serials-secret-([0-9]+):(\S+)')
_VERSION = '1'
_VALUE = re.compile('[0-9a-fA-F]{64}')
_LONGEST_FILE = 4096
# One volume may have come on a drive of another host.
_TRIES = 3
# The longest that a rotation waits for the keys that are being written.
_WRITE_SECONDS = 120
_RESTORE = 'restore it from its backup'
_HOSTS = "This host's secret"


class NoKey(errors.Unavailable):
    """A secret is missing, or is not that of its volumes."""


@dataclasses.dataclass(frozen=True)
class Secret:
    path: str
    value: bytes = dataclasses.field(repr=False)
    #: For messages: whose it is, and what to do if it is wrong.
    title: str = _HOSTS
    fix: str = _RESTORE
    #: The one that it is replacing, while a rotation has not ended.
    previous: 'Secret | None' = None

    def passphrase(self, name: str) -> str:
        return hmac.new(self.value, name.encode(), 'sha256').hexdigest()

    @property
    def check(self) -> str:
        """It tells two secrets apart, and opens nothing."""
        # No volume has such a name.
        return f'{_VERSION}:{self.passphrase("+check")}'

    @property
    def _check(self) -> bytes:
        return f'{self.check}\n'.encode()

    def is_noted(self) -> bool:
        """Tell whether it is known to be the one that the volumes got."""
        return self._noted() is not None and not self.was_replaced()

    def note_in_use(self) -> None:
        """Leave a way to know it while none of its volumes can be tried."""
        if self._noted() != self._check:
            files.replace(self.path + _CHECK_SUFFIX, self._check, 0o400)

    def was_replaced(self) -> bool:
        previous = self.previous and self.previous._check
        return self._noted() not in (None, self._check, previous)

    def _noted(self) -> bytes | None:
        try:
            return pathlib.Path(self.path + _CHECK_SUFFIX).read_bytes()
        except FileNotFoundError:
            return None

    def opens(self, access: Access) -> bool:
        return self.opening(access) is not None

    def opening(self, access: Access) -> 'Secret | None':
        """Return this one if it opens a volume, or else the previous one."""
        if not access.secret:
            raise errors.InvalidRequest(
                f'Volume {access.name} is not encrypted'
            )
        # A rotation may take the volume from one to the other meanwhile.
        for each in (self, self.previous, self) if self.previous else (self,):
            if qemu_images.unlocks(access, each.passphrase):
                return each
        return None

    def refused_by(self, name: str) -> NoKey:
        return NoKey(
            f'{self.title} does not open the encrypted volume {name}, and '
            f'nothing was changed; {self.path} is wrong, so {self.fix}'
        )

    def new_head(self, access: Access) -> bytes:
        """Return what gives a volume a new key, and lets it read as zeros."""
        assert access.secret
        passphrase = self.passphrase(access.secret)
        head = luks.new_image(access.size, passphrase)
        return head.ljust(encryption.KEY_AREA, b'\0')


def inside(stored: Access, name: str) -> Access:
    """Return the disk within an encrypted volume, or within its copy."""
    return dataclasses.replace(stored, format=QCOW2, secret=name)


def path_of(state_path: str) -> str:
    return os.path.join(state_path, _FILE_NAME)


def is_rotating(state_path: str) -> bool:
    return os.path.lexists(path_of(state_path) + NEW_SUFFIX)


def load(state_path: str) -> Secret:
    """Return the newest."""
    path, new = path_of(state_path), None
    # In this order, since the new one is renamed at the end of a rotation.
    with contextlib.suppress(FileNotFoundError):
        new = read(path + NEW_SUFFIX, _HOSTS, _RESTORE)
    try:
        old = read(path, _HOSTS, _RESTORE)
    except FileNotFoundError:
        raise NoKey(
            "This host's secret is missing, and its encrypted volumes need "
            f'it. Nothing was changed; {path} is not made again, so {_RESTORE}'
        ) from None
    if new is None or new.value == old.value:
        return old
    return dataclasses.replace(old, value=new.value, previous=old)


def read(path: str, title: str, fix: str) -> Secret:
    with open(path, encoding='utf-8-sig', errors='replace') as file:
        match = _FORM.fullmatch(file.read(_LONGEST_FILE).strip())
    if match and match[1] != _VERSION:
        raise NoKey(f'{path} is in format {match[1]}; upgrade nova-serials')
    if not (match and _VALUE.fullmatch(match[2])):
        raise NoKey(
            f'{title} is damaged: {path} must be one line of UTF-8 text, '
            f'"nova-serials-secret-1:" and 64 hex digits; {fix}'
        )
    return Secret(path, bytes.fromhex(match[2]), title, fix)


def encrypted(overview: overviews.Overview) -> list[overviews.VolumeInfo]:
    """Return the volumes that need the secret, or will if they come back."""
    return [
        volume
        for volume in overview.volumes
        if naming.parse(volume.name).encrypted
        and volume.state != model.ERASING
        and not volume.shared
    ]


def present(overview: overviews.Overview) -> list[overviews.VolumeInfo]:
    """Return those on which a secret can be tried, once they are active."""
    return [
        volume
        for volume in encrypted(overview)
        if naming.is_encrypted(volume.name)
        and volume.state not in (model.LOST, model.STALE)
    ]


def examine(state_path: str, overview: overviews.Overview) -> Secret | None:
    """Return the secret for new volumes, or None if one is to be made.

    A wrong one is refused, or the host would come to need two.
    """
    volumes = encrypted(overview)
    if not (volumes or os.path.lexists(path_of(state_path))):
        _require_fresh_start(state_path, overview)
        return None
    secret = load(state_path)
    refusing = volumes[0].name if volumes and secret.was_replaced() else None
    for name, opened in itertools.islice(verdicts(secret, overview), _TRIES):
        if opened:
            return secret
        refusing = name
    if refusing:
        raise secret.refused_by(refusing)
    if secret.was_replaced():
        require_all_read(overview, 'has another secret than before')
    return secret


def verdicts(
    secret: Secret, overview: overviews.Overview
) -> Iterator[tuple[str, bool]]:
    """Say of each active volume whether the secret opens it."""
    for volume in present(overview):
        if volume.device:
            try:
                opened = secret.opens(inside(volume.stored, volume.name))
            except process.HostError as error:
                # It may be half made, or on a drive that fails.
                LOG.info('Cannot try %s: %s', volume.name, error)
            else:
                yield volume.name, opened


def make(state_path: str) -> Secret:
    """Of two processes that come at once, both get the first one's secret."""
    os.makedirs(state_path, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        _create(path_of(state_path), secrets.token_bytes(32))
        files.sync_directory(os.path.dirname(state_path))
        LOG.warning('Made %s; back it up.', path_of(state_path))
    return load(state_path)


def _create(path: str, value: bytes) -> None:
    line = f'nova-serials-secret-{_VERSION}:{value.hex()}\n'
    files.create(path, line.encode(), 0o400)


def unchanging(lock_path: str) -> contextlib.AbstractContextManager[None]:
    """Let no rotation begin or end. Read the secret inside this block."""
    return locks.held(lock_path, locks.SECRET, shared=True)


def begin_rotation(
    state_path: str, lock_path: str, wanted: Secret | None = None
) -> Secret:
    """Return the new secret. It is that of an earlier run, if that broke off.

    It has no ``previous`` if the ``wanted`` one is the host's already.
    """
    path = path_of(state_path) + NEW_SUFFIX
    with locks.held(lock_path, locks.SECRET, timeout=_WRITE_SECONDS):
        secret = load(state_path)
        value = wanted.value if wanted else secrets.token_bytes(32)
        if secret.previous is None:
            # A restore may have put the same secret in both files.
            files.remove(path)
            if value != secret.value:
                _create(path, value)
        elif wanted and value != secret.value:
            raise NoKey(
                f'A rotation to the secret in {path} has not ended; finish it '
                'first, by running this without --new-secret'
            )
        secret = load(state_path)
        secret.note_in_use()
    return secret


def end_rotation(state_path: str, lock_path: str) -> None:
    """No volume may need the old secret."""
    path = path_of(state_path)
    with locks.held(lock_path, locks.SECRET, timeout=_WRITE_SECONDS):
        files.remove_drafts(path)
        files.remove_drafts(path + NEW_SUFFIX)
        os.replace(path + NEW_SUFFIX, path)
        files.sync_directory(state_path)


def _require_fresh_start(
    state_path: str, overview: overviews.Overview
) -> None:
    require_all_read(overview, 'has no secret yet')
    if mounts.is_in_container(state_path):
        raise NoKey(
            f'A secret in {state_path} would be lost with its container; set '
            '[replicas] state_path to a directory that outlives it'
        )


def require_all_read(overview: overviews.Overview, trouble: str) -> None:
    unread = [g.name for g in overview.groups if g.broken and not g.shared]
    unread += (p for p, _ in overview.untrusted if p not in overview.kept_out)
    if unread:
        raise NoKey(
            f'This host {trouble}, and {unread[0]} may hold encrypted '
            'volumes; see "nova-serials doctor"'
        )
