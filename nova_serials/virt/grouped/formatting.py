"""Formatting a volume that replaces a lost one, as Nova did at first."""

from typing import Any

import nova.privsep.fs
from nova.virt.libvirt import utils as libvirt_utils
from oslo_log import log as logging

from nova_serials.identity import names
from nova_serials.servers import contents
from nova_serials.servers import device_access
from nova_serials.virt import compat
from nova_serials.virt.serials import guest_disks
from nova_serials.volumes import api

LOG = logging.getLogger(__name__)


def format_recreated(
    driver: Any, volumes: api.Volumes, instance: Any, disk: str, volume: str
) -> None:
    # An older nova-compute may have given it to the guest as it was.
    if device_access.starts_blank(volumes, volume):
        directory = libvirt_utils.get_instance_path(instance)
        with contents.formatting(volumes, volume, directory) as device:
            if disk == names.SWAP:
                nova.privsep.fs.mkfs('swap', device)
            elif disk != names.ROOT:
                compat.format_ephemeral(
                    driver,
                    instance,
                    device,
                    names.index_of(disk),
                    guest_disks.guest_format(instance, disk),
                )
        LOG.info('Formatted the recreated %s.', disk, instance=instance)
    else:
        LOG.warning(
            'The recreated %s has been written, and is not formatted.',
            disk,
            instance=instance,
        )
    volumes.note_formatted(volume)
