"""The ``[backups]`` options, and the files that they name."""

import codecs
import dataclasses
import os
import re
import shlex

from oslo_config import cfg

from nova_serials import exceptions
from nova_serials.host import nova_options
from nova_serials.host import process

_PLACE = re.compile(r'/|(sftp|s3|swift|rest|b2|azure|gs|rclone):.')
_LOGIN = re.compile(r'(?<=://)([^/:@\s]*):\S*@')
_VARIABLE = re.compile(r'(?:export\s+)?([A-Za-z_]\w*)\s*=\s*([^\0]*)', re.A)


class BackupError(exceptions.Error):
    """A backup cannot be stored, found or read."""


@dataclasses.dataclass(frozen=True)
class Settings:
    #: It may hold a password: show it through ``masked``.
    place: str = dataclasses.field(repr=False)
    password_file: str | None
    environment_file: str | None = None
    keep: int = 7
    rate_mb: int = 0
    keep_deleted_days: float = 7
    timeout: float = 300
    #: Its owner is nova-compute's user, as whom root runs restic.
    instances_path: str = '/'
    at_once: int = 2
    scratch_gb: int = 32

    @property
    def is_directory(self) -> bool:
        return self.place.startswith('/')

    def location(self, name: str) -> str:
        if self.place.endswith(':'):
            return self.place + name
        return f'{self.place.rstrip("/")}/{name}'

    def obstacle(self) -> str | None:
        """Say why this host cannot back up, without asking the repository."""
        try:
            self.environment()
        except BackupError as error:
            return str(error)
        return None

    def environment(self) -> dict[str, str]:
        """Check the options, and return the variables that they give restic.

        The files are read each time, so a change needs no restart.
        """
        if not _PLACE.match(self.place):
            raise BackupError(
                f'[backups] repository is {masked(self.place)!r}; give an '
                'absolute path, or a place that starts with s3:, swift: or '
                'sftp:'
            )
        if not self.password_file:
            raise BackupError('[backups] password_file is not set; set it')
        # restic would ask for another, or take it from its input.
        if not _read('password_file', self.password_file).strip():
            raise BackupError(
                f'{self.password_file} is empty; put the password of the '
                'backups in it'
            )
        for tool in 'restic', 'setpriv':
            if not process.is_installed(tool):
                raise BackupError(f'{tool} is not installed; install it')
        path = self.environment_file
        found = _variables(path) if path else {}
        for name in 'PASSWORD', 'PASSWORD_COMMAND', 'REPOSITORY_FILE':
            found.pop(f'RESTIC_{name}', None)
        return {**found, 'RESTIC_PASSWORD_FILE': self.password_file}


def load(config: cfg.ConfigOpts) -> Settings | None:
    """Return None on a host that takes no backups. It reads no file."""
    options = config.backups
    if not options.repository:
        return None
    return Settings(
        options.repository,
        options.password_file,
        options.environment_file,
        options.keep,
        options.rate_mb,
        options.keep_deleted_days,
        options.timeout,
        nova_options.instances_path(config),
        options.at_once,
        options.scratch_gb,
    )


def require(config: cfg.ConfigOpts) -> Settings:
    if settings := load(config):
        return settings
    raise BackupError(
        'This host has no place for backups; set [backups] repository and '
        'password_file'
    )


def masked(text: str) -> str:
    return _LOGIN.sub(r'\1:***@', text)


def _read(option: str, path: str) -> str:
    """Read the encodings that restic takes for its password file."""
    if not os.path.isabs(path):
        raise BackupError(f'[backups] {option} must be an absolute path')
    try:
        with open(path, 'rb') as file:
            data = file.read(1 << 16)
    except OSError as error:
        raise BackupError(
            f'Cannot read {path}: {error.strerror}; check [backups] {option}'
        ) from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode('utf-16', 'replace')
    return data.decode('utf-8-sig', 'surrogateescape')


def _variables(path: str) -> dict[str, str]:
    found = {}
    lines = _read('environment_file', path).splitlines()
    for number, line in enumerate(map(str.strip, lines), 1):
        if line and not line.startswith('#'):
            try:
                name, value = _variable(line)
            except ValueError:
                # The line may hold a secret.
                raise BackupError(
                    f'Line {number} of {path} is not NAME=VALUE; write the '
                    'value itself, in single quotes if it has a space or a $'
                ) from None
            # The locale may be ASCII.
            found[name] = os.fsdecode(value.encode(errors='surrogateescape'))
    return found


def _variable(line: str) -> tuple[str, str]:
    match = _VARIABLE.fullmatch(line)
    # A shell would expand the first, and curly quotes are a word processor's.
    if not match or re.match('"?[$]|[\u2018\u201c]', match[2]):
        raise ValueError
    if match[2].startswith(('"', "'")):
        (value,) = shlex.split(match[2], comments=True)
    else:
        (value,) = re.sub(r'\s+#.*', '', match[2]).split() or ['']
    return match[1], value
