"""Whether the host itself keeps away from what guests write in volumes."""

from collections.abc import Sequence
import os
import re

from nova_serials.groups import model
from nova_serials.health import results
from nova_serials.host import lvm
from nova_serials.host import process
from nova_serials.host import sysfs
from nova_serials.replicas import model as replicas
from nova_serials.volumes import snapshot as snapshots

# Of files with one name, udev reads the first.
_UDEV_DIRECTORIES = (
    *('/etc/udev', '/run/udev', '/usr/local/lib/udev'),
    *('/usr/lib/udev', '/lib/udev'),
)
_UDEV_RULES = '63-nova-serials.rules'
_LINKS = 'disk/nova-serials/'
_INSTALL = f'Install {_UDEV_RULES} in /etc/udev/rules.d'


def udev(snapshot: snapshots.Snapshot) -> results.Result:
    """Go by what udev has done with the volumes, and else by its files."""
    devices = [sysfs.kernel_name(str(v.device)) for v in _active(snapshot)]
    for name in devices:
        if holders := sysfs.holders(name):
            return (
                'udev',
                'warning',
                f'The host has started {", ".join(holders)} from what is in '
                f'the volume {sysfs.node(name)}. Stop that, unless it is your '
                f'own. {_INSTALL}, and rebuild the initramfs.',
            )
    recorded = {name: sysfs.udev_data(name) for name in devices}
    for name, lines in recorded.items():
        if any(re.match('E:ID_FS_TYPE=.', line) for line in lines):
            return (
                'udev',
                'warning',
                f'udev acts on what is in the volume {sysfs.node(name)}. '
                f'{_INSTALL}, and run "udevadm trigger".',
            )
    if recorded and all(f'S:{_LINKS}{n}' in recorded[n] for n in recorded):
        return 'udev', 'ok', f'udev applies {_UDEV_RULES} to every volume.'
    if 'nova_serials_hide' in _rules():
        return 'udev', 'ok', f'{_UDEV_RULES} is installed.'
    return (
        'udev',
        'warning',
        "The host may start the volume groups and arrays in guests' disks. "
        f'{_INSTALL}.',
    )


def _rules() -> str:
    paths = (f'{each}/rules.d/{_UDEV_RULES}' for each in _UDEV_DIRECTORIES)
    return next(map(sysfs.read, filter(os.path.lexists, paths)), '')


def lvm_filter(snapshot: snapshots.Snapshot) -> results.Result | None:
    """Ask the host's LVM about the smallest volume in each kind of place."""
    if not process.is_installed('lvm'):
        return None
    smallest = {
        (volume.disks, bool(volume.replicas)): volume
        for volume in sorted(_active(snapshot), key=lambda v: -v.size)
    }
    answers = {
        str(volume.device): lvm.would_read(str(volume.device), volume.size)
        for volume in smallest.values()
    }
    if read := [device for device, answer in answers.items() if answer]:
        return (
            'lvm filter',
            'warning',
            f"The host's LVM commands read guests' disks, such as {read[0]}. "
            f'{_INSTALL}, and put "r|^/dev/{_LINKS}|" first in global_filter '
            'in lvm.conf. No "a" pattern there may match a volume, so drop a '
            'final "a|.*|".',
        )
    if False in answers.values():
        return 'lvm filter', 'ok', "The host's LVM skips guests' disks."
    return None


def _active(snapshot: snapshots.Snapshot) -> Sequence[snapshots.Volume]:
    """Return the volumes that have a device, less replicas, which md holds."""
    return [
        volume
        for volume in snapshot.volumes
        if volume.device
        and os.path.exists(volume.device)
        and volume.state not in (model.FOREIGN, model.LOST, model.ERASING)
        and not replicas.owner_of(volume.name)
    ]
