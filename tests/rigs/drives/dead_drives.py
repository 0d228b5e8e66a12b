"""A file whose every read and write can be made to fail.

Under a loop device with direct I/O, it is a drive that dies and stays in
sysfs. The file is in a small ext4 of its own, which is shut down.
"""

import fcntl
import os
import struct
import subprocess

from nova_serials.host import retry

MIB = 1 << 20
_EXT4_IOC_SHUTDOWN = 0x8004587D
_AFTER_A_FLUSH = 0


def _run(*argv):
    return subprocess.run(
        list(map(str, argv)), check=True, capture_output=True, text=True
    ).stdout.strip()


class MortalFile:
    def __init__(self, directory, mib):
        self._directory = directory
        self._image = directory.with_suffix('.ext4')
        self._size = mib * MIB
        self.path = directory / 'drive.img'

    def __enter__(self):
        self._directory.mkdir()
        with self._image.open('xb') as image:
            image.truncate(self._size * 9 // 8 + 16 * MIB)
        _run('mkfs.ext4', '-q', '-m0', '-N16', '-O^has_journal', self._image)
        self._mount()
        with self.path.open('xb') as file:
            file.truncate(self._size)
        return self

    def __exit__(self, *exc_info):
        _run('umount', '--lazy', self._directory)
        self._image.unlink()

    def fail(self):
        descriptor = os.open(self._directory, os.O_RDONLY)
        try:
            flags = struct.pack('I', _AFTER_A_FLUSH)
            fcntl.ioctl(descriptor, _EXT4_IOC_SHUTDOWN, flags)
        finally:
            os.close(descriptor)

    def recover(self):
        """Work again, with the old bytes. Nothing may have the file open."""
        retry.call(lambda: _run('umount', self._directory), attempts=20)
        # Another suite's mount namespace may keep the dead file system alive,
        # and with it the old file.
        copy = self._image.with_suffix('.copy')
        _run('cp', '--sparse=always', self._image, copy)
        copy.replace(self._image)
        self._mount()

    def _mount(self):
        # "mount -o loop" would open the loop devices of other tests too.
        device = _run('losetup', '--find', '--show', self._image)
        try:
            _run('mount', device, self._directory)
        finally:
            # It takes effect at the unmount.
            _run('losetup', '--detach', device)
