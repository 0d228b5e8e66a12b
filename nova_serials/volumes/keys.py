"""The host's secret, which protects the key of each encrypted volume.

A volume's key is random, and lies in its LUKS header. The passphrase of that
header is derived from the secret and the volume's name, so a QEMU that is
given one learns nothing of the others. A shared group has a secret of its own:
see ``group_keys``.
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
from nova_serials.host.qemu import qemu_images
from nova_serials.host.qemu.access import QCOW2
from nova_serials.host.qemu.access import Access
from nova_serials.volumes import overview as overviews

LOG = logging.getLogger(__name__)

_FILE_NAME = 'secret'
_CHECK_SUFFIX = '.check'
_FORM = re.compile(r'nova-serials-secret-([0-9]+):(\S+)')
_VERSION = '1'
_VALUE = re.compile('[0-9a-fA-F]{64}')
_LONGEST_FILE = 4096
# One volume may have come on a drive of another host.
_TRIES = 3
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
        return self._noted() not in (None, self._check)

    def _noted(self) -> bytes | None:
        try:
            return pathlib.Path(self.path + _CHECK_SUFFIX).read_bytes()
        except FileNotFoundError:
            return None

    def opens(self, access: Access) -> bool:
        if not access.secret:
            raise errors.InvalidRequest(
                f'Volume {access.name} is not encrypted'
            )
        return qemu_images.unlocks(access, self.passphrase)

    def refused_by(self, name: str) -> NoKey:
        return NoKey(
            f'{self.title} does not open the encrypted volume {name}, and '
            f'nothing was changed; {self.path} is wrong, so {self.fix}'
        )

    def new_head(self, access: Access) -> bytes:
        """Return what gives a volume a new key, and lets it read as zeros."""
        assert access.secret
        passphrase = self.passphrase(access.secret)
        head = qemu_images.new_encrypted(access.size, passphrase)
        return head.ljust(encryption.KEY_AREA, b'\0')


def inside(stored: Access, name: str) -> Access:
    """Return the disk within an encrypted volume, or within its copy."""
    return dataclasses.replace(stored, format=QCOW2, secret=name)


def path_of(state_path: str) -> str:
    return os.path.join(state_path, _FILE_NAME)


def load(state_path: str) -> Secret:
    path = path_of(state_path)
    try:
        return read(path, _HOSTS, _RESTORE)
    except FileNotFoundError:
        raise NoKey(
            "This host's secret is missing, and its encrypted volumes need "
            f'it. Nothing was changed; {path} is not made again, so {_RESTORE}'
        ) from None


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
        _require_all_read(overview, 'has another secret than before')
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
    line = f'nova-serials-secret-{_VERSION}:{secrets.token_hex(32)}\n'
    os.makedirs(state_path, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        files.create(path_of(state_path), line.encode(), 0o400)
        files.sync_directory(os.path.dirname(state_path))
        LOG.warning('Made %s; back it up.', path_of(state_path))
    return load(state_path)


def _require_fresh_start(
    state_path: str, overview: overviews.Overview
) -> None:
    _require_all_read(overview, 'has no secret yet')
    if mounts.is_in_container(state_path):
        raise NoKey(
            f'A secret in {state_path} would be lost with its container; set '
            '[replicas] state_path to a directory that outlives it'
        )


def _require_all_read(overview: overviews.Overview, trouble: str) -> None:
    unread = [g.name for g in overview.groups if g.broken and not g.shared]
    unread += (p for p, _ in overview.untrusted if p not in overview.kept_out)
    if unread:
        raise NoKey(
            f'This host {trouble}, and {unread[0]} may hold encrypted '
            'volumes; see "nova-serials doctor"'
        )
