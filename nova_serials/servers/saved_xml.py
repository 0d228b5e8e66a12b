"""Bringing a domain's grouped disks up to date with their volumes.

While XML is put aside, a disk may get another image, or Ceph other monitors.
A restored disk has another key.
"""

from collections.abc import Mapping
from typing import Any
from xml.etree import ElementTree

from lxml import etree

from nova_serials.host.qemu.access import Access
from nova_serials.identity import names
from nova_serials.servers.access import disk_xml
from nova_serials.servers.access import libvirt_secrets


def updated(xml: str, accesses: Mapping[str, Access]) -> str:
    """Return the same text if nothing has changed.

    :param accesses: by Nova's name for the disk.
    """
    domain: Any = etree.fromstring(xml)
    changed = False
    for old in domain.xpath('devices/disk/source'):
        place = disk_xml.shared_place(old) or old.get('dev', old.get('file'))
        name = names.from_source(domain.findtext('uuid'), place)
        access = accesses.get(name or '')
        if access and access.secret and not access.shared:
            uuid = libvirt_secrets.uuid_of(access.secret)
            for key in old.xpath('..//encryption/secret'):
                changed |= key.get('uuid') != uuid
                key.set('uuid', uuid)
        if not (access and access.shared):
            continue
        new = etree.fromstring(ElementTree.tostring(disk_xml.source(access)))
        if _whereabouts(new) != _whereabouts(old):
            old.getparent().replace(old, new)
            changed = True
    return str(etree.tostring(domain, encoding='unicode')) if changed else xml


def _whereabouts(source: Any) -> list[str]:
    return sorted(source.xpath('.//@name | host/@port | auth//@uuid'))
