"""How long a resize keeps a guest off, beside stock Nova with raw files.

The cloud of the tests resizes a server from one of its two hosts to the other,
and adds only memory. The guest is an emulated Linux that writes all the time
and obeys the power button. Its root disk is full of random data, but for about
110 MiB. The downtime runs from QEMU's event for the power-off to that for the
next start, and each figure is a median.

All contenders use the same SSH, the same drive, and a link that is shaped to
1 Gbit/s. That is about what one hard disk does, and two cores can still fill
it. A faster link shortens stock Nova's downtime, and leaves ours as it is.
sshd refuses the compression that stock Nova asks for, which would keep it far
below the link's rate on such data.

Stock Nova goes first, since the hosts must restart to change their driver.
"stopped" is the resize of a stopped server, whose disks go as a stream.
"""

import base64
import collections
import contextlib
import os
import pathlib
import re
import subprocess
import tempfile

from benchmarks.harness import figures
from benchmarks.harness import places
from nova_serials.flavors import flavor_specs
from tests.rigs.cloud import deployment
from tests.rigs.cloud import node
from tests.rigs.cloud import server as servers
from tests.rigs.drives import loop_devices
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.guests import diarist
from tests.rigs.guests import tiny_guest

NEEDS = ('root', 'cloud')
STOCK = {
    'DEFAULT': {
        'compute_driver': 'libvirt.LibvirtDriver',
        # Else a resize turns the file into qcow2, and still starts it as raw.
        'use_cow_images': 'false',
    },
    'libvirt': {'images_type': 'raw'},
}
OURS = {'DEFAULT': {'compute_driver': 'serials.LibvirtDriver'}}
PIECE = 16 * MIB


def add_options(parser):
    parser.add_argument(
        '--mbit', type=int, default=1000, help="the link's rate, in Mbit/s"
    )


class Server(servers.Server):
    """It has a full root disk of so many GiB, on a group or in a file."""

    def __init__(self, cloud, image, gib, specs):
        self._cloud = cloud
        specs = specs and flavor_specs.parse(specs, gib, 0, 0).specs()
        self._flavors = [
            cloud.client.create_flavor(
                os.urandom(4).hex(),
                tiny_guest.MEMORY_MB + more,
                gib,
                specs=specs,
            )
            for more in (0, 16)
        ]
        script = base64.b64encode(diarist.script().encode()).decode()
        super().__init__(
            cloud.client, 'guest', image, self._flavors[0], user_data=script
        )
        self.wait()
        self._fill(gib)

    def _fill(self, gib):
        """The guest never touches these parts."""
        host, noise = self._cloud.hosts[self.host], os.urandom(PIECE)
        listed = host.libvirtd.virsh('domblklist', self.id)
        path = host.run('realpath', re.search(r'vda +(\S+)', listed)[1])
        with host.path(path.stdout.strip()).open('r+b', 0) as disk:
            for at in (*range(3, 12), *range(16, gib * 64)):
                os.pwrite(disk.fileno(), noise, at * PIECE)
            os.fsync(disk.fileno())

    def resize(self):
        self._flavors.reverse()
        self.act('resize', {'flavorRef': self._flavors[0]}, 'VERIFY_RESIZE')

    def downtime(self):
        # Each resize begins a new console log.
        node.wait_until(lambda: 'wrote' in self.console(), 'a write')
        with qemu_events(self._cloud) as times:
            self.resize()
        self.act('confirmResize')
        # A second boot, which is shut down too, counts as downtime.
        return max(times['RESUME']) - min(times['SHUTDOWN'])


