#!/usr/bin/env python3
# SPDX-License-Identifier: Apache-2.0
"""Find the disks of an OpenStack guest by their device tags."""

# This file is copied into guests on its own. It may use nothing but the
# standard library, and has to run on Python 3.6.

import argparse
import collections
import contextlib
from http import client
import io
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
from typing import Iterator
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
FSTAB = '/etc/fstab'
UNITS = '/etc/systemd/system'

_SAVED_VERSION = 1
_MAX_DOCUMENT = 4 << 20
_NETWORK_GRACE = 30
_MAX_SECONDS = 86400
_NAME_MAX = 255
_CHUNK = 1 << 20
#: On virtio, SATA, IDE and USB, a serial is cut to this length.
_SHORT_SERIAL = 20
_NOT_DISKS = re.compile(r'(loop|z?ram|dm-|md|sr|fd|nbd)\d')
#: A mount here would hide programs, settings, SSH keys or the system's state.
_SYSTEM_PATH = re.compile(
    r'/(home|root|usr(/local|/share)?|var(/lib)?)/?'
    r'|/(boot|dev|etc|proc|run|sys|(usr/(local/)?)?(s?bin|lib(x?32|64|exec)?)'
    r'|var/(lock|run|lib/(cloud|dpkg|rpm|systemd)))(/.*)?'
)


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
    complaint = complaint or f'it ended with status {result.returncode}'
    return result.stdout, complaint if result.returncode else ''


def _must(command: Sequence[str]) -> None:
    complaint = _run(command, _MAX_SECONDS)[1]
    if complaint:
        raise Error(f'{command[0]} failed: {complaint}')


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


def _cuts(wholes: Iterable[str], cuts: Set[str]) -> Iterator[Tuple[str, str]]:
    """Pair serials with those that are equal to them, or are cut from them."""
    lengths = {len(cut) for cut in cuts if len(cut) >= _SHORT_SERIAL}
    for whole in filter(None, wholes):
        for cut in {whole, *(whole[:length] for length in lengths)} & cuts:
            yield whole, cut


class Matches:
    """Which disks fit which serials, worked out once for all the tags."""

    def __init__(self, entries: Sequence[Entry], disks: Sequence[Disk]):
        self._serials: Dict[str, Set[str]] = {}
        self._tags: Dict[str, Set[str]] = {}
        for entry in entries:
            serial = entry.serial.lower()
            self._tags.setdefault(serial, set()).update(entry.tags)
            for tag in entry.tags:
                self._serials.setdefault(tag, set()).add(serial)
        self.tags = sorted(self._serials)
        self._disks: Dict[str, List[Disk]] = {}
        for disk in disks:
            self._disks.setdefault(disk.serial.lower(), []).append(disk)
        # Either side may be the cut one: a config drive is not rewritten when
        # a USB disk's serial changes its length.
        pairs = set(_cuts(self._tags, set(self._disks)))
        pairs.update((b, a) for a, b in _cuts(self._disks, set(self._tags)))
        self._shown: Dict[str, Set[str]] = collections.defaultdict(set)
        self._listed: Dict[str, Set[str]] = collections.defaultdict(set)
        for listed, shown in pairs:
            self._shown[listed].add(shown)
            self._listed[shown].add(listed)

    def describe(self, disk: Disk) -> Tuple[str, List[str]]:
        """Return a disk's serial and tags, if the metadata leaves no doubt."""
        shown = disk.serial.lower()
        if len(self._disks[shown]) == len(self._listed[shown]) == 1:
            (serial,) = self._listed[shown]
            if len(self._shown[serial]) == 1:
                return serial, sorted(self._tags[serial])
        return disk.serial, []

    def resolve(self, tag: str) -> Disk:
        serials = self._serials.get(tag)
        if not serials:
            known = _listing(self.tags) or 'none'
            raise Missing(f'No disk has the tag "{tag}". Known tags: {known}.')
        if len(serials) > 1:
            raise Error(
                f'The tag "{tag}" is on {len(serials)} disks '
                f'({_listing(serial or "no serial" for serial in serials)}): '
                'give each a tag of its own.'
            )
        (serial,) = serials
        if not serial:
            raise Missing(
                f'The disk with the tag "{tag}" has no serial: '
                "ask the cloud's operator to give it one."
            )
        shown = self._shown[serial]
        found = [disk for each in shown for disk in self._disks[each]]
        if not found:
            raise Missing(
                f'The disk with the tag "{tag}" (serial {serial}) is not '
                'attached.'
            )
        rivals = {rival for each in shown for rival in self._listed[each]}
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


