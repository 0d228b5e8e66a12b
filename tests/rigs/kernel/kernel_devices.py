"""Scratch disks and udev, for tests that run inside the kernel rig's guest.

Every block device in that guest is the rig's own, so cleaning up takes them
all. ``_require_guest`` keeps that from ever happening to a real machine.
"""

import contextlib
import dataclasses
import itertools
import os
import pathlib
import shutil
import subprocess
import time

from tests.rigs.kernel import kernel

_BLOCK = pathlib.Path('/sys/block')
_serials = (f'scratch-{number}' for number in itertools.count())


def wait_for(condition, what, timeout=60):
    """Return the first true value of ``condition()``."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f'Waited {timeout} s for {what}.')
        time.sleep(0.02)
    return value


@dataclasses.dataclass
class ScratchDisk:
    """A virtio disk, usable wherever a path is."""

    serial: str
    size: int
    _ask_host: object = dataclasses.field(repr=False)
    path: str | None = None

    def __fspath__(self):
        return self.path

    def __str__(self):
        return str(self.path)

    @property
    def name(self):
        return os.path.basename(self.path)

    def plug(self):
        """Put the disk (back) in. It takes the first free kernel name."""
        self._ask_host('plug', self.serial)
        self.path = wait_for(self._find, f'disk {self.serial}')

    def unplug(self):
        """Pull the disk out, whoever is using it. It keeps its contents."""
        self._ask_host('unplug', self.serial)
        self.path = None

    def throttle(self, rate):
        """Take so many bytes a second, zeros included. 0 is no limit."""
        self._ask_host('throttle', self.serial, rate)

    def _find(self):
        for entry in _BLOCK.glob('vd*'):
            with contextlib.suppress(OSError):
                if (entry / 'serial').read_text() == self.serial:
                    # The node exists a moment before it can be opened.
                    os.close(os.open(f'/dev/{entry.name}', os.O_RDONLY))
                    return f'/dev/{entry.name}'
        return None


@contextlib.contextmanager
def scratch_disks(ask_host):
    """Yield a function from sizes in bytes to new, blank disks."""
    _require_guest()
    made = []

    def make(*sizes):
        disks = [ScratchDisk(next(_serials), size, ask_host) for size in sizes]
        for disk in disks:
            ask_host('create', disk.serial, disk.size)
            made.append(disk)
            disk.plug()
        return disks

    try:
        yield make
    finally:
        try:
            wait_for(dismantle, 'the test to let go of its devices', 20)
        finally:
            for disk in made:
                if disk.path:
                    disk.unplug()
                ask_host('delete', disk.serial)


def dismantle():
    """Unmount and stop all that is stacked on disks, as a reboot would.

    Returns whether nothing is left; a deep stack takes several calls.
    """
    _require_guest()
    commands = _dismantling_commands()
    for command in commands:
        subprocess.run(command, capture_output=True, check=False)
    return not commands or not _dismantling_commands()


def _dismantling_commands():
    mounts = pathlib.Path('/proc/mounts').read_text().splitlines()
    commands = [
        ['umount', line.split()[0]]
        for line in reversed(mounts)
        if line.startswith('/dev/')
    ]
    for marker in _BLOCK.glob('loop*/loop'):
        commands.append(['losetup', '-d', f'/dev/{marker.parent.name}'])
    for array in _BLOCK.glob('md*'):
        with contextlib.suppress(OSError):
            if any((array / 'slaves').iterdir()):
                commands.append(['mdadm', '--stop', f'/dev/{array.name}'])
    if any(_BLOCK.glob('dm-*')):
        commands.append(['dmsetup', 'remove_all'])
    return commands


@contextlib.contextmanager
def udev():
    """Run the real udev, with all the rules that the host has installed."""
    _require_guest()
    hidden = {name: os.environ.pop(name) for name in kernel.WITHOUT_UDEV}
    daemon = subprocess.Popen(['/lib/systemd/systemd-udevd', '-N', 'never'])
    try:
        wait_for(pathlib.Path('/run/udev/control').exists, 'udev')
        subprocess.run(['udevadm', 'control', '--ping'], check=True)
        subprocess.run(
            ['udevadm', 'trigger', '--settle', '-c', 'add', '-s', 'block'],
            check=True,
        )
        yield
    finally:
        daemon.terminate()
        daemon.wait()
        os.environ.update(hidden)
        for leftovers in ('/run/udev', '/dev/disk'):
            shutil.rmtree(leftovers, ignore_errors=True)


def _require_guest():
    if not kernel.inside():
        raise kernel.RigError('This works only inside the kernel rig.')
