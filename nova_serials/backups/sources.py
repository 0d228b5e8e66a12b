"""Opening all of a server's disks as they are at one instant.

The scratch room of a running guest's disk is a file with no name, which a
child process serves. Both end with this process, and the guest continues.
"""

from collections.abc import Callable
from collections.abc import Iterator
from collections.abc import Mapping
import contextlib
import dataclasses
import os
import secrets
import time
from typing import Any
from xml.etree import ElementTree

from nova_serials.backups.settings import BackupError
from nova_serials.host import process
from nova_serials.host import threads
from nova_serials.host import throttle
from nova_serials.host.qemu import instant
from nova_serials.host.qemu import nbd
from nova_serials.host.qemu import qemu_images
from nova_serials.host.qemu import scratch as scratches
from nova_serials.host.qemu.access import QCOW2
from nova_serials.host.qemu.access import Access
from nova_serials.host.qemu.access import Kind
from nova_serials.identity import domain as domains
from nova_serials.servers import backup_traces
from nova_serials.servers import disk_lists
from nova_serials.servers.access import contents
from nova_serials.servers.access import endpoints
from nova_serials.servers.access import qemu_sockets
from nova_serials.volumes import api
from nova_serials.volumes import throttles

# QEMU is told of so many bytes at a time that they have been read.
_TRIM = 32 << 20


@dataclasses.dataclass(frozen=True)
class Disk:
    size: int
    #: It must go from the start to the end, once.
    read: endpoints.Read


@dataclasses.dataclass(frozen=True)
class Instant:
    time: float
    #: The guest's file systems were frozen, or the guest was off.
    frozen: bool
    #: By Nova's name.
    disks: Mapping[str, Disk]
    #: Raises once the instant is lost. Call it several times a second.
    check: Callable[[], None] = lambda: None
    #: What the reader must keep to, unless the disks see to that themselves.
    allowed: throttle.Throttle = throttle.NONE


@dataclasses.dataclass(frozen=True)
class Room:
    """Where a backup keeps what its guest overwrites meanwhile."""

    directory: str
    #: It keeps the floor of that file system, together with the snapshots.
    writers: scratches.Scratch
    #: In bytes, for all disks of one backup.
    most: int


@contextlib.contextmanager
def idle(
    volumes: api.Volumes, disk_list: disk_lists.DiskList, is_off: bool
) -> Iterator[Instant]:
    """For disks that no QEMU has open."""
    with contextlib.ExitStack() as stack:
        disks = {}
        for name, spec in disk_list.items():
            (access,) = volumes.activate([spec.name])
            if access.unformatted:
                # This backup would hide the ones that have its data.
                raise BackupError(
                    f'{name} was recreated and is not filled yet; start the '
                    'server first'
                )
            disk = stack.enter_context(
                contents.opened(volumes, spec.name, access.size, os.O_RDONLY)
            )
            disks[name] = Disk(disk.size, stack.enter_context(disk.opened()))
        yield Instant(time.time(), is_off, disks)


@contextlib.contextmanager
def running(
    volumes: api.Volumes,
    disk_list: disk_lists.DiskList,
    directory: str,
    domain: Any,
    room: Room,
) -> Iterator[Instant]:
    """For a guest that runs or is paused.

    :param directory: the server's.
    """
    xml = threads.offload(domain.XMLDesc, 0)
    confined = nbd.is_confined(xml)
    writers: list[scratches.Writer] = []
    nodes = {}

    def check() -> None:
        with _as_scratch_error(room):
            for writer in writers:
                room.writers.check(writer)
            if sum(os.stat(w.path).st_size for w in writers) > room.most:
                raise BackupError(
                    f'The guest has overwritten more than {room.most >> 20} '
                    'MiB during the backup; raise [backups] scratch_gb or '
                    'rate_mb'
                )

    with contextlib.ExitStack() as stack:
        used = sorted(disk_lists.volumes(disk_list))
        allowed = stack.enter_context(throttles.of(volumes, used))
        # The scratch room ends first, so that QEMU never waits for it.
        sockets = stack.enter_context(
            backup_traces.with_nodes(directory, domain)
        )
        for name, (target, alias) in _devices(xml, disk_list).items():
            size, _, _ = threads.offload(domain.blockInfo, target)
            path = os.path.join(sockets, secrets.token_hex(4))
            writer, address = stack.enter_context(
                _scratch(room, size, disk_list[name].encrypted, path, confined)
            )
            writers.append(writer)
            nodes[name] = instant.insert(domain, alias, address)
        moments = []

        def switch() -> None:
            instant.switch(domain, list(nodes.values()))
            moments.append(time.time())

        frozen = backup_traces.while_frozen(directory, domain, switch)
        path = os.path.join(sockets, secrets.token_hex(4))
        if as_root := confined or not nbd.fits(path):
            private = instant.private_directory(domain)
            path = os.path.join(private, qemu_sockets.NAME)
        instant.export(domain, list(nodes.values()), path)
        os.chmod(sockets, 0o700)
        disks, unit = {}, instant.read_unit(domain)
        for name, node in nodes.items():
            connection = stack.enter_context(
                qemu_sockets.connect_as_root(volumes, private)
                if as_root
                else qemu_sockets.connect(path)
            )
            client = nbd.Client(connection, export=node)
            disks[name] = _exported(client, unit, check)
        yield Instant(moments[0], frozen, disks, check, allowed)


