"""Waits for the host's lock, with 20 processes at work.

Each process creates and deletes volumes on one RAW group of loop devices. The
peer is a lock that is polled with growing pauses, and has no queue.
"""

import contextlib
import multiprocessing
import statistics
import time
from unittest import mock

from benchmarks.harness import places
from nova_serials.groups import spec
from nova_serials.host import retry
from nova_serials.host.locking import host_lock
from tests.rigs.drives import loop_devices

NEEDS = ('root',)
VOLUMES_EACH = 5


def polled(lease):
    return retry.until(lease._begin, None)


def work(door, wait, number, start, results):
    waits = []

    def timed(lease):
        began = time.perf_counter()
        try:
            return wait(lease)
        finally:
            waits.append(time.perf_counter() - began)

    start.wait()
    with mock.patch.object(host_lock.Lease, 'wait', timed):
        for _ in range(VOLUMES_EACH):
            door.ensure(spec.VolumeSpec(f'v{number}', 'g', loop_devices.MIB))
            door.delete(f'v{number}')
    results.put(waits)


def waits_of(door, wait, processes):
    context = multiprocessing.get_context('fork')
    start, results = context.Barrier(processes), context.Queue()
    workers = [
        context.Process(target=work, args=(door, wait, n, start, results))
        for n in range(processes)
    ]
    with contextlib.ExitStack() as stack:
        for worker in workers:
            worker.start()
            # None may still work once the drives are detached.
            stack.callback(worker.join)
            stack.callback(worker.kill)
        return [each for _ in workers for each in results.get(timeout=600)]


def measure(bench):
    with places.loop_host() as host:
        host.make_group('g', 'RAW', *[64] * 4)
        host.groups.erase_free_space()
        for name, wait in (
            ('in_order', host_lock.Lease.wait),
            ('polled', polled),
        ):
            case = bench.case(name)
            for _ in range(bench.rounds(1)):
                waits = waits_of(host.door, wait, bench.size(20, 3))
                case.add(worst=max(waits), mean=statistics.mean(waits))
            case.compare('worst', 'mean')
