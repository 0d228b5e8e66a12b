"""A resize takes disks from Nova's files to a group, and back."""

import os
import shutil
from unittest import mock

from oslo_concurrency import processutils
import pytest

from tests.groupguests import rig
from tests.groupguests import writing
from tests.rigs.drives import loop_devices

ROLES = ('root', 'ephemeral', 'swap')
#: Far from the file system's and the swap area's own first blocks.
MARK_AT = 7 << 20
PAIR = 'CUSTOM_DISK_GROUP_PAIR'


def kinds(server):
    return [
        (disk.get('type'), disk.find('driver').get('type'))
        for disk in server.disks().values()
    ]


def serials(server):
    return [disk.findtext('serial') for disk in server.disks().values()]


def qemu_io(server, target, command):
    """Read or write a disk of a stopped server, as its guest would."""
    disk = server.disks()[target]
    source = disk.find('source')
    said = loop_devices.run(
        *('qemu-io', '-f', disk.find('driver').get('type'), '-c', command),
        source.get('file') or source.get('dev'),
    )
    assert 'failed' not in said, said


def charged(host):
    """Return each consumer's gigabytes in placement, as (files, group)."""
    found = []
    for allocation in host.allocations():
        resources = allocation['resources']
        found.append((resources.get('DISK_GB', 0), resources.get(PAIR, 0)))
    return sorted(found)


@pytest.mark.parametrize(
    'images_type', ['qcow2', pytest.param('raw', marks=pytest.mark.periodic)]
)
def test_there_and_back(host, images_type):
    plain = host.flavor({}, ephemeral=1, swap=16)
    specs = {f'disk_group:{role}': 'pair' for role in ROLES}
    grouped = host.flavor(specs, ephemeral=1, swap=16)
    files, volumes = [('file', images_type)] * 3, [('block', 'raw')] * 3

    def resize(flavor, end, before, after):
        server.starts_with_everything('resize', {'flavorRef': flavor})
        assert (kinds(server), serials(server)) == (after, first_serials)
        assert charged(host) == [(0, 3), (3, 0)]
        if end == 'revertResize':
            server.revert(kept)
            after = before
        else:
            server.confirm()
        assert server.settle() == 'ACTIVE' and kinds(server) == after
        now = [(0, 3)] if after == volumes else [(3, 0)]
        rig.wait_for('the allocations', lambda: charged(host) == now)
        host.wait_for_volumes(3 if after == volumes else 0)
        left = {'disk', 'disk.eph0', 'disk.swap'} & set(os.listdir(home))
        assert len(left) == (0 if after == volumes else 3)
        server.starts_with_everything()
        assert serials(server) == first_serials

    with host.setting('libvirt', images_type=images_type):
        server = writing.Server(host, plain)
        home = host.directory / 'instances' / server.id
        first_serials = serials(server)
        assert len(set(first_serials)) == 3 and None not in first_serials
        server.act('os-stop')
        for target in ('vdb', 'vdc'):
            qemu_io(server, target, f'write -P 0x5a {MARK_AT} 4k')
        server.starts_with_everything('os-start')

        for flavor, ends in (
            (grouped, (files, volumes)),
            (plain, (volumes, files)),
        ):
            kept = server.count()
            # A revert does the same for either format.
            if images_type == 'qcow2':
                resize(flavor, 'revertResize', *ends)
            resize(flavor, 'confirmResize', *ends)

        server.act('os-stop')
        for target in ('vdb', 'vdc'):
            qemu_io(server, target, f'read -P 0x5a {MARK_AT} 4k')


@pytest.mark.periodic
def test_a_root_that_left_its_group_resizes_without_its_image(host):
    server = writing.Server(host, host.grouped)
    host.glance.delete(None, server.show()['image']['id'])
    shutil.rmtree(host.directory / 'instances' / '_base')

    # The source has no such file to send.
    with mock.patch(
        'nova.virt.libvirt.utils.copy_image', wraps=copy_on_this_host
    ):
        for flavor in (host.plain, host.flavor({}, root=2)):
            server.starts_with_everything('resize', {'flavorRef': flavor})
            server.confirm()

    assert f'{2 << 30}' in host.daemon.virsh('domblkinfo', server.id, 'vda')


def copy_on_this_host(src, dest, **options):
    processutils.execute('cp', '-r', src, dest)


def test_a_guest_that_looks_like_qcow2_stays_raw(host, tmp_path):
    secret, forged = tmp_path / 'secret', tmp_path / 'forged'
    secret.write_bytes(b'a file of the host' * 1000)
    create = ('qemu-img', 'create', '-f', 'qcow2', '-F', 'raw', '-b', secret)
    loop_devices.run(*create, forged, '1G')
    header = forged.read_bytes()[:65536]
    grouped = host.flavor({'disk_group:root': 'pair'})

    with host.setting('libvirt', images_type='raw'):
        server = writing.Server(host, host.plain)
        server.act('os-stop')
        root = host.directory / 'instances' / server.id / 'disk'
        loop_devices.write(root, header)
        for flavor, path in ((grouped, server.root), (host.plain, root)):
            server.act('resize', {'flavorRef': flavor})
            server.confirm()
            server.act('os-start')
            assert server.settle() == 'ACTIVE'
            assert server.disks()['vda'].find('driver').get('type') == 'raw'
            assert loop_devices.read(path, 0, len(header)) == header
            server.act('os-stop')


@pytest.mark.parametrize(
    ('option', 'fault'),
    [
        ('backing_file', "outside Nova's image cache"),
        pytest.param(
            'data_file', 'refers to another file', marks=pytest.mark.periodic
        ),
    ],
)
def test_a_qcow2_that_names_another_file_is_refused(
    host, tmp_path, option, fault
):
    server = writing.Server(host, host.plain)
    server.act('os-stop')
    root = host.directory / 'instances' / server.id / 'disk'
    other = tmp_path / 'other'
    other.write_bytes(bytes(1 << 20))
    options = f'{option}={other}' + ',backing_fmt=raw' * ('back' in option)
    loop_devices.run(
        'qemu-img', 'create', '-fqcow2', '-o', options, root, '1G'
    )

    flavor = host.flavor({'disk_group:root': 'pair'})
    server.act('resize', {'flavorRef': flavor})

    assert fault in server.next_fault()
    assert server.settle() == 'SHUTOFF'
    host.wait_for_volumes(0)
