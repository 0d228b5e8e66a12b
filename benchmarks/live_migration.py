"""What a live migration sends of a disk that is a tenth full.

Our driver migrates a writing guest between two daemons of libvirt 11.3, with
QEMU 10. The count has all of the network's traffic, the guest's 32 MiB of
memory included. The peer is the same migration without zero detection.
"""

from tests.rigs.guests import migrating  # isort: skip

import concurrent.futures
import contextlib
import os
from unittest import mock

from benchmarks.harness import figures
from nova_serials.virt.grouped.live import zeros
from tests.rigs.drives import loop_devices
from tests.rigs.drives.loop_devices import MIB

NEEDS = ('root',)
# The guest's own sectors are below this.
FILLED_FROM = 128


def qemu_peak(daemon):
    """Return 0 if the daemon has no guest."""
    with contextlib.suppress(OSError):
        for file in daemon.directory.glob('run/libvirt/qemu/instance-*.pid'):
            return figures.peak_mib(int(file.read_text()))
    return 0


def migrate(hosts, gib):
    """Return the part of the size that was sent, and QEMU's peak memory."""
    mib = gib << 10
    with (
        hosts.server(gib) as (server_id, root),
        hosts.target(mib) as target,
        hosts.destination() as there,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        # In pieces all over the disk, as a file system leaves its data.
        for piece in range(count := round(mib / 10)):
            offset = FILLED_FROM + piece * (mib - FILLED_FROM) // count
            loop_devices.write(root, os.urandom(MIB), offset * MIB)
        sent, peak = pool.submit(hosts.migrate, server_id, there, target), 0
        while concurrent.futures.wait([sent], 0.05).not_done:
            peak = max(peak, qemu_peak(hosts.source), qemu_peak(there))
        return sent.result() / (mib * MIB), peak


def measure(bench):
    small, large = bench.size((1, 8), (1, 2))
    qemu, driver = bench.case('qemu_peak'), bench.case('driver_peak')
    with migrating.hosts(large << 10) as hosts:
        with mock.patch.object(zeros, 'migrating', lambda *given: given[-1]):
            without, _ = migrate(hosts, small)
        for name, gib in ('small', small), ('large', large):
            sent, peak = migrate(hosts, gib)
            bench.add(sent=sent)
            qemu.add(**{name: peak})
            driver.add(**{name: figures.peak_mib()})
    bench.report('sent_of_size', max(bench.samples['sent']))
    bench.report('sent_of_size_without_detection', without)
    for case in qemu, driver:
        case.compare('large', 'small', unit='mib')
