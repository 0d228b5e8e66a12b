"""Naming a disk to libvirt, and finding one in a domain's XML."""

from typing import Any
from xml.etree import ElementTree

from nova_serials.host.qemu.access import Access
from nova_serials.host.qemu.access import Kind
from nova_serials.servers.access import libvirt_secrets

_PATHS = {Kind.BLOCK: 'dev', Kind.FILE: 'file'}
_PROTOCOL = 'rbd'
_add = ElementTree.SubElement


def source(access: Access, link: str = '') -> ElementTree.Element:
    """Return a disk's ``<source>``. A shared disk has no link."""
    element = ElementTree.Element('source')
    if cluster := access.cluster:
        element.attrib.update(protocol=_PROTOCOL, name=access.place)
        for host, port in cluster.monitors:
            _add(element, 'host', name=host, port=str(port))
        if cluster.secret_uuid:
            # The target of a block copy takes it only here.
            auth = _add(element, 'auth', username=cluster.user or 'admin')
            _add(auth, 'secret', type='ceph', uuid=cluster.secret_uuid)
    else:
        element.set(_PATHS[access.kind], link)
    if access.secret:
        luks = _add(element, 'encryption', format='luks')
        key = libvirt_secrets.uuid_of(access.secret)
        _add(luks, 'secret', type='passphrase', uuid=key)
    return element


def target(access: Access, link: str = '', size: int | None = None) -> str:
    """Describe where a block copy writes, which may be only ``size`` bytes."""
    disk = ElementTree.Element('disk', type=access.kind.value)
    _add(disk, 'driver', type=access.format)
    disk.append(element := source(access, link))
    # QEMU drops a copy between two sizes, and says nothing.
    if size and size < access.size:
        span = {'type': 'storage', 'offset': '0', 'size': str(size)}
        _add(_add(element, 'slices'), 'slice', span)
    return ElementTree.tostring(disk, encoding='unicode')


def shared_place(element: Any) -> str | None:
    """Return the ``POOL/IMAGE`` of a ``<source>``, if it is on Ceph.

    It may be Cinder's or Nova's own: compare it with an ``Access.place``.
    """
    if element is None or element.get('protocol') != _PROTOCOL:
        return None
    return str(element.get('name'))


def shared_places(domain_xml: str) -> dict[str, str]:
    """Return the target, such as ``vda``, of each disk on Ceph by place."""
    return {
        place: target.attrib['dev']
        for disk in ElementTree.fromstring(domain_xml).iterfind('devices/disk')
        if (place := shared_place(disk.find('source')))
        for target in disk.iterfind('target')
    }
