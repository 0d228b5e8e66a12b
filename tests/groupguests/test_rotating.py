"""``secret rotate``, under a real guest."""

import itertools
import pathlib
import subprocess
import sys

import pytest

from nova_serials.host.qemu import guest_secrets
from nova_serials.servers.access import contents
from nova_serials.volumes import keys
from tests.groupguests import test_encryption as local
from tests.groupguests import writing
from tests.rigs.drives import encrypted
from tests.rigs.drives import loop_devices

_KILLED = f"""
import sys
sys.path.append({str(pathlib.Path(__file__).parents[2])!r})
from nova_serials.cmd import main
from tests.rigs.drives import kills
steps, *argv = sys.argv[1:]
sys.exit(9 * kills.rotation_killed_after(int(steps), lambda: main.main(argv)))
"""


def secret_of(drives):
    return keys.load(drives.groups.state_path)


def rotate(host, killed_after=0):
    """Return the exit status, and all that it has said."""
    argv = [*host.arguments('secret', 'rotate'), '-fvalue']
    program = ['nova-serials']
    if killed_after:
        program = [sys.executable, '-I', '-c', _KILLED, str(killed_after)]
    # As on a real host, it sees libvirt's directory.
    done = subprocess.run(
        ['nsenter', '--mount', f'--target={host.daemon.pid}', *program, *argv],
        capture_output=True,
        text=True,
    )
    return done.returncode, done.stdout + done.stderr


def flavor(host, group='vault'):
    roles = dict.fromkeys(('disk_group:root', 'disk_group:swap'), group)
    return host.flavor(roles | {'disk_group:encrypted': 'true'}, swap=16)


def copies(host, secret, name):
    images = [host.drives.images[disk] for disk in host.drives.vault]
    files = host.files.glob('*.raw')
    return encrypted.opened_by(secret, name, [*images, *files])


def reopens_its_disks(host, server):
    """After a dump, QEMU continues as after a migration that has failed."""
    dump = host.directory / 'dump'
    host.daemon.virsh('dump', server.id, dump)
    dump.unlink()
    server.keeps_writing()


@pytest.mark.main_path
def test_under_a_running_guest(host):
    server = writing.Server(host, flavor(host))
    names = [disk.name for disk in local.disks_of(host, server).values()]
    old, qemu = secret_of(host.drives), host.daemon.virsh('domid', server.id)
    assert [copies(host, old, name) for name in names] == [1, 1]

    status, said = rotate(host)

    assert status == 0 and said.count(f'{server.id} rotated') == 2, said
    new = secret_of(host.drives)
    assert [copies(host, old, name) for name in names] == [0, 0]
    assert [copies(host, new, name) for name in names] == [1, 1]
    assert local.server_secrets(host) == []
    reopens_its_disks(host, server)
    assert host.daemon.virsh('domid', server.id) == qemu
    hidden = [new.passphrase(name).encode() for name in names]
    logs = host.directory.rglob('*.log')
    assert [path for path in logs if loop_devices.find(path, hidden)] == []
    server.starts_with_everything()


@pytest.mark.periodic
def test_a_kill_at_every_step_under_a_guest(host):
    specs = {'disk_group:root': 'vault', 'disk_group:encrypted': 'true'}
    server = writing.Server(host, host.flavor(specs))
    domain = host.compute.driver._host.get_connection().lookupByUUIDString(
        server.id
    )
    refused = 0

    for steps in itertools.count(1):
        old = secret_of(host.drives)
        status, said = rotate(host, killed_after=steps)
        if status != 9:
            break
        assert contents.passphrase(host.drives.door, server.volume)
        if guest_secrets.missing(domain):
            server.act('suspend')
            assert 'secret rotate' in server.next_fault()
            server.keeps_writing()
            refused += 1
        else:
            reopens_its_disks(host, server)
        assert rotate(host)[0] == 0
        assert copies(host, old, server.volume) == 0
        reopens_its_disks(host, server)
    assert (status, refused) == (0, 1) and steps > 12, said
    server.starts_with_everything()


@pytest.mark.periodic
def test_on_qemu_10(host):
    host.emulator.use_qemu_10()
    try:
        server = writing.Server(host, flavor(host, 'files'))
        old = secret_of(host.drives)
        status, said = rotate(host)
        assert status == 0 and copies(host, old, server.volume) == 0, said
        reopens_its_disks(host, server)
    finally:
        host.delete_servers()
        host.emulator.use_the_machines()


@pytest.mark.periodic
def test_a_resize_that_waits_is_reverted_with_the_new_secret(host):
    server = writing.Server(host, flavor(host))
    before, kept, old = server.volume, server.count(), secret_of(host.drives)
    to_files = {'flavorRef': flavor(host, 'files')}
    server.starts_with_everything('resize', to_files)

    status, said = rotate(host)

    assert status == 0 and said.count(' rotated') == 4, said
    assert copies(host, old, before) == copies(host, old, server.volume) == 0
    reopens_its_disks(host, server)
    server.revert(kept)
    server.act('suspend')
    assert rotate(host)[0] == 0
    server.act('resume')
    reopens_its_disks(host, server)


@pytest.mark.periodic
def test_it_waits_for_a_move_which_keeps_the_old_secret(host):
    server = writing.Server(host, flavor(host))
    old = secret_of(host.drives)

    with server.move() as move:
        move.run_to('reserved')
        status, said = rotate(host)
        assert status == 1 and 'busy with another move' in said
        assert move.finish()[0] == 0
    reopens_its_disks(host, server)
    # And one that is killed, with a key in both copies.
    with server.move() as move:
        move.run_to('start_copy')
        assert copies(host, old, server.volume) == 2

    status, said = rotate(host)

    assert status == 0, said
    assert copies(host, old, server.volume) == 0
    reopens_its_disks(host, server)
    server.starts_with_everything()