def _devices(
    xml: str, disk_list: disk_lists.DiskList
) -> dict[str, tuple[str, str]]:
    """Return each disk's target and alias."""
    root, found = ElementTree.fromstring(xml), domains.parse(xml).local_disks
    for name in disk_list.keys() - found.keys():
        raise BackupError(f'The guest does not have {name}; hard reboot it')
    return {
        name: (found[name].target, alias.attrib['name'])
        for name in disk_list
        for alias in root.iterfind(
            f'devices/disk/target[@dev="{found[name].target}"]/../alias'
        )
    }


def _exported(
    client: nbd.Client, unit: int, check: Callable[[], None]
) -> Disk:
    trimmed = 0

    def read(buffer: memoryview, offset: int) -> None:
        nonlocal trimmed
        try:
            client.read_split(buffer, offset, unit)
            end = offset + len(buffer)
            # An older QEMU drops all of a cluster that is trimmed in part.
            end -= end % (instant.CLUSTER if end == client.size else _TRIM)
            if end > trimmed:
                client.trim(trimmed, end - trimmed)
                trimmed = end
        except OSError as error:
            check()
            raise BackupError(
                f'QEMU no longer gives the disk as it was ({error}). The '
                'guest has stopped, its drive has failed, or [libvirt] '
                'snapshots_directory is too slow'
            ) from error

    return Disk(client.size, read)


@contextlib.contextmanager
def _scratch(
    room: Room, size: int, encrypted: bool, socket_path: str, confined: bool
) -> Iterator[tuple[scratches.Writer, dict[str, str]]]:
    """Yield its server, which admits one client once, and QEMU's way to it."""
    with contextlib.ExitStack() as stack:
        with _as_scratch_error(room):
            os.makedirs(room.directory, exist_ok=True)
            path = stack.enter_context(scratches.unnamed(room.directory))
            image = stack.enter_context(_blank(path, size, encrypted))
            argv = [
                *(*nbd.ON_STDIN, '--shared=1', '--cache=unsafe'),
                *('--discard=unmap', '--detect-zeroes=unmap'),
                *(*image.arguments, image.name),
            ]
            with nbd.listen(socket_path, confined) as listener:
                place = listener.getsockname()
                writer = stack.enter_context(
                    room.writers.writing(
                        argv, path, stdin=listener.fileno(), source=image
                    )
                )
        if isinstance(place, str):
            yield writer, {'type': 'unix', 'path': place}
        else:
            host, port = place
            yield writer, {'type': 'inet', 'host': host, 'port': str(port)}


@contextlib.contextmanager
def _blank(
    path: str, size: int, encrypted: bool
) -> Iterator[qemu_images.Image]:
    """An encrypted one has a key that is never stored."""
    key = secrets.token_hex(32) if encrypted else ''
    if key:
        with open(path, 'wb') as file:
            file.write(qemu_images.new_encrypted(size, key))
    else:
        process.run(['qemu-img', 'create', '-f', QCOW2, path, str(size)])
    access = Access('', size, Kind.FILE, path, QCOW2, key and 'key')
    with qemu_images.opened(access, lambda _: key) as image:
        # The guest's write then waits for the page cache, and for no drive.
        cached = {'file': {'driver': 'file', 'filename': path}}
        yield dataclasses.replace(image, options={**image.options, **cached})


@contextlib.contextmanager
def _as_scratch_error(room: Room) -> Iterator[None]:
    try:
        yield
    except scratches.Full:
        raise BackupError(
            f'{room.directory} has too little free space for the backup; make '
            'room there, or lower [grouped_disks] snapshot_floor_mb'
        ) from None
    except (process.HostError, OSError) as error:
        raise BackupError(
            f'The scratch room of the backup has failed ({error}); check '
            f'{room.directory}'
        ) from error
