"""Waits for the host's lock, with 20 processes at work. Needs root.

    sudo python benchmarks/host_lock.py

Each process creates and deletes volumes on one RAW group of loop devices. The
peer is a lock that is polled with growing pauses, and has no queue.
"""

import multiprocessing
import pathlib
import statistics
import sys
import tempfile
import time
from unittest import mock

sys.path.append(str(pathlib.Path(__file__).parents[1]))

from nova_serials.groups import spec
from nova_serials.host import retry
from nova_serials.host.locking import turns
from tests.rigs.drives import loop_devices

PROCESSES = 20
VOLUMES_EACH = 5


def polled(turn):
    return retry.until(turn._begin, None)


def work(door, wait, number, start, results):
    waits = []

    def timed(turn):
        began = time.perf_counter()
        try:
            return wait(turn)
        finally:
            waits.append(time.perf_counter() - began)

    start.wait()
    with mock.patch.object(turns.Turn, 'wait', timed):
        for _ in range(VOLUMES_EACH):
            door.ensure(spec.VolumeSpec(f'v{number}', 'g', loop_devices.MIB))
            door.delete(f'v{number}')
    results.put(waits)


def measure(door, wait):
    context = multiprocessing.get_context('fork')
    start, results = context.Barrier(PROCESSES), context.Queue()
    workers = [
        context.Process(target=work, args=(door, wait, n, start, results))
        for n in range(PROCESSES)
    ]
    for worker in workers:
        worker.start()
    waits = [each for _ in workers for each in results.get(timeout=600)]
    for worker in workers:
        worker.join()
    return statistics.mean(waits), max(waits)


def main():
    with (
        tempfile.TemporaryDirectory(dir='/var/tmp') as directory,
        loop_devices.Host(directory) as host,
    ):
        host.write_groups(g=('RAW', [host.add_disk() for _ in range(4)]))
        host.groups.apply()
        host.groups.erase_free_space()
        for name, wait in (('in order', turns.Turn.wait), ('polled', polled)):
            mean, worst = measure(host.door, wait)
            print(
                f'{name:9} mean {mean * 1000:5.0f} ms   worst '
                f'{worst * 1000:5.0f} ms   ratio {worst / mean:.1f}'
            )


if __name__ == '__main__':
    main()
