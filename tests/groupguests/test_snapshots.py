"""Snapshots of a root disk that is larger than the room for snapshots."""

import itertools
import os
import resource
import signal
from unittest import mock

import libvirt
from nova import exception
from nova.virt.libvirt import driver
import psutil
import pytest

from nova_serials.host.qemu import block_jobs
from nova_serials.host.qemu import write_limits
from nova_serials.virt.grouped.images import live_copy
from tests.groupguests import rig
from tests.groupguests import writing
from tests.rigs.drives import loop_devices
from tests.rigs.drives import small_disk
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.guests import flood
from tests.rigs.guests import tiny_guest

DATA_AT = 200 * MIB
# A copy passes the second place long before the first.
COUNTERS = (900 * MIB, 100 * MIB)
COUNT = f"""#!/bin/sh
n=0
while n=$((n + 1)); do
    for place in {' '.join(str(place // 512) for place in COUNTERS)}; do
        printf %-512s $n | dd of=/dev/vda bs=512 seek=$place conv=fsync
    done 2>/dev/null
    sleep 0.1
done
"""


def counters(path):
    found = (loop_devices.read(path, place, 512) for place in COUNTERS)
    return [int(count.strip(b'\0 ') or 0) for count in found]


def wait_for_writes(server):
    before = counters(server.root)[1]
    rig.wait_for('a write', lambda: counters(server.root)[1] > before + 1)


def counting_server(host):
    server = host.boot(
        host.upload(tiny_guest.image().read_bytes()), script=COUNT
    )
    wait_for_writes(server)
    return server


def assert_failed_cleanly(host, server, image_id, message):
    with pytest.raises(exception.ImageNotFound):
        host.glance.show(None, image_id)
    assert message in server.last_fault()
    assert list(host.scratch.iterdir()) == []
    assert servers_of_copies() == []


def assert_unharmed(host, server):
    assert server.settle() == 'ACTIVE'
    wait_for_writes(server)
    assert '<mirror' not in host.daemon.virsh('dumpxml', server.id)
    assert server.id in host.daemon.virsh('list', '--persistent', '--uuid')


def servers_of_copies():
    children = psutil.Process().children()
    return [child for child in children if child.name() == 'qemu-nbd']


@pytest.mark.parametrize(
    'confined', [False, pytest.param(True, marks=pytest.mark.periodic)]
)
@pytest.mark.main_path
def test_a_live_snapshot_takes_the_room_of_the_data(host, tmp_path, confined):
    server = counting_server(host)
    data = os.urandom(20 * MIB)
    loop_devices.write(server.root, data, DATA_AT)
    before = counters(server.root)[1]

    with (
        # There is no AppArmor here, so its way of connecting is forced.
        mock.patch.object(live_copy, 'is_confined', return_value=confined),
        small_disk.Watch(host.scratch) as watch,
    ):
        image_id = server.snapshot()

    disk = tmp_path / 'disk'
    assert host.download(image_id, disk) == 'qcow2'
    assert disk.stat().st_size == 1024 * MIB
    assert loop_devices.read(disk, DATA_AT, len(data)) == data
    boot = tiny_guest.image().stat().st_size
    assert loop_devices.read(disk, 0, boot) == loop_devices.read(
        server.root, 0, boot
    )
    first, second = counters(disk)
    assert before <= second <= first <= second + 1
    assert len(data) < watch.most_used < len(data) + boot
    assert_unharmed(host, server)


def test_a_snapshot_stops_above_the_floor(host):
    server = counting_server(host)
    data = os.urandom(MIB)
    loop_devices.write(server.root, data * rig.SCRATCH_MIB, DATA_AT)

    with small_disk.Watch(host.scratch) as watch:
        image_id = server.snapshot()
        assert_failed_cleanly(host, server, image_id, 'too little free space')
        assert_unharmed(host, server)

        with host.setting(None, shutdown_timeout=0):
            server.act('shelve')

    assert server.settle() == 'ACTIVE'
    assert list(host.scratch.iterdir()) == []
    server.act('reboot', {'type': 'HARD'})
    assert 'running' in host.daemon.virsh('domstate', server.id)
    assert loop_devices.read(server.root, DATA_AT, MIB) == data
    assert watch.most_used > 100 * MIB
    assert watch.least_free >= rig.FLOOR_MIB * MIB


