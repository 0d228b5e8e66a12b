"""The rates of disks under ``qemu-img bench``, with a guest's options."""

import json
import random
import re

from tests.rigs.drives.loop_devices import MIB
from tests.rigs.drives.loop_devices import run

SIZE_MIB = 256
FILTER = 'copy-on-read'
#: The size of a request, and whether it writes.
LOADS = {
    'small_reads': (4096, False),
    'small_writes': (4096, True),
    'large_reads': (MIB, False),
    'large_writes': (MIB, True),
}


def seconds(path, image_format, size, write, scale, spread=False):
    count = (40_000 if size < MIB else 1024) // scale
    step = size * (SIZE_MIB * MIB // (count * size) if spread else 1)
    said = run(
        *('qemu-img', 'bench', '-f', image_format),
        *('-t', 'none', '-i', 'native'),
        *('-d', 16, '-c', count, '-s', size, '-S', step),
        *['-w', '--pattern=7'] * write,
        path,
    )
    return float(re.search(r'completed in ([0-9.]+)', said)[1])


def behind_the_filter(options):
    """Name a disk as a guest has it before QEMU 10, with copy_on_read."""
    node = options | {'file': options['file'] | {'aio': 'native'}}
    # It may write while it reads.
    top = {'driver': FILTER, 'file': node, 'read-only': False}
    return f'json:{json.dumps(top)}'


def compare(bench, disks, rounds, scale, spread=False, reads=1):
    """Report each disk's rates over the first's. A disk is a path and format.

    There are many short rounds, since the drive's own speed drifts. With
    ``spread``, a round's requests lie all over the data, and not side by side.
    A round measures each load that reads ``reads`` times.
    """
    for disk in disks.values():
        seconds(*disk, MIB, True, 4)
    peer, *others = disks
    cases = {load: bench.case(load) for load in LOADS}
    order = random.Random(0)
    turns = [
        load
        for load, (_, write) in LOADS.items()
        for _ in range(1 if write else reads)
    ]
    for _ in range(bench.rounds(rounds)):
        for load in turns:
            times = {
                name: seconds(*disks[name], *LOADS[load], scale, spread)
                for name in order.sample(list(disks), len(disks))
            }
            cases[load].add(
                **{name: times[peer] / times[name] for name in others}
            )
    for case in cases.values():
        case.report_medians(*others, unit=f'rate_vs_{peer}')
