"""``nova-serials guest``."""

import argparse
import base64
from collections.abc import Sequence
import gzip
from importlib import resources
import json
import ntpath
import re

from nova_serials import exceptions
from nova_serials import guest
from nova_serials.cmd import base
from nova_serials.identity import tags

#: Nova's limit for the length of user data in base64.
MAX_USER_DATA = 65535
PROGRAM = '/usr/local/bin/nova-serials-guest'
_SETTINGS = '/etc/default/nova-serials-guest'
_RULE = '61-nova-serials-guest.rules'
_UNIT = 'nova-serials-guest.service'
_WINDOWS_TOOL = 'nova-serials-guest.ps1'
# Nothing in it means anything in the quotes of an environment file.
_URL = re.compile(r'https?://[\w.:\[\]-]+(/[\w./~%-]*)?', re.ASCII)
_WINDOWS_MOUNT = re.compile(r'(.*?):([A-Za-z]:(?:\\[^\\/:*?"<>|]+)*)\\?')

_Mounts = Sequence[tuple[str, str]]


class BadOption(exceptions.Error):
    exit_code = 2


class UserData(base.Command):
    """Print user data that lets a guest find its disks by tag.

    Save it in a file, and give that to "openstack server create --user-data".
    It installs nova-serials-guest through cloud-init, or through
    cloudbase-init on Windows. This command needs no Nova, no configuration
    and no root.
    """

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            '--mount',
            action='append',
            default=[],
            metavar='TAG:PATH',
            help='mount the disk with this tag, as in scratch:/scratch, or '
            'scratch:S: on Windows; may be repeated. The disk is formatted '
            'only if it holds nothing but zeros. cloud-init then leaves /mnt '
            'alone',
        )
        parser.add_argument(
            '--metadata',
            action='append',
            default=[],
            metavar='SOURCE',
            help='where the guest reads the tags: a URL, or the word '
            f'"{guest.CONFIG_DRIVE}"; if repeated, the first that answers '
            '(default: the metadata service, then the config drive)',
        )
        parser.add_argument(
            '--windows',
            action='store_true',
            help='print a PowerShell script for cloudbase-init',
        )

    def take_action(self, args: argparse.Namespace) -> None:
        sources = args.metadata
        if not all(
            source == guest.CONFIG_DRIVE or _URL.fullmatch(source)
            for source in sources
        ):
            raise BadOption(
                f'Give --metadata the word "{guest.CONFIG_DRIVE}", or a plain '
                'URL without a user, a password or a query'
            )
        mounts = _parse_mounts(args.mount, args.windows)
        make = _windows_script if args.windows else _cloud_config
        text = make(mounts, sources)
        size = len(base64.b64encode(text.encode()))
        if size > MAX_USER_DATA:
            raise BadOption(
                f'The user data would be {size} bytes in base64, and Nova '
                f'takes {MAX_USER_DATA}; give fewer or shorter options'
            )
        self.app.stdout.write(text)


def _shipped(name: str) -> bytes:
    return (resources.files('nova_serials.etc') / 'guest' / name).read_bytes()


def _parse_mounts(options: Sequence[str], windows: bool) -> _Mounts:
    mounts: dict[str, tuple[str, str]] = {}
    for option in options:
        if not option.isprintable():
            raise BadOption(
                f'{option!r} has a character that cannot be printed; remove it'
            )
        tag, path = (_windows_mount if windows else _linux_mount)(option)
        # Nova counts no partition's suffix, and only Linux has those.
        own = tag if windows else re.sub(r'(?<=.)-part\d+$', '', tag)
        if not re.fullmatch(tags.PATTERN, own):
            raise BadOption(
                f'Nova allows no tag "{tag}"; give 1 to {tags.MAX_LENGTH} '
                'characters, without "," or "/"'
            )
        key = ntpath.normcase(path) if windows else path
        if mounts.setdefault(key, (tag, path))[0] != tag:
            raise BadOption(f'Two tags are mounted on {path}; choose one')
    return list(mounts.values())


def _linux_mount(option: str) -> tuple[str, str]:
    # A tag may have a colon, and never has a slash.
    tag, found, rest = option.partition(':/')
    if not found:
        raise BadOption(
            f'"{option}" is not TAG:PATH with a full path; write it like '
            'scratch:/scratch, or add --windows'
        )
    try:
        guest.check_mount(tag, f'/{rest}')
    except guest.Error as error:
        raise BadOption(str(error)) from None
    return tag, f'/{rest}'.rstrip('/')


