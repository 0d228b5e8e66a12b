"""A root on Ceph, beside an ephemeral disk on a group."""

import pytest

from tests.cloud import grouped_guest
from tests.rigs.cloud import ceph
from tests.rigs.cloud import node

LIVE = {'host': None, 'block_migration': 'auto'}
BESIDE = {'disk', 'disk.swap', 'disk.config'}


@pytest.fixture
def guest(cloud, drives):
    guest = grouped_guest.Guest(cloud, root_group=None)
    try:
        guest.first_boot()
        yield guest
    finally:
        guest.delete()
    node.wait_until(lambda: not images(guest), 'the images to go')
    guest.wait_for_volumes(host1=[], host2=[])


def images(guest):
    return ceph.images(guest.cloud, guest.id)


def stays_on_host1(guest):
    guest.wait('ACTIVE')
    guest.wait_for_volumes(host1=['fast'], host2=[])
    assert images(guest) == BESIDE
    virsh = guest.cloud.hosts['host1'].libvirtd.virsh
    assert 'running' in virsh('domstate', guest.id)


def test_the_root_survives_an_abort_and_a_failed_destination(guest):
    source, destination = guest.cloud.hosts.values()
    source.restart(
        'nova-compute', {'libvirt': {'live_migration_bandwidth': 1}}
    )
    try:
        guest.abort(guest.begin_live_migration())
        stays_on_host1(guest)

        guest.begin_live_migration()
        destination.libvirtd.virsh('destroy', guest.id)
        stays_on_host1(guest)

        guest.begin_live_migration()
    finally:
        source.restart('nova-compute')
    destination.restart('nova-compute')
    stays_on_host1(guest)
    guest.act('reboot', {'type': 'HARD'})
    guest.check('host1')


def the_root_survives_a_live_migration(guest):
    log = guest.cloud.hosts['host2'].log('nova-compute')
    earlier = len(log.read_text())
    guest.act('os-migrateLive', LIVE)
    guest.wait_for_volumes(host1=[], host2=['fast'])
    guest.cloud.hosts['host1'].restart('nova-compute')
    assert images(guest) == BESIDE
    guest.act('reboot', {'type': 'HARD'})
    guest.check('host2')
    said = log.read_text()[earlier:]
    assert 'Recovered the list of grouped disks' not in said


def the_root_goes_onto_a_group(guest):
    resize = {'flavorRef': guest.flavor('fast', 1)}
    guest.act('resize', resize, status='VERIFY_RESIZE')
    guest.check('host1')
    guest.act('revertResize')
    guest.check('host2')
    guest.wait_for_volumes(host1=[], host2=['fast'])

    guest.act('resize', resize, status='VERIFY_RESIZE')
    guest.check('host1')
    assert images(guest) == BESIDE
    backup = f'{ceph.POOL}/{guest.id}_disk@backup'
    guest.cloud.control.run('rbd', 'snap', 'create', backup)
    guest.act('confirmResize')
    (stale,) = images(guest) - BESIDE
    assert stale.startswith('stale-') and 'disk' not in images(guest)
    purge = ('rbd', 'snap', 'purge', f'{ceph.POOL}/{guest.id}_{stale}')
    guest.cloud.control.run(*purge)
    guest.wait_for_volumes(host1=['fast', 'fast'], host2=[])


def both_disks_go_to_ceph(guest):
    resize = {'flavorRef': guest.plain_flavor()}
    guest.act('resize', resize, status='VERIFY_RESIZE')
    guest.check('host2')
    guest.act('revertResize')
    guest.check('host1')
    assert images(guest) == BESIDE - {'disk'}

    guest.act('resize', resize, status='VERIFY_RESIZE')
    guest.check('host2')
    guest.act('confirmResize')
    guest.wait_for_volumes(host1=[], host2=[])
    assert images(guest) == BESIDE | {'disk.eph0'}


def restart_during_a_cold_copy(guest):
    source = guest.cloud.hosts[guest.host]
    # After its first line, the stream is read but not passed on.
    first = 'head -n1; cat 3>&1 >/dev/null'
    stalled = f"sh -c '({first}) | nova-serials volume receive'"
    source.restart(
        'nova-compute', {'grouped_disks': {'receive_command': stalled}}
    )
    guest._post('resize', {'flavorRef': guest.flavor('fast', 1)})
    node.wait_until(
        lambda: '<mirror' in source.libvirtd.virsh('dumpxml', guest.id),
        'the copy to begin',
    )
    source.restart('nova-compute')
    guest.wait()
    # The guest has run on, and reports only when it boots.
    guest.act('reboot', {'type': 'HARD'})


def a_restart_during_a_cold_copy_leaves_the_images_whole(guest):
    restart_during_a_cold_copy(guest)

    guest.check('host2')
    assert images(guest) == BESIDE | {'disk.eph0'}
    guest.wait_for_volumes(host1=[], host2=[])


@pytest.mark.timeout(1800)
def test_the_disks_go_from_ceph_to_a_group_and_back(guest):
    the_root_survives_a_live_migration(guest)
    the_root_goes_onto_a_group(guest)
    both_disks_go_to_ceph(guest)
    a_restart_during_a_cold_copy_leaves_the_images_whole(guest)
