"""Snapshots of grouped roots, in scratch space that follows the data.

The disk is first copied to a qcow2 file, which is usually the image itself.
The files hold a tenant's data, decrypted, so they have no names.
"""

from collections.abc import Iterator
import contextlib
import functools
import os
from typing import Any

from nova import exception
from nova.compute import utils as compute_utils
import nova.conf
from nova.virt.libvirt import utils as libvirt_utils
from oslo_log import log as logging

from nova_serials.groups import spec as specs
from nova_serials.host import retry
from nova_serials.host import threads
from nova_serials.host.qemu import qemu_images
from nova_serials.host.qemu import scratch
from nova_serials.identity import names
from nova_serials.servers import disk_lists
from nova_serials.servers.access import contents
from nova_serials.virt import errors
from nova_serials.virt.grouped.images import cached_image
from nova_serials.virt.grouped.images import ceph_disks
from nova_serials.virt.grouped.images import guest_keys
from nova_serials.virt.grouped.images import live_copy
from nova_serials.volumes import api
from nova_serials.volumes import throttles

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)


class Snapshots:
    def __init__(self, driver: Any, volumes: api.Volumes) -> None:
        self._driver = driver
        self._volumes = volumes
        self._scratch = scratch.Scratch(
            CONF.grouped_disks.snapshot_floor_mb << 20
        )
        self._freeing = threads.Jobs()
        # What Nova will tell Glance, by instance. It has one snapshot at most.
        self._metadata: dict[str, dict[str, Any]] = {}
        # Its files, which must last until the upload has ended.
        self._files: dict[str, contextlib.ExitStack] = {}
        # The request's context, if the guest of a shared root keeps running.
        self._live: dict[str, Any] = {}

    @contextlib.contextmanager
    def taking(self, instance: Any) -> Iterator[None]:
        try:
            with errors.as_fault(), contextlib.ExitStack() as files:
                self._files[instance.uuid] = files
                yield
        finally:
            self._files.pop(instance.uuid, None)
            self._metadata.pop(instance.uuid, None)
            self._live.pop(instance.uuid, None)

    def described(self, instance: Any, metadata: dict[str, Any]) -> None:
        """Keep the image's metadata, whose format is decided only later."""
        self._metadata[instance.uuid] = metadata

    def keep_live(self, context: Any, instance: Any) -> None:
        """Nova gives a live snapshot up for any root that is on Ceph."""
        self._live[instance.uuid] = context

    def is_live(self, instance: Any) -> bool:
        return instance.uuid in self._live

    def extract(self, instance: Any, device: str, image: str) -> None:
        """Nova asks for this where it believes the guest to be suspended."""
        if not self.is_live(instance):
            self._extract_idle(instance, device, image)
            return
        guest = self._driver._host.get_guest(instance)
        given = (self._live[instance.uuid], instance, guest, device, image)
        self.extract_live(*given, instance.image_meta)

    def _extract_idle(self, instance: Any, device: str, image: str) -> None:
        copy = self._new_file(instance)

        def convert(disk: qemu_images.Image) -> None:
            argv = ['qemu-img', 'convert', *disk.arguments, '-f', disk.format]
            argv += ['-O', 'qcow2', disk.name]
            self._convert(argv, copy, source=disk)

        contents.read_with(
            self._volumes, _disk_at(instance, device).name, convert
        )
        self._finish(instance, device, copy, image)

    def extract_live(
        self,
        context: Any,
        instance: Any,
        guest: Any,
        device: str,
        image: str,
        image_meta: Any,
    ) -> None:
        required = self._driver._requires_quiesce(image_meta)
        if required:
            self._driver._can_quiesce(instance, image_meta)

        @contextlib.contextmanager
        def frozen() -> Iterator[None]:
            with contextlib.ExitStack() as stack:
                arguments = (context, instance, image_meta)
                try:
                    self._driver.quiesce(*arguments)
                    stack.callback(self._driver.unquiesce, *arguments)
                except exception.NovaException as error:
                    LOG.info('Not quiescing: %s', error, instance=instance)
                yield

        copy = self._new_file(instance)
        meeting = os.path.join(os.path.dirname(image), 'nbd')
        root = _disk_at(instance, device).name
        try:
            with throttles.of(self._volumes, [root]) as allowed:
                live_copy.copy(
                    *(guest, device, copy, meeting),
                    *(self._scratch, frozen, allowed),
                )
        finally:
            self._free(instance)
        self._finish(instance, device, copy, image)

    def _free(self, instance: Any) -> None:
        """QEMU keeps the copy's limit if libvirtd has died meanwhile."""
        free = functools.partial(live_copy.free, self._driver._host, instance)

        def keep_trying() -> None:
            retry.until(free, None, longest_pause=2)

        if not free():
            self._freeing.request(f'free server {instance.uuid}', keep_trying)

    def _new_file(self, instance: Any) -> str:
        return self._files[instance.uuid].enter_context(
            scratch.unnamed(CONF.libvirt.snapshots_directory)
        )

    def _finish(
        self, instance: Any, device: str, copy: str, link: str
    ) -> None:
        """Make ``link``, which Nova uploads, lead to the image."""
        image, image_format = self._new_file(instance), _wanted_format()
        argv = ['qemu-img', 'convert', '-f', 'qcow2', '-O', image_format, copy]
        unused = copy
        if image_format == 'raw':
            self._convert(argv, image, sparse_bytes=os.path.getsize(copy))
            if _may_download() and not cached_image.passes_as_raw(image):
                # Or nothing else could be built from it.
                LOG.warning(
                    'The snapshot is made as qcow2, because Nova would refuse '
                    'to boot this disk from a raw image.',
                    instance=instance,
                )
                image, unused, image_format = copy, image, 'qcow2'
        elif image_format != 'qcow2':
            self._convert(argv, image)
        elif CONF.libvirt.snapshot_compression:
            self._convert([*argv, '-c'], image)
        else:
            image, unused = copy, image
        os.truncate(unused, 0)
        os.symlink(image, link)
        metadata = self._metadata[instance.uuid]
        metadata['disk_format'] = image_format
        guest_keys.mark_image(metadata, _disk_at(instance, device).name)

    def _convert(
        self,
        argv: list[str],
        path: str,
        sparse_bytes: int | None = None,
        source: qemu_images.Image = qemu_images.NO_IMAGE,
    ) -> None:
        with compute_utils.disk_ops_semaphore:
            self._scratch.run([*argv, path], path, sparse_bytes, source)


def _disk_at(instance: Any, device: str) -> specs.VolumeSpec:
    directory = libvirt_utils.get_instance_path(instance)
    name = names.from_source(instance.uuid, device)
    return disk_lists.load(directory)[str(name)]


def _may_download() -> bool:
    """If not, only a raw image can come back, and nothing inspects that."""
    return not (
        ceph_disks.is_default_storage()
        and CONF.workarounds.never_download_image_if_on_rbd
    )


def _wanted_format() -> str:
    # A raw image carries every zero to Glance, and back into a host's cache.
    # But Ceph can clone no other kind, and its clouds may admit no other.
    default = 'raw' if CONF.libvirt.images_type == 'rbd' else 'qcow2'
    return str(CONF.libvirt.snapshot_image_format or default)