@pytest.mark.parametrize(
    'fault',
    [
        'server killed',
        pytest.param('job cancelled', marks=pytest.mark.periodic),
    ],
)
def test_a_copy_that_breaks_off_makes_no_image(host, fault):
    server = host.boot(host.upload(bytes(MIB)))
    sample = block_jobs.BlockJob.sample
    looks = itertools.count()

    def break_off(job):
        if next(looks) == 0:
            if fault == 'server killed':
                servers_of_copies()[0].send_signal(signal.SIGKILL)
            else:
                job.cancel()
        return sample(job)

    with mock.patch.object(block_jobs.BlockJob, 'sample', break_off):
        image_id = server.snapshot()

    assert_failed_cleanly(host, server, image_id, 'the snapshot')
    assert host.glance.show(None, server.snapshot())['status'] == 'active'


@pytest.mark.periodic
def test_a_guest_that_writes_flat_out_gets_its_speed_back(host):
    server = host.boot(host.upload(flood.image()))

    assert host.glance.show(None, server.snapshot())['status'] == 'active'

    assert '<iotune>' not in host.daemon.virsh('dumpxml', server.id)
    assert '!' not in server.console()


def test_a_start_frees_a_guest_that_a_killed_snapshot_has_held(host):
    server = writing.Server(host, host.grouped)
    connection = host.compute.driver._host
    domain = connection.get_connection().lookupByUUIDString(server.id)
    block_jobs.BlockJob(libvirt, domain, 'vda').limit.lower(write_limits.HELD)
    assert '<iotune>' in host.daemon.virsh('dumpxml', server.id)

    live_copy.put_limits_back(connection)

    assert '<iotune>' not in host.daemon.virsh('dumpxml', server.id)
    server.has_lost_nothing()


@pytest.mark.periodic
def test_a_guest_is_freed_if_libvirtd_dies_while_it_is_held(host):
    server = writing.Server(host, host.grouped)
    crashes = []

    def crash(job):
        assert '<iotune>' in host.daemon.virsh('dumpxml', server.id)
        crashes.append(host.daemon.crash())
        job.exists()

    with mock.patch.object(block_jobs.BlockJob, 'end', crash):
        server.snapshot()

    assert crashes
    server.has_lost_nothing()


def test_a_failure_of_the_last_writes_makes_no_image(host):
    server = host.boot(host.upload(bytes(MIB)))
    device = '/machine/peripheral/virtio-disk0/virtio-backend'

    def end_and_then_fail(job):
        (nbd,) = servers_of_copies()
        nbd.suspend()
        nbd.rlimit(resource.RLIMIT_FSIZE, (MIB, resource.RLIM_INFINITY))
        job.limit.restore(has_job=True)
        write = f'qemu-io -d {device} "write -P 7 {DATA_AT} 8M"'
        host.daemon.virsh('qemu-monitor-command', server.id, '--hmp', write)
        host.daemon.virsh('blockjob', server.id, job.disk, '--async')
        nbd.resume()
        rig.wait_for('the job to end', lambda: not job.exists())

    with (
        mock.patch.object(driver.LibvirtDriver, 'quiesce'),
        mock.patch.object(driver.LibvirtDriver, 'unquiesce') as thaw,
        mock.patch.object(block_jobs.BlockJob, 'end', end_and_then_fail),
    ):
        image_id = server.snapshot()

    assert_failed_cleanly(host, server, image_id, 'could not copy')
    thaw.assert_called_once()


@pytest.mark.parametrize(
    ('options', 'expected'),
    [
        ({}, 'qcow2'),
        pytest.param(
            {'snapshot_compression': True}, 'qcow2', marks=pytest.mark.periodic
        ),
        ({'snapshot_image_format': 'raw'}, 'raw'),
        pytest.param(
            {'snapshot_image_format': 'vmdk'},
            'vmdk',
            marks=pytest.mark.periodic,
        ),
    ],
)
def test_a_stopped_server_gives_the_format_that_is_set(
    host, tmp_path, options, expected
):
    server = host.boot(host.upload(bytes(MIB)))
    with host.setting(None, shutdown_timeout=0):
        server.act('os-stop')
    data = b'the tenant wrote ' * MIB
    loop_devices.write(server.root, data, DATA_AT)

    with host.setting('libvirt', **options):
        image_id = server.snapshot()

    disk = tmp_path / 'disk'
    assert host.download(image_id, disk) == expected
    assert loop_devices.read(disk, DATA_AT, len(data)) == data
    stored = len(host.glance._imagedata.pop(image_id))
    assert (stored < len(data)) == ('snapshot_compression' in options)
