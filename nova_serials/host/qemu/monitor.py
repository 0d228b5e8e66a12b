"""Talking to QEMU itself, for what libvirt has no call.

libvirt then marks the domain as tainted, which is only a note in its log.
"""

import importlib
import json
from typing import Any

from nova_serials import exceptions
from nova_serials.host import threads

#: The secret with which libvirt encrypts the others, on their way to QEMU.
MASTER_KEY = 'masterKey0'


class Refused(exceptions.Error):
    """QEMU has answered with an error."""


def ask(domain: Any, command: str, arguments: dict[str, Any]) -> Any:
    send = importlib.import_module('libvirt_qemu').qemuMonitorCommand
    request = json.dumps({'execute': command, 'arguments': arguments})
    answer = json.loads(threads.offload(send, domain, request, 0))
    if 'return' not in answer:
        raise Refused(f'QEMU refuses {command}: {answer}')
    return answer['return']


def reread_size(domain: Any, place: str) -> None:
    """Have QEMU look again at the size of an image on Ceph.

    It would otherwise set that size anew for each write behind the old end.
    No command resizes the node below a qcow2 image. A reopen changes no
    option, and reads the size from QEMU 8.0 on.
    """
    image = place.partition('/')[2]
    for node in ask(domain, 'query-named-block-nodes', {'flat': True}):
        if node['drv'] == 'rbd' and image in node['file']:
            line = {'command-line': f'qemu-io {node["node-name"]} reopen'}
            if said := ask(domain, 'human-monitor-command', line):
                raise Refused(f'QEMU cannot reopen {place}: {said.strip()}')


def master_key_path(domain: Any) -> str:
    key = {'path': f'/objects/{MASTER_KEY}', 'property': 'file'}
    return str(ask(domain, 'qom-get', key))


def filter_node(target: str) -> str:
    """Return libvirt's name for the copy-on-read filter of a disk."""
    return f'libvirt-CoR-{target}'
