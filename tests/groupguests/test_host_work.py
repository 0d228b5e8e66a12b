"""QEMU's copies of a running guest's disk keep to the host's share."""

import contextlib
import json

import pytest

from nova_serials.host.qemu import block_jobs
from tests.groupguests import rig
from tests.groupguests import writing
from tests.rigs.drives import loop_devices

MIB = 1 << 20


@contextlib.contextmanager
def bandwidth(host, size, **more):
    path = host.drives.groups_file
    before = path.read_text()
    groups = json.loads(before)['diskSelector']
    keys = {'bandwidth': size, **more}
    keyed = [g | keys if g['name'] == 'pair' else g for g in groups]
    host.drives.write_selector(keyed)
    try:
        yield
    finally:
        path.write_text(before)


def ask(host, server, command):
    query = json.dumps({'execute': command})
    answer = host.daemon.virsh('qemu-monitor-command', server.id, query)
    return json.loads(answer)['return']


def speed(host, server):
    jobs = ask(host, server, 'query-block-jobs')
    return next((job['speed'] for job in jobs), None)


@pytest.fixture
def server(host):
    return writing.Server(host, host.flavor({'disk_group:root': 'pair'}))


def test_a_move_follows_what_is_left(host, server):
    first = server.drive

    def has_about(rate):
        # The disk has under half of each drive.
        return lambda: rate / 2 < (speed(host, server) or 0) < rate * 0.7

    with bandwidth(host, '2M'), server.move('--rate=20M') as command:
        command.release()
        rig.wait_for('the limit', has_about(2 * MIB))
        with bandwidth(host, '10M'):
            rig.wait_for('the higher limit', has_about(10 * MIB))
        with bandwidth(host, '100M'):
            rig.wait_for(
                "the operator's rate", lambda: speed(host, server) == 20 * MIB
            )
        command.kill()
    rig.wait_for('the recovery', lambda: not host.drives.door.moves())

    with bandwidth(host, '4G'), server.move() as command:
        assert command.finish() == (0, '')
    assert server.drive != first
    server.has_lost_nothing()


@pytest.mark.periodic
def test_a_move_on_hard_disks_makes_no_small_requests(host, server):
    def chunks():
        nodes = ask(host, server, 'query-named-block-nodes')
        bitmaps = (b for node in nodes for b in node.get('dirty-bitmaps', ()))
        return {bitmap['granularity'] for bitmap in bitmaps}

    first = server.drive
    with bandwidth(host, '60M', iops=75), server.move() as command:
        command.release()
        rig.wait_for('the copy', chunks)
        assert chunks() == {MIB}
        with bandwidth(host, '4G', iops=5000):
            assert command.finish() == (0, '')
    assert server.drive != first
    server.has_lost_nothing()


@pytest.mark.periodic
def test_a_build_snapshots_and_a_resize_beside_a_neighbour(
    host, server, tmp_path, monkeypatch
):
    def is_whole(server):
        host.download(server.snapshot(), tmp_path / 'disk')
        size = len(writing.IMAGE)
        return loop_devices.read(tmp_path / 'disk', 0, size) == writing.IMAGE

    def noting(job, xml, rate, limit):
        started.append((rate, limit.request))
        start(job, xml, rate, limit)

    start, started = block_jobs.BlockJob.start, []
    monkeypatch.setattr(block_jobs.BlockJob, 'start', noting)
    with bandwidth(host, '2G', iops=2048):
        second = writing.Server(host, host.flavor({'disk_group:root': 'pair'}))
        assert second.drive == server.drive
        assert is_whole(second)
        second.act('os-stop')
        assert is_whole(second)
        other = host.flavor({'disk_group:root': 'pair'})
        count = server.count()
        server.act('resize', {'flavorRef': other})
        server.has_booted_with(count)
        server.confirm()

    assert len(started) == 2
    for rate, request in started:
        assert 0 < rate < 1 << 30 and request == 4 * MIB