@contextlib.contextmanager
def qemu_events(cloud):
    """Yield a dict that gets the times of each event, on either host."""
    times = collections.defaultdict(list)
    with tempfile.TemporaryFile('a+') as log:
        with contextlib.ExitStack() as stack:
            for host in cloud.hosts.values():
                virsh = ('stdbuf', '-oL', 'virsh', '-c', host.libvirtd.uri)
                argv = [*virsh, 'qemu-monitor-event', '--loop']
                child = stack.enter_context(subprocess.Popen(argv, stdout=log))
                stack.callback(child.terminate)
            yield times
        log.seek(0)
        for name, at in re.findall(r'event (\w+) at ([\d.]+)', log.read()):
            times[name].append(float(at))


@contextlib.contextmanager
def peaks(cloud, case):
    """Sample the larger peak of the two nova-computes during the block."""
    pids = [
        f'{host.pid}/root/proc/{pid_of(host, "nova-compute")}'
        for host in cloud.hosts.values()
    ]
    for pid in pids:
        pathlib.Path(f'/proc/{pid}/clear_refs').write_text('5')
    yield
    case.add(peak=max(map(figures.peak_mib, pids)))


def add_group(stack, host, gib):
    drives = stack.enter_context(loop_devices.Host(host.directory / 'drives'))
    drive = drives.add_disk(gib * 1024 + 64)
    places.use_direct_io(drive)
    drives.write_groups(fast=('RAW', [drive]))
    options = drives.options
    del options['lock_path']
    options['devices'] = ','.join(options['devices'])
    host.configure({'disk_groups': options})
    host.restart('nova-compute')


def shape_link(host, mbit):
    host.run(
        *('tc', 'qdisc', 'add', 'dev', 'eth0', 'root', 'tbf'),
        *('rate', f'{mbit}mbit', 'burst', '1mb', 'latency', '20ms'),
    )
    with host.path('/etc/ssh/sshd_config').open('a') as file:
        file.write('Compression no\n')
    host.run('kill', '-HUP', pid_of(host, 'sshd'))


def pid_of(host, service):
    """Return its id inside the host."""
    return (host.directory / f'{service}.pid').read_text().strip()


def run(cloud, case, server, rounds):
    for _ in range(rounds):
        with peaks(cloud, case):
            case.add(downtime=server.downtime())
    case.report_medians('downtime')
    case.report_medians('peak', unit='mib')


def measure(bench):
    small, large = bench.size((2, 20), (1, 2))
    rounds, grouped = bench.rounds(3), {'disk_group:root': 'fast'}
    stock, ours, tenfold, stopped = map(
        bench.case, ('stock', 'ours', 'ours_at_10x', 'stopped')
    )
    with contextlib.ExitStack() as stack:
        directory = stack.enter_context(places.scratch())
        os.chmod(directory, 0o711)
        cloud = deployment.Cloud(f'{directory}/cloud')
        # The drives go after the cloud that has them open.
        drives = stack.enter_context(contextlib.ExitStack())
        cloud.up(dict.fromkeys(cloud.hosts, STOCK))
        stack.callback(cloud.down)
        for host in cloud.hosts.values():
            shape_link(host, bench.options.mbit)
        image = cloud.client.create_image(
            'patient', tiny_guest.image(), os_shutdown_timeout='60'
        )

        server = Server(cloud, image, small, {})
        run(cloud, stock, server, rounds)
        server.delete()

        for host in cloud.hosts.values():
            host.configure(OURS)
            add_group(drives, host, large)
        server = Server(cloud, image, small, grouped)
        run(cloud, ours, server, rounds)
        server.act('os-stop', status='SHUTOFF')
        with peaks(cloud, stopped):
            stopped.time('resize', server.resize)
        stopped.report_medians('resize')
        stopped.report_medians('peak', unit='mib')
        server.delete()

        run(
            cloud,
            tenfold,
            Server(cloud, image, large, grouped),
            max(rounds - 1, 1),
        )
    downtime = ours.median('downtime')
    bench.report('downtime_vs_stock', downtime / stock.median('downtime'))
    bench.report('downtime_at_10x', tenfold.median('downtime') / downtime)
    bench.report('peak_at_10x', tenfold.median('peak') / ours.median('peak'))
