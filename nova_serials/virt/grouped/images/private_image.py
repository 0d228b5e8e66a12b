"""Copying a server's snapshot to a root disk, past Nova's image cache.

The cache keeps a file for a day, where other users can read it. Nova also
probes the disk that is inside an image, and refuses one that begins like
another image. A guest may have written that.
"""

from collections.abc import Callable
import dataclasses
import os
import shutil
from typing import IO
from typing import Any

from nova.compute import task_states
from nova.compute import utils as compute_utils
from nova.compute import vm_states
import nova.conf
from nova.virt import images

from nova_serials.host.qemu import scratch
from nova_serials.virt.grouped.images import cached_image
from nova_serials.virt.grouped.images import ceph_disks
from nova_serials.virt.grouped.images import guest_keys

CONF = nova.conf.CONF

_STEP = 1 << 20


def is_wanted(instance: Any, volume: str) -> bool:
    """Tell whether this root's image must stay out of the cache."""
    # Nova gives each snapshot this property, and each server its image's.
    of_snapshot = 'image_instance_uuid' in instance.system_metadata
    return bool(
        instance.vm_state == vm_states.SHELVED_OFFLOADED
        # Only a resize across cells fills a root from an image.
        or instance.task_state == task_states.RESIZE_FINISH
        or guest_keys.had_encryption(instance, volume, of_snapshot)
        # There it is raw, and as large as its disk.
        or (of_snapshot and ceph_disks.is_default_storage())
    )


def copy(
    context: Any,
    instance: Any,
    image_id: str,
    fill: Callable[[str, str], None],
    check_size: Callable[[int], None],
) -> None:
    """The last two arguments are those of ``cached_image.copy``."""
    declared = images.get_info(context, image_id)['disk_format']
    directory = CONF.libvirt.snapshots_directory
    os.makedirs(directory, exist_ok=True)
    with scratch.unnamed(directory) as path:
        with open(path, 'wb') as file, compute_utils.disk_ops_semaphore:
            images.IMAGE_API.download(
                context,
                image_id,
                data=_SparseFile(file, directory),
                trusted_certs=instance.trusted_certs,
            )
            file.truncate()
        cached_image.copy(path, fill, check_size, declared)


@dataclasses.dataclass(frozen=True)
class _SparseFile:
    """It takes no room for zeros, and none below the snapshots' floor."""

    file: IO[bytes]
    directory: str

    def write(self, data: bytes) -> None:
        floor = CONF.grouped_disks.snapshot_floor_mb << 20
        for start in range(0, len(data), _STEP):
            piece = data[start : start + _STEP]
            if piece == bytes(len(piece)):
                self.file.seek(len(piece), os.SEEK_CUR)
            elif shutil.disk_usage(self.directory).free - _STEP < floor:
                raise scratch.Full()
            else:
                self.file.write(piece)

    def truncate(self, size: int) -> None:
        self.file.truncate(size)
