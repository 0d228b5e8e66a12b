"""Reading a host's domains, over a read-only libvirt connection."""

from collections.abc import Collection
import contextlib
import dataclasses
import re
from typing import Any

from nova_serials import exceptions
from nova_serials.db import instances
from nova_serials.host.qemu import libvirt_login
from nova_serials.identity import domain as domains


@dataclasses.dataclass(frozen=True)
class Guest:
    domain: domains.Domain
    running: bool
    # The host's name for itself, which Nova calls the node.
    node: str
    # Of the QEMU that would start it now, as libvirt numbers versions.
    qemu_version: int = 0

    def is_left_behind(self, instance: instances.Instance) -> bool:
        """Tell a domain that a move or an evacuation has not cleaned up."""
        return not self.running and instance.node != self.node


def read(uri: str, uuids: Collection[str] | None = None) -> dict[str, Guest]:
    """Return every guest, or those of some instances, by uuid."""
    if re.search(r'//[^/]*:.*@', uri):
        raise exceptions.Error(
            "Take the password out of the libvirt URI: libvirt's auth.conf "
            'is the place for it.'
        )
    try:
        import libvirt
    except ImportError:
        raise exceptions.Error(
            'Reading domains needs libvirt-python: run this where '
            'nova-compute is installed, or install that package.'
        ) from None
    try:
        connection = libvirt_login.connect(libvirt, uri, read_only=True)
        with contextlib.closing(connection):
            return _guests(libvirt, connection, uuids)
    except libvirt.libvirtError as error:
        raise exceptions.Error(
            f'Cannot read the domains at {uri}: {error}. Run this on the '
            'compute host, or give --libvirt-uri.'
        ) from None


def _guests(
    libvirt: Any, connection: Any, uuids: Collection[str] | None
) -> dict[str, Guest]:
    node = connection.getHostname()
    version = connection.getVersion()
    guests = {}
    for handle in connection.listAllDomains():
        if uuids is not None and handle.UUIDString() not in uuids:
            continue
        try:
            domain = domains.parse(handle.XMLDesc(0))
        except libvirt.libvirtError as error:
            # It was deleted, or moved away, since it was listed.
            if error.get_error_code() != libvirt.VIR_ERR_NO_DOMAIN:
                raise
        else:
            running = handle.ID() >= 0
            guests[domain.uuid] = Guest(domain, running, node, version)
    return guests
