"""One copy more or fewer on Ceph, under a guest that writes."""

import contextlib
import os
import signal
from unittest import mock

import pytest

from nova_serials.moves.drives import server_lock
from tests.groupguests import rig
from tests.groupguests import writing
from tests.rigs.ceph import cluster
from tests.rigs.drives import loop_devices
from tests.rigs.guests import boot_sector

#: From ``pivot`` on, the new image is the volume, unless the host dies.
BEFORE = (
    'planned',
    'intent',
    'make',
    'reserved',
    'copying',
    'start_copy',
    'filled',
    'verified',
    'renaming',
    'hold',
    'pause',
)
AFTER = ('pivot', 'swap', 'resume', 'switched', 'ended')


class Server(writing.Server):
    def __init__(self, host, ceph, **more):
        specs = {'root': 'ceph', **more}
        specs = {f'disk_group:{key}': value for key, value in specs.items()}
        super().__init__(host, host.flavor(specs))
        self._ceph = ceph

    @property
    def entry(self):
        entries = self._drives.door.shared.of_server(self.id)
        return next(each for each in entries if each.name == self.volume)

    def scale(self):
        """Return the command that takes it from three copies, or to three."""
        verb = 'remove' if self.entry.image.copies == 3 else 'add'
        return self.command('replica', verb, self.volume)

    def replica(self, verb, *options):
        with self.command('replica', verb, self.volume, *options) as command:
            return command.finish()

    def refusal(self, verb='remove'):
        code, said = self.replica(verb)
        event = self.entry.events[-1]
        assert (code, event.reason) == (1, 'FailUpdate'), said
        return event.message

    def delete_old(self):
        if self.entry.old:
            assert self._drives.cli('replica', 'delete', self.volume)[0] == 0

    def has_stored(self, count):
        place, data = self.entry.image.place, boot_sector.contents(count)
        assert self._ceph.read(place, 0, len(writing.IMAGE)) == writing.IMAGE
        stored = self._ceph.read(place, boot_sector.FIRST * 512, len(data))
        assert stored == data

    def has_lost_nothing(self):
        self.keeps_writing()
        self.has_stored(self.count())

    def leaks_nothing(self):
        door = self._drives.door
        rig.wait_for('the change to end', lambda: not door.moves())
        self.delete_old()
        entry = self.entry
        assert entry.images == (entry.image,)

        def only_the_current():
            door.shared.reclaim('ceph')
            return self._ceph.images() == [entry.image.place]

        rig.wait_for('the other image to go', only_the_current)


@pytest.fixture
def server(ceph_host, ceph):
    return Server(ceph_host, ceph)


def serial(server):
    return server.disks()['vda'].findtext('serial')


def test_down_and_up_with_a_kill_before_the_swap(server, ceph):
    first, before = server.entry.image, serial(server)

    with server.scale() as command:
        assert command.finish() == (0, '')

    assert list(dict.fromkeys(command.steps)) == [*BEFORE, *AFTER]
    entry = server.entry
    assert (entry.image.pool, entry.old) == ('copies2', (first,))
    server.has_lost_nothing()
    assert first.place in ceph.images()
    # The guest has gone on writing to the new one.
    most = ceph.used(first.place) + 512 * server.count()
    assert ceph.used(entry.image.place) <= 1.2 * most

    with server.scale() as command:
        command.run_to('pivot')
        assert server.state() == 'paused'

    # nova-compute finishes it.
    server.has_lost_nothing()
    assert server.entry.image.pool == 'copies3'
    assert serial(server) == before and server.console().count('^') == 1
    server.leaks_nothing()
    server.starts_with_everything()


@pytest.mark.periodic
def test_an_encrypted_disk_running_and_stopped(ceph_host, ceph):
    secret = ceph_host.drives.directory / 'state/secret-ceph'
    secret.write_text(f'nova-serials-secret-1:{os.urandom(32).hex()}\n')
    secret.chmod(0o600)
    server = Server(ceph_host, ceph, encrypted='true')
    first = server.entry.image

    for _ in range(2):
        with server.scale() as command:
            assert command.finish() == (0, '')
        server.keeps_writing()
        used = ceph.used(server.entry.image.place)
        assert used <= 1.2 * ceph.used(first.place)
    # QEMU has closed the old images.
    server.leaks_nothing()
    server.act('os-stop')
    assert server.replica('remove')[0] == 0

    server.starts_with_everything('os-start')
    assert server.entry.image.copies == 2
    server.leaks_nothing()


@pytest.mark.periodic
def test_each_state_of_a_server(ceph_host, server):
    server.act('suspend')
    assert 'is suspended' in server.refusal()
    server.act('resume')
    server.act('rescue')
    assert 'is rescued' in server.refusal()
    server.act('unrescue')
    specs = {'disk_group:root': 'ceph'}
    server.act('resize', {'flavorRef': ceph_host.flavor(specs, swap=8)})
    assert 'being resized' in server.refusal()
    server.confirm()

    server.act('pause')
    assert server.replica('remove')[0] == 0
    assert server.state() == 'paused'
    server.act('unpause')
    server.has_lost_nothing()
    server.act('suspend')
    server.act('resume')
    server.has_lost_nothing()

    server.act('os-stop')
    assert server.replica('remove')[0] == 0
    assert 'The last replica' in server.refusal()
    server.starts_with_everything('os-start')
    assert server.entry.image.copies == 1
    server.has_lost_nothing()
    server.leaks_nothing()


