"""Disk groups beside the bare tools, in one run. Needs root.

    python benchmarks/disk_groups.py [scan] [raw] [lvm]

"scan" reads 64 loop disks with 1,000 volumes, and a tenth of that. "raw" and
"lvm" time a create and a delete; "lvm" boots the kernel rig if this kernel has
no device-mapper. Contenders take turns, and each figure is a median.
"""

import collections
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time
from unittest import mock

sys.path.append(str(pathlib.Path(__file__).parents[1]))

from nova_serials.groups import spec
from nova_serials.groups.policies.lvm import lvmtags
from tests.rigs.drives import library
from tests.rigs.drives import loop_devices
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.drives.loop_devices import run
from tests.rigs.kernel import kernel

ROUNDS = 7
VOLUME_MIB = 256
SFDISK = ('sfdisk', '-q', '--no-reread', '--no-tell-kernel')


class Stopwatch:
    def __init__(self):
        self.samples = collections.defaultdict(list)

    def time(self, name, function, *args):
        start = time.perf_counter()
        result = function(*args)
        self.samples[name].append(time.perf_counter() - start)
        return result

    def __getitem__(self, name):
        return statistics.median(self.samples[name]) * 1000

    def report(self, name, peer):
        print(
            f'  {name:34}{self[name]:7.0f} ms   bare {self[peer]:6.0f} ms   '
            f'ratio {self[name] / self[peer]:.2f}'
        )


def populate_lvm(host, disks, counts, new_name=None):
    """Make the volumes in one write: lvcreate would take minutes."""
    backup = host.directory / 'metadata'
    options = ('--devices', ','.join(disks), '--file', backup, 'g')
    run('vgcfgbackup', *options)
    volumes = ''.join(
        f'v{pv}-{at} {{ id = "{pv:016}{at:016}" segment_count = 1\n'
        'status = ["READ", "WRITE", "VISIBLE"] flags = []\n'
        f'tags = ["{lvmtags.NAME}{name}"]\n'
        'segment1 { start_extent = 0 extent_count = 1 type = "striped"\n'
        f'stripe_count = 1 stripes = ["pv{pv}", {at}] }} }}\n'
        for pv, count in enumerate(counts)
        for at in range(count)
        for name in [new_name() if new_name else f'v{pv}-{at}']
    )
    head = backup.read_text().rpartition('}')[0]
    backup.write_text(f'{head}logical_volumes {{\n{volumes}}}\n}}\n')
    run('vgcfgrestore', *options)


def probe(disks):
    for disk in disks:
        # On a physical volume sfdisk finds no table, and says so by failing.
        for argv in (['sfdisk', '--json', disk], ['blkid', '-p', disk]):
            subprocess.run(argv, capture_output=True)


def fill(host, policy, disk_count, volume_count, new_name=None):
    """Make the group "g". LVM_SYSTEM_DIR must be the host's directory."""
    (host.directory / 'lvm.conf').write_text('global { activation = 0 }')
    disks = [host.add_disk() for _ in range(disk_count)]
    counts = [
        len(range(n, volume_count, disk_count)) for n in range(disk_count)
    ]
    host.write_groups(g=(policy, disks))
    if policy == 'LVM':
        run('vgcreate', '--devices', ','.join(disks), '-s1m', 'g', *disks)
    assert not host.groups.apply().failures
    if policy == 'LVM':
        populate_lvm(host, disks, counts, new_name)
    else:
        for disk, count in zip(disks, counts, strict=True):
            loop_devices.populate(disk, count, new_name)
    return disks


def scan(directory, policy, disk_count, volume_count):
    with (
        loop_devices.Host(directory) as host,
        mock.patch.dict(os.environ, LVM_SYSTEM_DIR=str(host.directory)),
    ):
        disks = fill(host, policy, disk_count, volume_count)
        door = host.door
        watch = Stopwatch()
        name = f'{policy}, {disk_count} disks, {volume_count} volumes'
        for _ in range(ROUNDS):
            assert len(watch.time(name, library.volumes, door)) == volume_count
            watch.time('bare', probe, disks)
    watch.report(name, 'bare')
    return watch[name]


def scans(directory):
    print('Scan, beside sfdisk --json and blkid -p on each disk')
    for policy in ('RAW', 'LVM'):
        small = scan(directory, policy, 6, 94)
        large = scan(directory, policy, 64, 1000)
        print(f'  {64 / 6:.1f} times the size takes {large / small:.1f} times')


class BareRaw:
    def __init__(self, disk):
        self.disk = disk
        self.device = f'{disk}p1'
        run(*SFDISK, disk, stdin='label: gpt\n')

    def create(self):
        run(*SFDISK, '--append', self.disk, stdin=f',{VOLUME_MIB}M\n')
        run('partx', '--add', self.disk)

    def remove(self):
        run('partx', '--delete', self.disk)
        run(*SFDISK, '--delete', self.disk, 1)


class BareLvm:
    device = '/dev/bare/v'

    def __init__(self, disk):
        self.only = f'--devices={disk}'
        run('vgcreate', self.only, 'bare', disk)

    def create(self):
        run('lvcreate', self.only, '-Zn', f'-L{VOLUME_MIB}m', '-nv', 'bare')

    def remove(self):
        run('lvremove', self.only, '--yes', 'bare/v')


def volumes(directory, policy, bare_class):
    print(f'{policy} volume of {VOLUME_MIB} MiB')
    watch = Stopwatch()
    for _ in range(ROUNDS):
        with loop_devices.Host(directory) as host:
            ours, theirs = (host.add_disk(VOLUME_MIB + 8) for _ in range(2))
            host.write_groups(g=(policy, [ours]))
            host.groups.apply()
            one_round(watch, host.door, bare_class(theirs))
    watch.report('create, on space never used', 'create and erase')
    watch.report('create, after a delete', 'create')
    watch.report('delete, erasing included', 'erase and remove')


def one_round(watch, door, bare):
    def erase():
        run('blkdiscard', '--zeroout', '--force', bare.device)

    wanted = spec.VolumeSpec('v', 'g', VOLUME_MIB * MIB)
    volume = watch.time('create, on space never used', door.ensure, wanted)
    watch.time('create and erase', lambda: (bare.create(), erase()))
    for device in (volume.device, bare.device):
        loop_devices.write(device, b'x' * 16 * MIB)
    watch.time('delete, erasing included', door.delete, 'v')
    watch.time('erase and remove', lambda: (erase(), bare.remove()))
    watch.time('create, after a delete', door.ensure, wanted)
    watch.time('create', bare.create)
    # A group's directory in /dev would keep the next round from making it.
    door.delete('v')
    bare.remove()


def lvm_volumes(directory):
    if 'device-mapper' in pathlib.Path('/proc/misc').read_text():
        volumes(directory, 'LVM', BareLvm)
        return
    print('In the kernel rig, under emulation:')
    with kernel.Machine([]) as machine:
        argv = ['python', os.path.abspath(__file__), 'lvm']
        print(machine.run(argv, timeout=1800).stdout, end='')


def main():
    parts = {
        'scan': scans,
        'raw': lambda directory: volumes(directory, 'RAW', BareRaw),
        'lvm': lvm_volumes,
    }
    chosen = sys.argv[1:] or parts
    if set(chosen) - set(parts):
        sys.exit(__doc__)
    for name in chosen:
        with tempfile.TemporaryDirectory(dir='/var/tmp') as directory:
            parts[name](directory)


if __name__ == '__main__':
    main()
