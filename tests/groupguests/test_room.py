"""A guest that writes, zeroes and discards at random stays in its room."""

import itertools
import os
import shutil
from unittest import mock

import libvirt
from nova import context
from nova import exception
from nova import objects
import pytest

from nova_serials.servers import disk_lists
from tests.groupguests import rig
from tests.rigs.drives import loop_devices
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.guests import churn
from tests.rigs.guests import stepping

SIZE_MIB = 64
#: On drives, in a directory on ext4, and in one on btrfs.
GROUPS = ('vault', 'files', 'cow')
SCSI = {'hw_disk_bus': 'scsi', 'hw_scsi_model': 'virtio-scsi'}
periodic = pytest.mark.periodic


@pytest.fixture
def qemu(host, request):
    if request.param == 'qemu-10':
        host.emulator.use_qemu_10()
    try:
        said = host.daemon.virsh('version')
        assert ('QEMU 10.' in said) == (request.param == 'qemu-10')
        yield
    finally:
        host.delete_servers()
        if request.param == 'qemu-10':
            host.emulator.use_the_machines()


either_qemu = pytest.mark.parametrize(
    'qemu', ['installed', 'qemu-10'], indirect=True
)


def flavor(host, group, kind):
    specs = {'disk_group:encrypted': str(kind == 'encrypted')}
    return host.flavor(specs | {'disk_group:swap': group}, swap=SIZE_MIB)


class Churning:
    def __init__(self, host, group, kind, **properties):
        self._host = host
        image = host.upload(churn.image(), **properties)
        self.server = host.boot(image, flavor(host, group, kind), churn.SCRIPT)
        self._home = host.directory / 'instances' / self.server.id

    @property
    def volume(self):
        return disk_lists.load(str(self._home))['disk.swap'].name

    def _rounds(self):
        state = self._host.daemon.virsh('domstate', self.server.id, '--reason')
        assert 'I/O error' not in state
        return churn.rounds((self._home / 'console.log').read_text())

    def stays_in_its_room(self):
        device = self._host.drives.door.device_of(self.volume)
        is_file, before = os.path.isfile(device), os.stat(device)
        free = is_file and free_beside(device)
        # The first may have begun before the call.
        goal = self._rounds() + 2
        rig.wait_for('two rounds', lambda: self._rounds() >= goal)
        if is_file:
            self.server.act('pause')
            after = os.stat(device)
            assert after.st_blocks * 512 >= after.st_size == before.st_size
            assert abs(free_beside(device) - free) < 4 * MIB
            self.server.act('unpause')

    def move(self):
        argv = self._host.arguments('volume', 'move', self.volume)
        with stepping.Command(argv) as command:
            assert command.finish() == (0, '')


def free_beside(path):
    loop_devices.run('sync', '--file-system', path)
    return shutil.disk_usage(path).free


def case(*values):
    main = values == ('installed', 'files', 'plain', 'unmap')
    return pytest.param(*values, marks=() if main else periodic)


@pytest.mark.parametrize(
    ('qemu', 'group', 'kind', 'discard'),
    [
        case(*values)
        for values in itertools.product(
            ('installed', 'qemu-10'),
            GROUPS,
            ('plain', 'encrypted'),
            ('unmap', None),
        )
    ],
    indirect=['qemu'],
)
def test_a_new_disk(host, qemu, group, kind, discard):
    with host.setting('libvirt', hw_disk_discard=discard):
        Churning(host, group, kind).stays_in_its_room()


@pytest.mark.parametrize(
    ('qemu', 'properties'),
    [
        ('installed', {}),
        pytest.param('installed', SCSI, marks=periodic),
        pytest.param('qemu-10', {}, marks=periodic),
        pytest.param('qemu-10', SCSI, marks=periodic),
    ],
    indirect=['qemu'],
)
def test_an_encrypted_disk_that_moves_to_other_drives(host, qemu, properties):
    guest = Churning(host, 'vault', 'encrypted', **properties)
    guest.stays_in_its_room()
    guest.move()
    guest.move()
    guest.stays_in_its_room()


@periodic
@either_qemu
def test_a_disk_that_cold_moves_have_filled(host, qemu):
    with host.setting('libvirt', hw_disk_discard='unmap'):
        guest = Churning(host, 'files', 'plain', **SCSI)
        guest.stays_in_its_room()
        for wanted in ('cow', 'encrypted'), ('vault', 'encrypted'):
            guest.server.act('resize', {'flavorRef': flavor(host, *wanted)})
            guest.server.confirm()
            guest.stays_in_its_room()


def test_btrfs_takes_no_plain_disk_that_a_guest_could_zero(host):
    image, wanted = (
        host.upload(bytes(MIB), **SCSI),
        flavor(host, 'cow', 'plain'),
    )
    server = host.boot(image, flavor(host, 'files', 'plain'))

    server.act('resize', {'flavorRef': wanted})

    assert server.settle() == 'ACTIVE'
    assert 'on the bus scsi' in server.next_fault()
    host.boot(image, wanted, status='ERROR')
    assert list(host.cow.glob('*.raw')) == []


def test_btrfs_takes_no_plain_disk_by_live_migration(host):
    server = host.boot(host.upload(bytes(MIB)), flavor(host, 'cow', 'plain'))
    admin = context.get_admin_context()
    instance = objects.Instance.get_by_uuid(admin, server.id)

    with pytest.raises(exception.MigrationPreCheckError, match='it cold'):
        host.compute.driver.check_can_live_migrate_destination(
            admin, instance, {}, {}
        )


@periodic
def test_a_cd_rom_needs_no_guard(host, tmp_path):
    loop_devices.run('genisoimage', '-o', tmp_path / 'iso', __file__)
    image = host.upload((tmp_path / 'iso').read_bytes(), 'iso')
    server = host.boot(image, host.flavor({'disk_group:root': 'files'}))
    assert 'copy_on_read' not in host.daemon.virsh('dumpxml', server.id)


def test_both_ends_of_a_live_migration_keep_the_room(host):
    """A real one needs two hosts, and is in the cloud suite."""
    server = host.boot(
        host.upload(bytes(MIB)), flavor(host, 'files', 'encrypted')
    )
    admin, driver = context.get_admin_context(), host.compute.driver
    instance = objects.Instance.get_by_uuid(admin, server.id)
    guest = driver._host.get_guest(instance)
    data = objects.LibvirtLiveMigrateData(
        block_migration=True,
        serial_listen_addr=None,
        bdms=[],
        serial_listen_ports=[],
        target_connect_addr=None,
    )

    with mock.patch.object(type(guest), 'migrate') as migrate:
        driver._live_migration_operation(
            admin, instance, 'there', True, data, guest, ['vdb']
        )
    flags = migrate.call_args.kwargs['flags']
    assert flags & libvirt.VIR_MIGRATE_NON_SHARED_SYNCHRONOUS_WRITES

    (file,) = host.files.glob('*.raw')
    loop_devices.run('fallocate', '--punch-hole', '-o32M', '-l32M', file)
    driver.post_live_migration_at_destination(admin, instance, [])
    assert file.stat().st_blocks * 512 >= file.stat().st_size
