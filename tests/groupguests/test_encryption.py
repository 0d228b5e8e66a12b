"""A real guest on encrypted disks. No drive ever shows what it has."""

from nova import context
from nova import objects
import pytest

from nova_serials.servers import disk_lists
from nova_serials.servers.access import contents
from tests.groupguests import rig
from tests.groupguests import writing
from tests.rigs.drives import encrypted
from tests.rigs.drives import loop_devices
from tests.rigs.guests import boot_sector

ROLES = {f'disk_group:{r}': 'vault' for r in ('root', 'ephemeral', 'swap')}
#: From the image, the guest's own writes, mkswap and mkfs.
MARKERS = (
    b'the image ',
    boot_sector.contents(1)[:64],
    b'SWAPSPACE2',
    b'mkfs.fat',
)


def flavor(host, encrypt=True, ephemeral=0):
    specs = ROLES | {'disk_group:encrypted': str(encrypt)}
    return host.flavor(specs, ephemeral, swap=16)


def found(host, texts=MARKERS):
    """Return the texts that are on any drive of the group."""
    images = (host.drives.images[disk] for disk in host.drives.vault)
    return {t for image in images for t in loop_devices.find(image, texts)}


def disks_of(host, server):
    return disk_lists.load(str(host.directory / 'instances' / server.id))


def restart_libvirtd(host):
    host.daemon.crash()
    host.reconnect()
    assert server_secrets(host) == []


def server_secrets(host):
    return host.daemon.virsh('secret-list', '--ephemeral').split()[3:]


def test_every_operation_on_one_host(host, tmp_path):
    door = host.drives.door
    server = writing.Server(host, flavor(host, ephemeral=1))
    serials = [disk.findtext('serial') for disk in server.disks().values()]

    def check():
        server.keeps_writing()
        assert found(host) == set()
        disks = server.disks()
        assert [disk.findtext('serial') for disk in disks.values()] == serials
        sizes = (host.daemon.virsh('domblkinfo', server.id, d) for d in disks)
        capacities = [int(said.split()[1]) for said in sizes]
        assert capacities == [1 << 30, 1 << 30, 16 << 20]

    check()
    restart_libvirtd(host)
    with server.move() as command:
        assert command.finish() == (0, '')
    check()
    server.starts_with_everything()
    check()

    for snapshot_of in ('the running guest', 'the stopped one'):
        host.download(server.snapshot(), tmp_path / 'disk')
        head = loop_devices.read(tmp_path / 'disk', 0, len(writing.IMAGE))
        assert head == writing.IMAGE, snapshot_of
        if server.settle() == 'ACTIVE':
            server.act('os-stop')
    drive = server.drive
    try:
        with server.command('group', 'drain', drive) as command:
            assert command.finish()[0] == 0
    finally:
        host.drives.groups.cordon(drive, False)
    assert not loop_devices.find(host.drives.images[drive], [encrypted.HEADER])
    disks = disks_of(host, server)
    assert b'mkfs.fat' in encrypted.read(door, disks['disk.eph0'], 0, 4096)
    assert b'SWAPSPACE2' in encrypted.read(door, disks['disk.swap'], 0, 4096)
    assert encrypted.read(door, disks['disk'], 1 << 29, 4096) == bytes(4096)

    restart_libvirtd(host)
    server.starts_with_everything('os-start')
    server.act('suspend')
    restart_libvirtd(host)
    server.act('resume')
    check()
    server.act('rescue', {})
    assert server.settle() == 'RESCUE'
    server.starts_with_everything('unrescue')
    check()

    passphrases = [contents.passphrase(door, d.name) for d in disks.values()]
    secret = (host.drives.directory / 'state' / 'secret').read_text()
    keys = [key.encode() for key in (*passphrases, secret.split(':')[1][:64])]
    instance = objects.Instance.get_by_uuid(
        context.get_admin_context(), server.id, ['system_metadata']
    )
    seen = [
        host.daemon.virsh('dumpxml', server.id, '--security-info'),
        str(instance.obj_to_primitive()),
        loop_devices.run('ps', '-eww', '-o', 'args'),
    ]
    assert not [key for key in keys if key.decode() in ''.join(seen)]
    texts = [*host.directory.rglob('*.log'), *host.directory.rglob('*.xml')]
    assert [path for path in texts if loop_devices.find(path, keys)] == []

    server.act('shelve')
    rig.wait_for('the offload', lambda: server.settle() == 'SHELVED_OFFLOADED')
    assert found(host, [encrypted.HEADER]) == set()
    count, server.acknowledged = server.acknowledged, 0
    server._boots_with(count, 'unshelve', None)
    check()
    server.act('rebuild', {'imageRef': host.upload(writing.IMAGE)})
    assert server.settle() == 'ACTIVE' and found(host) == set()

    host.delete_servers()
    assert found(host, [encrypted.HEADER]) == set()
    assert server_secrets(host) == []


@pytest.mark.periodic
def test_a_resize_to_a_plain_flavor_and_back(host):
    server = writing.Server(host, flavor(host))

    kept = server.count()
    server.starts_with_everything('resize', {'flavorRef': flavor(host, False)})
    server.revert(kept)
    server.starts_with_everything('resize', {'flavorRef': flavor(host, False)})
    server.confirm()
    assert found(host) == set(MARKERS[:3])
    assert found(host, [encrypted.HEADER]) == set()

    server.starts_with_everything('resize', {'flavorRef': flavor(host)})
    server.confirm()
    host.wait_for_volumes(2)
    assert found(host) == set()


def test_without_its_secret_a_host_starts_nothing(host):
    specs = {'disk_group:root': 'vault', 'disk_group:encrypted': 'true'}
    wanted = host.flavor(specs)
    server = writing.Server(host, wanted)
    path = host.drives.directory / 'state' / 'secret'
    path.rename(host.directory / 'backup')

    def is_refused(fault):
        server.act('reboot', {'type': 'HARD'})
        assert fault in server.next_fault()
        server.keeps_writing()
        host.report()
        refused = host.boot(host.upload(writing.IMAGE), wanted, status='ERROR')
        assert 'No valid host' in refused.show()['fault']['message']

    try:
        is_refused('is missing')
        for action in ('shelve', 'rescue'):
            server.act(action, {} if action == 'rescue' else None)
            assert 'is missing' in server.next_fault()
            server.keeps_writing()
        server.act('os-resetState', {'state': 'active'})
        assert not path.exists()
        path.write_text(f'nova-serials-secret-1:{"0" * 64}')
        is_refused('is wrong')
    finally:
        (host.directory / 'backup').replace(path)
        host.report()
    server.starts_with_everything()
