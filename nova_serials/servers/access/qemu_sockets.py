"""Connecting to the socket on which a guest's QEMU serves a backup.

AppArmor and SELinux let QEMU make one only in libvirt's directory for that
guest, which only root can enter.
"""

import contextlib
import functools
import os
import socket
import stat

from nova_serials.groups import errors
from nova_serials.servers.access import from_root
from nova_serials.volumes import api
from nova_serials.volumes import gate

#: The only socket to which the helper connects.
NAME = 'serials-backup'


def connect(path: str) -> socket.socket:
    with contextlib.ExitStack() as stack:
        connection = stack.enter_context(socket.socket(socket.AF_UNIX))
        connection.connect(path)
        stack.pop_all()
    return connection


def connect_as_root(volumes: api.Volumes, directory: str) -> socket.socket:
    ask = functools.partial(_send_connection, volumes, directory)
    _, (descriptor,) = from_root.receive(ask)
    connection = socket.socket(socket.AF_UNIX, fileno=descriptor)
    connection.setblocking(True)
    return connection


@gate.privileged
def _send_connection(volumes: api.Volumes, directory: str, token: str) -> None:
    path = os.path.join(directory, NAME)
    descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        # A link could lead to any of the host's sockets.
        found = os.fstat(descriptor)
        if not stat.S_ISSOCK(found.st_mode) or found.st_nlink != 1:
            raise errors.InvalidRequest(
                f'{path} is not the socket of a backup'
            )
        with connect(f'/proc/self/fd/{descriptor}') as connection:
            from_root.send(token, b'.', [connection.fileno()])
    finally:
        os.close(descriptor)
