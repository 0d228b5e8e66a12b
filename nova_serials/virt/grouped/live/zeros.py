"""Sending a disk's data in a live migration, and not its zeros.

This concerns only a bare device, of which QEMU cannot know the unused parts.
It already skips those of a file and of an encrypted image. Looking for more
would make holes in the file, and would note in the image's tables, which are
not encrypted, where the guest has written zeros.

The running disk gets no ``detect_zeroes``. QEMU would turn each write of zeros
into a request that Linux serves one at a time, and databases make many.
"""

import copy
from typing import Any

from lxml import etree
from nova.virt.libvirt import guest as libvirt_guest
from oslo_log import log as logging

from nova_serials.servers import links

LOG = logging.getLogger(__name__)

# Bindings that were built before libvirt 10.9 have no constant for it.
_PARAMETER = 'migrate_disks_detect_zeroes'
_LIBVIRT_WITH_PARAMETER = (10, 9, 0)


def migrating(host: Any, links_path: str, guest: Any) -> Any:
    """Return a guest whose live migration leaves out the zeros, if it can."""
    ours = copy.copy(guest)
    ours._domain = _Domain(guest._domain, host, links_path)
    return ours


class _Domain:
    """Nova's ``Guest.migrate`` has no way to pass the parameter."""

    def __init__(self, domain: Any, host: Any, links_path: str) -> None:
        self._domain = domain
        self._host = host
        self._links_path = links_path

    def __getattr__(self, name: str) -> Any:
        return getattr(self._domain, name)

    def _bare_targets(self) -> list[str]:
        if not self._host.has_min_version(_LIBVIRT_WITH_PARAMETER):
            return []
        disks: Any = etree.fromstring(self._domain.XMLDesc(0)).xpath(
            'devices/disk[driver/@type="raw"][source/@dev]'
        )
        return [
            disk.find('target').get('dev')
            for disk in disks
            if links.is_link(self._links_path, disk.find('source').get('dev'))
        ]

    def migrateToURI3(self, uri: str, params: Any, flags: int) -> None:
        migrate = self._domain.migrateToURI3
        copied = params.get('migrate_disks', ())
        if targets := [t for t in self._bare_targets() if t in copied]:
            try:
                migrate(
                    uri, params=params | {_PARAMETER: targets}, flags=flags
                )
                return
            except libvirt_guest.libvirt.libvirtError as error:
                # An older libvirt refuses it before it has done anything.
                if f"'{_PARAMETER}' not supported" not in str(error):
                    raise
            LOG.info('The destination has no zero detection; sending zeros.')
        migrate(uri, params=params, flags=flags)
