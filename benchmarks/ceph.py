"""A disk group on Ceph: its I/O beside Nova's rbd backend, and a scale-down.

Nova builds two servers on one Ceph: one on the group, and one with
images_type = rbd. Both pools have three copies. qemu-img bench then opens each
root disk with the very options that libvirt gave QEMU, and has 16 requests
open at a time. The two take turns in a random order, for many short rounds.
A round's requests are spread over 64 objects, since the rate of one object
depends on the OSD that Ceph has drawn for it. A load's figure is the median of
the rounds' ratios. Reads take only some hundredths of a second, and vary most,
so each round has four turns of them.

"replica remove" takes a disk of 4 GiB from three copies to two, under a guest
that writes 18 times a second. A tenth of the disk has random data, in pieces
of 1 MiB that begin at any multiple of 4 KiB. The stall is the longest time
between two of the guest's writes, in the worst round; its peer is the same
guest with no change. The room is what Ceph has allocated for one copy.
"""

from tests.rigs.guests import real_guests  # noqa: F401  # isort: skip

import json
import os
import random
import time
import types

import psutil

from benchmarks.harness import places
from benchmarks.harness import qemu_io
from benchmarks.harness import stalls
from tests.groupguests import rig
from tests.groupguests import writing
from tests.rigs.ceph import cluster
from tests.rigs.drives import loop_devices
from tests.rigs.drives.loop_devices import MIB

NEEDS = ('root',)
PARTS = ('io', 'scale-down')
# The guest's own sectors are below this.
FILLED_FROM = 128


def root_options(host, server, ceph):
    """Return the root disk as its QEMU has it, and stop the server."""
    name = host.daemon.virsh('domname', server.id).strip()
    pid = (host.daemon.directory / f'run/libvirt/qemu/{name}.pid').read_text()
    argv = psutil.Process(int(pid)).cmdline()
    storage, top = [
        json.loads(argv[at + 1])
        for at, word in enumerate(argv)
        if word == '-blockdev'
    ][:2]
    server.act('os-stop')
    assert top['file'] == storage['node-name'] and storage['driver'] == 'rbd'
    # qemu-img bench takes no secret, and finds the same key in the keyring.
    del storage['key-secret']
    options = top | {'file': storage | {'conf': str(ceph.conf)}}
    return f'json:{json.dumps(options)}', top['driver']


def compare_io(bench, host, ceph):
    ours = writing.Server(host, host.flavor({'disk_group:root': 'ceph'}))
    disks = {'ours': root_options(host, ours, ceph)}
    with host.setting(
        'libvirt', images_type='rbd', images_rbd_pool=cluster.NOVAS_POOL
    ):
        novas = writing.Server(host, host.plain)
        disks = {'nova_rbd': root_options(host, novas, ceph), **disks}
        qemu_io.compare(bench, disks, 61, scale=20, spread=True, reads=4)
        host.delete_servers()
    rates = [
        bench.figures[f'{load}_ours_rate_vs_nova_rbd']
        for load in qemu_io.LOADS
    ]
    bench.report('io_vs_nova_rbd', min(rates))


def fill(ceph, place, mib):
    """Write a tenth of an image, as a file system leaves its data."""
    import rados
    import rbd

    pool, name = place.split('/')
    count, chance = round(mib / 10), random.Random(0)
    spacing = (mib - FILLED_FROM) // count
    with (
        rados.Rados(conffile=str(ceph.admin_conf)) as client,
        client.open_ioctx(pool) as ioctx,
        rbd.Image(ioctx, name) as image,
    ):
        for piece in range(count):
            slack = chance.randrange(0, (spacing - 1) * MIB, 4096)
            at = (FILLED_FROM + piece * spacing) * MIB + slack
            image.write(os.urandom(MIB), at)
    return count * MIB


def allocated(ceph, copies):
    """Return the bytes of one copy, once the OSDs' reports stand still."""
    readings = []
    while len(readings) < 4 or len(set(readings[-4:])) > 1:
        time.sleep(1)
        pools = {p['name']: p['stats'] for p in ceph.command('df')['pools']}
        readings.append(pools[cluster.POOLS[copies]]['bytes_used'])
    return readings[-1] / copies


def scale_down(bench, host, ceph):
    gib = bench.size(4, 1)
    flavor = host.flavor({'disk_group:root': 'ceph'}, root=gib)
    server = writing.Server(host, flavor)
    place = server.disks()['vda'].find('source').get('name')
    server.act('os-stop')
    data = fill(ceph, place, gib << 10)
    server.act('os-start')
    server.keeps_writing()
    log = host.directory / 'instances' / server.id / 'console.log'
    guest = types.SimpleNamespace(
        console=log, keeps_writing=server.keeps_writing
    )

    def replica(verb):
        argv = host.arguments('replica', verb, server.volume)
        loop_devices.run(places.NOVA_SERIALS, *argv)

    def delete_the_old_image():
        replica('delete')
        rig.wait_for('the old image to go', lambda: len(ceph.images()) == 1)

    for turn in range(bench.rounds(3)):
        if turn:
            replica('add')
            delete_the_old_image()
        stalls.time_with_stall(
            bench, 'no_change', guest, lambda: time.sleep(3)
        )
        stalls.time_with_stall(
            bench, 'scale_down', guest, lambda: replica('remove')
        )
        host.daemon.virsh('suspend', server.id)
        bench.add(room=allocated(ceph, 2) / data)
        host.daemon.virsh('resume', server.id)
        delete_the_old_image()
    bench.report_medians('scale_down')
    for name in ('scale_down_stall', 'no_change_stall'):
        bench.report(f'{name}_seconds', max(bench.samples[name]))
    bench.report('new_image_vs_data', max(bench.samples['room']))


def measure(bench):
    with (
        places.scratch() as directory,
        cluster.Cluster(directory) as ceph,
        places.loop_host() as drives,
    ):
        drives.make_group('fast', 'RAW', 64)
        with rig.running(drives) as host, host.with_ceph(ceph):
            if 'io' in bench.options.parts:
                compare_io(bench, host, ceph)
            if 'scale-down' in bench.options.parts:
                scale_down(bench, host, ceph)
