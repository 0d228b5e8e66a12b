"""Disk groups beside the bare tools.

"scan" reads 64 loop disks with 1,000 volumes, and a tenth of that. "raw" and
"lvm" time a create and a delete; "lvm" boots the kernel rig if this kernel has
no device-mapper. Contenders take turns, and each figure is a median.
"""

import pathlib
import subprocess

from benchmarks.harness import filled_groups
from benchmarks.harness import places
from nova_serials.groups import spec
from tests.rigs.drives import library
from tests.rigs.drives import loop_devices
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.drives.loop_devices import run

NEEDS = ('root',)
PARTS = ('scan', 'raw', 'lvm')
VOLUME_MIB = 256
SFDISK = ('sfdisk', '-q', '--no-reread', '--no-tell-kernel')


def probe(disks):
    for disk in disks:
        # On a physical volume sfdisk finds no table, and says so by failing.
        for argv in (['sfdisk', '--json', disk], ['blkid', '-p', disk]):
            subprocess.run(argv, capture_output=True)


def scan(bench, policy, drives, volumes):
    case = bench.case(policy, drives, 'drives')
    with filled_groups.host(policy, drives, volumes) as host:
        door = host.door
        for _ in range(bench.rounds(7)):
            assert len(case.time('scan', library.volumes, door)) == volumes
            case.time('tools', probe, host.images)
    case.compare('scan', 'tools')
    return case.median('scan')


def scans(bench):
    sizes = bench.size([(6, 94), (64, 1000)], [(1, 2), (10, 20)])
    for policy in ('raw', 'lvm'):
        small, large = (scan(bench, policy, *size) for size in sizes)
        bench.report(f'{policy}_scan_at_10x', large / small)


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


def volumes(bench, policy, bare_class):
    steps = [bench.case(policy, step) for step in ('new', 'reused', 'written')]
    for _ in range(bench.rounds(7)):
        with places.loop_host() as host:
            ours, theirs = (host.add_disk(VOLUME_MIB + 8) for _ in range(2))
            host.write_groups(g=(policy.upper(), [ours]))
            host.groups.apply()
            one_round(host.door, bare_class(theirs), *steps)
    for case in steps:
        case.compare(*case.samples)


def one_round(door, bare, new, reused, written):
    """Create on new space, delete a volume with data, and create again."""

    def erase():
        run('blkdiscard', '--zeroout', '--force', bare.device)

    wanted = spec.VolumeSpec('v', 'g', VOLUME_MIB * MIB)
    volume = new.time('create', door.ensure, wanted)
    new.time('tools', lambda: (bare.create(), erase()))
    for device in (volume.device, bare.device):
        loop_devices.write(device, b'x' * 16 * MIB)
    written.time('delete', door.delete, 'v')
    written.time('tools', lambda: (erase(), bare.remove()))
    reused.time('create', door.ensure, wanted)
    reused.time('tools', bare.create)
    # A group's directory in /dev would keep the next round from making it.
    door.delete('v')
    bare.remove()


def measure(bench):
    for part in bench.options.parts:
        if part == 'scan':
            scans(bench)
        elif part == 'raw':
            volumes(bench, part, BareRaw)
        elif 'device-mapper' in pathlib.Path('/proc/misc').read_text():
            volumes(bench, part, BareLvm)
        else:
            places.rerun_in_kernel_rig(bench, '--only', part)
