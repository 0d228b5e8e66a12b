"""Formatting an ephemeral or swap disk, as Nova does on its own storage.

Nova's privileged helper would drop the label, and knows no ``virt_mkfs``. So
mkfs runs as nova-compute's own user, as it does for a file.
"""

import functools
from typing import Any

import nova.conf
import nova.privsep.fs
from nova.virt.disk import api as disk_api
from nova.virt.libvirt import utils as libvirt_utils
from oslo_concurrency import processutils
from oslo_log import log as logging

from nova_serials.identity import names
from nova_serials.servers.access import contents
from nova_serials.virt.serials import guest_disks
from nova_serials.volumes import api

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)


def format_new(
    volumes: api.Volumes,
    instance: Any,
    disk: str,
    volume: str,
    guest_format: str | None,
) -> None:
    mkfs = functools.partial(_mkfs, instance.os_type, disk, guest_format)
    directory = libvirt_utils.get_instance_path(instance)
    contents.format_with(volumes, volume, directory, mkfs)


def format_recreated(
    volumes: api.Volumes, instance: Any, disk: str, volume: str
) -> None:
    guest_format = guest_disks.guest_format(instance, disk)
    format_new(volumes, instance, disk, volume, guest_format)
    LOG.info('Formatted the recreated %s.', disk, instance=instance)


def _mkfs(
    os_type: str | None, disk: str, guest_format: str | None, path: str
) -> None:
    label = f'ephemeral{names.index_of(disk)}'
    if disk == names.SWAP:
        nova.privsep.fs.unprivileged_mkfs('swap', path)
    elif _is_plain_ntfs(os_type, guest_format):
        # Without -Q it writes zeros over all of a disk that has nothing else.
        processutils.execute('mkfs.ntfs', '-F', '-Q', '-L', label, path)
    else:
        disk_api.mkfs(
            os_type, label, path, run_as_root=False, specified_fs=guest_format
        )


def _is_plain_ntfs(os_type: str | None, guest_format: str | None) -> bool:
    """Tell whether Nova would choose NTFS, and no command of ``virt_mkfs``."""
    choice = functools.partial(
        nova.privsep.fs.get_file_extension_for_os_type,
        os_type,
        CONF.default_ephemeral_format,
    )
    return bool(choice(guest_format) == choice('ntfs') != choice('ext4'))
