"""A small synchronous writer beside three guests that flood its drive.

Nova's services run in this process, with real libvirt and emulated Linux
guests. The drive writes 4 KiB 400 times a second, and a larger write or a
discard counts by its size. Its reads and flushes are free. The groups file
gives 0.8 of that, and each guest's disk has a fifth of the drive's room.

The writer writes 8 KiB and calls fdatasync, 20 times a second. That gives its
p99. Then it writes flat out, which gives the part of its share that it gets.
"drive_busy" is the part of the drive's rate that was used meanwhile.

"floods" are writes of 4 KiB, 16 at a time. "drain" and "erase" add the host's
work to those: a fifth guest's disk moves onto the drive, and then that move is
cancelled and its copy erased. "large" is one write of 1 MiB at a time, and
"discards" four of 64 KiB.

The peer is stock Nova's raw files, in ext4 on a drive of the same kind. The
driver leaves such disks to Nova's own code. The peer has no drain and no
erase, so those two are compared with its floods.
"""

import tests.rigs.guests.real_guests  # noqa: F401

# isort: split

import contextlib
import os
import subprocess
import time

from benchmarks.harness import figures
from benchmarks.harness import places
from nova_serials.host import sysfs
from tests.groupguests import rig
from tests.rigs.drives import loop_devices
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.guests import churn
from tests.rigs.guests import load

NEEDS = ('root',)
UNIT = 4096
DRIVE_IOPS = 400
KEYS = {'iops': 320, 'bandwidth': '1280K'}
DISK_MIB = 1024
WRITES_A_SECOND = 20
LOADS = {
    'alone': ('stop',),
    'floods': ('write', UNIT, 16),
    'large': ('write', MIB, 1),
    'discards': ('discard', 64 << 10, 4),
}


class Drive:
    """A slow drive with its guests, of which the first is the writer."""

    def __init__(self, bench, host, disk):
        self._bench, self._host, self.disk = bench, host, disk
        self.guests = []

    def boot(self, stack, specs):
        flavor = self._host.flavor(specs, swap=DISK_MIB)
        self.guests.append(load.Guest(self._host, flavor))
        stack.callback(self.guests[-1].close)
        return self.guests[-1]

    def fill(self):
        for guest in self.guests:
            guest.wait_for_boot()
            guest.ask('fill')

    def throttle(self, iops=DRIVE_IOPS):
        self._host.drives.slow[self.disk].throttle(iops * UNIT)

    def load(self, name):
        for guest in self.guests[1:4]:
            guest.tell(*LOADS[name])
        for guest in self.guests[1:4]:
            guest.answer()
        time.sleep(1)

    def _bytes(self):
        stat = sysfs.read(sysfs.BLOCK, os.path.basename(self.disk), 'stat')
        written, discarded = (int(stat.split()[n]) for n in (6, 13))
        return (written + discarded) * 512

    def measure(self, case, share=None):
        """Return the writer's p99."""
        writer, size = self.guests[0], self._bench.size
        began, before = time.monotonic(), self._bytes()
        took = writer.ask('sync', WRITES_A_SECOND, size(15, 3))
        rate = (self._bytes() - before) / (time.monotonic() - began)
        p99 = figures.percentile(took, 99)
        case.report('median_ms', figures.percentile(took, 50) * 1000)
        case.report('p99_ms', p99 * 1000, f'(of {len(took)} writes)')
        case.report('drive_busy', rate / (DRIVE_IOPS * UNIT))
        if share:
            took = writer.ask('sync', 0, size(5, 2))
            case.report('rate_of_share', 2 * len(took) / sum(took) / share)
        return p99


def set_keys(host, drive, disks, keys):
    """Slow the drive and give shares, or lift both. Return the writer's."""
    drive.throttle(0)
    group = {'name': 'fast', 'policy': 'RAW', 're': disks}
    host.drives.write_selector([group | keys])

    def have_followed():
        return all(
            ('<iotune>' in host.daemon.virsh('dumpxml', guest.server.id))
            == bool(keys)
            for guest in drive.guests
        )

    rig.wait_for('the limits', have_followed)
    drive.throttle(DRIVE_IOPS * bool(keys))
    shares = host.drives.door.overview().division().volumes
    writer = drive.guests[0].server.id
    return next((shares[name].iops for name in shares if writer in name), 0)


