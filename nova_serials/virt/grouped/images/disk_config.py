"""A grouped disk in the domain that Nova describes."""

from typing import Any
from xml.etree import ElementTree

from lxml import etree
from nova.virt.libvirt import config as libvirt_config

from nova_serials.host.qemu.access import Access
from nova_serials.servers.access import disk_xml


class Disk(libvirt_config.LibvirtConfigGuestDisk):
    """What Nova has described for a link, as its ``Access`` opens it."""

    source_path: str | None
    driver_discard: str | None

    def __init__(self, described: Any, access: Access) -> None:
        super().__init__()
        self.__dict__.update(vars(described))
        self._access = access
        self.source_type = access.kind.value
        self.driver_format = access.format
        if access.shared:
            self.source_path = self.driver_io = None
            self.source_protocol, self.source_name = 'rbd', access.place
            self.driver_discard = self.driver_discard or 'unmap'

    def format_dom(self) -> Any:
        disk = super().format_dom()
        source = disk_xml.source(self._access, self.source_path or '')
        disk.replace(
            disk.find('source'), etree.fromstring(ElementTree.tostring(source))
        )
        # A block copy is sparse only if the guest's own disk has this. The
        # tables of an encrypted image already say what is unused.
        if self._access.shared and not self._access.secret:
            unmaps = self.driver_discard == 'unmap'
            disk.find('driver').set(
                'detect_zeroes', 'unmap' if unmaps else 'on'
            )
        return disk
