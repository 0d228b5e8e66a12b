"""Getting from the privsep helper what its messages may not hold."""

from collections.abc import Callable
from collections.abc import Sequence
import re
import secrets
import socket
import struct

from nova_serials.groups import errors

# The process, its user and its group.
_CREDENTIALS = struct.Struct('iII')
_MOST = 250


def receive(ask: Callable[[str], None]) -> tuple[bytes, list[int]]:
    """Return a short text and descriptors.

    :param ask: gets a token, and has the helper call ``send`` with it.
    """
    token = secrets.token_hex(16)
    with socket.create_server(_address(token), family=socket.AF_UNIX) as ours:
        ask(token)
        while True:
            # Anybody can connect, and the helper has done so by now.
            with ours.accept()[0] as connection:
                peer = connection.getsockopt(
                    socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
                )
                if _CREDENTIALS.unpack(peer)[1] == 0:
                    return socket.recv_fds(connection, _MOST, _MOST)[:2]


def send(token: str, data: bytes, descriptors: Sequence[int] = ()) -> None:
    if not re.fullmatch('[0-9a-f]{32}', token):
        raise errors.InvalidRequest(
            'That is not a token for a passphrase or a socket'
        )
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(_address(token))
        socket.send_fds(connection, [data], descriptors)


def _address(token: str) -> str:
    return f'\0nova-serials-{token}'
