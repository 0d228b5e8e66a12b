"""LVM volumes and mirrors through the driver and its image backend.

Nova's services would take minutes to start under emulation, so this calls the
driver's parts as its hooks do. Filling the disks is Nova's own code.
"""

import json
import pathlib
import shutil
from unittest import mock
import uuid

import pytest

from tests.rigs.drives.loop_devices import MIB
from tests.rigs.drives.loop_devices import read
from tests.rigs.drives.loop_devices import run
from tests.rigs.drives.loop_devices import write
from tests.rigs.guests import guest_view
from tests.rigs.kernel import kernel_devices

GIB = 1 << 30
IMAGE = b'the image ' * 1024
MIGRATION = mock.Mock(uuid=str(uuid.uuid4()))


def fetch_image(context, target, image_id, trusted_certs=None):
    pathlib.Path(target).write_bytes(IMAGE)


@pytest.fixture
def host(scratch_disks, tmp_path):
    """A driver with the LVM group "pool" and the RAW group "fast"."""
    from nova import objects

    objects.register_all()
    import nova.conf
    import nova.privsep
    from nova.virt.libvirt import host as libvirt_host

    from nova_serials.virt import driver

    drives = scratch_disks(*[2 * GIB + 64 * MIB] * 5)
    disks = list(map(str, drives))
    selector = [
        {'name': 'pool', 'policy': 'LVM', 're': disks[:2]},
        {'name': 'fast', 'policy': 'RAW', 're': disks[2:]},
    ]
    groups_file = tmp_path / 'groups.json'
    groups_file.write_text(json.dumps({'diskSelector': selector}))
    (tmp_path / 'nova.conf').write_text(
        f'[DEFAULT]\ninstances_path = {tmp_path}\nmy_ip = 127.0.0.1\n'
        'default_ephemeral_format = ext4\n'
        f'[disk_groups]\ngroups_file = {groups_file}\nerase_ahead = false\n'
        f'[replicas]\nstate_path = {tmp_path}\n'
    )
    nova.conf.CONF([f'--config-file={tmp_path}/nova.conf'])
    virtapi = mock.Mock()
    with (
        mock.patch.object(nova.privsep.sys_admin_pctxt, 'client_mode', False),
        mock.patch('nova.virt.libvirt.utils.fetch_image', fetch_image),
        mock.patch.object(libvirt_host, 'Host'),
        mock.patch('nova_serials.virt.compat.publish_stats'),
    ):
        host = driver.LibvirtDriver(virtapi)
        host.drives = drives
        guest = host._host.get_guest()
        guest.get_xml_desc.return_value = '<domain/>'
        guest._domain.XMLDesc.return_value = '<domain/>'
        assert not host._grouped.volumes.rescan().failures
        try:
            yield host
        finally:
            throttle(host, 0)
            host._reporter.eraser.stop()
    nova.conf.CONF.reset()


def throttle(host, rate):
    for drive in host.drives:
        drive.throttle(rate)


def flavor(root, ephemeral, swap, **specs):
    from nova import objects

    from nova_serials.flavors import flavor_specs

    asked = {
        f'disk_group:{k.removesuffix("_in")}': v for k, v in specs.items()
    }
    disks = flavor_specs.parse(asked, root, ephemeral, swap)
    return objects.Flavor(
        root_gb=root,
        ephemeral_gb=ephemeral,
        swap=swap,
        extra_specs=disks.specs() if disks else {},
    )


def make_instance(flavor):
    from nova import objects
    import nova.conf

    return objects.Instance(
        uuid=str(uuid.uuid4()),
        host=nova.conf.CONF.host,
        flavor=flavor,
        ephemeral_gb=flavor.ephemeral_gb,
        image_ref=str(uuid.uuid4()),
        system_metadata={},
        config_drive='',
        vm_state='building',
        **dict.fromkeys(
            (
                *('kernel_id', 'ramdisk_id', 'os_type', 'vm_mode'),
                *('task_state', 'trusted_certs', 'migration_context'),
                *('ephemeral_key_uuid', 'launched_at', 'root_device_name'),
                'old_flavor',
            )
        ),
    )


def fill(host, instance):
    """Run Nova's ``_create_image``; return the path of each disk."""
    from nova.virt.libvirt import blockinfo

    layout = blockinfo.get_disk_info('kvm', instance, instance.image_meta)
    mapping = layout['mapping']
    host._create_image(None, instance, mapping, block_device_info=INFO)
    disks = {
        name: host.image_backend.by_name(instance, name, None, mapping[name])
        for name in host._grouped.disk_list(instance)
    }
    assert {disk.source_type for disk in disks.values()} == {'block'}
    return {name: disk.path for name, disk in disks.items()}


