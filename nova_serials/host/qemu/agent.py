"""Talking to a guest's agent, which is the tenant's and may say anything."""

import importlib
import json
from typing import Any
from xml.etree import ElementTree

from nova_serials.host import threads

#: As long as libvirt waits for a sign of life from an agent.
SECONDS = 5
# libvirt's binding raises the last for an answer that is not UTF-8.
_NONSENSE = (ValueError, TypeError, LookupError, RecursionError, SystemError)
_CONNECTED = (
    'devices/channel/target[@name="org.qemu.guest_agent.0"]'
    '[@state="connected"]'
)


def is_connected(domain: Any) -> bool:
    xml = ElementTree.fromstring(threads.offload(domain.XMLDesc, 0))
    return xml.find(_CONNECTED) is not None


def ask(domain: Any, command: str, seconds: int = SECONDS) -> object:
    """Return None if the agent refuses, makes no sense, or is too slow."""
    send = importlib.import_module('libvirt_qemu').qemuAgentCommand
    failed = importlib.import_module('libvirt').libvirtError
    request = json.dumps({'execute': command})
    try:
        answer = threads.offload(send, domain, request, seconds, 0)
        return json.loads(answer)['return']
    except (failed, *_NONSENSE):
        return None
