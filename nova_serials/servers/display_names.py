"""The servers behind a host's volumes, and what their tenants call them.

A compute host seldom reaches a database, but Nova writes each server's name
into its domain. A name is hostile text.
"""

from collections.abc import Collection
import contextlib
import logging
import threading
from typing import Any
from xml.etree import ElementTree

from oslo_config import cfg

from nova_serials.groups import naming
from nova_serials.host import nova_options
from nova_serials.host.qemu import libvirt_login
from nova_serials.volumes import overview as overviews

LOG = logging.getLogger(__name__)

ANSWER_SECONDS = 5
# A guest that has run since before Wallaby has the second.
_NAMESPACES = (
    'http://openstack.org/xmlns/libvirt/nova/1.1',
    'http://openstack.org/xmlns/libvirt/nova/1.0',
)


def owner_of(overview: overviews.Overview, volume: str) -> naming.Owner | None:
    """Know a mirror's replica, and the copy that a move fills, as well."""
    name = next((m.name for m in overview.moves if m.copy == volume), volume)
    return naming.owner_of(naming.mirror_of(name) or name)


def read(config: cfg.ConfigOpts, uuids: Collection[str]) -> dict[str, str]:
    """Return the names that libvirt gives in time, by uuid. It never fails."""
    if not uuids:
        return {}
    names: dict[str, str] = {}
    failures = []

    def ask() -> None:
        try:
            _ask(nova_options.libvirt_uri(config), uuids, names)
        except Exception as error:
            failures.append(str(error))

    # A call of libvirt has no time-out, and cannot be interrupted.
    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(ANSWER_SECONDS)
    if thread.is_alive():
        failures.append(f'no answer in {ANSWER_SECONDS} seconds')
    if failures:
        LOG.warning(
            "Cannot read the servers' names from libvirt: %s. Check that it "
            'runs, and [libvirt] connection_uri.',
            failures[0],
        )
    return dict(names)


def _ask(uri: str, uuids: Collection[str], names: dict[str, str]) -> None:
    import libvirt

    connection = libvirt_login.connect(libvirt, uri, read_only=True)
    with contextlib.closing(connection):
        for domain in connection.listAllDomains():
            uuid = domain.UUIDString()
            if uuid in uuids and (name := _name(libvirt, domain)):
                names[uuid] = name


def _name(libvirt: Any, domain: Any) -> str | None:
    for namespace in _NAMESPACES:
        try:
            xml = domain.metadata(
                libvirt.VIR_DOMAIN_METADATA_ELEMENT, namespace
            )
        except libvirt.libvirtError as error:
            if error.get_error_code() not in (
                libvirt.VIR_ERR_NO_DOMAIN,
                libvirt.VIR_ERR_NO_DOMAIN_METADATA,
            ):
                raise
        else:
            return ElementTree.fromstring(xml).findtext('{*}name')
    return None