@pytest.mark.periodic
def test_what_waits_for_it_and_what_cancels_it(ceph_host, ceph, server):
    first = server.entry.image

    def cancelled_by(operation, says='was cancelled'):
        with server.scale() as command:
            command.run_to('start_copy')
            # It cannot switch while this is held.
            with server_lock.pausing(ceph_host.drives.door, server.id, bool):
                command.release()
                operation(command)
                code, said = command.finish()
        assert code and says in said

    def pause_and_cancel(_):
        with mock.patch.object(server_lock, 'WAIT_SECONDS', 0.1):
            server.act('pause')
        assert 'is moving a disk' in server.next_fault()
        assert 'is under way' in server.refusal()
        assert server.replica('add', '--cancel')[0] == 0

    for operation, *says in (
        [pause_and_cancel],
        [lambda c: c.process.send_signal(signal.SIGINT), 'Cancelled'],
        [lambda _: server.starts_with_everything()],
    ):
        cancelled_by(operation, *says)
        assert server.entry.image == first
        server.has_lost_nothing()
        server.leaks_nothing()

    cancelled_by(lambda _: ceph_host.delete_servers())
    door = ceph_host.drives.door
    rig.wait_for('the removal', lambda: not door.shared.reclaim('ceph'))
    assert ceph.images() == []


def kill_the_command(host, server, command):
    command.kill()


def kill_libvirtd(host, server, command):
    host.daemon.crash()
    command.finish()


def kill_qemu(host, server, command):
    host.daemon.crash_guest(server.id)
    command.finish()
    server.starts_with_everything()


def cut_the_power(host, server, command):
    host.daemon.stop()
    with host.without_sweeper():
        command.kill()
        host.daemon.start()
        host.reconnect()
        server.starts_with_everything()


@pytest.mark.periodic
@pytest.mark.parametrize(
    'fault', [kill_the_command, kill_libvirtd, kill_qemu, cut_the_power]
)
def test_one_image_has_every_write(ceph_host, server, fault):
    door = ceph_host.drives.door
    for step in (*BEFORE, *AFTER):
        print(f'{fault.__name__} after {step}')
        source = server.entry.image
        with server.scale() as command:
            command.run_to(step)
            fault(ceph_host, server, command)

        rig.wait_for('the change to end', lambda: not door.moves())
        server.has_lost_nothing()
        assert server.entry.change is None
        if step in AFTER:
            assert server.entry.image != source
        elif fault in (kill_the_command, cut_the_power):
            assert server.entry.image == source
        assert server.settle() == 'ACTIVE'
        server.delete_old()
    server.leaks_nothing()


@pytest.mark.periodic
def test_libvirt_has_missed_the_pivot(ceph_host, server):
    with server.scale() as command:
        command.run_to('pause')
        ceph_host.daemon.pivot_unseen(server.id)

    server.has_lost_nothing()
    assert server.entry.image.copies == 2
    assert f'hard reboot server {server.id}' in server.refusal('add')
    server.starts_with_everything()
    server.has_lost_nothing()
    server.leaks_nothing()


@contextlib.contextmanager
def below_its_quorum(ceph):
    """Without two OSDs, two copies take no write. Let three take them."""

    def need(count):
        ceph.command('osd pool set', pool='copies3', var='min_size', val=count)

    need('1')
    try:
        with ceph.killed(*cluster.OSDS[:2]):
            yield
    finally:
        need('2')


@pytest.mark.periodic
@pytest.mark.parametrize('step', ['start_copy', 'renaming'])
def test_a_sick_target_does_not_hold_the_guest(server, ceph, step):
    first = server.entry.image
    with server.scale() as command:
        command.run_to(step)
        with below_its_quorum(ceph):
            server.keeps_writing()
            command.release()
            # Long enough for a try at the switch.
            for _ in range(40):
                server.keeps_writing()
            command.process.send_signal(signal.SIGINT)
            assert command.finish()[0]
            server.has_lost_nothing()
    assert server.entry.image == first
    server.leaks_nothing()


@pytest.mark.periodic
@pytest.mark.parametrize('killed', [False, True])
def test_ceph_stops_between_the_pivot_and_the_swap(server, ceph, killed):
    with server.scale() as command:
        command.run_to('pivot')
        with ceph.frozen(*cluster.OSDS):
            command.release()
            assert 'waits for Ceph' in command.process.stderr.readline()
            if killed:
                command.kill()
            assert server.state() == 'paused'
        assert killed or command.finish()[0] == 0

    server.has_lost_nothing()
    assert server.entry.image.copies == 2
    server.leaks_nothing()


@pytest.mark.periodic
@pytest.mark.parametrize('step', ['start_copy', 'pause', 'pivot', 'swap'])
def test_the_host_thaws_after_an_evacuation(
    ceph_host, ceph, server, tmp_path, step
):
    first = server.entry.image
    with (
        loop_devices.Host(tmp_path / 'other') as other,
        server.scale() as command,
    ):
        other.use_ceph(ceph, cluster.group(), name='other')
        command.run_to(step)
        count = server.count()
        other.door.shared.take_over([server.entry])
        place = server.entry.image.place
        span = (boot_sector.FIRST * 512, 1 << 20)
        taken = ceph.read(place, *span)

        code, said = command.finish()

        assert (code == 0) == (step == 'swap'), said
        assert (server.entry.image == first) == (step != 'swap')
        server.has_stored(count)
        if step == 'pivot':
            assert server.state() == 'paused'
        else:
            rig.wait_for('a failed write', lambda: '!' in server.console())
        assert ceph.read(place, *span) == taken
        assert 'is on other' in server.refusal() or step == 'pivot'
        ceph_host.daemon.crash_guest(server.id)
        rig.wait_for(
            'the removal', lambda: not other.door.shared.reclaim('ceph')
        )
        server.leaks_nothing()