INFO = {'block_device_mapping': [], 'ephemerals': [], 'swap': None}


def build(host, instance):
    with host._grouped.building(instance, instance.image_meta, INFO):
        return fill(host, instance)


def describe(path):
    size = int(run('blockdev', '--getsize64', path)) // MIB
    return size, run('wipefs', '-n', '-i', '-O', 'TYPE', path).strip()


def reboot(host, instance):
    kernel_devices.wait_for(kernel_devices.dismantle, 'the volumes to stop')
    host._grouped.attach(instance, host._grouped.disk_list(instance))


def erasing(host):
    volumes = host._grouped.volumes.overview().volumes
    return [volume for volume in volumes if volume.state == 'erasing']


def wait_for_eraser(host):
    throttle(host, 0)
    assert host._reporter.eraser._jobs.wait(600)
    assert erasing(host) == []


def delete(host, instance):
    host._group_cleanup.domain_destroyed(instance, destroy_disks=True)
    wait_for_eraser(host)
    assert host._grouped.volumes.overview().volumes == []


def resize(host, instance, new, instances_path):
    """Resize on this host and confirm, in the order that Nova takes."""
    moves = host._cold_moves
    with moves.leaving(None, instance, '127.0.0.1', new, INFO) as departure:
        moves.powered_off(instance)
        directory = instances_path / instance.uuid
        directory.rename(f'{directory}_resize')
    instance.flavor = new
    instance.ephemeral_gb = new.ephemeral_gb
    with moves.finishing(instance, MIGRATION, departure.announce('[]')):
        paths = fill(host, instance)
    host._group_cleanup.move_confirmed(instance)
    wait_for_eraser(host)
    return paths


def test_lvm_disks_are_filled_and_move_onto_mirrors(host, tmp_path):
    instance = make_instance(flavor(1, 0, 8, root_in='pool', swap_in='pool'))
    paths = build(host, instance)
    assert describe(paths['disk']) == (1024, '')
    assert describe(paths['disk.swap']) == (8, 'swap')
    write(paths['disk'], b'mine', GIB - 4)
    reboot(host, instance)
    assert read(paths['disk'], 0, len(IMAGE)) == IMAGE

    new = flavor(1, 0, 8, root_in='fast', swap_in='pool', replicas='2')
    assert resize(host, instance, new, tmp_path) == paths

    volumes = host._grouped.volumes.overview().volumes
    assert sorted((v.group, len(set(v.disks))) for v in volumes) == [
        ('fast', 2),
        ('pool', 2),
    ]
    reboot(host, instance)
    assert describe(paths['disk']) == (1024, '')
    assert describe(paths['disk.swap']) == (8, 'swap')
    assert read(paths['disk'], 0, len(IMAGE)) == IMAGE
    assert read(paths['disk'], GIB - 4) == b'mine'
    delete(host, instance)


@pytest.mark.periodic
@pytest.mark.timeout(1800)
def test_a_resize_grows_a_mirrored_ephemeral(host, tmp_path):
    instance = make_instance(flavor(0, 1, 0, ephemeral_in='pool'))
    path = build(host, instance)['disk.local']
    write(path, b'mine', GIB - 4)

    new = flavor(0, 2, 0, ephemeral_in='fast', replicas='2')
    resize(host, instance, new, tmp_path)

    (mirror,) = host._grouped.volumes.overview().mirrors
    assert len(mirror.disks) == 2
    assert describe(path) == (2048, 'ext4')
    assert read(path, GIB - 4, 8) == b'mine' + bytes(4)
    delete(host, instance)


@pytest.mark.periodic
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ('virt_mkfs', 'expected'),
    [
        (None, ('ext4', 'ephemeral0')),
        ('mkfs.vfat -n MINE %(target)s', ('vfat', 'MINE')),
    ],
)
def test_a_guest_sees_what_it_would_on_the_default_storage(
    host, tmp_path, monkeypatch, virt_mkfs, expected
):
    import nova.conf
    import nova.privsep.fs
    from nova.virt.libvirt import blockinfo

    from tests.rigs.nova import nova_helper

    nova.conf.CONF.set_override('images_type', 'flat', 'libvirt')
    monkeypatch.setattr(nova.privsep.fs, '_DEFAULT_MKFS_COMMAND', virt_mkfs)
    nova.privsep.sys_admin_pctxt.client_mode = True
    nova_helper.start()

    def seen(group=None, **specs):
        roles = ('root_in', 'ephemeral_in', 'swap_in') if group else ()
        specs |= dict.fromkeys(roles, group)
        instance = make_instance(flavor(1, 1, 8, **specs))
        meta = instance.image_meta
        mapping = blockinfo.get_disk_info('kvm', instance, meta)['mapping']
        with host._grouped.building(instance, meta, INFO):
            host._create_image(None, instance, mapping, block_device_info=INFO)
        disks = (
            host.image_backend.by_name(instance, name, None, mapping[name])
            for name in ('disk', 'disk.local', 'disk.swap')
        )
        found = dict(
            guest_view.of(
                disk.libvirt_info('none', {}).format_dom(),
                host._grouped.volumes,
                tmp_path / instance.uuid,
            )
            for disk in disks
        )
        delete(host, instance)
        return found

    default = seen()

    ephemeral = default['disk.local']
    assert (ephemeral['TYPE'], ephemeral['LABEL']) == expected
    assert seen('pool') == default
    assert seen('fast', replicas='2') == default


