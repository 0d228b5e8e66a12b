"""What a guest sees in a volume, for the tools that fill it or read it.

They need not know its ``Access``: this module opens each kind and format.
"""

from collections.abc import Callable
from collections.abc import Iterator
import contextlib
import dataclasses
import functools
import os
import tempfile
from typing import TypeVar

from nova_serials.host import process
from nova_serials.host.qemu import nbd
from nova_serials.host.qemu import qemu_images
from nova_serials.host.qemu.access import RAW
from nova_serials.host.qemu.access import Access
from nova_serials.servers.access import device_access
from nova_serials.servers.access import endpoints
from nova_serials.servers.access import from_root
from nova_serials.servers.access import throttled
from nova_serials.volumes import api
from nova_serials.volumes import gate
from nova_serials.volumes import throttles

_T = TypeVar('_T')
_READ_ONLY = ['--cache=none', '--read-only']


def idle(volumes: api.Volumes, name: str, size: int) -> endpoints.Endpoint:
    """Return the source of a copy, which is open only while it is read."""

    disk: endpoints.Endpoint

    @contextlib.contextmanager
    def reading() -> Iterator[endpoints.Read]:
        nonlocal disk
        with (
            opened(volumes, name, size, os.O_RDONLY) as disk,
            disk.opened() as read,
        ):
            yield endpoints.padded(read, disk.size)

    def is_hole(offset: int, count: int) -> bool:
        return disk.is_hole(offset, count)

    in_use = functools.partial(throttles.of, volumes, [name])
    return endpoints.Endpoint(size, reading, is_hole=is_hole, in_use=in_use)


@contextlib.contextmanager
def opened(
    volumes: api.Volumes, name: str, size: int, flags: int
) -> Iterator[endpoints.Endpoint]:
    """Open a volume that no guest has."""

    def open_in(access: Access) -> endpoints.Endpoint:
        with contextlib.ExitStack() as attempt:
            if access.shared:
                disk = _shared(volumes, access, flags, attempt)
            else:
                disk = throttled.endpoint(
                    _local(volumes, access, size, flags, attempt),
                    attempt.enter_context(throttles.of(volumes, idle=[name])),
                )
            stack.push(attempt.pop_all())
        # An image is smaller until it has followed a volume that has grown.
        return dataclasses.replace(disk, size=min(size, disk.size))

    with contextlib.ExitStack() as stack:
        with process.as_host_error():
            disk = device_access.as_owner(volumes, name, open_in)
        yield disk


def _local(
    volumes: api.Volumes,
    access: Access,
    size: int,
    flags: int,
    stack: contextlib.ExitStack,
) -> endpoints.Endpoint:
    # This refuses a volume that is mounted or assembled.
    descriptor = os.open(access.place, flags | os.O_EXCL)
    stack.callback(os.close, descriptor)
    if access.format == RAW:
        return endpoints.direct(descriptor, size)
    options = _READ_ONLY if flags == os.O_RDONLY else ['--cache=none']
    with _image(volumes, access) as image:
        client = stack.enter_context(nbd.opened(image, *options))
    return endpoints.served(client, descriptor, client.size)


def _shared(
    volumes: api.Volumes,
    access: Access,
    flags: int,
    stack: contextlib.ExitStack,
) -> endpoints.Endpoint:
    image = stack.enter_context(_image(volumes, access))
    if flags == os.O_RDONLY:
        client = stack.enter_context(nbd.opened(image, *_READ_ONLY))
        return endpoints.remote(client, image)
    # Freeing a part of an encrypted image would leave a gap in it.
    sparse = ['--discard=unmap', '--detect-zeroes=unmap'] * (not access.secret)
    server = nbd.opened(image, '--cache=writeback', *sparse)
    client = stack.enter_context(_noted(volumes, access, server))
    return endpoints.remote(client, image)


