"""A move to a slow or a hung drive, under a guest that writes flat out."""

import contextlib
import signal
from unittest import mock

import libvirt
import pytest

from nova_serials.host import retry
from nova_serials.host.qemu import block_jobs
from nova_serials.host.qemu import monitor
from tests.rigs.drives import library
from tests.rigs.drives import loop_devices
from tests.rigs.guests import bare_guest
from tests.rigs.guests import flood
from tests.rigs.guests import new_qemu
from tests.rigs.guests import stepping

SLOW = 4 << 20
QUOTA = {'total_bytes_sec': 200 << 20, 'write_iops_sec': 5000}
periodic = pytest.mark.periodic


class Scene:
    """A server on the first of two drives. The second can be slow."""

    def __init__(self, drives, daemon, connection):
        self.drives = drives
        self.source, self.target = drives.images
        drives.groups.cordon(self.target)
        self.server = bare_guest.Server(
            drives, daemon, 'g', flood.MIB, program=flood.image()
        )
        drives.groups.cordon(self.target, False)
        self.server.start()
        self.domain = connection.lookupByUUIDString(self.server.id)

    def command(self, *argv):
        config = f'--config-file={self.drives.config_file}'
        return stepping.Command([*argv, config])

    def move(self, *options):
        return self.command('volume', 'move', self.server.volume, *options)

    def slow_down(self, rate=SLOW):
        self.drives.slow[self.target].throttle(rate)

    def limits(self):
        limits = self.domain.blockIoTune('vda', libvirt.VIR_DOMAIN_AFFECT_LIVE)
        return {k: v for k, v in limits.items() if v and k.endswith('_sec')}

    def wait_until_slowed(self):
        def is_slowed():
            rates = (v for k, v in self.limits().items() if 'bytes' in k)
            return min(rates, default=SLOW) < SLOW

        assert retry.until(is_slowed, 120)

    def writes_a_round(self):
        """The guest then has checked all that it wrote before."""
        goal = self.server.written() + flood.ROUND
        assert retry.until(lambda: self.server.written() > goal, 120)

    def recover(self):
        with self.command('group', 'apply') as apply:
            code, said = apply.finish()
        assert code == 0, said

    def is_left_on(self, drive, limits=None):
        volume = self.server.volume
        assert library.volume(self.drives.door, volume).disks == (drive,)
        assert not self.drives.door.moves()
        assert self.limits() == (limits or {})
        assert not self.domain.blockJobInfo('vda', 0)
        self.writes_a_round()


@pytest.fixture
def scene(tmp_path_factory, request):
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        drives = enter(loop_devices.Host(tmp_path_factory.mktemp('h')))
        disks = [drives.add_disk(32), drives.add_disk(32, slow=True)]
        drives.write_groups(g=('RAW', disks))
        assert not drives.groups.apply().failures
        options = {}
        if request.param == 'new':
            emulator = new_qemu.Emulator(drives.directory / 'bin')
            emulator.use_qemu_10()
            options['path'] = [emulator.directory]
            options['unpacked'] = new_qemu.libvirt_11()
        daemon = enter(bare_guest.daemon_for(drives, **options))
        connection = enter(contextlib.closing(libvirt.open(daemon.uri)))
        yield Scene(drives, daemon, connection)


def on_both(in_ci=None):
    """Run a test with the machine's QEMU and libvirt, and with new ones."""
    cases = [
        pytest.param(name, marks=() if name == in_ci else periodic)
        for name in ('old', 'new')
    ]
    return pytest.mark.parametrize('scene', cases, indirect=True)


@on_both(in_ci='new')
def test_the_copy_ends_and_the_quota_comes_back(scene):
    both = libvirt.VIR_DOMAIN_AFFECT_LIVE | libvirt.VIR_DOMAIN_AFFECT_CONFIG
    scene.domain.setBlockIoTune('vda', QUOTA, both)
    with scene.move() as move:
        move.run_to('copying')
        scene.slow_down()
        move.release()
        scene.wait_until_slowed()
        assert scene.limits()['write_iops_sec'] == QUOTA['write_iops_sec']
        assert move.finish() == (0, '')
    scene.slow_down(0)
    scene.is_left_on(scene.target, QUOTA)


@periodic
@on_both()
def test_a_low_rate_is_not_for_the_guests_writes(scene):
    with scene.move('--rate=2M') as move:
        assert move.finish() == (0, '')
    scene.is_left_on(scene.target)


@on_both(in_ci='old')
def test_ctrl_c_frees_a_slowed_guest_while_the_target_hangs(scene):
    with scene.move() as move:
        move.run_to('copying')
        scene.slow_down()
        move.release()
        scene.wait_until_slowed()
        with scene.drives.hung(scene.target):
            scene.server.keeps_writing()
            move.process.send_signal(signal.SIGINT)
            assert move.finish()[0] == 130
            assert min(scene.limits().values(), default=1 << 40) >= 1 << 40
            scene.writes_a_round()
    scene.slow_down(0)
    scene.recover()
    scene.is_left_on(scene.source)


@periodic
@on_both()
@pytest.mark.parametrize('step', ['start_copy', 'verified'])
def test_a_cancel_does_not_close_a_hung_target(scene, step):
    """No request is open: the job waits for its rate, or is in step."""
    scene.domain.setBlockIoTune('vda', {'write_bytes_sec': 2})
    with scene.move('--rate=4M') as move:
        move.run_to(step)
        with scene.drives.hung(scene.target):
            move.process.send_signal(signal.SIGINT)
            assert move.finish()[0] == 130
            scene.domain.setBlockIoTune('vda', {'write_bytes_sec': 1 << 40})
            scene.writes_a_round()
    scene.recover()
    assert not scene.domain.blockJobInfo('vda', 0)
    assert not scene.drives.door.moves()


@periodic
@on_both()
def test_a_kill_leaves_no_limit(scene):
    with scene.move() as move:
        move.run_to('copying')
        scene.slow_down()
        move.release()
        scene.wait_until_slowed()
    scene.recover()
    scene.is_left_on(scene.source)


@periodic
@on_both()
def test_a_copy_that_has_fallen_behind_again_can_be_cancelled(scene):
    with scene.move() as move:
        move.run_to('verified')
        scene.slow_down(SLOW // 2)
        scene.writes_a_round()
    scene.recover()
    scene.is_left_on(scene.source)


@periodic
@on_both()
@pytest.mark.parametrize('step', ['hold', 'pause'])
def test_a_target_that_hangs_at_the_switch_does_not_keep_the_guest(
    scene, step
):
    with scene.move() as move:
        move.run_to(step)
        # ``hung`` would mix up the writes that wait, and this copy is used.
        with scene.drives.slow[scene.target].stopped():
            move.release()
            scene.writes_a_round()
        assert move.finish() == (0, '')
    scene.is_left_on(scene.target)


@periodic
@on_both()
def test_a_pivot_that_does_not_end_is_taken_back(scene):
    def complete(flags):
        # libvirt would first wait for the requests that are open.
        (found,) = monitor.ask(scene.domain, 'query-jobs', {})
        monitor.ask(scene.domain, 'job-complete', {'id': found['id']})

    job = block_jobs.BlockJob(libvirt, scene.domain, 'vda')
    with scene.move() as move:
        move.run_to('verified')
        with scene.drives.hung(scene.target):
            scene.writes_a_round()
            with (
                mock.patch.object(job, '_abort', complete),
                pytest.raises(block_jobs.Failed, match='does not answer'),
            ):
                job.pivot(seconds=0.5)
            scene.server.keeps_writing()
    scene.recover()
    scene.is_left_on(scene.source)
