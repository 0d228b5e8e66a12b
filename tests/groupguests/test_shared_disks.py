"""Real guests with their disks on a Ceph group."""

import dataclasses

import pytest

from nova_serials.groups.pools.shared import lifecycle
from nova_serials.groups.pools.shared import record as records
from tests.groupguests import rig
from tests.groupguests import writing
from tests.rigs.ceph import cluster
from tests.rigs.drives import encrypted
from tests.rigs.drives import loop_devices
from tests.rigs.guests import boot_sector

START = boot_sector.FIRST * 512


def boot(host, **specs):
    specs = {f'disk_group:{key}': value for key, value in specs.items()}
    flavor = host.flavor(specs | {'disk_group:root': 'ceph'})
    return writing.Server(host, flavor)


def place(server):
    return server.disks()['vda'].find('source').get('name')


def assert_snapshot_has(host, image_id, count, path):
    host.download(image_id, path)
    data = boot_sector.contents(count)
    assert loop_devices.read(path, START, len(data)) == data
    assert loop_devices.read(path, 0, len(writing.IMAGE)) == writing.IMAGE


def give_another_image(host, ceph, server):
    """Change the record, and no XML, as a change of copies may."""
    with host.drives.door.shared.pool('ceph') as pool:
        old = lifecycle.get(pool, server.volume).image
        new = records.Image.new(server.volume, cluster.POOLS[2], 2)
        ceph.run('rbd', 'cp', old.place, new.place)
        lifecycle.update(
            pool, server.volume, lambda e: dataclasses.replace(e, image=new)
        )
    return new.place


@pytest.mark.parametrize(
    'secret', ['false', pytest.param('true', marks=pytest.mark.periodic)]
)
@pytest.mark.main_path
def test_a_guest_keeps_its_writes(ceph_host, ceph, tmp_path, secret):
    encrypted.give_group_secret(ceph_host.drives)
    ceph_host.report()
    fenced = ceph.fenced()
    server = boot(ceph_host, encrypted=secret)
    run = ceph_host.daemon.virsh('domid', server.id)
    count = server.count()

    image_id = server.snapshot()
    assert ceph_host.daemon.virsh('domid', server.id) == run
    assert_snapshot_has(ceph_host, image_id, count, tmp_path / 'snapshot')
    server.act('suspend')
    server.act('resume')
    server.keeps_writing()
    server.starts_with_everything()
    ceph_host.delete_servers()

    rig.wait_for('the removal', lambda: not ceph.images())
    assert ceph.fenced() == fenced


@pytest.mark.periodic
def test_a_soft_reboot_a_cold_snapshot_and_a_shelve(ceph_host, tmp_path):
    server = boot(ceph_host)
    with ceph_host.setting('libvirt', wait_soft_reboot_seconds=1):
        server._boots_with(server.count(), 'reboot', {'type': 'SOFT'})

    with ceph_host.setting('workarounds', disable_libvirt_livesnapshot=True):
        count = server.count()
        image_id = server.snapshot()
        server.keeps_writing()
        server.act('pause')
        server.snapshot()
        assert server.state() == 'paused'
        server.act('unpause')
    assert_snapshot_has(ceph_host, image_id, count, tmp_path / 'snapshot')

    count = server.count()
    server.act('shelve')
    server.act('unshelve')
    server.has_booted_with(count)


@pytest.mark.periodic
def test_saved_xml_follows_the_record(ceph_host, ceph):
    server = boot(ceph_host)

    server.act('suspend')
    new = give_another_image(ceph_host, ceph, server)
    server.act('resume')
    assert place(server) == new
    server.keeps_writing()

    count = server.count()
    server.act('rescue', {})
    assert server.settle() == 'RESCUE'
    new = give_another_image(ceph_host, ceph, server)
    server._boots_with(count, 'unrescue', None)
    assert place(server) == new


@pytest.mark.periodic
@pytest.mark.parametrize('restart', ['reboot', 'resume', 'snapshot'])
def test_each_new_qemu_can_be_fenced(ceph_host, ceph, restart):
    """By its recorded address alone, as when Ceph has forgotten its watch."""
    server = boot(ceph_host)
    if restart == 'reboot':
        server.starts_with_everything()
    elif restart == 'resume':
        server.act('suspend')
        server.act('resume')
    else:
        cold = {'disable_libvirt_livesnapshot': True}
        with ceph_host.setting('workarounds', **cold):
            server.snapshot()
    server.keeps_writing()

    with ceph_host.drives.door.shared.pool('ceph') as pool:
        pool.fence([], lifecycle.get(pool, server.volume).addresses)

    rig.wait_for('an I/O error', lambda: '!' in server._last_boot())


@pytest.mark.periodic
def test_a_guest_waits_for_a_sick_ceph_and_is_left_alone(ceph_host, ceph):
    server = boot(ceph_host, replicas='2')
    run = ceph_host.daemon.virsh('domid', server.id)

    with ceph.killed(cluster.OSDS[0]):
        for action, body in (('suspend', None), ('reboot', {'type': 'HARD'})):
            server.act(action, body)
            assert 'Ceph' in server.next_fault()
        ceph_host.report()

    assert ceph_host.daemon.virsh('domid', server.id) == run
    server.keeps_writing()
