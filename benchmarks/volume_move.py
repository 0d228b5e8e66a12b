"""A volume's move to another drive, beside virsh blockcopy and dd. Needs root.

    python benchmarks/volume_move.py

The drives are loop devices with direct I/O, the volume is full of random data,
and every target is zeroed beforehand. Our clock covers the whole move, but not
the start of Python. Contenders take turns, and each figure is a median. A
stall is the longest time between two of the guest's writes.
"""

import collections
import multiprocessing
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time

sys.path.append(str(pathlib.Path(__file__).parents[1]))

from nova_serials.groups import spec
from nova_serials.servers import links
from tests.rigs.drives import library
from tests.rigs.drives import loop_devices
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.drives.loop_devices import run
from tests.rigs.guests import bare_guest

ROUNDS = 5
SMALL_MIB, LARGE_MIB = 256, 4096
NOVA_SERIALS = pathlib.Path(sys.executable).with_name('nova-serials')
DD = ('dd', 'bs=4M', 'status=none', 'iflag=direct')
# The guest's own sectors are below this.
FILLED_FROM = 128


def watch(console, stop, longest):
    size, since = os.path.getsize(console), time.perf_counter()
    while not stop.wait(0.002):
        if (now := os.path.getsize(console)) != size:
            longest.value = max(longest.value, time.perf_counter() - since)
            size, since = now, time.perf_counter()


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def timed_with_stall(server, work):
    stop, longest = multiprocessing.Event(), multiprocessing.Value('d')
    arguments = (server.console, stop, longest)
    watcher = multiprocessing.Process(target=watch, args=arguments)
    watcher.start()
    try:
        seconds = timed(work)
        server.goes_on_writing()
    finally:
        stop.set()
        watcher.join()
    return seconds, longest.value


def move(host, server):
    code, _, said = host.cli('volume', 'move', server.volume)
    assert code == 0, said


def spare_beside(host, server):
    """Make a volume for a peer, on the drive that we would move to."""
    ours = library.volume(host.door, server.volume)
    return library.place(
        host.door, spec.VolumeSpec('spare', 'g', ours.size), avoid=ours.drives
    )


def block_copy(host, daemon, server):
    target = host.directory / 'links' / 'spare'
    links.point(str(target), spare_beside(host, server).device)
    figures = timed_with_stall(
        server,
        lambda: daemon.virsh(
            *('blockcopy', server.id, 'vda', target, '--blockdev'),
            *('--format=raw', '--reuse-external', '--transient-job'),
            *('--wait', '--pivot'),
        ),
    )
    server.stop()
    host.door.delete('spare')
    return figures


def dd(host, server):
    source, target = server.device, spare_beside(host, server).device

    def copy_and_read_back():
        run(*DD, f'if={source}', f'of={target}', 'oflag=direct', 'conv=fsync')
        run(*DD, f'if={target}', 'of=/dev/null')

    seconds = timed(copy_and_read_back)
    host.door.delete('spare')
    return seconds


def peak_mib(host, server):
    argv = (NOVA_SERIALS, 'volume', 'move', server.volume)
    command = subprocess.Popen(
        [*argv, f'--config-file={host.config_file}'], stdout=subprocess.DEVNULL
    )
    peak = 0
    # The resource usage of a child would count this process's pages too.
    while command.poll() is None:
        status = pathlib.Path(f'/proc/{command.pid}/status').read_text()
        peak = max(
            [peak, *map(int, status.partition('VmHWM:')[2].split()[:1])]
        )
        time.sleep(0.01)
    assert command.returncode == 0
    host.groups.apply()
    return peak / 1024


def filled(host, daemon, mib):
    server = bare_guest.Server(host, daemon, 'g', mib, os.urandom(96 * MIB))
    for offset in range(FILLED_FROM, mib, 64):
        loop_devices.write(server.device, os.urandom(64 * MIB), offset * MIB)
    return server


def measure(host, daemon):
    samples = collections.defaultdict(list)
    for mib in (SMALL_MIB, LARGE_MIB):
        server = filled(host, daemon, mib)
        server.start()
        samples['live memory', mib].append(peak_mib(host, server))
        server.stop()
        samples['idle memory', mib].append(peak_mib(host, server))
        if mib == SMALL_MIB:
            host.door.delete(server.volume)
    for _ in range(ROUNDS):
        server.start()
        seconds, stall = timed_with_stall(server, lambda: move(host, server))
        samples['live'].append(seconds)
        samples['live stall'].append(stall)
        assert server.compare()[1]
        host.groups.apply()
        server.stop()
        server.start()
        seconds, stall = block_copy(host, daemon, server)
        samples['virsh'].append(seconds)
        samples['virsh stall'].append(stall)
        samples['idle'].append(timed(lambda: move(host, server)))
        host.groups.apply()
        samples['dd'].append(dd(host, server))
    return samples


def report(samples):
    median = {key: statistics.median(each) for key, each in samples.items()}

    def line(title, key):
        spread = f'({min(samples[key]):.2f} to {max(samples[key]):.2f})'
        print(f'  {title:28}{median[key]:6.2f} s {spread}')

    print(f'Under a running guest, {LARGE_MIB} MiB')
    line('volume move', 'live')
    line('virsh blockcopy', 'virsh')
    print(f'  ratio of the rates {median["virsh"] / median["live"]:.2f}')
    line('stall, volume move', 'live stall')
    line('stall, virsh blockcopy', 'virsh stall')
    print('Idle')
    line('volume move', 'idle')
    line('dd, read back', 'dd')
    print(f'  ratio of the times {median["idle"] / median["dd"]:.2f}')
    print(f'Peak memory, with {SMALL_MIB} and with {LARGE_MIB} MiB')
    for kind in ('live memory', 'idle memory'):
        small, large = median[kind, SMALL_MIB], median[kind, LARGE_MIB]
        print(
            f'  {kind:28}{small:6.1f} MiB {large:6.1f} MiB   '
            f'ratio {large / small:.2f}'
        )


def main():
    if sys.argv[1:]:
        sys.exit(__doc__)
    with (
        tempfile.TemporaryDirectory(dir='/var/tmp') as directory,
        loop_devices.Host(directory) as host,
    ):
        for disk in host.make_group('g', 'RAW', *[LARGE_MIB + 8] * 2):
            # Or a read from the drive would be one from its file's page cache.
            run('losetup', '--direct-io=on', disk)
        with bare_guest.daemon_for(host) as daemon:
            report(measure(host, daemon))


if __name__ == '__main__':
    main()
