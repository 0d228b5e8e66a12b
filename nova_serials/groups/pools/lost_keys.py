"""Destroying the key of a lost volume that still has its start on a drive."""

import logging
import os

from nova_serials.flavors import encryption
from nova_serials.groups import model
from nova_serials.groups import naming
from nova_serials.host.devices import blockio
from nova_serials.host.devices import lvm_label

LOG = logging.getLogger(__name__)


def destroy(group: model.Group, removed: model.Volume) -> None:
    """The caller has held the host's lock since it removed the volume.

    LVM cannot activate a part of a volume, so this writes to the drives.
    """
    drives = {drive.id: drive for drive in group.drives if drive.disk}
    left = encryption.KEY_AREA if naming.parse(removed.name).encrypted else 0
    for part in removed.parts if group.policy == 'LVM' else ():
        size = min(part.size, left)
        left -= size
        if size and (drive := drives.get(part.drive)):
            try:
                _overwrite(drive, part.start, size)
            except OSError as error:
                LOG.error(
                    'The key of %s is NOT destroyed, and stays until %s is '
                    'erased: %s',
                    *(removed.name, drive.disk, error),
                )


def _overwrite(drive: model.Drive, start: int, size: int) -> None:
    with blockio.opened(str(drive.disk), os.O_RDWR) as descriptor:
        label = lvm_label.read(f'/proc/self/fd/{descriptor}')
        if drive.start is None or not label or label.uuid != drive.id:
            raise OSError('it is another drive by now')
        blockio.write_zeros(descriptor, drive.start + start, size)
