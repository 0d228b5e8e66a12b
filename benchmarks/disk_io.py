"""A grouped volume's I/O beside its bare drive and Nova's qcow2. Needs root.

    python benchmarks/disk_io.py

qemu-img bench runs with the options that the domain's XML gives QEMU. The
drive is a loop device with direct I/O, and the qcow2 file is in the same
directory. Every block is written once beforehand. Contenders take turns, and
each figure is the median of the rounds' ratios. With "--mirror" it runs in the
kernel rig, for md.
"""

import collections
import contextlib
import json
import operator
import os
import pathlib
import random
import re
import statistics
import sys
import tempfile

sys.path.append(str(pathlib.Path(__file__).parents[1]))

from nova_serials.groups import spec
from nova_serials.host import sysfs
from tests.rigs.drives import loop_devices
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.drives.loop_devices import run
from tests.rigs.kernel import kernel
from tests.rigs.kernel import mirrors

SIZE_MIB = 256
FILTER = 'copy-on-read'
#: The size of a request, and whether it writes.
LOADS = [(size, write) for size in (4096, MIB) for write in (False, True)]


def seconds(path, image_format, size, write, scale):
    count = (40_000 if size < MIB else 1024) // scale
    said = run(
        *('qemu-img', 'bench', '-f', image_format),
        *('-t', 'none', '-i', 'native'),
        *('-d', 16, '-c', count, '-s', size, *['-w', '--pattern=7'] * write),
        path,
    )
    return float(re.search(r'completed in ([0-9.]+)', said)[1])


def behind_the_filter(options):
    """Name a disk as a guest has it before QEMU 10, with copy_on_read."""
    node = options | {'file': options['file'] | {'aio': 'native'}}
    # It may write while it reads.
    top = {'driver': FILTER, 'file': node, 'read-only': False}
    return f'json:{json.dumps(top)}'


def compare(contenders, rounds, scale):
    """Many short rounds, since the drive's own speed drifts."""
    samples = collections.defaultdict(list)
    for path, image_format in contenders.values():
        seconds(path, image_format, MIB, True, 4)
    order = random.Random(0)
    for _ in range(rounds):
        for load in LOADS:
            turns = order.sample(list(contenders.items()), len(contenders))
            for name, disk in turns:
                samples[name, load].append(seconds(*disk, *load, scale))
    bare, *others = contenders
    for load in LOADS:
        size, write = load
        ratios = {
            n: map(operator.truediv, samples[bare, load], samples[n, load])
            for n in others
        }
        rates = (f'{n} {statistics.median(ratios[n]):.2f}' for n in others)
        kind = 'writes' if write else 'reads'
        print(f'{size >> 10:4} KiB {kind:6}  {", ".join(rates)}')


def on_loop_devices(directory):
    with loop_devices.Host(directory) as host, contextlib.ExitStack() as stack:
        (drive,) = host.make_group('g', 'RAW', SIZE_MIB + 2)
        run('losetup', '--direct-io=on', drive)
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
        file = os.path.join(directory, 'disk')
        run('qemu-img', 'create', '-f', 'qcow2', file, f'{SIZE_MIB}M')
        compare(
            {
                'bare': (bare, 'raw'),
                'volume': (volume.device, 'raw'),
                'qcow2': (file, 'qcow2'),
            },
            rounds=61,
            scale=8,
        )


def in_the_rig():
    host = mirrors.Host('/var/tmp/host')
    host.write_groups(**{mirrors.GROUP: ('RAW', ['vd[bc]'])})
    mirror = host.create(2, SIZE_MIB * MIB)
    compare(
        {'bare': ('/dev/vda', 'raw'), 'mirror': (mirror.device, 'raw')},
        rounds=7,
        scale=8,
    )


def main():
    if kernel.inside():
        return in_the_rig()
    if sys.argv[1:] not in ([], ['--mirror']):
        sys.exit(__doc__)
    print("Rates, as a ratio to the bare drive's")
    with tempfile.TemporaryDirectory(dir='/var/tmp') as directory:
        if not sys.argv[1:]:
            return on_loop_devices(directory)
        disks = [
            kernel.Disk.blank(f'{directory}/{name}', (SIZE_MIB + 8) * MIB)
            for name in 'abc'
        ]
        with kernel.Machine(disks) as machine:
            script = os.path.abspath(__file__)
            print(machine.run(['python', script], timeout=1800).stdout, end='')


if __name__ == '__main__':
    main()
