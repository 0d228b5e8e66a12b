"""Keeping a running guest's disks readable as they were at one instant.

Before QEMU lets the guest overwrite data, it copies that data to scratch room.
libvirt's backup job fails the guest's write if that copy fails. So these nodes
are made directly, and a copy that fails or is slow spoils only the instant::

    guest -> top -> copier -> the disk's own node
                    |    \\
       export -> old      scratch -> qemu-nbd

``top`` does nothing but let all disks be switched in one step. Each name ends
with that of the disk's own node, so ``remove`` needs no record.
"""

from collections.abc import Callable
from collections.abc import Mapping
import contextlib
import functools
import os
from typing import Any
from xml.etree import ElementTree

from nova_serials.host import threads
from nova_serials.host.qemu import monitor

#: The first whose copier can fail without failing the guest.
LEAST_QEMU = (7, 1, 0)
#: The longest that a write waits for the scratch room. Before 9.0.1, QEMU
#: cannot count past 4.
COPY_SECONDS = 4
#: The unit in which QEMU copies.
CLUSTER = 64 << 10

# A node's name has 31 characters at most.
_TOP, _COPIER, _OLD, _SCRATCH = 'bk-top-', 'bk-cbw-', 'bk-old-', 'bk-tmp-'
_CONNECT_SECONDS = 5


def insert(domain: Any, alias: str, scratch: Mapping[str, str]) -> str:
    """Make a disk ready for ``switch``, and return the name of its node.

    :param alias: libvirt's name for the disk's device.
    :param scratch: the address of an NBD server with room for the whole disk.
    """
    ask = functools.partial(monitor.ask, domain)
    _check(domain)
    path, node = _device(ask, alias)
    add = functools.partial(_add, ask, node)
    patience = {'open-timeout': _CONNECT_SECONDS}
    add(_SCRATCH, 'nbd', server=scratch, discard='unmap', **patience)
    # The guest's discards stop here, so they take no scratch room.
    add(_TOP, 'raw', file=node)
    _attach(ask, path, _TOP + node)
    rule = {'on-cbw-error': 'break-snapshot', 'cbw-timeout': COPY_SECONDS}
    add(
        _COPIER, 'copy-before-write', file=node, target=_SCRATCH + node, **rule
    )
    return node


def switch(domain: Any, nodes: list[str]) -> None:
    """Make this the instant. The guest's requests wait meanwhile."""
    tops = [_top(node, _COPIER + node) for node in nodes]
    monitor.ask(domain, 'blockdev-reopen', {'options': tops})


def export(domain: Any, nodes: list[str], socket_path: str) -> None:
    """Serve each disk as it was, under the name of its node.

    A client cannot write. It can trim what it has read, which QEMU then stops
    copying. It must not ask which parts are allocated, nor read one range
    twice at a time: either can crash an older QEMU.
    """
    ask = functools.partial(monitor.ask, domain)
    address = {'type': 'unix', 'data': {'path': socket_path}}
    ask('nbd-server-start', {'addr': address, 'max-connections': len(nodes)})
    for node in nodes:
        _add(
            *(ask, node, _OLD, 'snapshot-access'),
            file=_COPIER + node,
            discard='unmap',
        )
        names = {'id': _OLD + node, 'node-name': _OLD + node, 'name': node}
        ask('block-export-add', {'type': 'nbd', 'writable': True, **names})


def read_unit(domain: Any) -> int:
    """Return the size of the parts of an export that no read may span.

    In QEMU 7.2, a read that passes from a cluster that was copied to one that
    was not gets the guest's new data. In 10.0 it does not.
    """
    return CLUSTER if _is_old(domain) else 1 << 62


def _check(domain: Any) -> None:
    """QEMU 7.2 can crash when the client of a disk in an iothread leaves."""
    xml = threads.offload(domain.XMLDesc, 0)
    drivers = ElementTree.fromstring(xml).iterfind('devices/*/driver')
    if any('iothread' in each.attrib for each in drivers) and _is_old(domain):
        raise monitor.Refused(
            'Before QEMU 10, a backup could crash a guest whose disks use an '
            'iothread; upgrade QEMU, and hard reboot the server'
        )


def _is_old(domain: Any) -> bool:
    return bool(monitor.ask(domain, 'query-version', {})['qemu']['major'] < 10)


def remove(domain: Any) -> None:
    """Undo any part of the steps above. It can be repeated."""
    ask = functools.partial(monitor.ask, domain)
    found = ask('query-named-block-nodes', {'flat': True})
    present = {each['node-name'] for each in found}

    def having(role: str) -> list[str]:
        return [n.removeprefix(role) for n in present if n.startswith(role)]

    def delete(role: str) -> None:
        for node in having(role):
            ask('blockdev-del', {'node-name': role + node})

    if having(_COPIER):
        # It may not have been started.
        with contextlib.suppress(monitor.Refused):
            ask('nbd-server-stop', {})
    delete(_OLD)
    if tops := [_top(node, node) for node in having(_TOP)]:
        ask('blockdev-reopen', {'options': tops})
    delete(_COPIER)
    delete(_SCRATCH)
    for path, node in _devices(ask).items():
        if node.startswith(_TOP):
            _attach(ask, path, node.removeprefix(_TOP))
    delete(_TOP)


def private_directory(domain: Any) -> str:
    """Return where libvirt lets even a confined QEMU make sockets."""
    return os.path.dirname(monitor.master_key_path(domain))


def _top(node: str, file: str) -> dict[str, str]:
    return {'node-name': _TOP + node, 'driver': 'raw', 'file': file}


def _add(
    ask: Callable[..., Any], node: str, role: str, driver: str, **options: Any
) -> None:
    ask('blockdev-add', {'node-name': role + node, 'driver': driver} | options)


def _attach(ask: Callable[..., Any], path: str, node: str) -> None:
    ask('qom-set', {'path': path, 'property': 'drive', 'value': node})


def _devices(ask: Callable[..., Any]) -> dict[str, str]:
    """Return the node of each device, by the device's path."""
    return {
        os.path.join('/machine/peripheral', device['qdev']): node
        for device in ask('query-block', {})
        if 'qdev' in device
        and (node := device.get('inserted', {}).get('node-name'))
    }


def _device(ask: Callable[..., Any], alias: str) -> tuple[str, str]:
    for path, node in _devices(ask).items():
        if alias in path.split('/'):
            return path, node
    raise monitor.Refused(f'QEMU has no disk {alias}; hard reboot the server')
