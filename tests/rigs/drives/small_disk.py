"""A small file system of a test's own, to run out of room on."""

import contextlib
import shutil
import subprocess
import sys

from tests.rigs.drives import loop_devices

MIB = 1 << 20

_WATCH = """
import select, shutil, sys
least = shutil.disk_usage(sys.argv[1]).free
print(flush=True)
while not select.select([0], [], [], 0.002)[0]:
    least = min(least, shutil.disk_usage(sys.argv[1]).free)
print(least)
"""


@contextlib.contextmanager
def mounted(directory, mib):
    directory.mkdir(exist_ok=True)
    loop_devices.run('mount', '-ttmpfs', f'-osize={mib}m', 'small', directory)
    try:
        yield directory
    finally:
        loop_devices.run('umount', '--lazy', directory)


@contextlib.contextmanager
def on_a_loop_device(directory, disk, kind='ext4'):
    loop_devices.run(f'mkfs.{kind}', '-q', disk)
    directory.mkdir()
    loop_devices.run('mount', disk, directory)
    try:
        yield directory
    finally:
        # A test may have unmounted it.
        subprocess.run(['umount', '--lazy', directory])


class Watch:
    """Finds the least free space, and the most used, during a block."""

    def __init__(self, directory):
        self._directory = directory

    def __enter__(self):
        self._watcher = subprocess.Popen(
            [sys.executable, '-Ic', _WATCH, self._directory],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._watcher.stdout.readline()
        return self

    def __exit__(self, *exc_info):
        self.least_free = int(self._watcher.communicate()[0])
        total = shutil.disk_usage(self._directory).total
        self.most_used = total - self.least_free
