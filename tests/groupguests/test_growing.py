"""A Linux guest sees its disks grow, and can use their new ends."""

from nova import context
from nova import objects
import pytest

from nova_serials.groups import spec
from nova_serials.identity import size_record
from tests.groupguests import rig
from tests.groupguests.watching import Server
from tests.groupguests.watching import flavor
from tests.rigs.drives import library
from tests.rigs.drives.loop_devices import MIB

periodic = pytest.mark.periodic


@pytest.fixture
def qemu(host, request):
    if request.param == 'qemu-10':
        host.emulator.use_qemu_10()
    yield
    host.delete_servers()
    host.emulator.use_the_machines()


@pytest.mark.main_path
def test_an_encrypted_disk_grows_under_its_guest(host):
    server = Server(host, flavor(host, 'vault', 'encrypted', swap=16))
    server.extend('disk.swap', 32)
    server.sees('vdb', 32)


@periodic
@pytest.mark.parametrize(
    ('qemu', 'group', 'kind'),
    [
        ('installed', 'vault', 'plain'),
        ('installed', 'vault', 'encrypted'),
        ('installed', 'files', 'plain'),
        ('qemu-10', 'files', 'encrypted'),
    ],
    indirect=['qemu'],
)
def test_an_extend_reaches_the_guest_in_every_state(host, qemu, group, kind):
    server = Server(host, flavor(host, group, kind, swap=16))

    server.extend('disk.swap', 32)
    server.sees('vdb', 32)
    for mib, stop, start in (
        (40, 'pause', 'unpause'),
        (48, 'suspend', 'resume'),
    ):
        server.act(stop)
        server.extend('disk.swap', mib)
        server.act(start)
        server.sees('vdb', mib)
    said = server.run(
        'volume', 'extend', server.volume('disk.swap'), '--size=47M'
    )
    assert 'has 48 MiB and cannot shrink' in said.stderr

    server.act('os-stop')
    server.extend('disk.swap', 64)
    server.act('os-start')
    server.boots_with(1024, 64)
    server.sees('vdb', 64)


@periodic
def test_a_scsi_disk_grows_at_once(host):
    scsi = {'hw_disk_bus': 'scsi', 'hw_scsi_model': 'virtio-scsi'}
    server = Server(host, flavor(host, 'vault', 'encrypted', swap=16), **scsi)
    server.extend('disk.swap', 32)
    server.sees(server.disks[1].name, 32)


@periodic
@pytest.mark.parametrize('kind', ['plain', 'encrypted'])
def test_a_root_moves_to_grow_and_is_shelved_with_its_size(host, kind):
    server = Server(host, flavor(host, 'pair', kind, 'root'))
    door = host.drives.door
    drives = door.overview().group('pair').drives
    empty = [drive.id for drive in drives if drive.empty]
    library.place(door, spec.VolumeSpec('behind', 'pair', 1100 * MIB), empty)
    try:
        server.extend('disk', 1200, '--move')
    finally:
        door.delete('behind')
    server.sees('vda', 1200)

    server.extend('disk', 1300)
    server.sees('vda', 1300)
    host.wait_for_volumes(1)
    assert server.run('volume', 'move', server.volume('disk')).returncode == 0
    server.extend('disk', 1400)
    server.sees('vda', 1400)

    server.act('shelve')
    rig.wait_for('the offload', lambda: server.settle() == 'SHELVED_OFFLOADED')
    server.act('unshelve')
    server.boots_with(1400)


@periodic
@pytest.mark.parametrize(
    ('before', 'after'),
    [
        (('vault', 'encrypted'), ('vault', 'encrypted')),
        (('vault', 'plain'), ('files', 'plain')),
        (None, ('vault', 'plain')),
    ],
    ids=['encrypted', 'into-a-directory', 'joining'],
)
def test_a_resize_grows_the_ephemeral(host, before, after):
    small = host.flavor({}, ephemeral=1)
    if before:
        small = flavor(host, *before, 'ephemeral', ephemeral=1)
    large = flavor(host, *after, 'ephemeral', ephemeral=2)
    server = Server(host, small)

    server.act('resize', {'flavorRef': large})
    server.boots_with(1024, 2048)
    server.sees('vdb', 2048)
    server.act('revertResize')
    server.boots_with(1024, 1024)
    instance = objects.Instance.get_by_uuid(
        context.get_admin_context(), server.id
    )
    assert size_record.load(instance.system_metadata) == {}


@periodic
def test_an_image_that_has_not_followed_its_volume_is_migrated(host):
    server = Server(host, flavor(host, 'vault', 'encrypted', 'root'))
    server.act('os-stop')
    server.extend('disk', 1100)

    server.act('resize', {'flavorRef': flavor(host, 'pair', 'plain', 'root')})
    server.confirm()
    server.act('os-start')

    server.boots_with(1100)
