#!/usr/bin/env python3
# SPDX-License-Identifier: Apache-2.0
"""Find the disks of an OpenStack guest by their device tags."""

# This file is copied into guests on its own. It may use nothing but the
# standard library, and has to run on Python 3.6.

import argparse
import collections
import contextlib
from http import client
import json
import os
import pathlib
import re
import subprocess
import sys
import threading
import time
from typing import Dict
from typing import Iterable
from typing import List
from typing import NamedTuple
from typing import Optional
from typing import Sequence
from typing import Set
from typing import Tuple
import urllib.parse

DOCUMENT = 'openstack/latest/meta_data.json'
SERVICE = 'http://169.254.169.254/' + DOCUMENT
CONFIG_DRIVE = 'config-drive'
SYSFS = '/sys'
LINKS = '/dev/disk/by-tag'
#: What ``link`` last read in this boot.
SAVED = '/run/nova-serials-guest/devices.json'
UDEV = '/run/udev'

_SAVED_VERSION = 1
_MAX_DOCUMENT = 4 << 20
_NETWORK_GRACE = 30
_MAX_SECONDS = 86400
_NAME_MAX = 255
#: On virtio, SATA, IDE and USB, a serial is cut to this length.
_SHORT_SERIAL = 20
_NOT_DISKS = re.compile(r'(loop|z?ram|dm-|md|sr|fd|nbd)\d')


class Error(Exception):
    """One line for the user: the cause and the fix."""


class Missing(Error):
    """A tag leads to no disk, which is normal for a detached one."""


class Entry(NamedTuple):
    """A disk as the metadata describes it."""

    serial: str
    tags: Tuple[str, ...]


class Disk(NamedTuple):
    """A disk as the kernel sees it."""

    name: str
    serial: str
    #: Kernel names by partition number.
    partitions: Dict[str, str]


# The kernel's disks


