"""A directory's volume beside Nova's preallocated raw file.

Both files are in one file system, that of /var/tmp. The method is that of
disk-io.
"""

from benchmarks.harness import places
from benchmarks.harness import qemu_io
from nova_serials.groups import spec
from nova_serials.host.qemu import qemu_images
from tests.rigs.drives import loop_devices
from tests.rigs.drives.loop_devices import run

NEEDS = ('root',)
SIZE = qemu_io.SIZE_MIB * loop_devices.MIB


def measure(bench):
    with places.loop_host() as host:
        volumes, novas = host.directory / 'volumes', host.directory / 'disk'
        volumes.mkdir()
        host.write_groups(files=('HOST', [str(volumes)]))
        assert not host.groups.apply().failures
        volume = host.door.ensure(spec.VolumeSpec('v', 'files', SIZE))
        # As with images_type = raw and preallocate_images = space.
        run('qemu-img', 'create', '-f', 'raw', novas, SIZE)
        run('fallocate', '-n', '-l', SIZE, novas)
        with qemu_images.opened(volume.stored, str) as image:
            options = image.options
        contenders = {
            'nova': (novas, 'raw'),
            'volume': (volume.device, 'raw'),
            'copy_on_read': (
                qemu_io.behind_the_filter(options),
                qemu_io.FILTER,
            ),
        }
        qemu_io.compare(bench, contenders, rounds=61, scale=8)
