"""QEMU holds each disk to its share, and the shares follow every change."""

import contextlib
import json
import threading
import time

import fixtures
from nova.virt.libvirt import guest as libvirt_guest
import pytest

from nova_serials.host.qemu import block_jobs
from nova_serials.host.qemu import write_limits
from nova_serials.virt.grouped import io_shares
from tests.groupguests import rig
from tests.groupguests import writing
from tests.rigs.guests import flood

periodic = pytest.mark.periodic


@pytest.fixture
def speed(host):
    """Yield a way to set a group's keys. The test's end takes them off."""
    path = host.drives.groups_file
    before = path.read_text()

    def speed(group, **keys):
        content = json.loads(before)
        for entry in content['diskSelector']:
            entry |= keys if entry['name'] == group else {}
        path.with_suffix('.new').write_text(json.dumps(content))
        path.with_suffix('.new').replace(path)

    yield speed
    speed(None)


def in_qemu(host, server):
    query = json.dumps({'execute': 'query-block'})
    answer = host.daemon.virsh('qemu-monitor-command', server.id, query)
    found = json.loads(answer)['return'][0]['inserted']
    keys = (
        'iops',
        'iops_rd',
        'iops_wr',
        'iops_size',
        'bps',
        'bps_rd',
        'bps_wr',
    )
    return {key: found[key] for key in keys if found.get(key)}


def gets(host, server, **limits):
    """Wait until QEMU has just these limits, and libvirt has saved them."""
    rig.wait_for(limits, lambda: in_qemu(host, server) == limits)
    saved = server.disks('--inactive')['vda']
    assert int(saved.findtext('iotune/total_iops_sec', 0)) == limits.get(
        'iops', 0
    )


def share_of(host, server):
    share = host.drives.door.overview().division().volumes[server.volume]
    limits = {'iops': share.iops, 'iops_size': share.request_size}
    return limits | ({'bps': share.bandwidth} if share.bandwidth else {})


@contextlib.contextmanager
def unwatched(host):
    """Leave the limits to the XML from which QEMU starts."""
    shares = host.compute.driver._io_shares
    with fixtures.MockPatchObject(shares, '_follow', lambda reading: False):
        yield


def boot(host, group, quota=None, **specs):
    specs = {f'disk_group:{key}': value for key, value in specs.items()}
    flavor = host.flavor({'disk_group:root': group, **specs})
    if quota:
        host.api.post_extra_spec(flavor, {'extra_specs': quota})
    return writing.Server(host, flavor)


@pytest.mark.main_path
def test_a_share_is_there_from_the_start_and_follows(host, speed):
    speed('pair', iops=1000, bandwidth='100M')
    with unwatched(host):
        server = boot(host, 'pair')
        first = share_of(host, server)
        assert in_qemu(host, server) == first
    devices = host.daemon.virsh(
        'qemu-monitor-command', server.id, '--hmp', 'info qtree'
    )
    assert 'request-merging = false' in devices
    assert 'max-write-zeroes-sectors = 2048 ' in devices
    # It has 1024 of about 2200 MiB.
    assert 415 < first['iops'] < 425

    with server.command(
        'volume', 'extend', server.volume, '--size=1100M'
    ) as command:
        assert command.finish()[0] == 0
    assert share_of(host, server)['iops'] > first['iops']
    gets(host, server, **share_of(host, server))

    speed('pair', iops=500)
    gets(host, server, **share_of(host, server))
    speed('pair')
    gets(host, server)
    assert server.disks()['vda'].find('iotune') is None
    server.has_lost_nothing()


@periodic
def test_a_flood_gets_no_more_than_its_share(host, speed):
    # Each request of 16 KiB counts as four.
    speed('pair', iops=256, bandwidth='1M')
    flavor = host.flavor({'disk_group:root': 'pair'})
    server = host.boot(host.upload(flood.image()), flavor)
    rig.wait_for('a write', lambda: '.' in server.console())
    allowed = in_qemu(host, server)['iops'] / 4

    began, before = time.monotonic(), server.console().count('.')
    rig.wait_for('writes', lambda: server.console().count('.') > before + 50)
    requests = 2 * (server.console().count('.') - before)
    assert requests < allowed * (time.monotonic() - began + 1)


@periodic
@pytest.mark.parametrize('group', ['vault', 'files', 'cow'])
def test_a_running_guest_gains_a_share_and_keeps_its_quota(host, speed, group):
    quota = {'quota:disk_write_iops_sec': '100'}
    server = boot(host, group, quota, encrypted=str(group == 'vault'))
    speed(group, iops=4000)
    total = share_of(host, server)['iops']
    gets(host, server, iops_wr=100, iops_rd=total - 100, iops_size=16384)
    speed(group, iops=200)
    gets(host, server, **share_of(host, server))
    speed(group)
    gets(host, server, iops_wr=100)


