"""A directory's volume beside Nova's preallocated raw file. Needs root.

    python benchmarks/directory_io.py

Both files are in one file system, that of /var/tmp. The method is that of
disk_io.py.
"""

import pathlib
import sys
import tempfile

sys.path.append(str(pathlib.Path(__file__).parents[1]))

import disk_io

from nova_serials.groups import spec
from nova_serials.host.qemu import qemu_images
from tests.rigs.drives import loop_devices
from tests.rigs.drives.loop_devices import run

SIZE = disk_io.SIZE_MIB * loop_devices.MIB


def main(directory):
    volumes, novas = directory / 'volumes', directory / 'disk'
    volumes.mkdir()
    with loop_devices.Host(directory) as host:
        host.write_groups(files=('HOST', [str(volumes)]))
        assert not host.groups.apply().failures
        volume = host.door.ensure(spec.VolumeSpec('v', 'files', SIZE))
        # As with images_type = raw and preallocate_images = space.
        run('qemu-img', 'create', '-f', 'raw', novas, SIZE)
        run('fallocate', '-n', '-l', SIZE, novas)
        print("Rates, as a ratio to those of Nova's file")
        options = qemu_images.raw(volume.device).options
        contenders = {
            'nova': (novas, 'raw'),
            'volume': (volume.device, 'raw'),
            'with copy_on_read': (
                disk_io.behind_the_filter(options),
                disk_io.FILTER,
            ),
        }
        disk_io.compare(contenders, rounds=61, scale=8)


if __name__ == '__main__':
    with tempfile.TemporaryDirectory(dir='/var/tmp') as scratch:
        main(pathlib.Path(scratch))
