"""The passphrases that a running QEMU keeps for its encrypted disks.

It opens each image again when its guest continues after a migration or a
suspend that has failed late. If the passphrase is out of date by then, the
guest loses that disk until its next start.
"""

import base64
import importlib
import json
import os
import pathlib
from typing import Any

from nova_serials.host.qemu import monitor

_TRIAL = 'serials-trial'


def of_disks(domain: Any) -> dict[str, str]:
    """Return the path of each local encrypted disk, by its secret's id."""
    found = {}
    for node in monitor.ask(domain, 'query-named-block-nodes', {'flat': True}):
        if node['drv'] == 'qcow2' and node['encrypted']:
            try:
                options = json.loads(node['file'].removeprefix('json:'))
                if path := options['file'].get('filename'):
                    found[options['encrypt.key-secret']] = path
            except (KeyError, ValueError):
                raise monitor.Refused(
                    f'QEMU does not name the secret of {node["file"]}; stop '
                    'the server first'
                ) from None
    return found


def missing(domain: Any) -> set[str]:
    """Return those of which a kill has interrupted the ``replace``."""
    return of_disks(domain).keys() - _objects(domain)


def _objects(domain: Any) -> set[str]:
    found = monitor.ask(domain, 'qom-list', {'path': '/objects'})
    return {each['name'] for each in found}


def replace(domain: Any, secret: str, passphrase: str) -> None:
    """It can be repeated. Needs root."""
    new = {'qom-type': 'secret'} | _sealed(domain, passphrase)
    present = _objects(domain)
    # No command changes one. So the old one goes only once QEMU takes the new.
    for name in (_TRIAL, secret):
        if name in present:
            monitor.ask(domain, 'object-del', {'id': name})
        monitor.ask(domain, 'object-add', new | {'id': name})
    monitor.ask(domain, 'object-del', {'id': _TRIAL})


def _sealed(domain: Any, passphrase: str) -> dict[str, str]:
    """libvirt may log what it sends. So this is encrypted, as its own are."""
    ciphers = importlib.import_module('cryptography.hazmat.primitives.ciphers')
    try:
        key = pathlib.Path(monitor.master_key_path(domain)).read_bytes()
    except OSError as error:
        raise monitor.Refused(
            f'Cannot read {error.filename}: {error.strerror}; run this where '
            "libvirt's own directory is mounted"
        ) from None
    data, vector = passphrase.encode(), os.urandom(16)
    padding = 16 - len(data) % 16
    seal = ciphers.Cipher(
        ciphers.algorithms.AES(key), ciphers.modes.CBC(vector)
    ).encryptor()
    sealed = seal.update(data + bytes([padding]) * padding) + seal.finalize()
    return {
        'keyid': monitor.MASTER_KEY,
        'format': 'base64',
        'iv': base64.b64encode(vector).decode(),
        'data': base64.b64encode(sealed).decode(),
    }