@contextlib.contextmanager
def _noted(
    volumes: api.Volumes,
    access: Access,
    server: contextlib.AbstractContextManager[_T],
) -> Iterator[_T]:
    """Let a shared volume's record name a tool, until that has ended."""
    with contextlib.ExitStack() as record, server as served:
        record.enter_context(volumes.shared.tool_writing(access))
        yield served


def _image(
    volumes: api.Volumes, access: Access
) -> contextlib.AbstractContextManager[qemu_images.Image]:
    return qemu_images.opened(access, functools.partial(passphrase, volumes))


def with_qemu(
    volumes: api.Volumes, name: str, tool: Callable[[qemu_images.Image], _T]
) -> _T:
    """Call what runs QEMU's tools to read a volume, as this user."""

    def run(access: Access) -> _T:
        with _image(volumes, access) as image:
            return tool(image)

    return device_access.as_owner(volumes, name, run)


def change(
    volumes: api.Volumes, name: str, tool: Callable[[qemu_images.Image], _T]
) -> _T:
    """Do the same for tools that write, which another host can then fence."""

    def run(access: Access) -> _T:
        with _image(volumes, access) as image:
            if not access.shared:
                return tool(image)
            relay = _noted(volumes, access, nbd.relayed(image))
            with process.as_host_error(), relay as relayed:
                return tool(relayed)

    return device_access.as_owner(volumes, name, run)


def fill(
    volumes: api.Volumes, name: str, source: str, source_format: str
) -> None:
    """Copy a file into a blank volume."""

    def tool(image: qemu_images.Image) -> None:
        qemu_images.fill(image, source, source_format)

    if not _is_limited(volumes, name):
        return change(volumes, name, tool)
    with (
        process.as_host_error(),
        opened(volumes, name, _size(volumes, name), os.O_RDWR) as disk,
        throttled.as_target(disk) as image,
    ):
        tool(image)


def read_with(
    volumes: api.Volumes, name: str, tool: Callable[[qemu_images.Image], None]
) -> None:
    """Call what runs one tool, to read all of a volume that no guest has."""
    if not _is_limited(volumes, name):
        return with_qemu(volumes, name, tool)
    with (
        process.as_host_error(),
        opened(volumes, name, _size(volumes, name), os.O_RDONLY) as disk,
        throttled.as_source(disk) as image,
    ):
        tool(image)


def _is_limited(volumes: api.Volumes, name: str) -> bool:
    with throttles.of(volumes, idle=[name]) as allowed:
        return allowed.limit is not None


def _size(volumes: api.Volumes, name: str) -> int:
    return volumes.activate([name])[0].size


def format_with(
    volumes: api.Volumes,
    name: str,
    directory: str,
    mkfs: Callable[[str], None],
) -> None:
    """Give ``mkfs`` a path that this user can write, for a blank volume.

    mkfs cannot encrypt, reach Ceph or keep to a limit, and would punch holes
    in a volume that is a file. For those it gets a sparse file in
    ``directory``, as in stock Nova.
    """
    (access,) = volumes.activate([name])
    if access.is_bare and not _is_limited(volumes, name):
        with device_access.as_guest_sees_it(volumes, name) as device:
            device_access.as_owner(volumes, name, lambda _: mkfs(device))
        return
    with tempfile.NamedTemporaryFile(prefix='blank-', dir=directory) as draft:
        try:
            draft.truncate(access.size)
        except OSError as error:
            raise process.HostError(
                f'Cannot make a file as large as {name} in {directory}: '
                f'{error.strerror}; use XFS there, or smaller disks'
            ) from error
        mkfs(draft.name)
        fill(volumes, name, draft.name, 'raw')


def passphrase(volumes: api.Volumes, name: str) -> str:
    """Return a passphrase that is proved to open an encrypted volume.

    It does not cross privsep, whose messages a debug log may hold.
    """
    ask = functools.partial(_send_passphrase, volumes, name)
    return from_root.receive(ask)[0].decode()


@gate.privileged
def _send_passphrase(volumes: api.Volumes, name: str, token: str) -> None:
    from_root.send(token, volumes.passphrase(name).encode())
