"""The longest write stall in a removal, beside bare mdadm's.

It runs in the kernel rig. A real-time process writes 4 KiB blocks, direct and
synchronous, to a new three-way mirror, and a sample is its slowest write while
one replica is taken out. The peers take turns. Before that a member of a
two-way mirror is failed under ``replica watch`` with ``on_quorum_loss =
pause``.
"""

import contextlib
import itertools
import multiprocessing
import os
import subprocess
import time

from benchmarks.harness import places
from nova_serials.host.devices import mdadm
from tests.rigs.drives import library
from tests.rigs.drives import loop_devices
from tests.rigs.guests import writer
from tests.rigs.kernel import kernel
from tests.rigs.kernel import mirrors

_PAUSE = 0.002


@contextlib.contextmanager
def writing(device):
    """Yield a list, which ends up with the time of each acknowledgement."""
    ours, theirs = multiprocessing.Pipe()
    noted = []

    def acknowledge(count):
        noted.append(time.time())
        if count == 20:
            theirs.send('warm')
        return not theirs.poll(_PAUSE)

    def write():
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
        writer.write_forever(device, acknowledge)
        theirs.send(noted)

    child = multiprocessing.get_context('fork').Process(target=write)
    child.start()
    ours.recv()
    try:
        yield noted
    finally:
        ours.send('stop')
        noted += ours.recv()
        child.join()
    assert not writer.lost(writer.read(device), len(noted))


def with_us(host, found, replica, device):
    host.sets.remove(found.name, replica.id)


def with_mdadm(host, found, replica, device):
    loop_devices.run('mdadm', found.device, '--fail', device)
    removal = ['mdadm', found.device, '--remove', device]
    while subprocess.run(removal, capture_output=True).returncode:
        time.sleep(0.02)
    loop_devices.run('mdadm', '--grow', found.device, '--raid-devices=2')


def with_nothing(host, found, replica, device):
    time.sleep(1)


def stall(host, remove):
    found = host.create(3)
    replica = found.status.replicas[0]
    device = library.volume(host.door, replica.volume).device
    with writing(found.device) as times:
        start = time.time()
        remove(host, found, replica, device)
        time.sleep(0.1)
    host.door.delete('v')
    pairs = itertools.pairwise(times)
    return max(b - a for a, b in pairs if b > start) - _PAUSE


def window(host, watcher):
    """Return the seconds from a failure to its event, and to the pause."""
    found = host.create(2)
    member = mdadm.read(found.array).members[0].name
    with writing(found.device) as times:
        time.sleep(2)
        failed = time.time()
        mdadm.fail(found.array, member)
        mirrors.next_event(watcher, 'Paused')
        recorded = time.time()
        time.sleep(0.5)
        resumed = time.time()
        host.door.resume_writes(['v'])
    host.door.delete('v')
    last = max(moment for moment in times if moment < resumed)
    return recorded - failed, max(last - failed, 0)


def in_the_rig(bench):
    host = mirrors.Host('/var/tmp/benchmark', on_quorum_loss='pause')
    with mirrors.watching(host) as watcher:
        for _ in range(1 + bench.rounds(9)):
            event, last = window(host, watcher)
            bench.add(failure_to_event=event, failure_to_last_write=last)
    # The first round waits for the watcher to start.
    bench.drop_warm_up()
    for _ in range(bench.rounds(9)):
        bench.add(
            stall=stall(host, with_us),
            mdadm=stall(host, with_mdadm),
            no_removal=stall(host, with_nothing),
        )
    bench.compare('stall', 'mdadm')
    for name, samples in bench.samples.items():
        bench.report_medians(name)
        bench.report(f'{name}_worst_seconds', max(samples))


def measure(bench):
    if kernel.inside():
        in_the_rig(bench)
    else:
        places.rerun_in_kernel_rig(bench, disks_mib=[16] * 3)
