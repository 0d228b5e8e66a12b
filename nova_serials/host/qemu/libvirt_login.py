"""Connecting to a libvirt that asks for a password, as Kolla's does."""

import os
from typing import Any
import urllib.parse

_PASSWORDS = '~nova/.config/libvirt/auth.conf'


def as_nova(uri: str) -> str:
    """Return Nova's URI so that root can use it too.

    libvirt looks for its file of passwords in the caller's home.
    """
    passwords = os.path.expanduser(_PASSWORDS)
    if 'authfile=' in uri or not os.access(passwords, os.R_OK):
        return uri
    return (
        f'{uri}{"&" if "?" in uri else "?"}'
        f'authfile={urllib.parse.quote(passwords)}'
    )


def connect(libvirt: Any, uri: str, read_only: bool = False) -> Any:
    # By default libvirt also prints each error.
    libvirt.registerErrorHandler(lambda context, error: None, None)
    # libvirt reads the file only for a caller who offers to answer. Whatever
    # the file lacks is refused, since nobody may be there to type it.
    asks = [libvirt.VIR_CRED_AUTHNAME, libvirt.VIR_CRED_PASSPHRASE]
    flags = libvirt.VIR_CONNECT_RO if read_only else 0
    return libvirt.openAuth(uri, [asks, lambda *_: -1, None], flags)
