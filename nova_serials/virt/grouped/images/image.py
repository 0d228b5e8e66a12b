"""The image backend for disks on groups."""

from collections.abc import Callable
from collections.abc import Container
from collections.abc import Iterator
from collections.abc import Mapping
import contextlib
import functools
from typing import Any
from typing import NamedTuple

import nova.privsep.path
from nova.virt.image import model as image_model
from nova.virt.libvirt import imagebackend

from nova_serials.host.qemu.access import Access
from nova_serials.identity import names
from nova_serials.servers import links
from nova_serials.servers.access import contents
from nova_serials.virt.grouped.images import cached_image
from nova_serials.virt.grouped.images import ceph_disks
from nova_serials.virt.grouped.images import disk_config
from nova_serials.virt.grouped.images import formatting
from nova_serials.virt.grouped.images import private_image
from nova_serials.virt.grouped.images import snapshots as group_snapshots
from nova_serials.volumes import api

_KEY = 'disk_group'


class _Route(NamedTuple):
    name: str
    path: str
    #: Known wherever Nova makes the disk or its XML.
    access: Access | None = None
    #: It is yet to be filled.
    blank: bool = False


def route(
    disk_mapping: Mapping[str, Any],
    paths: Mapping[str, str],
    accesses: Mapping[str, Access],
    blank: Container[str] = (),
) -> None:
    """Mark the grouped disks in Nova's disk mapping, for ``Backend``."""
    for name in paths.keys() & disk_mapping.keys():
        disk_mapping[name][_KEY] = _Route(
            name, paths[name], accesses.get(name), name in blank
        )


@contextlib.contextmanager
def left_alone(
    disk_mapping: Mapping[str, Any], files: Mapping[str, str]
) -> Iterator[None]:
    """Keep Nova from fetching an image for these files, or probing them."""
    route(disk_mapping, files, {})
    try:
        yield
    finally:
        for name in files.keys() & disk_mapping.keys():
            del disk_mapping[name][_KEY]


class Backend(imagebackend.Backend):
    """Leaves every disk that ``route`` has not marked to Nova."""

    def __init__(
        self,
        use_cow: bool,
        volumes: api.Volumes,
        snapshots: group_snapshots.Snapshots,
    ) -> None:
        super().__init__(use_cow)
        self.BACKEND['rbd'] = ceph_disks.Disk
        self.volumes = volumes
        self.snapshots = snapshots

    def by_libvirt_path(
        self, instance: Any, path: str, image_type: str | None = None
    ) -> Any:
        name = names.from_source(instance.uuid, path)
        if name and (
            links.is_link(self.volumes.links_path, path)
            or names.SHARED in path
        ):
            return VolumeImage(self, instance, _Route(name, path))
        return super().by_libvirt_path(instance, path, image_type)

    def by_name(
        self,
        instance: Any,
        name: str,
        image_type: str | None = None,
        disk_info_mapping: Any = None,
    ) -> Any:
        found = disk_info_mapping and disk_info_mapping.get(_KEY)
        # A rescue asks for disk.swap.rescue with the mapping of disk.swap.
        if found and found.name == name:
            return VolumeImage(self, instance, found, disk_info_mapping)
        return super().by_name(instance, name, image_type, disk_info_mapping)


class VolumeImage(imagebackend.Image):
    """A volume that exists. It is filled only if it was made just now."""

    def __init__(
        self,
        backend: Backend,
        instance: Any,
        found: _Route,
        disk_info_mapping: Any = None,
    ) -> None:
        super().__init__(
            found.path,
            'block',
            'raw',
            is_block_dev=True,
            disk_info_mapping=disk_info_mapping,
        )
        self.driver_io = 'native'
        self._backend = backend
        self._instance = instance
        self._name = found.name
        self._access = found.access
        self._blank = found.blank
        self._filling = False

    def exists(self) -> bool:
        # If Nova thought that it had made a disk, a failed evacuation would
        # have it delete the instance's Ceph disks too.
        return not self._filling

    def cache(self, *args: Any, **kwargs: Any) -> None:
        if not self._blank:
            return
        self._filling = True
        try:
            super().cache(*args, **kwargs)
        finally:
            self._filling = False
        self._blank = False

    def libvirt_info(self, *args: Any, **kwargs: Any) -> Any:
        disk = super().libvirt_info(*args, **kwargs)
        assert self._access
        return disk_config.Disk(disk, self._access)

    def create_image(
        self,
        prepare_template: Callable[..., None],
        base: str,
        size: int,
        safe: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        assert self._access
        volumes, volume = self._backend.volumes, self._access.name
        if self._name != names.ROOT:
            formatting.format_new(
                *(volumes, self._instance, self._name, volume),
                kwargs.get('specified_fs'),
            )
            return
        # A root that has grown is shelved with more than its flavor has.
        size = max(size, self._access.size)
        check_size = functools.partial(self.verify_base_size, base, size)
        fill = functools.partial(contents.fill, volumes, volume)
        image = (kwargs['context'], self._instance, kwargs['image_id'])
        if ceph_disks.copy_image(*image, fill, check_size):
            return
        if private_image.is_wanted(self._instance, volume):
            private_image.copy(*image, fill, check_size)
            return
        # Even if the file is there, since it may be half downloaded.
        prepare_template(base, *args, **kwargs)
        # So that the image cache keeps it; NFS may refuse.
        with contextlib.suppress(PermissionError):
            nova.privsep.path.utime(base)
        cached_image.copy(base, fill, check_size)

    def get_disk_size(self, name: str) -> int:
        """Return 0, where Nova would have qemu-img probe the cached image.

        Nova asks only to decide on ``resize_image``.
        """
        return 0

    def resize_image(self, size: int) -> None:
        """Do nothing: the volume was made in its final size."""

    def snapshot_extract(self, target: str, out_format: str) -> None:
        self._backend.snapshots.extract(self._instance, self.path, target)

    def get_model(self, connection: Any) -> Any:
        if not (self._access and (cluster := self._access.cluster)):
            return image_model.LocalBlockImage(self.path)
        pool, name = self._access.place.split('/')
        monitors = [f'{host}:{port}' for host, port in cluster.monitors]
        # A key would be on a command line. libguestfs finds Ceph's keyring.
        return image_model.RBDImage(name, pool, cluster.user, None, monitors)
