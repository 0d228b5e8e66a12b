"""What a guest sees in a volume, for the tools that fill it or read it.

They need not know its ``Access``: this module opens each kind and format.
"""

from collections.abc import Callable
from collections.abc import Iterator
import contextlib
import functools
import os
import re
import secrets
import socket
import struct
import tempfile
from typing import TypeVar

from nova_serials.groups import errors
from nova_serials.host import process
from nova_serials.host.qemu import nbd
from nova_serials.host.qemu import qemu_images
from nova_serials.host.qemu.access import RAW
from nova_serials.host.qemu.access import Access
from nova_serials.servers.access import device_access
from nova_serials.servers.access import endpoints
from nova_serials.volumes import api
from nova_serials.volumes import gate

_T = TypeVar('_T')
_PASSPHRASE_LENGTH = 64
# The process, its user and its group.
_CREDENTIALS = struct.Struct('iII')


def idle(volumes: api.Volumes, name: str, size: int) -> endpoints.Endpoint:
    """Return the source of a copy, which is open only while it is read."""

    @contextlib.contextmanager
    def reading() -> Iterator[endpoints.Read]:
        with (
            opened(volumes, name, size, os.O_RDONLY) as disk,
            disk.opened() as read,
        ):
            yield endpoints.padded(read, disk.size)

    return endpoints.Endpoint(size, reading)


@contextlib.contextmanager
def opened(
    volumes: api.Volumes, name: str, size: int, flags: int
) -> Iterator[endpoints.Endpoint]:
    """Open a volume that no guest has."""
    with contextlib.ExitStack() as stack:
        (access,) = volumes.activate([name])
        descriptor = None
        if not access.shared:
            access, descriptor = stack.enter_context(
                device_access.opened(volumes, name, flags)
            )
            if access.format == RAW:
                yield endpoints.direct(descriptor, size)
                return
        options = _nbd_options(access, flags)
        with process.as_host_error():
            client = with_qemu(
                volumes,
                name,
                lambda image: stack.enter_context(nbd.opened(image, *options)),
            )
        # An image is smaller until it has followed a volume that has grown.
        yield endpoints.served(client, descriptor, min(size, client.size))


def _nbd_options(access: Access, flags: int) -> list[str]:
    if flags == os.O_RDONLY:
        return ['--cache=none', '--read-only']
    if not access.shared:
        return ['--cache=none']
    # Freeing a part of an encrypted image would leave a gap in it.
    sparse = ['--discard=unmap', '--detect-zeroes=unmap'] * (not access.secret)
    return ['--cache=writeback', *sparse]


def with_qemu(
    volumes: api.Volumes, name: str, tool: Callable[[qemu_images.Image], _T]
) -> _T:
    """Call what runs one of QEMU's tools on a volume, as this user."""

    def run(access: Access) -> _T:
        key = functools.partial(passphrase, volumes)
        with qemu_images.opened(access, key) as image:
            return tool(image)

    return device_access.as_owner(volumes, name, run)


def fill(
    volumes: api.Volumes, name: str, source: str, source_format: str
) -> None:
    """Copy a file into a blank volume."""
    with_qemu(
        volumes,
        name,
        lambda image: qemu_images.fill(image, source, source_format),
    )


def format_with(
    volumes: api.Volumes,
    name: str,
    directory: str,
    mkfs: Callable[[str], None],
) -> None:
    """Give ``mkfs`` a path that this user can write, for a blank volume.

    mkfs cannot encrypt or reach Ceph, and would punch holes in a volume that
    is a file. For those it gets a sparse file in ``directory``, as in stock
    Nova.
    """
    (access,) = volumes.activate([name])
    if access.is_bare:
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
    token = secrets.token_hex(16)
    with socket.create_server(_address(token), family=socket.AF_UNIX) as ours:
        _send_passphrase(volumes, name, token)
        while True:
            # Anybody can connect, and the helper has done so by now.
            with ours.accept()[0] as connection:
                peer = connection.getsockopt(
                    socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
                )
                if _CREDENTIALS.unpack(peer)[1] == 0:
                    return connection.recv(_PASSPHRASE_LENGTH).decode()


@gate.privileged
def _send_passphrase(volumes: api.Volumes, name: str, token: str) -> None:
    if not re.fullmatch('[0-9a-f]{32}', token):
        raise errors.InvalidRequest('That is not a token for a passphrase')
    text = volumes.passphrase(name)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(_address(token))
        connection.sendall(text.encode())


def _address(token: str) -> str:
    return f'\0nova-serials-{token}'
