"""Destroying a retired volume's key, which makes its data noise.

That is as good as an erase. If it fails or is killed, the eraser does it.
"""

from collections.abc import Callable
from collections.abc import Collection
import logging
import os

from nova_serials import exceptions
from nova_serials.flavors import encryption
from nova_serials.groups import model
from nova_serials.groups import naming
from nova_serials.groups.ownership import drive_record
from nova_serials.groups.pools import audit
from nova_serials.groups.pools import space
from nova_serials.groups.pools import write_faults
from nova_serials.groups.reading import survey
from nova_serials.host.devices import blockio
from nova_serials.host.devices import lvm_label
from nova_serials.host.locking import locks
from nova_serials.host.qemu import luks

LOG = logging.getLogger(__name__)


def at_retire(
    view: survey.Survey,
    group: model.Group,
    retired: model.Volume,
    free: Callable[[], None],
) -> None:
    """Destroy the key, if there is one, and ``free`` the volume's room."""
    if naming.parse(retired.name).encrypted:
        # A rebuild has yet to take the room over.
        kept = view.names.has_set(locks.RESERVED, retired.name)
        if destroy(view, group, retired, None if kept else free):
            view.keyless.add(drive_record.id_of(retired))


def after_a_kill(
    view: survey.Survey, group: model.Group, retired: model.Volume
) -> None:
    """A kill may have come between the mark and the key."""
    if space.has_key(retired):
        destroy(view, group, retired)


def before_erase(
    view: survey.Survey,
    retired: model.Volume,
    current: Callable[[], survey.Found],
) -> None:
    """Destroy a key that is still there, since the erase may take days."""
    if space.has_key(retired):
        with view.locked(retired.name):
            destroy(view, *current())


def destroyed(
    view: survey.Survey, names: Collection[str]
) -> list[survey.Found]:
    """Return those that were kept only for their room, and need no erase."""
    # A placeholder of that name may lie on a plain volume's bytes.
    return view.volumes(
        lambda v: v.name in names and drive_record.id_of(v) in view.keyless
    )


def destroy(
    view: survey.Survey,
    group: model.Group,
    retired: model.Volume,
    then: Callable[[], None] | None = None,
) -> bool:
    """The caller holds the host's lock."""
    try:
        write_faults.refuse(group, retired.drives[:1])
        with write_faults.watching(view, retired.drives, locked=True):
            driver = view.driver_of(group, retired.drives)
            with driver.open_for_erasing(retired) as descriptor:
                size = min(encryption.KEY_AREA, retired.size)
                had_key = _zero(descriptor, 0, size)
        if had_key:
            audit.note(view.settings, group, retired, audit.Method.KEY)
        if then:
            then()
    except (exceptions.Error, OSError) as error:
        LOG.error(
            'The key of %s is NOT destroyed, and stays until the volume is '
            'erased: %s',
            *(retired.name, error),
        )
        return False
    return True


def destroy_lost(
    view: survey.Survey, group: model.Group, removed: model.Volume
) -> None:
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
                if _overwrite(drive, part.start, size):
                    method = audit.Method.KEY
                    audit.note(
                        view.settings, group, removed, method, [drive.id]
                    )
            except OSError as error:
                LOG.error(
                    'The key of %s is NOT destroyed, and stays until %s is '
                    'erased: %s',
                    *(removed.name, drive.disk, error),
                )


def _overwrite(drive: model.Drive, start: int, size: int) -> bool:
    with blockio.opened(str(drive.disk), os.O_RDWR) as descriptor:
        label = lvm_label.read(f'/proc/self/fd/{descriptor}')
        if drive.start is None or not label or label.uuid != drive.id:
            raise OSError('it is another drive by now')
        return _zero(descriptor, drive.start + start, size)


def _zero(descriptor: int, start: int, size: int) -> bool:
    """Tell whether a key was there. It may have been destroyed before."""
    try:
        had_key = luks.MAGIC in blockio.read(descriptor, start, size)
    except OSError:
        had_key = True
    # Unmapping could leave the bytes on the medium.
    blockio.write_zeros(descriptor, start, size)
    return had_key
