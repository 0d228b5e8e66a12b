"""A grouped volume's I/O beside its bare drive and Nova's qcow2.

qemu-img bench runs with the options that the domain's XML gives QEMU. The
drive is a loop device with direct I/O, and the qcow2 file is in the same
directory. Every block is written once beforehand. Contenders take turns, and
each figure is the median of the rounds' ratios. The part "mirror" runs in the
kernel rig, for md.
"""

import contextlib
import os

from benchmarks.harness import places
from benchmarks.harness import qemu_io
from nova_serials.groups import spec
from nova_serials.host import sysfs
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.drives.loop_devices import run
from tests.rigs.kernel import kernel
from tests.rigs.kernel import mirrors

NEEDS = ('root',)
PARTS = ('volume', 'mirror')
SIZE_MIB = qemu_io.SIZE_MIB


def on_loop_devices(bench):
    with places.loop_host() as host, contextlib.ExitStack() as stack:
        (drive,) = host.make_group('g', 'RAW', SIZE_MIB + 2)
        places.use_direct_io(drive)
        volume = host.door.ensure(spec.VolumeSpec('v', 'g', SIZE_MIB * MIB))
        # The same blocks, since two files may lie differently on their disk.
        parts = sysfs.partitions(os.path.basename(drive)).values()
        (part,) = (each for each in parts if each.path == volume.device)
        assert part.size == volume.size
        backing = run('losetup', '-nO', 'BACK-FILE', drive).strip()
        bare = run(
            *('losetup', '--find', '--show', '--direct-io=on', backing),
            *(f'--offset={part.start}', f'--sizelimit={part.size}'),
        ).strip()
        stack.callback(run, 'losetup', '--detach', bare)
        file = host.directory / 'disk'
        run('qemu-img', 'create', '-f', 'qcow2', file, f'{SIZE_MIB}M')
        disks = {
            'bare': (bare, 'raw'),
            'volume': (volume.device, 'raw'),
            'qcow2': (file, 'qcow2'),
        }
        qemu_io.compare(bench, disks, rounds=61, scale=8)


def in_the_rig(bench):
    host = mirrors.Host('/var/tmp/host')
    host.write_groups(**{mirrors.GROUP: ('RAW', ['vd[bc]'])})
    mirror = host.create(2, SIZE_MIB * MIB)
    disks = {'bare': ('/dev/vda', 'raw'), 'mirror': (mirror.device, 'raw')}
    qemu_io.compare(bench, disks, rounds=7, scale=8)


def measure(bench):
    for part in bench.options.parts:
        if part == 'volume':
            on_loop_devices(bench)
        elif kernel.inside():
            in_the_rig(bench)
        else:
            sizes = [SIZE_MIB + 8] * 3
            places.rerun_in_kernel_rig(bench, '--only', part, disks_mib=sizes)
