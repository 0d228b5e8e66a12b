"""A server's libvirt domain, as a move of one of its disks needs it."""

from collections.abc import Callable
from collections.abc import Iterator
import contextlib
import dataclasses
import json
import os
from typing import Any
from xml.etree import ElementTree

from nova_serials import exceptions
from nova_serials.groups import naming
from nova_serials.host import threads
from nova_serials.host.qemu import block_jobs
from nova_serials.host.qemu import guest_secrets
from nova_serials.host.qemu import libvirt_login
from nova_serials.host.qemu import monitor
from nova_serials.identity import names
from nova_serials.servers.access import disk_xml
from nova_serials.servers.access import libvirt_secrets
from nova_serials.volumes import api


class LibvirtFailed(exceptions.Error):
    """libvirt cannot be reached, or has refused a call."""


@dataclasses.dataclass(frozen=True)
class Disk:
    """A disk as libvirt reports it."""

    target: str
    source: str
    #: QEMU is running, though it may be paused.
    active: bool
    #: The place to which a block copy writes.
    copy: str | None
    #: Its guest is to reach it through QEMU's copy-on-read filter.
    filtered: bool


@dataclasses.dataclass(frozen=True)
class Domain:
    _libvirt: Any
    _handle: Any
    uuid: str
    #: Nova's name for the disk that moves.
    _name: str

    def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return threads.offload(function, *args)
        except self._libvirt.libvirtError as error:
            raise LibvirtFailed(
                f'libvirt failed on server {self.uuid}: {error}'
            ) from error

    @property
    def is_defined(self) -> bool:
        """A domain that is arriving by live migration is not."""
        return bool(self._call(self._handle.isPersistent))

    @property
    def is_running(self) -> bool:
        state, _ = self._call(self._handle.state)
        return bool(state == self._libvirt.VIR_DOMAIN_RUNNING)

    @property
    def is_suspended(self) -> bool:
        return bool(self._call(self._handle.hasManagedSaveImage))

    def disk(self, saved: bool = False) -> Disk | None:
        """:param saved: as the next start would have it."""
        flags = self._libvirt.VIR_DOMAIN_XML_INACTIVE if saved else 0
        root = ElementTree.fromstring(self._call(self._handle.XMLDesc, flags))
        for disk in root.iterfind('devices/disk'):
            source = _place(disk, 'source')
            if source and names.from_source(self.uuid, source) == self._name:
                return Disk(
                    str(_attribute(disk, 'target', 'dev')),
                    source,
                    'id' in root.attrib,
                    _place(disk, 'mirror/source'),
                    _attribute(disk, 'driver', 'copy_on_read') == 'on',
                )
        return None

    def attached(self) -> Disk | None:
        disk = self.disk()
        return disk if disk and disk.active else None

    def capacity(self, disk: Disk) -> int:
        """The size that the guest sees, which an extend does not change."""
        return int(self._call(self._handle.blockInfo, disk.target)[0])

    def resume(self) -> None:
        state, _ = self._call(self._handle.state)
        if state == self._libvirt.VIR_DOMAIN_PAUSED:
            self._call(self._handle.resume)

    def give_secret(self, volumes: api.Volumes, name: str) -> None:
        connection = self._handle.connect()
        self._call(libvirt_secrets.define, connection, volumes, name)

    def change_secret(self, device: str, passphrase: str) -> None:
        """Tell QEMU, if it runs and has this device as the disk."""
        if not self._call(self._handle.isActive):
            return
        disks = self._call(guest_secrets.of_disks, self._handle)
        for secret, link in disks.items():
            if names.from_source(self.uuid, link) != self._name:
                continue
            if not os.path.exists(link):
                raise LibvirtFailed(
                    f'{link} is missing; hard reboot server {self.uuid}'
                )
            if os.path.realpath(link) == os.path.realpath(device):
                replace = guest_secrets.replace
                self._call(replace, self._handle, secret, passphrase)

    def job(self, disk: Disk) -> block_jobs.BlockJob:
        return block_jobs.BlockJob(
            self._libvirt, self._handle, disk.target, self._call
        )

    def copy(
        self, check: Callable[[], None], can_close: Callable[[], bool]
    ) -> block_jobs.Copy:
        return block_jobs.Copy(
            self._libvirt, self._handle, self._call, check, can_close
        )

    def writes_to(self, path: str) -> bool:
        """Ask QEMU itself, since libvirt may have missed a pivot."""
        return self._device_on(path) is not None

    def restore_filter(self) -> None:
        """Put the disk's filter on its new source. It can be repeated.

        An older libvirt pivots past the filter, which then keeps the old
        source open, and no longer keeps the guest inside its room.
        """
        disk = self.disk()
        if not (disk and disk.filtered):
            return
        device, top = (
            self._device_on(disk.source),
            monitor.filter_node(disk.target),
        )
        if not device or device['inserted']['node-name'] == top:
            return
        nodes = {
            node['node-name']: _as_place(node['file'])
            for node in self._ask('query-named-block-nodes', {'flat': True})
        }
        old = (
            node.replace('storage', layer)
            for node, file in nodes.items()
            if file != disk.source
            and names.from_source(self.uuid, file) == self._name
            for layer in ('format', 'storage')
        )
        for node in dict.fromkeys((top, *old)):
            if node in nodes:
                self._ask('blockdev-del', {'node-name': node})
        below = device['inserted']['node-name']
        self._ask(
            'blockdev-add',
            {'driver': 'copy-on-read', 'node-name': top, 'file': below},
        )
        path = os.path.join('/machine/peripheral', device['qdev'])
        self._ask('qom-set', {'path': path, 'property': 'drive', 'value': top})

    def _device_on(self, path: str) -> Any:
        # It has an image's name apart from that of its pool.
        name = path if os.path.isabs(path) else os.path.basename(path)
        for device in self._ask('query-block', {}):
            file = device.get('inserted', {}).get('file', '')
            # A disk with options has a line of JSON for its name.
            if file == path or json.dumps(name) in file:
                return device
        return None

    def _ask(self, command: str, arguments: dict[str, Any]) -> Any:
        try:
            return self._call(monitor.ask, self._handle, command, arguments)
        except monitor.Refused as error:
            raise LibvirtFailed(str(error)) from error