@pytest.mark.timeout(1800)
@pytest.mark.periodic
def test_an_added_replica_is_reserved_and_does_not_migrate(host, tmp_path):
    from nova_serials.moves.move import Move
    from nova_serials.servers import disk_lists
    from nova_serials.servers import layouts
    from nova_serials.virt.grouped.moving.arrival import Arrival

    instance = make_instance(
        flavor(1, 1, 0, root_in='pool', ephemeral_in='fast', replicas='2')
    )
    paths = build(host, instance)
    assert describe(paths['disk.local']) == (1024, 'ext4')
    volumes = host._grouped.volumes
    disk_list = host._grouped.disk_list(instance)

    def offered():
        host._reporter.changed()
        return host._reporter._supplies['CUSTOM_DISK_GROUP_FAST'].offered

    assert offered() == 6
    volumes.mirrors.add(disk_list['disk.local'].name)
    assert offered() == 5
    assert host._grouped.disk_list(instance) == disk_list

    # What a live migration's destination makes of the source's word.
    word = Arrival.announced(host._live_moves.announce(instance, '[]'))
    delete(host, instance)
    arriving = layouts.renewed(instance.uuid, word.disk_list)
    with Move(instance.uuid) as move:
        host._live_moves._reserve(
            move, instance, word._replace(disk_list=arriving)
        )
        disk_lists.save(tmp_path / instance.uuid, arriving)
    assert [len(m.disks) for m in volumes.overview().mirrors] == [2, 2]
    assert [describe(path) for path in paths.values()] == [(1024, '')] * 2
    delete(host, instance)


@pytest.mark.periodic
def test_nothing_waits_for_the_erase_of_a_mirror(host, tmp_path, monkeypatch):
    """Each operation ends while the replicas that it discarded are there."""
    from nova_serials.moves import transfer

    # A copy is not what is on trial, and takes minutes under emulation.
    monkeypatch.setattr(transfer, '_read', lambda *args: '')
    # A disk takes four minutes to erase.
    instance = make_instance(flavor(0, 0, 256, swap_in='fast', replicas='2'))
    cleanup, moves = host._group_cleanup, host._cold_moves
    directory = tmp_path / instance.uuid
    set_aside = tmp_path / f'{instance.uuid}_resize'

    def spawn():
        with (
            host._grouped.building(instance, instance.image_meta, INFO),
            host._grouped.filling(instance, {}),
        ):
            pass

    def destroy(task_state):
        instance.task_state = task_state
        cleanup.domain_destroyed(instance, destroy_disks=True)
        instance.task_state = None

    def rebuild():
        destroy('rebuilding')
        spawn()

    def resize():
        move = (None, instance, '127.0.0.1', instance.flavor, INFO)
        with moves.leaving(*move) as arrival:
            moves.powered_off(instance)
            directory.rename(set_aside)
        with moves.finishing(instance, MIGRATION, arrival.announce('[]')):
            pass

    def revert():
        resize()
        destroy('resize_reverting')
        shutil.rmtree(directory)
        set_aside.rename(directory)

    def confirm():
        resize()
        cleanup.move_confirmed(instance)
        shutil.rmtree(set_aside)

    def failed_build():
        other = make_instance(instance.flavor)
        with (
            pytest.raises(KeyError),
            host._grouped.building(other, other.image_meta, INFO),
        ):
            raise KeyError

    host._grouped.volumes.groups.erase_free_space()
    spawn()
    throttle(host, MIB)
    operations = (
        rebuild,
        revert,
        confirm,
        failed_build,
        lambda: destroy(None),
    )
    for operation in operations:
        before = {volume.name for volume in erasing(host)}
        operation()
        assert len({v.name for v in erasing(host)} - before) == 2
    assert host._grouped.volumes.overview().mirrors == ()
    wait_for_eraser(host)
