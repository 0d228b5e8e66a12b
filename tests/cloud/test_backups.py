"""A server outlives its host, with real restic and nova-compute as "nova".

The guest's root is on a drive, and its ephemeral disk in a directory.
"""

import contextlib
import json
import subprocess

import psutil
import pytest

from nova_serials.backups import record
from tests.cloud import grouped_guest
from tests.demo import backup as demo
from tests.demo import lost_host
from tests.rigs.cloud import backups
from tests.rigs.cloud import holds
from tests.rigs.cloud import kolla
from tests.rigs.cloud import node
from tests.rigs.cloud import nova_node

BOTH = ['files', 'wide']
SECRET = '/var/lib/libvirt/nova-serials/secret'


class Guest(grouped_guest.Guest):
    """It runs on host1, and has one scheduled backup, with its markers."""

    def __init__(self, cloud, encrypted=False):
        super().__init__(cloud, 'wide', 'files', encrypted, backup='999d')
        self.repository = backups.place(cloud) / self.id
        hold = holds.Hold(cloud.hosts['host1'], self.id, 'before-take')
        self.wait()
        # The first backup is due at some time within 15 minutes of this.
        cloud.control.query(
            'nova_cell1',
            'UPDATE instances SET launched_at = launched_at - INTERVAL 1 HOUR '
            f"WHERE uuid = '{self.id}'",
        )
        self.first_boot()
        hold.release()
        node.wait_until(self.is_recorded, 'the scheduled backup', interval=1)
        (self.time,) = self.times()

    def is_recorded(self):
        """Tell whether Nova's database names a backup."""
        return self.cloud.control.rows(
            'nova_cell1',
            'SELECT 1 FROM instance_system_metadata WHERE instance_uuid = '
            '%(id)s AND `key` = %(key)s',
            id=self.id,
            key=record.KEY,
        )

    def times(self):
        return backups.times(self.cloud.control, self.id)

    def restores(self):
        """Return what the tenant is told of them."""
        line = f'server event list {self.id} -f value -c Action'
        actions = lost_host.Terminal(self.cloud).openstack(line).splitlines()
        return [action for action in actions if 'restore' in action]

    def comes_back(self):
        """Evacuate it, and see the serials and the markers in the guest."""
        if self.show()['status'] == 'ERROR':
            # Nova leaves only such a server running.
            self.act('evacuate', {})
        else:
            self.act('evacuate', {}, status='SHUTOFF')
            self.act('os-start')
        self.check('host2')


@pytest.fixture
def place(cloud, state, drives, no_servers):
    """The hosts have it for one test, after which both of them run."""
    files = [
        machine.directory / nova_node.NOVA_CONF.lstrip('/')
        for machine in cloud.nodes.values()
    ]
    before = [file.read_text() for file in files]
    try:
        backups.configure(cloud, seconds=3)
        state.revive()
        yield
    finally:
        for file, text in zip(files, before, strict=True):
            file.write_text(text)
        state.revive()
    state.delete_servers()


pytestmark = pytest.mark.usefixtures('place')


def processes(host, *words):
    """Return those of a host that have all these words as arguments."""
    found = []
    for pid in node.processes_in(node.network_of(host.pid)):
        with contextlib.suppress(psutil.NoSuchProcess):
            if set(words) <= set((process := psutil.Process(pid)).cmdline()):
                found.append(process)
    return found


def kill_compute_under(host, *words):
    """Kill nova-compute while its restic has these arguments, and start it."""
    restic, *_ = node.wait_until(
        lambda: processes(host, 'restic', *words), 'restic', interval=0.1
    )
    restic.suspend()
    assert restic.uids().effective == kolla.UID
    host.stop('nova-compute')
    node.wait_until(lambda: not processes(host, 'restic'), 'its end', 60)
    host.restart('nova-compute')


def fails_by_a_kill(host, arguments, *words):
    argv = host.command('nova-serials', 'backup', *arguments)
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True) as command:
        kill_compute_under(host, *words)
        (line,) = command.stderr.read().splitlines()
    assert command.returncode == 1
    assert 'nova-compute' in line


def test_an_evacuation_restores_encrypted_disks_and_their_serials(cloud):
    guest = Guest(cloud, encrypted=True)
    old_secret = cloud.hosts['host1'].path(SECRET).read_text()

    cloud.lose('host1')
    guest.comes_back()

    assert cloud.hosts['host2'].path(SECRET).read_text() != old_secret
    assert guest.restores() == [
        f'restore from backup of {guest.time}: disk, disk.eph0'
    ]