def with_shares(bench, host, disks):
    drive, p99 = Drive(bench, host, disks[0]), {}
    specs = {'disk_group:swap': 'fast'}

    def measure(name):
        p99[name] = drive.measure(bench.case(name), share)

    def measure_beside(name, state):
        def is_busy():
            return state in dict(host.drives.states()).values()

        rig.wait_for(f'the {name} to begin', is_busy)
        time.sleep(3)
        measure(name)
        assert is_busy(), f'The {name} had ended already'

    with contextlib.ExitStack() as stack:
        # Or the end of a failed run would wait for the slow drive.
        stack.callback(drive.throttle, 0)
        with host.cordoned(disks[1]):
            for _ in range(4):
                drive.boot(stack, specs)
        with (
            host.cordoned(disks[0]),
            host.setting('libvirt', hw_disk_discard=None),
        ):
            drive.boot(stack, specs)
        drive.fill()
        share = set_keys(host, drive, disks, KEYS)
        for name in 'alone', 'floods':
            drive.load(name)
            measure(name)

        argv = host.arguments('group', 'drain', disks[1])
        with subprocess.Popen([places.NOVA_SERIALS, *argv]) as command:
            try:
                measure_beside('drain', 'copy')
            except BaseException:
                drive.throttle(0)
                raise
            finally:
                command.terminate()
        measure_beside('erase', 'erasing')

        drive.load('alone')
        set_keys(host, drive, disks, {})
        host.wait_for_volumes(len(drive.guests))
        set_keys(host, drive, disks, KEYS)
        for name in 'large', 'discards':
            drive.load(name)
            measure(name)
        set_keys(host, drive, disks, {})
    host.delete_servers()
    return p99


@contextlib.contextmanager
def mounted(disk, home):
    home.mkdir()
    # Or the kernel would zero the inode tables during the measurement.
    loop_devices.run('mkfs.ext4', '-qElazy_itable_init=0', disk)
    loop_devices.run('mount', disk, home)
    try:
        yield home
    finally:
        loop_devices.run('umount', '--lazy', home)


def on_raw_files(bench, host, disk, home):
    drive, p99 = Drive(bench, host, disk), {}
    with contextlib.ExitStack() as stack:
        stack.enter_context(host.setting(None, instances_path=str(home)))
        stack.enter_context(host.setting('libvirt', images_type='raw'))
        stack.callback(host.delete_servers)
        stack.callback(drive.throttle, 0)
        for _ in range(4):
            drive.boot(stack, {})
        drive.fill()
        loop_devices.run('sync', '--file-system', home)
        drive.throttle()
        for name in 'floods', 'large', 'discards':
            drive.load(name)
            p99[name] = drive.measure(bench.case('stock', name))
    return p99


def measure(bench):
    # Before Nova's fixtures replace $HOME, and with it the cache.
    churn.image('load')
    with places.loop_host() as drives:
        room = 5 * DISK_MIB + 2
        disks = [drives.add_disk(room, slow=slow) for slow in (True, False)]
        files = drives.add_disk(10 * DISK_MIB, slow=True)
        drives.write_groups(fast=('RAW', disks))
        assert not drives.groups.apply().failures
        with (
            # libvirtd may not see what is mounted after it has started.
            mounted(files, drives.directory / 'stock') as home,
            rig.running(drives) as host,
            host.setting('libvirt', hw_disk_discard='unmap'),
        ):
            ours = with_shares(bench, host, disks)
            stock = on_raw_files(bench, host, files, home)
    for name in 'drain', 'erase', 'large', 'discards':
        peer = stock.get(name, stock['floods'])
        bench.report(f'{name}_p99_vs_stock', ours[name] / peer)
    bench.report('p99_vs_stock', ours['floods'] / stock['floods'])
    bench.report('rate_of_share', bench.figures['floods_rate_of_share'])
