"""A volume's move to another drive, beside virsh blockcopy and dd.

The drives are loop devices with direct I/O, the volume holds 4 GiB of random
data, and every target is erased beforehand. Our clock covers the whole move,
but not the start of Python. A stall is the longest time between two of the
guest's writes. Peak memory is also taken with a volume of 256 MiB.
"""

import os
import subprocess
import time

from benchmarks.harness import figures
from benchmarks.harness import places
from benchmarks.harness import stalls
from nova_serials.groups import spec
from nova_serials.servers import links
from tests.rigs.drives import library
from tests.rigs.drives import loop_devices
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.drives.loop_devices import run
from tests.rigs.guests import bare_guest

NEEDS = ('root',)
DD = ('dd', 'bs=4M', 'status=none', 'iflag=direct')
# The guest's own sectors are below this.
FILLED_FROM = 128


def move(host, server):
    code, _, said = host.cli('volume', 'move', server.volume)
    assert code == 0, said


def spare_beside(host, server):
    """Make a volume for a peer, on the drive that we would move to."""
    ours = library.volume(host.door, server.volume)
    return library.place(
        host.door, spec.VolumeSpec('spare', 'g', ours.size), avoid=ours.drives
    )


def block_copy(case, host, daemon, server):
    target = host.directory / 'links' / 'spare'
    links.point(str(target), spare_beside(host, server).device)
    stalls.time_with_stall(
        case,
        'virsh',
        server,
        lambda: daemon.virsh(
            *('blockcopy', server.id, 'vda', target, '--blockdev'),
            *('--format=raw', '--reuse-external', '--transient-job'),
            *('--wait', '--pivot'),
        ),
    )
    server.stop()
    host.door.delete('spare')


def dd(case, host, server):
    source, target = server.device, spare_beside(host, server).device

    def copy_and_read_back():
        run(*DD, f'if={source}', f'of={target}', 'oflag=direct', 'conv=fsync')
        run(*DD, f'if={target}', 'of=/dev/null')

    case.time('dd', copy_and_read_back)
    host.door.delete('spare')


def peak_mib(host, server):
    argv = (places.NOVA_SERIALS, 'volume', 'move', server.volume)
    command = subprocess.Popen(
        [*argv, f'--config-file={host.config_file}'], stdout=subprocess.DEVNULL
    )
    peak = 0
    # The resource usage of a child would count this process's pages too.
    while command.poll() is None:
        peak = max(peak, figures.peak_mib(command.pid))
        time.sleep(0.01)
    assert command.returncode == 0
    host.groups.apply()
    return peak


def filled(host, daemon, mib):
    server = bare_guest.Server(host, daemon, 'g', mib, os.urandom(96 * MIB))
    for offset in range(FILLED_FROM, mib, 64):
        loop_devices.write(server.device, os.urandom(64 * MIB), offset * MIB)
    return server


def compare(bench, host, daemon, sizes):
    live, idle = bench.case('live_peak'), bench.case('idle_peak')
    for name, mib in sizes.items():
        server = filled(host, daemon, mib)
        server.start()
        live.add(**{name: peak_mib(host, server)})
        server.stop()
        idle.add(**{name: peak_mib(host, server)})
        if name == 'small':
            host.door.delete(server.volume)
    for _ in range(bench.rounds(5)):
        server.start()
        stalls.time_with_stall(
            bench, 'live', server, lambda: move(host, server)
        )
        assert server.compare()[1]
        host.groups.apply()
        server.stop()
        server.start()
        block_copy(bench, host, daemon, server)
        bench.time('idle', move, host, server)
        host.groups.apply()
        dd(bench, host, server)
    bench.compare('live', 'virsh')
    bench.compare('live_stall', 'virsh_stall')
    bench.compare('idle', 'dd')
    for case in live, idle:
        case.compare('large', 'small', unit='mib')


def measure(bench):
    sizes = {'small': bench.size(256, 128), 'large': bench.size(4096, 192)}
    with places.loop_host() as host:
        drives = host.make_group('g', 'RAW', *[sizes['large'] + 8] * 2)
        places.use_direct_io(*drives)
        with bare_guest.daemon_for(host) as daemon:
            compare(bench, host, daemon, sizes)