def _place(disk: ElementTree.Element, tag: str) -> str | None:
    on_ceph = disk_xml.shared_place(disk.find(tag))
    return on_ceph or _attribute(disk, tag, 'dev')


def _as_place(file: str) -> str:
    """Return ``POOL/IMAGE`` for QEMU's name of a node on Ceph."""
    text = file.removeprefix('json:')
    options = json.loads(text) if text != file else {}
    return '{pool}/{image}'.format(**options) if 'pool' in options else file


def _attribute(parent: ElementTree.Element, tag: str, key: str) -> str | None:
    child = parent.find(tag)
    return None if child is None else child.get(key)


@contextlib.contextmanager
def connected(uri: str, owner: naming.Owner) -> Iterator[Domain | None]:
    """Yield None if this host has no such domain."""
    with _connection(uri) as (libvirt, connection):
        yield _domain(libvirt, connection, owner)


def change_secret(
    uri: str, owner: naming.Owner, device: str, passphrase: str
) -> None:
    """Leave a disk's old passphrase neither with libvirt nor with QEMU."""
    with _connection(uri) as (libvirt, connection):
        try:
            # It is given the right one before each use.
            libvirt_secrets.undefine(connection, owner.volume)
        except libvirt.libvirtError as error:
            raise LibvirtFailed(
                f'libvirt keeps no secrets ({error}); start virtsecretd'
            ) from error
        if domain := _domain(libvirt, connection, owner):
            domain.change_secret(device, passphrase)


def _domain(
    libvirt: Any, connection: Any, owner: naming.Owner
) -> Domain | None:
    uuid = owner.instance
    try:
        handle = threads.offload(connection.lookupByUUIDString, uuid)
    except libvirt.libvirtError as error:
        if error.get_error_code() != libvirt.VIR_ERR_NO_DOMAIN:
            raise _unreachable(error) from None
        return None
    return Domain(libvirt, handle, uuid, owner.disk)


def _unreachable(error: Exception) -> LibvirtFailed:
    return LibvirtFailed(
        f'Cannot reach libvirt: {error}. Start it, or set [libvirt] '
        'connection_uri'
    )


@contextlib.contextmanager
def _connection(uri: str) -> Iterator[tuple[Any, Any]]:
    """Yield libvirt's module too."""
    try:
        import libvirt
    except ImportError:
        raise LibvirtFailed(
            "Moving a server's disk needs libvirt-python; run this where "
            'nova-compute is installed'
        ) from None
    try:
        connection = threads.offload(libvirt_login.connect, libvirt, uri)
    except libvirt.libvirtError as error:
        raise _unreachable(error) from None
    with (
        contextlib.suppress(libvirt.libvirtError),
        contextlib.closing(connection),
    ):
        yield libvirt, connection
