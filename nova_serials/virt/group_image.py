"""The image backend for disks on groups."""

from collections.abc import Callable
from collections.abc import Collection
from collections.abc import Mapping
import contextlib
import os
from typing import Any
from typing import NamedTuple

from nova import exception
import nova.privsep.fs
import nova.privsep.path
from nova.virt import images
from nova.virt.image import model as image_model
from nova.virt.libvirt import imagebackend

from nova_serials.identity import names
from nova_serials.virt import links

_KEY = 'disk_group'


class _Route(NamedTuple):
    name: str
    path: str
    blank: bool


def route(
    disk_mapping: Mapping[str, Any],
    paths: Mapping[str, str],
    blank: Collection[str] = (),
) -> None:
    """Mark the grouped disks in Nova's disk mapping, for ``Backend``."""
    for name in paths.keys() & disk_mapping.keys():
        disk_mapping[name][_KEY] = _Route(name, paths[name], name in blank)


class Backend(imagebackend.Backend):
    """Leaves every disk that ``route`` has not marked to Nova."""

    def __init__(self, use_cow: bool, links_path: str) -> None:
        super().__init__(use_cow)
        self._links_path = links_path

    def by_libvirt_path(
        self, instance: Any, path: str, image_type: str | None = None
    ) -> Any:
        if links.is_link(self._links_path, path):
            return Volume(_Route(os.path.basename(path), path, blank=False))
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
            return Volume(found, disk_info_mapping)
        return super().by_name(instance, name, image_type, disk_info_mapping)


class Volume(imagebackend.Image):
    """A volume that exists. It is filled only if it was made just now."""

    def __init__(self, found: _Route, disk_info_mapping: Any = None) -> None:
        super().__init__(
            found.path,
            'block',
            'raw',
            is_block_dev=True,
            disk_info_mapping=disk_info_mapping,
        )
        self.driver_io = 'native'
        self._name = found.name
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

    def create_image(
        self,
        prepare_template: Callable[..., None],
        base: str,
        size: int,
        safe: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if self._name == names.SWAP:
            nova.privsep.fs.mkfs('swap', self.path)
        elif self._name != names.ROOT:
            prepare_template(self.path, *args, **kwargs)
        else:
            if not os.path.exists(base):
                prepare_template(base, *args, **kwargs)
            self._copy_image(base, size)

    def _copy_image(self, base: str, size: int) -> None:
        # So that the image cache keeps it; NFS may refuse.
        with contextlib.suppress(PermissionError):
            nova.privsep.path.utime(base)
        info = images.qemu_img_info(base)
        # Nova checked it when it was fetched, but root is about to read it.
        details = (info.format_specific or {}).get('data', {})
        if info.backing_file or 'data-file' in details:
            raise exception.InvalidDiskInfo(
                reason='The cached image refers to another file'
            )
        self.verify_base_size(base, size, info.virtual_size)
        images.convert_image(
            base, self.path, info.file_format, 'raw', run_as_root=True
        )

    def resize_image(self, size: int) -> None:
        """Do nothing: the volume was made in its final size."""

    def snapshot_extract(self, target: str, out_format: str) -> None:
        images.convert_image(
            self.path, target, 'raw', out_format, run_as_root=True
        )

    def get_model(self, connection: Any) -> Any:
        return image_model.LocalBlockImage(self.path)
