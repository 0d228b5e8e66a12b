"""Copying an image from Nova's cache, where a tenant may have put anything.

Nova caches kernels and ramdisks unchecked, under the name that a root image
would have. qemu-img is always told the format, and so never guesses it.
"""

from collections.abc import Callable
import os
import pathlib
import tempfile
from typing import Any

from nova import exception
from nova.compute import utils as compute_utils
from nova.virt import images
from oslo_log import log as logging
from oslo_utils.imageutils import format_inspector

from nova_serials.host.qemu import scratch

LOG = logging.getLogger(__name__)

# More than any inspector needs to recognize its format.
_HEAD_SIZE = 2 << 20
# From the inspector's name for a format to QEMU's.
_FORMATS = {
    'raw': 'raw',
    'gpt': 'raw',
    'iso': 'raw',
    'luks': 'raw',
    'qcow2': 'qcow2',
    'vdi': 'vdi',
    'vhd': 'vpc',
    'vhdx': 'vhdx',
    'vmdk': 'vmdk',
}


def copy(
    path: str,
    fill: Callable[[str, str], None],
    check_size: Callable[[int], None],
    declared: str | None = None,
) -> None:
    """Write what a guest would see of an image, and of no other file.

    :param fill: gets the path and the format.
    :param declared: Glance's format, if the file is just as Glance has it.
    """
    # While the file is open, no other can get its inode's number.
    with open(path, 'rb') as checked:
        image_format, size = examine(path, declared)
        check_size(size)
        with compute_utils.disk_ops_semaphore:
            fill(path, image_format)
        if not os.path.samestat(os.fstat(checked.fileno()), os.stat(path)):
            raise _refusal('was replaced while it was being copied')


def examine(path: str, declared: str | None = None) -> tuple[str, int]:
    """Return an image's format and size, unless it names another file."""
    # A raw disk may begin with anything, and is not looked into.
    image_format = 'raw' if declared == 'raw' else _safe_format(path)
    if _FORMATS.get(declared or '', image_format) != image_format:
        raise _refusal(f'is not in the format {declared}')
    info = images.qemu_img_info(path, image_format)
    _refuse_references(path, info)
    return image_format, info.virtual_size


def passes_as_raw(path: str) -> bool:
    """Tell whether Nova would take this file from Glance as a raw image."""
    # A VMDK header would have the inspector read every byte, and never yield.
    with (
        open(path, 'rb') as file,
        scratch.unnamed(tempfile.gettempdir()) as head,
    ):
        pathlib.Path(head).write_bytes(file.read(_HEAD_SIZE))
        try:
            images.do_image_deep_inspection({'disk_format': 'raw'}, path, head)
        except exception.ImageUnacceptable:
            return False
    return True


def _safe_format(path: str) -> str:
    try:
        inspector = images.get_image_format(path)
        try:
            inspector.safety_check()
        except format_inspector.SafetyCheckFailed:
            # The check refuses a hybrid MBR, which Nova accepts inside qcow2
            # and then caches as raw. Bytes that are read as raw name no file.
            if _FORMATS.get(str(inspector)) != 'raw':
                raise
    except Exception as error:
        # The inspectors raise errors of any kind on a malformed header.
        LOG.warning('The cached image %s is refused: %s', path, error)
        raise _refusal("failed Nova's safety check") from error
    if str(inspector) not in _FORMATS:
        raise _refusal(f'has the format {inspector}, which cannot be copied')
    return _FORMATS[str(inspector)]


def _refuse_references(path: str, info: Any) -> None:
    """Ask QEMU too, since it reads some headers unlike the inspector."""
    details = (info.format_specific or {}).get('data', {})
    extents = {extent['filename'] for extent in details.get('extents', ())}
    if info.backing_file or 'data-file' in details or extents - {path}:
        raise _refusal('refers to another file')
    if info.file_format == 'vmdk':
        images.check_vmdk_image(os.path.basename(path), info)


def _refusal(fault: str) -> Any:
    return exception.InvalidDiskInfo(reason=f'The image {fault}')