def _windows_mount(option: str) -> tuple[str, str]:
    match = _WINDOWS_MOUNT.fullmatch(option)
    # Windows drops a dot or a space at the end of a name.
    if not match or re.search(r'[. ](\\|$)', match[2]):
        raise BadOption(
            f'"{option}" is not TAG:PATH for Windows; write it like '
            r'scratch:S: or scratch:C:\scratch'
        )
    return match[1], match[2]


def _cloud_config(mounts: _Mounts, sources: Sequence[str]) -> str:
    tool = resources.files('nova_serials') / 'guest.py'
    files = [
        (PROGRAM, '0755', tool.read_bytes()),
        (f'/etc/udev/rules.d/{_RULE}', '0644', _shipped(_RULE)),
        (f'{guest.UNITS}/{_UNIT}', '0644', _shipped(_UNIT)),
    ]
    if sources:
        setting = f'NOVA_SERIALS_METADATA="{" ".join(sources)}"\n'
        # It is in place before the rule can start the service.
        files.insert(0, (_SETTINGS, '0644', setting.encode()))
    lines = [
        '#cloud-config',
        '# This keeps the lists of an earlier part of the user data.',
        # Ours go first: a later "[ephemeral0]" would cancel a tenant's mount.
        'merge_how: list(prepend)+dict(no_replace,recurse_list)',
        'write_files:',
    ]
    for path, mode, content in files:
        # Without a date in it, the same options give the same text.
        packed = gzip.compress(content, mtime=0)
        lines += [
            f'  - path: {path}',
            f"    permissions: '{mode}'",
            '    encoding: gz+b64',
            f'    content: {base64.b64encode(packed).decode()}',
        ]
    if mounts:
        lines += [
            '# By itself cloud-init would mount the first ephemeral on /mnt.',
            'mounts:',
            '  - [ephemeral0]',
        ]
    mount = [PROGRAM, 'mount', *(f'--metadata={each}' for each in sources)]
    commands = [
        ['udevadm', 'control', '--reload'],
        ['systemctl', 'daemon-reload'],
        ['systemctl', 'start', _UNIT],
        # A directory is mounted before those inside it.
        *(
            [*mount, '--', *pair]
            for pair in sorted(mounts, key=lambda m: m[1])
        ),
    ]
    # cloud-init quotes each word of a list for the shell.
    lines.append('runcmd:')
    lines += [f'  - {json.dumps(c, ensure_ascii=False)}' for c in commands]
    # YAML shares Python's escapes, and would not join JSON's surrogate pairs.
    return '\n'.join([*lines, '']).encode('ascii', 'backslashreplace').decode()


def _powershell_text(text: str) -> str:
    # Windows PowerShell reads a script in the local code page, and it takes
    # curly quotes for quotes.
    if text.isascii():
        return "'" + text.replace("'", "''") + "'"
    encoded = _powershell_bytes(text.encode())
    return f'([Text.Encoding]::UTF8.GetString({encoded}))'


def _powershell_bytes(content: bytes) -> str:
    encoded = base64.b64encode(content).decode()
    return f"[Convert]::FromBase64String('{encoded}')"


def _windows_script(mounts: _Mounts, sources: Sequence[str]) -> str:
    lines = [
        '#ps1_sysnative',
        # cloudbase-init looks for MIME headers up to the first empty line.
        '',
        "$ErrorActionPreference = 'Stop'",
        "$directory = Join-Path $env:ProgramFiles 'nova-serials'",
        f"$tool = Join-Path $directory '{_WINDOWS_TOOL}'",
        f'$content = {_powershell_bytes(_shipped(_WINDOWS_TOOL))}',
        '$null = [IO.Directory]::CreateDirectory($directory)',
        '[IO.File]::WriteAllBytes($tool, $content)',
    ]
    if sources:
        lines += [
            "[Environment]::SetEnvironmentVariable('NOVA_SERIALS_METADATA', "
            f"{_powershell_text(' '.join(sources))}, '{scope}')"
            for scope in ('Process', 'Machine')
        ]
    lines.append('$status = 0')
    # A directory is mounted before those inside it.
    for tag, path in sorted(mounts, key=lambda mount: mount[1].lower()):
        lines += [
            f'& $tool mount {_powershell_text(tag)} {_powershell_text(path)}',
            'if ($LASTEXITCODE) { $status = 1 }',
        ]
    return '\n'.join([*lines, 'exit $status', ''])
