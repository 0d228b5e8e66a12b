"""Whether the host itself keeps away from what guests write in volumes."""

from collections.abc import Sequence
import functools
import os
import pathlib
import re

from nova_serials.groups import model
from nova_serials.groups import naming
from nova_serials.health import host_files
from nova_serials.health import remembering
from nova_serials.health import results
from nova_serials.host import mounts
from nova_serials.host import process
from nova_serials.host import sysfs
from nova_serials.host import threads
from nova_serials.host.devices import lvm
from nova_serials.volumes import overview as overviews

# Of files with one name, udev reads the first.
_UDEV_DIRECTORIES = (
    *('/etc/udev', '/run/udev', '/usr/local/lib/udev'),
    *('/usr/lib/udev', '/lib/udev'),
)
_UDEV_RULES = os.path.basename(host_files.RULES)
_LINKS = 'disk/nova-serials/'
# Each kind of initramfs, and the program that lists it.
_INITRAMFS = {'initrd.img-{}': 'lsinitramfs', 'initramfs-{}.img': 'lsinitrd'}


def _install() -> str:
    if mounts.is_in_container('/etc'):
        return 'Run "nova-serials host install --root DIR" for the host\'s /'
    return 'Run "nova-serials host install"'


def installed_files(root: str = '/') -> results.Result:
    try:
        states = {file.path: file.state for file in host_files.survey(root)}
    except host_files.CannotInstall as error:
        return 'host files', 'warning', f'{error}.'

    def named(wanted: host_files.State) -> str:
        found = (path for path in states if states[path] is wanted)
        return ', '.join(map(os.path.basename, found))

    for fault in (host_files.State.MISSING, host_files.State.OUTDATED):
        if names := named(fault):
            detail = f'{fault.value.capitalize()}: {names}. {_install()}.'
            return 'host files', 'warning', detail
    unit = os.path.join(root, host_files.WATCH_UNIT.lstrip('/'))
    start = host_files.exec_start().decode()
    if not os.path.islink(unit) and start not in sysfs.read(unit):
        return (
            'host files',
            'warning',
            f'{os.path.basename(unit)} was edited, and does not start this '
            'nova-serials. Run "nova-serials host install --force".',
        )
    if names := named(host_files.State.EDITED):
        return 'host files', 'ok', f'Edited, and so not checked: {names}.'
    return 'host files', 'ok', 'They are up to date.'


def initramfs(root: str = '/') -> results.Result | None:
    """It may start a guest's volume group before the host's rules are read."""
    rules = os.path.join(root, host_files.RULES.lstrip('/'))
    for pattern, lister in _INITRAMFS.items():
        image = os.path.join(root, 'boot', pattern.format(os.uname().release))
        if not (os.path.exists(image) and process.is_installed(lister)):
            continue
        try:
            # Listing it means unpacking all of it.
            (result,) = remembering.results(
                (image, _install()),
                functools.partial(_initramfs, lister, image, rules),
                functools.partial(list, (image, rules, __file__)),
            )
        except process.HostError as error:
            return 'initramfs', 'warning', f'Cannot list {image}: {error}'
        return result
    return None


def _initramfs(lister: str, image: str, rules: str) -> list[results.Result]:
    if f'/{_UDEV_RULES}' not in process.run([lister, image]):
        fault = f'lacks {_UDEV_RULES}'
    elif os.path.exists(rules) and (
        os.path.getmtime(image) < os.path.getmtime(rules)
    ):
        fault = f'is older than {_UDEV_RULES}'
    else:
        return [('initramfs', 'ok', f'It has {_UDEV_RULES}.')]
    fix = f'{_install()}, and then "update-initramfs -u" or "dracut -f".'
    return [('initramfs', 'warning', f'{image} {fault}. {fix}')]


def udev(overview: overviews.Overview) -> results.Result:
    """Go by what udev has done with the volumes, and else by its files."""
    devices = [sysfs.kernel_name(str(v.device)) for v in _active(overview)]
    for name in devices:
        if holders := sysfs.holders(name):
            return (
                'udev',
                'warning',
                f'The host has started {", ".join(holders)} from what is in '
                f'the volume {sysfs.node(name)}. Stop that, unless it is your '
                f'own. {_install()}, and rebuild the initramfs.',
            )
    recorded = {name: sysfs.udev_data(name) for name in devices}
    for name, lines in recorded.items():
        if any(re.match('E:ID_FS_TYPE=.', line) for line in lines):
            return (
                'udev',
                'warning',
                f'udev acts on what is in the volume {sysfs.node(name)}. '
                f'{_install()}, and run "udevadm trigger".',
            )
    if recorded and all(f'S:{_LINKS}{n}' in recorded[n] for n in recorded):
        return 'udev', 'ok', f'udev applies {_UDEV_RULES} to every volume.'
    if re.search('^[^#\n]*nova_serials_hide', _rules(), re.MULTILINE):
        return 'udev', 'ok', f'{_UDEV_RULES} is installed.'
    return (
        'udev',
        'warning',
        "The host may start the volume groups and arrays in guests' disks. "
        f'{_install()}.',
    )


def _rules() -> str:
    paths = (f'{each}/rules.d/{_UDEV_RULES}' for each in _UDEV_DIRECTORIES)
    return next(map(sysfs.read, filter(os.path.lexists, paths)), '')


def lvm_filter(overview: overviews.Overview) -> results.Result | None:
    """Ask the host's LVM about the smallest volume in each kind of place."""
    if not process.is_installed('lvm'):
        return None
    smallest = {
        (volume.disks, bool(volume.replicas)): volume
        for volume in sorted(_active(overview), key=lambda v: -v.size)
    }
    asked = {
        str(volume.device): threads.later(
            functools.partial(lvm.would_read, str(volume.device), volume.size)
        )
        for volume in smallest.values()
    }
    answers = {device: asked[device].result() for device in asked}
    if read := [device for device, answer in answers.items() if answer]:
        return (
            'lvm filter',
            'warning',
            f"The host's LVM commands read guests' disks, such as {read[0]}. "
            f'{_install()}, and put "r|^/dev/{_LINKS}|" first in '
            'global_filter in lvm.conf. No "a" pattern there may match a '
            'volume, so drop a final "a|.*|".',
        )
    if False in answers.values():
        return 'lvm filter', 'ok', "The host's LVM skips guests' disks."
    return None


def _active(overview: overviews.Overview) -> Sequence[overviews.VolumeInfo]:
    """Return those with a block device, less replicas, which md holds."""
    return [
        volume
        for volume in overview.volumes
        if volume.device
        and pathlib.Path(volume.device).is_block_device()
        and volume.state not in (model.FOREIGN, model.LOST, model.ERASING)
        and not naming.mirror_of(volume.name)
    ]