@pytest.mark.periodic
def test_an_unreadable_backup_fails_the_evacuation_with_its_reason(cloud):
    guest = Guest(cloud)
    password = cloud.hosts['host2'].path(backups.PASSWORD_FILE)
    # Only the root has so much data, so this one fails in the middle.
    pack = max(
        guest.repository.glob('data/*/*'), key=lambda p: p.stat().st_size
    )
    cloud.lose('host1')

    for file, reason in (password, 'wrong password'), (pack, 'verification'):
        good = file.read_bytes()
        file.write_bytes(good[::-1])
        with pytest.raises(node.CloudError):
            guest.act('evacuate', {}, status='SHUTOFF')
        guest.wait('ERROR')
        file.write_bytes(good)

        assert reason in guest.show()['fault']['message']
        assert (
            not cloud.hosts['host2'].libvirtd.virsh('list', '--uuid').strip()
        )
        guest.wait_for_volumes(host2=[])
    assert not guest.restores()
    guest.comes_back()


@pytest.mark.periodic
def test_an_unshelve_restores_the_ephemeral_on_another_host(cloud):
    guest = Guest(cloud)
    listing = ('nova-serials', 'backup', 'list', guest.id, '-f', 'json')

    guest.act('shelve', status='SHELVED_OFFLOADED')
    guest.wait_for_volumes(host1=[], host2=[])
    first, last = json.loads(cloud.control.run(*listing).stdout)
    # The control node has no instances_path, and this runs as root.
    cloud.control.run(
        'nova-serials', 'backup', 'delete', guest.id, first['id']
    )
    guest.act('unshelve', {'host': 'host2'})

    guest.check('host2')
    assert last['frozen']
    assert guest.restores() == [
        f'restore from backup of {last["time"]}: disk.eph0'
    ]
    owners = {path.stat().st_uid for path in guest.repository.rglob('*')}
    assert owners == {kolla.UID}


@pytest.mark.periodic
def test_a_kill_in_a_backup_or_a_restore_hinders_nothing(cloud):
    guest, host = Guest(cloud), cloud.hosts['host1']

    fails_by_a_kill(host, ['create', guest.id], '--stdin-filename=disk')

    assert guest.times() == [guest.time]
    assert 'running' in host.libvirtd.virsh('domstate', guest.id)
    assert not processes(host, 'qemu-nbd')
    node.wait_until(
        lambda: (
            not host.run(
                'nova-serials', 'backup', 'create', guest.id, check=False
            ).returncode
        ),
        'the next backup',
    )
    assert len(guest.times()) == 2

    guest.act('os-stop', status='SHUTOFF')
    restore = ['restore', guest.id, '--yes']
    fails_by_a_kill(host, restore, 'dump', '/disk')

    guest.wait_for_volumes(host1=BOTH)
    guest.act('os-start')
    guest.check('host1')
    assert not guest.restores()
    guest.act('os-stop', status='SHUTOFF')
    host.run('nova-serials', 'backup', *restore)
    guest.act('os-start')
    guest.check('host1')
    assert len(guest.restores()) == 1


@pytest.mark.periodic
def test_a_kill_in_an_evacuation_leaves_it_to_be_repeated(cloud):
    guest, host = Guest(cloud), cloud.hosts['host2']
    cloud.lose('host1')

    guest._post('evacuate', {})
    kill_compute_under(host, 'dump', '/disk')

    guest.wait('ERROR')
    assert not host.libvirtd.virsh('list', '--uuid').strip()
    guest.comes_back()
    guest.wait_for_volumes(host2=BOTH)


@pytest.mark.periodic
def test_the_demo(cloud, tmp_path, capsys):
    outcome = demo.play(cloud, tmp_path, lambda message: None)

    assert demo.show(outcome, as_json=True) == 0
    assert json.loads(capsys.readouterr().out)['ok']
    for wrong in (
        {'data_is_intact': False},
        {'serial_after': 'another'},
        {'tenant_is_told': False},
        {'writes_found_by_the_guest': outcome['writes_before_the_backup'] - 1},
    ):
        assert demo.show(outcome | wrong, as_json=False) == 1