def plan_links(matches: Matches) -> Tuple[Dict[str, str], List[Error]]:
    """Return kernel names by link name, and why some tags have no link."""
    claims: Dict[str, List[str]] = collections.defaultdict(list)
    problems = []
    for tag in matches.tags:
        try:
            disk = matches.resolve(tag)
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
    rivals = collections.defaultdict(list)
    for tag in tags:
        rivals[link_name(tag).rpartition('-part')[0]].append(tag)
    names = collections.defaultdict(set)
    for name, device in links.items():
        names[device].add(name)
    rules = ''.join(
        rule
        for name, device in sorted(links.items())
        if device in whole
        for id_serial in _udev_knows(device, 'E:ID_SERIAL=')
        for rule in udev_rules(name, device, id_serial, rivals[name])
    )
    stale = [
        device
        for disk in disks
        for device in (disk.name, *disk.partitions.values())
        if _udev_knows(device, 'S:disk/by-tag/') != names[device]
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


# Mounting


def _unit_name(path: str, kind: str) -> str:
    """Name a path's unit, as ``systemd-escape --path`` does."""
    escaped = re.sub(
        rb'^\.|[^\w:./]', lambda m: b'\\x%02x' % ord(m[0]), _utf8(path)[1:]
    )
    return f'{escaped.decode().replace("/", "-")}.{kind}'


def check_mount(tag: str, path: str) -> None:
    """Refuse what fstab or systemd would misread, and what harms a guest."""
    if not tag:
        raise Error('The tag is empty: name one.')
    if (
        not re.fullmatch(r'(/(?!\.\.?(/|$))[^/\\]+)+/?', path)
        or not path.isprintable()
        or path.rstrip('/').endswith(' ')
    ):
        raise Error(
            f'Cannot mount on "{path}": give a full path such as /srv/data, '
            'without "..", a backslash, a control character or a last space.'
        )
    if _SYSTEM_PATH.fullmatch(path):
        raise Error(
            f'A disk on {path} would hide files that the system needs: give '
            'a path such as /srv/data.'
        )
    # The longest name is that of the unit which checks the file system.
    check = 'systemd-fsck@' + _unit_name(
        f'{LINKS}/{link_name(tag)}', 'service'
    )
    for text, unit in (tag, check), (path, _unit_name(path, 'mount')):
        if len(unit) > _NAME_MAX:
            raise Error(f'"{text}" is too long for systemd: shorten it.')


def _fstab_field(text: str) -> bytes:
    return _utf8(text.replace('\\', r'\134').replace(' ', r'\040'))


def register_mount(tag: str, path: str) -> str:
    """Have a tag mounted whenever it appears. Return the mount's unit."""
    check_mount(tag, path)
    link = f'{LINKS}/{link_name(tag)}'
    source, target = _fstab_field(link), _fstab_field(path)
    with open(FSTAB, 'a+b') as fstab:
        fstab.seek(0)
        old = fstab.read()
        sources = {
            fields[0]
            for fields in map(bytes.split, old.splitlines())
            if len(fields) > 1 and not fields[0].startswith(b'#')
            if fields[1].rstrip(b'/') == target
        }
        if sources - {source, _utf8(link)}:
            raise Error(
                f'{FSTAB} mounts something else on {path}: remove that line, '
                'or choose another path.'
            )
        if not sources:
            fstab.write(b'\n' if old and not old.endswith(b'\n') else b'')
            # With nofail, a boot does not wait for the disk.
            fstab.write(b'%s %s auto nofail,_netdev 0 2\n' % (source, target))
    # By fstab alone, a disk that comes after the boot would not be mounted.
    unit = _unit_name(path, 'mount')
    for earlier in pathlib.Path(UNITS).glob('*x2dtag-*.device.wants'):
        with contextlib.suppress(FileNotFoundError):
            (earlier / unit).unlink()
    wants = pathlib.Path(UNITS, _unit_name(link, 'device.wants'))
    wants.mkdir(parents=True, exist_ok=True)
    (wants / unit).symlink_to(f'/run/systemd/generator/{unit}')
    return unit


def _is_blank(disk: io.BufferedReader) -> bool:
    """Read it all, since data need not have a signature that blkid knows."""
    for chunk in iter(lambda: disk.read(_CHUNK), b''):
        if chunk != bytes(len(chunk)):
            return False
    # That can take hours, in which somebody may have set the disk up. Another
    # server that shares the disk writes past our cache.
    os.posix_fadvise(disk.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return not any(os.pread(disk.fileno(), _CHUNK, 0))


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
    matches = Matches(entries, disks)
    rows = [(_node(disk.name), *matches.describe(disk)) for disk in disks]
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
    for problem in plan_links(matches)[1]:
        _warn(problem)
    return 0


def _resolve(args: argparse.Namespace) -> int:
    entries = load(args.metadata, args.timeout)[1]
    matches = Matches(entries, read_disks(args.sysfs))
    print(_node(matches.resolve(args.tag).name))
    return 0


def _update_links(
    args: argparse.Namespace, source: str, entries: Sequence[Entry]
) -> Tuple[Matches, Dict[str, str], List[Error]]:
    disks = read_disks(args.sysfs)
    matches = Matches(entries, disks)
    links, problems = plan_links(matches)
    for_real = (args.directory, args.sysfs) == (LINKS, SYSFS)
    if for_real:
        _save(source, entries)
    write_links(args.directory, links)
    if for_real and os.path.exists(os.path.join(UDEV, 'control')):
        _tell_udev(links, disks, matches.tags)
    return matches, links, problems


def _link_once(args: argparse.Namespace, patient: bool) -> List[Error]:
    sources = args.metadata
    if patient and _is_url(sources[0]):
        # The network may be coming up, and an outdated config drive could
        # have a file system mounted from the wrong volume.
        sources = [source for source in sources if source != CONFIG_DRIVE]
    try:
        metadata = load(sources, args.timeout)
    except Error as error:
        return [error]
    return _update_links(args, *metadata)[2]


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


def _mount(args: argparse.Namespace) -> int:
    check_mount(args.tag, args.path)
    if args.sysfs != SYSFS:
        raise Error("Only this machine's disks can be mounted: omit --sysfs.")
    # systemd knows a mount point by its real name.
    path = _text(os.path.realpath(os.fsdecode(_utf8(args.path))))
    unit = register_mount(args.tag, path)
    _must(['systemctl', 'daemon-reload'])
    matches, links, _ = _update_links(args, *load(args.metadata, args.timeout))
    name = link_name(args.tag)
    if name not in links:
        try:
            matches.resolve(args.tag)
        except Missing as error:
            _warn(f'{error} It will be mounted when it appears.')
            return 0
        raise Error(f'"{name}" could also mean a partition: retag.')
    node = _node(links[name])
    # While the disk is open, no other can take its name.
    with open(node, 'rb') as disk:
        if _is_blank(disk):
            _must(['mkfs.ext4', '-q', node])
    if _run(['systemctl', 'start', '--', unit], _MAX_SECONDS)[1]:
        raise Error(
            f'Cannot mount {node} on {path}. If it has partitions, name one, '
            f'as in "{args.tag}-part1". Otherwise see "journalctl -e".'
        )
    return 0


def _text(argument: str) -> str:
    """Read an argument as UTF-8, whatever the locale."""
    return os.fsencode(argument).decode('utf-8', 'replace')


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
    ).add_argument(
        'tag', type=_text, metavar='TAG', help='a tag, as "list" shows it'
    )
    mount = add(
        'mount',
        "mount a tag's disk, now and at every boot",
        f'Adds a line to {FSTAB}. A disk that holds nothing but zeros is '
        'formatted with ext4, and no other is. A disk that is not attached '
        'gets a warning, and is mounted when it appears. Needs root and '
        'systemd.',
    )
    mount.add_argument(
        'tag', type=_text, metavar='TAG', help='a tag, or TAG-part1 and so on'
    )
    mount.add_argument(
        'path', type=_text, metavar='PATH', help='where to mount it'
    )
    mount.set_defaults(directory=LINKS)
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
        help='keep updating for so long, since the metadata learns of a '
        'volume some time after the kernel does (default: update once)',
    )
    return parser


def main(argv: Optional[Sequence[str]] = None) -> int:
    sources = os.environ.get('NOVA_SERIALS_METADATA', '').split()
    args = argparse.Namespace(
        metadata=sources or [SERVICE, CONFIG_DRIVE], sysfs=SYSFS, timeout=10
    )
    vars(args).update(vars(_parser().parse_args(argv)))
    run = {'list': _list, 'resolve': _resolve, 'link': _link, 'mount': _mount}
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