def _attribute(path: pathlib.Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b''


def _raw_serial(block: pathlib.Path) -> bytes:
    device = block / 'device'
    page = _attribute(device / 'vpd_pg80')
    serial = (
        _attribute(block / 'serial')
        or page[4 : 4 + int.from_bytes(page[2:4], 'big')]
        or _attribute(device / 'serial')
    )
    if serial:
        return serial
    # Only the nearest USB device counts: the hubs above it have serials too.
    for parent in device.resolve().parents:
        if (parent / 'idVendor').exists():
            return _attribute(parent / 'serial')
    return b''


def read_disks(sysfs: str) -> List[Disk]:
    directory = pathlib.Path(sysfs, 'block')
    if not directory.is_dir():
        raise Error(f'{directory} is missing: give --sysfs the root of sysfs.')
    disks = []
    for name in sorted(
        os.listdir(directory), key=lambda n: (n[:2], len(n), n)
    ):
        if _NOT_DISKS.match(name):
            continue
        block = directory / name
        serial = _raw_serial(block).strip(b' \n\0').decode('utf-8', 'replace')
        partitions = {}
        # The disk may be pulled out while it is read.
        with contextlib.suppress(FileNotFoundError):
            for path in block.glob(name + '*/partition'):
                partitions[path.read_text().strip()] = path.parent.name
            disks.append(Disk(name, serial, partitions))
    return disks


# The metadata


def parse(document: bytes) -> List[Entry]:
    if len(document) > _MAX_DOCUMENT:
        raise Error(f'it is larger than {_MAX_DOCUMENT >> 20} MiB')
    try:
        metadata = json.loads(document)
    except (ValueError, RecursionError) as error:
        raise Error(f'it is not JSON ({error})') from None
    devices = metadata.get('devices') if isinstance(metadata, dict) else None
    if not isinstance(devices, list):
        raise Error('it has no list of "devices", as meta_data.json does')
    entries = []
    for device in devices:
        if isinstance(device, dict) and device.get('type') == 'disk':
            serial, tags = device.get('serial'), device.get('tags')
            tags = tags if isinstance(tags, list) else []
            entries.append(
                Entry(
                    serial if isinstance(serial, str) else '',
                    tuple(tag for tag in tags if tag and isinstance(tag, str)),
                )
            )
    return entries


def _read_file(path: str) -> bytes:
    if os.path.isdir(path):
        path = os.path.join(path, DOCUMENT)
    with open(path, 'rb') as file:
        return file.read(_MAX_DOCUMENT + 1)


def _read_url(url: str, timeout: float) -> bytes:
    # Unlike urllib, http.client follows no redirect and uses no proxy, either
    # of which could answer for another instance.
    outcome: List[object] = []

    def fetch() -> None:
        try:
            parts = urllib.parse.urlsplit(url)
            secure = parts.scheme == 'https'
            kind = client.HTTPSConnection if secure else client.HTTPConnection
            with contextlib.closing(kind(parts.netloc)) as connection:
                connection.timeout = timeout * 2
                path = parts.path.lstrip('/') or DOCUMENT
                connection.request('GET', '/' + path)
                reply = connection.getresponse()
                if reply.status == 200:
                    outcome.append(reply.read(_MAX_DOCUMENT + 1))
                else:
                    outcome.append(f'it answered with status {reply.status}')
        except (OSError, ValueError, client.HTTPException) as error:
            outcome.append(getattr(error, 'strerror', None) or error)

    # A socket's own time-out starts again with every byte that trickles in.
    thread = threading.Thread(target=fetch, daemon=True)
    thread.start()
    thread.join(timeout)
    result = outcome[0] if outcome else f'no answer in {timeout:g} s'
    if not isinstance(result, bytes):
        raise Error(str(result))
    return result


def _run(command: Sequence[str], timeout: float) -> Tuple[bytes, str]:
    """Return a command's output, and its first complaint if it failed."""
    try:
        result = subprocess.run(  # noqa: UP022 (capture_output is 3.7's)
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            timeout=timeout,
            env={'PATH': os.environ.get('PATH', '/usr/bin:/bin') + ':/sbin'},
        )
    except subprocess.TimeoutExpired:
        raise Error(f'{command[0]} took over {timeout:g} s') from None
    complaint = result.stderr.decode('utf-8', 'replace').partition('\n')[0]
    return result.stdout, complaint if result.returncode else ''


def _read_config_drive(timeout: float) -> bytes:
    drives: Set[str] = set()
    for label in ('config-2', 'CONFIG-2'):
        search = ['blkid', '-c', os.devnull, '-odevice', '-tLABEL=' + label]
        drives.update(os.fsdecode(_run(search, timeout)[0]).split())
    if not drives:
        raise Error('it needs root' if os.geteuid() else 'there is none')
    if len(drives) > 1:
        raise Error(f'{_listing(drives)} are all labelled config-2')
    # In a namespace of its own the mount cannot outlive this process. A drive
    # that is mounted already may refuse a second mount, so try that first.
    script = (
        'if ! at=$(findmnt -fno TARGET -S "$1"); then at=/mnt; '
        'mount --make-rprivate /; mount -rt iso9660,vfat "$1" $at; fi; '
        f'exec head -c {_MAX_DOCUMENT + 1} "$at/{DOCUMENT}"'
    )
    document, complaint = _run(
        ['unshare', '-m', 'sh', '-ec', script, 'sh', drives.pop()], timeout
    )
    if complaint:
        raise Error(complaint)
    return document


def _is_url(source: str) -> bool:
    return source.lower().startswith(('http://', 'https://'))


def _read(source: str, timeout: float) -> List[Entry]:
    try:
        if source == CONFIG_DRIVE:
            return parse(_read_config_drive(timeout))
        if _is_url(source):
            return parse(_read_url(source, timeout))
        return parse(_read_file(source))
    except OSError as error:
        raise Error(error.strerror or str(error)) from None


def _write_file(path: pathlib.Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f'.new{os.getpid()}')
    draft.write_bytes(content)
    draft.replace(path)


def _save(source: str, entries: Sequence[Entry]) -> None:
    # Only the disks: the rest of the metadata can hold a password.
    devices = [dict(entry._asdict(), type='disk') for entry in entries]
    saved = {'version': _SAVED_VERSION, 'source': source, 'devices': devices}
    _write_file(pathlib.Path(SAVED), json.dumps(saved).encode())


def _load_saved() -> Tuple[Optional[str], List[Entry]]:
    try:
        document = _read_file(SAVED)
        entries = parse(document)
    except (OSError, Error):
        return None, []
    saved = json.loads(document)
    if saved.get('version') != _SAVED_VERSION:
        raise Error(f'{SAVED} is from another release: remove it.')
    return saved.get('source'), entries


def load(sources: Sequence[str], timeout: float) -> Tuple[str, List[Entry]]:
    """Read the first source that answers.

    What a service said earlier in this boot is newer than any config drive,
    so an outage takes no tag away from a volume that was attached since.
    """
    failures = []
    for source in sources:
        if re.match(r'\w+://.*@', source):
            raise Error('Give --metadata a URL without a user or a password.')
        try:
            return source, _read(source, timeout)
        except Error as error:
            failures.append(f'{source}: {error}')
        if source == CONFIG_DRIVE or _is_url(source):
            saved_source, entries = _load_saved()
            if saved_source == source:
                _warn(f'{failures[-1]}; using its last answer.')
                return source, entries
    raise Error(
        f'Cannot read the metadata ({"; ".join(failures)}). '
        'Try again, or name a source with --metadata.'
    )


# Matching the two


def _listing(names: Iterable[str]) -> str:
    return ', '.join(sorted(names))


def _node(kernel_name: str) -> str:
    return '/dev/' + kernel_name.replace('!', '/')


def _shows(disk: Disk, serial: str) -> bool:
    seen, serial = disk.serial.lower(), serial.lower()
    if min(len(seen), len(serial)) >= _SHORT_SERIAL:
        # Either may be the cut one: a config drive is not rewritten when a
        # USB disk's serial changes its length.
        return serial.startswith(seen) or seen.startswith(serial)
    return bool(seen) and seen == serial


def _serials_of(disk: Disk, entries: Sequence[Entry]) -> Set[str]:
    return {e.serial.lower() for e in entries if _shows(disk, e.serial)}


def _tags(entries: Iterable[Entry]) -> List[str]:
    return sorted({tag for entry in entries for tag in entry.tags})


def resolve(tag: str, entries: Sequence[Entry], disks: Sequence[Disk]) -> Disk:
    serials = {entry.serial.lower() for entry in entries if tag in entry.tags}
    if not serials:
        known = _listing(_tags(entries)) or 'none'
        raise Missing(f'No disk has the tag "{tag}". Known tags: {known}.')
    if len(serials) > 1:
        raise Error(
            f'The tag "{tag}" is on {len(serials)} disks '
            f'({_listing(serial or "no serial" for serial in serials)}): '
            'give each a tag of its own.'
        )
    serial = serials.pop()
    if not serial:
        raise Missing(
            f'The disk with the tag "{tag}" has no serial: '
            "ask the cloud's operator to give it one."
        )
    found = [disk for disk in disks if _shows(disk, serial)]
    if not found:
        raise Missing(
            f'The disk with the tag "{tag}" (serial {serial}) is not attached.'
        )
    rivals = set().union(*(_serials_of(disk, entries) for disk in found))
    if len(found) > 1 or len(rivals) > 1:
        raise Error(
            f'The serial of the tag "{tag}" is ambiguous: '
            f'{_listing(_node(disk.name) for disk in found)} could be '
            f'{_listing(rivals)}. Detach one of the disks.'
        )
    return found[0]


def _utf8(text: str) -> bytes:
    return text.encode('utf-8', 'surrogatepass')


def link_name(tag: str) -> str:
    r"""Spell a tag as udev spells a label, with ``\xNN`` for what is unsafe.

    The name never has a slash or a leading dot, and no two tags share one.
    """

    def spell(position: int, char: str) -> str:
        if char.isalnum() or char in '#+-:=@_' or (char == '.' and position):
            return char
        return ''.join(f'\\x{byte:02x}' for byte in _utf8(char))

    return ''.join(spell(position, char) for position, char in enumerate(tag))


def plan_links(
    entries: Sequence[Entry], disks: Sequence[Disk]
) -> Tuple[Dict[str, str], List[Error]]:
    """Return kernel names by link name, and why some tags have no link."""
    claims: Dict[str, List[str]] = collections.defaultdict(list)
    problems = []
    for tag in _tags(entries):
        try:
            disk = resolve(tag, entries, disks)
        except Error as error:
            problems.append(error)
            continue
        claims[link_name(tag)].append(disk.name)
        for number, partition in disk.partitions.items():
            claims[f'{link_name(tag)}-part{number}'].append(partition)
    links = {}
    for name, devices in claims.items():
        if len(devices) > 1:
            meanings = _listing(map(_node, devices))
            problems.append(Error(f'"{name}" could mean {meanings}: retag.'))
        elif len(_utf8(name)) > _NAME_MAX:
            problems.append(Error(f'"{name}" is too long for a link: retag.'))
        else:
            links[name] = devices[0]
    return links, problems


# Making links


def _is_device_link(path: bytes) -> bool:
    """Tell our links, and udev's copies of them, from a user's files."""
    with contextlib.suppress(OSError):
        if re.fullmatch(rb'/dev/.+|\.\./\.\./[^/]+', os.readlink(path)):
            target = pathlib.Path(os.fsdecode(path))
            return target.is_block_device() or not target.exists()
    return False


def write_links(directory: str, links: Dict[str, str]) -> None:
    # Bytes, because Python 3.6 in the C locale takes file names for ASCII.
    base = os.fsencode(directory)
    wanted = {_utf8(name): _utf8(_node(dev)) for name, dev in links.items()}
    os.makedirs(base, exist_ok=True)
    for name in set(os.listdir(base)) - set(wanted):
        path = os.path.join(base, name)
        if _is_device_link(path) and not name.startswith(b'.'):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
    draft = os.path.join(base, b'.new%d' % os.getpid())
    for name, target in wanted.items():
        path = os.path.join(base, name)
        if os.path.realpath(path) == target:
            continue
        if not _is_device_link(path) and os.path.lexists(path):
            raise Error(f'{os.fsdecode(path)} is in the way: remove it.')
        # udev removes the directory along with its last link.
        os.makedirs(base, exist_ok=True)
        os.symlink(target, draft)
        os.replace(draft, path)


def _udev_knows(kernel_name: str, prefix: str) -> Set[str]:
    """Return what follows a prefix in udev's record of a device."""
    number = _attribute(pathlib.Path(SYSFS, 'class/block', kernel_name, 'dev'))
    record = _attribute(pathlib.Path(UDEV, 'data/b' + number.decode().strip()))
    lines = record.decode('utf-8', 'replace').split('\n')
    return {line[len(prefix) :] for line in lines if line.startswith(prefix)}


def udev_rules(
    name: str, disk: str, id_serial: str, tags: Sequence[str]
) -> List[str]:
    """Write the rules for one link, which also cover later partitions.

    ``link_name`` leaves no character that means anything in a rule.
    """
    # The serial keeps the link from a later disk with the same kernel name.
    pattern = re.sub(r'[^\w.:-]', '?', id_serial)
    match = (
        f'SUBSYSTEM=="block", KERNELS=="{disk}", ENV{{ID_SERIAL}}=="{pattern}"'
    )
    rivals = ''.join(
        f', ATTR{{partition}}!="{number}"'
        for tag in tags
        for number in re.findall(
            f'^{re.escape(name)}-part([0-9]+)$', link_name(tag)
        )
    )
    link = f'SYMLINK+="disk/by-tag/{name}'
    return [
        f'{match}, ENV{{DEVTYPE}}=="disk", {link}"\n',
        f'{match}, ENV{{DEVTYPE}}=="partition"{rivals}, {link}-part%n"\n',
    ]


def _tell_udev(
    links: Dict[str, str], disks: Sequence[Disk], tags: Sequence[str]
) -> None:
    """Have udev make the links too: systemd mounts only what it announces."""
    whole = {disk.name for disk in disks}
    rules = ''.join(
        rule
        for name, device in sorted(links.items())
        if device in whole
        for id_serial in _udev_knows(device, 'E:ID_SERIAL=')
        for rule in udev_rules(name, device, id_serial, tags)
    )
    stale = [
        device
        for disk in disks
        for device in (disk.name, *disk.partitions.values())
        if _udev_knows(device, 'S:disk/by-tag/')
        != {name for name in links if links[name] == device}
    ]
    path = pathlib.Path(UDEV, 'rules.d/61-nova-serials-guest-links.rules')
    if stale or _attribute(path) != _utf8(rules):
        _write_file(path, _utf8(rules))
        _run(['udevadm', 'control', '--reload'], 60)
    for device in stale:
        with contextlib.suppress(FileNotFoundError):
            pathlib.Path(SYSFS, 'class/block', device, 'uevent').write_text(
                'change'
            )


# Commands


def _printable(text: str) -> str:
    text = ''.join(
        char if char.isprintable() else ascii(char)[1:-1] for char in text
    )
    encoding = sys.stdout.encoding or 'ascii'
    return text.encode(encoding, 'backslashreplace').decode(encoding)


def _warn(message: object) -> None:
    print('nova-serials-guest:', _printable(str(message)), file=sys.stderr)


def _list(args: argparse.Namespace) -> int:
    entries = load(args.metadata, args.timeout)[1]
    disks = read_disks(args.sysfs)
    rows = []
    for disk in disks:
        serials = _serials_of(disk, entries)
        serial = serials.pop() if len(serials) == 1 else ''
        if sum(_shows(other, serial) for other in disks) != 1:
            serial = ''
        tags = _tags(
            e for e in entries if serial and e.serial.lower() == serial
        )
        rows.append((_node(disk.name), serial or disk.serial, tags))
    if args.format == 'json':
        listing = [
            {'device': device, 'serial': serial or None, 'tags': tags}
            for device, serial, tags in rows
        ]
        print(json.dumps(listing, indent=2))
    else:
        for device, serial, tags in [('DEVICE', 'SERIAL', ['TAGS']), *rows]:
            line = f'{device:13} {serial or "-":36} {",".join(tags) or "-"}'
            print(_printable(line))
    for problem in plan_links(entries, disks)[1]:
        _warn(problem)
    return 0


def _resolve(args: argparse.Namespace) -> int:
    entries = load(args.metadata, args.timeout)[1]
    tag = os.fsencode(args.tag).decode('utf-8', 'replace')
    print(_node(resolve(tag, entries, read_disks(args.sysfs)).name))
    return 0


def _link_once(args: argparse.Namespace, patient: bool) -> List[Error]:
    sources = args.metadata
    if patient and _is_url(sources[0]):
        # The network may be coming up, and an outdated config drive could
        # have a file system mounted from the wrong volume.
        sources = [source for source in sources if source != CONFIG_DRIVE]
    try:
        source, entries = load(sources, args.timeout)
    except Error as error:
        return [error]
    disks = read_disks(args.sysfs)
    links, problems = plan_links(entries, disks)
    for_real = (args.directory, args.sysfs) == (LINKS, SYSFS)
    if for_real:
        _save(source, entries)
    write_links(args.directory, links)
    if for_real and os.path.exists(os.path.join(UDEV, 'control')):
        _tell_udev(links, disks, _tags(entries))
    return problems


def _link(args: argparse.Namespace) -> int:
    start = time.monotonic()
    deadline = start + args.follow
    reported: Set[str] = set()
    pause = 1
    while True:
        patient = time.monotonic() < min(deadline, start + _NETWORK_GRACE)
        problems = _link_once(args, patient)
        for message in sorted(set(map(str, problems)) - reported):
            _warn(message)
            reported.add(message)
        left = deadline - time.monotonic()
        if left <= 0 and not patient:
            return int(any(not isinstance(p, Missing) for p in problems))
        time.sleep(min(pause, max(left, 0)))
        pause = min(pause * 2, 15)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= _MAX_SECONDS:
            return float(text)
    raise argparse.ArgumentTypeError(f'give 0 to {_MAX_SECONDS} seconds')


def _parser() -> argparse.ArgumentParser:
    # The shared options may stand before the command or after it.
    shared = argparse.ArgumentParser(
        add_help=False, argument_default=argparse.SUPPRESS
    )
    shared.add_argument(
        '--metadata',
        action='append',
        metavar='FILE_OR_URL',
        help='where to read the tags: a URL, a meta_data.json, the directory '
        f'of a mounted config drive, or the word "{CONFIG_DRIVE}" (needs '
        'root); if repeated, the first that answers is used (default: '
        '$NOVA_SERIALS_METADATA, or the metadata service and then the config '
        'drive)',
    )
    shared.add_argument(
        '--sysfs',
        metavar='DIR',
        help=f'where to read the disks (default: {SYSFS})',
    )
    shared.add_argument(
        '--timeout',
        type=_seconds,
        metavar='SECONDS',
        help='how long to wait for each source of tags (default: 10)',
    )
    parser = argparse.ArgumentParser(
        prog='nova-serials-guest',
        description=f'{__doc__} Run this inside the guest. A tag is a name '
        'that was given to a disk when the server was created or the volume '
        'was attached.',
        epilog='Start with "%(prog)s list". "%(prog)s COMMAND --help" tells '
        'more.',
        parents=[shared],
    )
    commands = parser.add_subparsers(dest='command', metavar='COMMAND')
    commands.required = True

    def add(name: str, summary: str, details: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            help=summary,
            description=f'{summary[0].upper()}{summary[1:]}. {details}',
            parents=[shared],
        )

    add(
        'list',
        'show each disk with its serial and tags',
        'A tag that leads to no disk, or to more than one, gets a warning.',
    ).add_argument(
        '-f',
        '--format',
        choices=('table', 'json'),
        default='table',
        help='how to print the list (default: table)',
    )
    add(
        'resolve',
        "print the path of a tag's disk, such as /dev/vdb",
        'Exits with 1 unless exactly one attached disk has the tag.',
    ).add_argument('tag', metavar='TAG', help='a tag, as "list" shows it')
    link = add(
        'link',
        f'make a link in {LINKS} for each tag',
        'Partitions get TAG-part1 and so on, and outdated links are removed. '
        'Needs root. Exits with 1 if the tags cannot be read or one is '
        'ambiguous; a disk that is not attached only gets a warning.',
    )
    link.add_argument(
        '--directory',
        default=LINKS,
        metavar='DIR',
        help=f'where to make the links (default: {LINKS})',
    )
    link.add_argument(
        '--follow',
        type=_seconds,
        default=0,
        metavar='SECONDS',
        help='go on updating for so long, since the metadata learns of a '
        'volume some time after the kernel does (default: update once)',
    )
    return parser


def main(argv: Optional[Sequence[str]] = None) -> int:
    sources = os.environ.get('NOVA_SERIALS_METADATA', '').split()
    args = argparse.Namespace(
        metadata=sources or [SERVICE, CONFIG_DRIVE], sysfs=SYSFS, timeout=10
    )
    vars(args).update(vars(_parser().parse_args(argv)))
    run = {'list': _list, 'resolve': _resolve, 'link': _link}
    try:
        return run[args.command](args)
    except BrokenPipeError:
        pass
    except PermissionError as error:
        _warn(f'{error}. Run this as root.')
    except (Error, OSError) as error:
        _warn(error)
    except KeyboardInterrupt:
        return 130
    return 1


if __name__ == '__main__':
    sys.exit(main())