@periodic
@pytest.mark.parametrize(
    ('stop', 'start'),
    [('suspend', 'resume'), ('os-stop', 'os-start'), ('rescue', 'unrescue')],
)
def test_every_start_has_the_present_share(host, speed, stop, start):
    speed('pair', iops=1000)
    server = boot(host, 'pair')
    with unwatched(host):
        for keys in {'iops': 600}, {}:
            server.act(stop)
            speed('pair', **keys)
            server.act(start)
            share = share_of(host, server) if keys else {}
            assert in_qemu(host, server) == share


@periodic
def test_a_share_that_changes_while_qemu_starts_is_not_missed(host, speed):
    def launch(guest, *args, **kwargs):
        seen.clear()
        speed('pair', iops=600)
        rig.wait_for('a look at the guests', lambda: seen)
        stock(guest, *args, **kwargs)

    def follow(reading):
        done = stock_follow(reading)
        seen.extend(d for d in reading.division.drives if d.speed.iops == 600)
        return done

    shares, seen = host.compute.driver._io_shares, []
    stock, stock_follow = libvirt_guest.Guest.launch, shares._follow
    speed('pair', iops=1000)
    with (
        fixtures.MockPatchObject(io_shares, '_ROUND_SECONDS', 1e6),
        fixtures.MockPatchObject(shares, '_follow', follow),
        fixtures.MockPatchObject(libvirt_guest.Guest, 'launch', launch),
    ):
        server = boot(host, 'pair')
        gets(host, server, **share_of(host, server))


@periodic
def test_a_share_follows_a_move_and_changes_during_it(host, speed):
    speed('pair', iops=1000, bandwidth='4G')
    server = boot(host, 'pair')
    with server.move() as command:
        command.run_to('start_copy')
        speed('pair', iops=2000, bandwidth='5G')
        gets(host, server, **share_of(host, server))
        division = host.drives.door.overview().division()
        assert all(server.volume in d.volumes for d in division.drives)
        assert command.finish() == (0, '')
    gets(host, server, **share_of(host, server))
    server.has_lost_nothing()


@periodic
def test_a_guest_that_a_block_job_slows_ends_with_the_new_share(host, speed):
    speed('pair', iops=1000, bandwidth='100M')
    server = boot(host, 'pair')
    connection = host.compute.driver._host.get_connection()
    domain = connection.lookupByUUIDString(server.id)
    limit = block_jobs.BlockJob(libvirt_guest.libvirt, domain, 'vda').limit
    limit.lower(write_limits.HELD)
    reads = share_of(host, server)['bps'] - 1

    speed('pair', iops=2000, bandwidth='300M')
    share = share_of(host, server)
    held = {key: share[key] for key in ('iops', 'iops_size')} | {'bps_wr': 1}
    gets(host, server, **held, bps_rd=reads)
    limit.lower(write_limits.HELD)
    gets(host, server, **held, bps_rd=share['bps'] - 1)
    with unwatched(host):
        limit.restore(has_job=False)
        assert in_qemu(host, server) == share
    server.has_lost_nothing()


@periodic
def test_keys_that_go_while_nova_compute_is_down_leave_no_limit(host, speed):
    speed('pair', iops=1000)
    server = boot(host, 'pair')
    driver = host.compute.driver
    driver._io_shares.stop()
    speed('pair')

    driver._io_shares = io_shares.IoShares(driver, driver._grouped.volumes)
    driver._io_shares.start()
    gets(host, server)


@periodic
def test_a_domain_that_hangs_holds_up_only_raises_beside_it(host, speed):
    speed('vault', iops=1000)
    stuck, beside = (boot(host, 'vault') for _ in range(2))
    assert stuck.drive == beside.drive
    run, answers = io_shares._Job.run, threading.Event()

    def hang(job):
        if job.domain.UUIDString() == stuck.id:
            answers.wait()
        run(job)

    with fixtures.MockPatchObject(io_shares._Job, 'run', hang):
        try:
            speed('vault', iops=500)
            gets(host, beside, **(low := share_of(host, beside)))
            speed('vault', iops=800)
            shares = host.compute.driver._io_shares
            assert not shares._follow(shares._read())
            assert in_qemu(host, beside) == low
        finally:
            answers.set()
    for server in stuck, beside:
        gets(host, server, **share_of(host, server))
