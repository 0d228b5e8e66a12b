"""Talking to QEMU itself, for what libvirt has no call.

libvirt then marks the domain as tainted, which is only a note in its log.
"""

import importlib
import json
from typing import Any

from nova_serials import exceptions
from nova_serials.host import threads


class Refused(exceptions.Error):
    """QEMU has answered with an error."""


def ask(domain: Any, command: str, arguments: dict[str, Any]) -> Any:
    send = importlib.import_module('libvirt_qemu').qemuMonitorCommand
    request = json.dumps({'execute': command, 'arguments': arguments})
    answer = json.loads(threads.offload(send, domain, request, 0))
    if 'return' not in answer:
        raise Refused(f'QEMU refuses {command}: {answer}')
    return answer['return']


def filter_node(target: str) -> str:
    """Return libvirt's name for the copy-on-read filter of a disk."""
    return f'libvirt-CoR-{target}'
