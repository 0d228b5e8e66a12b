"""What a backup sends beside Nova's snapshot, and its rate beside restic's.

Nova and real libvirt run one guest that writes all the time. Its root disk of
2 GiB is full of random data, but for 32 MiB. The repository is a directory.

After a first backup, 1% of the disk is overwritten in ranges of 1 MiB, and
after the next one as much again in writes of 4 KiB. What a backup sends is the
size of the repository's new files. The peer is the image that Nova's own code
uploads of the same data on its default storage.

A rate is that of a first backup, from the request to the answer. Bare restic
gets the same device as its input, and also has to init and to prune. In a
restore, it dumps its backup onto that device, and syncs. A stall is the
longest time between two of the guest's writes, which come every 55 ms. Peak
memory is also taken with the same data on a disk of 6 GiB.
"""

from tests.rigs.guests import real_guests  # noqa: F401  # isort: skip

import concurrent.futures
import os
import pathlib
import random
import shutil
import subprocess
import time
import types
from unittest import mock

from benchmarks.harness import figures
from benchmarks.harness import places
from benchmarks.harness import stalls
from nova_serials.backups import record
from tests.groupguests import backing_up
from tests.groupguests import rig
from tests.groupguests import writing
from tests.rigs.drives import loop_devices
from tests.rigs.drives.loop_devices import MIB

NEEDS = ('root',)
# The guest's own sectors are in the piece that begins here.
GUESTS_MIB = 96
PIECE_MIB = 32
FIRST_MIB = GUESTS_MIB + PIECE_MIB


def filled(host, gib, mib):
    flavor = host.flavor({'disk_group:root': 'fast'}, root=gib)
    server = writing.Server(host, flavor)
    for at in range(0, mib, PIECE_MIB):
        start = max(at * MIB, MIB)
        if at != GUESTS_MIB:
            data = os.urandom((at + PIECE_MIB) * MIB - start)
            loop_devices.write(server.root, data, start)
    return server


def change(server, mib, size):
    """Overwrite a hundredth of the data, in ranges of this size."""
    starts = range(FIRST_MIB * MIB, mib * MIB, size)
    with open(server.root, 'r+b', 0) as disk:
        for start in random.Random(1).sample(starts, mib * MIB // 100 // size):
            os.pwrite(disk.fileno(), os.urandom(size), start)
        os.fsync(disk.fileno())


def sent_by_backup(host, server, place):
    before = set(place.rglob('*'))
    host.back_up(server.id)
    new = set(place.rglob('*')) - before
    return sum(path.stat().st_size for path in new if path.is_file()) / MIB


def sent_by_snapshot(host, server, gib):
    stock = host.boot(host.upload(writing.IMAGE), host.flavor({}, root=gib))
    stock.act('os-stop')
    disk = backing_up.home_of(host, stock) / 'disk'
    convert = ('qemu-img', 'convert', '-n', '-U', '-f', 'raw', '-O', 'qcow2')
    loop_devices.run(*convert, server.root, disk)
    sizes = []

    def count(context, image_id, metadata, data=None, **options):
        if data:
            sizes.append(os.fstat(data.fileno()).st_size)

    with mock.patch.object(host.glance, 'update', count):
        stock.snapshot()
    disk.write_bytes(b'')
    return sizes[0] / MIB


def restic(place, *arguments, **streams):
    argv = ['restic', '--quiet', '--no-cache', f'--repo={place}/bare']
    argv += [f'--password-file={place.parent}/password', *arguments]
    subprocess.run(argv, check=True, **streams)


def bare_backup(place, server):
    restic(place, 'init')
    with open(server.root, 'rb') as disk:
        restic(place, 'backup', '--stdin', stdin=disk)
    restic(place, 'prune')


def bare_restore(place, server):
    with open(server.root, 'r+b') as disk:
        restic(place, 'dump', 'latest', '/stdin', stdout=disk)
        os.fsync(disk.fileno())


def with_peaks(bench, size, work, server):
    """Sample the peak memory of nova-compute and of restic."""
    pathlib.Path('/proc/self/clear_refs').write_text('5')
    peak = 0
    with concurrent.futures.ThreadPoolExecutor() as pool:
        running = pool.submit(work, server.id)
        while concurrent.futures.wait([running], 0.25).not_done:
            for child in backing_up.children('restic'):
                peak = max(peak, peak_of(child))
        running.result()
    bench.add(
        **{f'restic_peak_{size}': peak, f'peak_{size}': figures.peak_mib()}
    )


def peak_of(process):
    try:
        return figures.peak_mib(process.pid)
    except OSError:
        return 0


def compare_rates(bench, host, server, place):
    watched = types.SimpleNamespace(
        console=backing_up.home_of(host, server) / 'console.log',
        keeps_writing=server.keeps_writing,
    )
    stalls.time_with_stall(bench, 'idle', watched, lambda: time.sleep(3))
    for _ in range(bench.rounds(2)):
        for repository in place.iterdir():
            shutil.rmtree(repository)
        record.note(str(backing_up.home_of(host, server)), None)
        bench.time('restic', bare_backup, place, server)
        stalls.time_with_stall(
            bench,
            'backup',
            watched,
            lambda: with_peaks(bench, 'small', host.back_up, server),
        )
    bench.report_medians('backup', 'restic')
    rate = bench.median('restic') / bench.median('backup')
    bench.report('backup_rate_vs_restic', rate)
    for name in 'backup_stall', 'idle_stall':
        bench.report(f'{name}_seconds', max(bench.samples[name]))


def compare_restores(bench, host, server, place):
    for _ in range(bench.rounds(2)):
        server.act('os-stop')
        bench.time('restic_dump', bare_restore, place, server)
        bench.time('restore', restore, bench, 'small', host, server)
        host.wait_for_volumes(2)
        server.act('os-start')
    bench.report_medians('restore', 'restic_dump')
    rate = bench.median('restic_dump') / bench.median('restore')
    bench.report('restore_rate_vs_restic', rate)


def restore(bench, size, host, server):
    with_peaks(bench, f'restore_{size}', host.restore, server)


def compare_sent(bench, host, server, place, gib, mib):
    sent = {}
    for name, size in ('sent', MIB), ('scattered', 4096):
        change(server, mib, size)
        sent[name] = sent_by_backup(host, server, place)
    snapshot = sent_by_snapshot(host, server, gib)
    bench.report('snapshot_mib', snapshot)
    for name, size in sent.items():
        bench.report(f'{name}_mib', size)
        bench.report(f'{name}_vs_snapshot', size / snapshot)


def measure(bench):
    small, large = bench.size((2, 6), (1, 2))
    mib = bench.size(small << 10, 256)
    with places.loop_host() as drives:
        # A restore needs room for its disk twice.
        room = ((small + 2 * large) << 10) + 64
        group = drives.make_group('fast', 'RAW', room)
        places.use_direct_io(*group)
        with (
            rig.running(drives) as host,
            host.with_backups(drives.directory) as place,
            host.setting('libvirt', snapshots_directory=str(drives.directory)),
        ):
            # Filling leaves memory behind, so it comes before both peaks.
            larger, server = (filled(host, gib, mib) for gib in (large, small))
            with_peaks(bench, 'large', host.back_up, larger)
            larger.act('os-stop')
            restore(bench, 'large', host, larger)
            host.wait_for_volumes(2)
            compare_rates(bench, host, server, place)
            compare_restores(bench, host, server, place)
            compare_sent(bench, host, server, place, small, mib)
    for name in 'peak', 'restic_peak', 'peak_restore', 'restic_peak_restore':
        bench.compare(f'{name}_large', f'{name}_small', unit='mib')
