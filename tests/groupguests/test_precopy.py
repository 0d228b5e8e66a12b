"""A resize copies while a real guest runs, and then sends its last writes."""

import contextlib
import dataclasses
import errno
import functools
import mmap
import os
import pathlib
import stat
import threading
import time
from unittest import mock

import libvirt
import libvirt_qemu
from nova import objects
from nova.virt.libvirt import guest as libvirt_guest
from nova.virt.libvirt import utils as libvirt_utils
import pytest

from nova_serials.groups import spec
from nova_serials.host.qemu import block_jobs
from nova_serials.host.qemu import shutdown
from nova_serials.moves import transfer
from nova_serials.moves.hosts import feed
from nova_serials.moves.hosts import precopy
from nova_serials.moves.hosts import precopy_note
from nova_serials.moves.move import Move
from nova_serials.servers import disk_lists
from nova_serials.servers.access import contents
from nova_serials.virt.grouped.cold import precopy as nova_precopy
from tests.groupguests import rig
from tests.groupguests import writing
from tests.rigs.drives import loop_devices
from tests.rigs.guests import bare_guest
from tests.rigs.guests import boot_sector
from tests.rigs.guests import diarist
from tests.rigs.guests import tiny_guest

MIB = 1 << 20


def flavor(host, group, encrypted=False, root=1, ephemeral=0, swap=0):
    specs = {f'disk_group:{r}': group for r in ('root', 'ephemeral', 'swap')}
    specs['disk_group:encrypted'] = str(encrypted)
    return host.flavor(specs, ephemeral, swap, root)


def home_of(host, server):
    return host.directory / 'instances' / server.id


class Linux(rig.Server):
    """It obeys the power button, within a minute that its image asks for."""

    def __init__(self, host, flavor, more='', **properties):
        properties.setdefault('os_shutdown_timeout', '60')
        image = host.upload(
            tiny_guest.image().read_bytes(),
            img_config_drive='mandatory',
            **properties,
        )
        booted = host.boot(image, flavor, diarist.script(more))
        super().__init__(host, booted.id)
        self._host = host
        self.home = home_of(host, self)
        self.set_aside = self.home.with_name(f'{self.id}_resize')
        self.writes_in(0)

    def writes_in(self, boot):
        goal = diarist.written(self.console(), boot) + 2
        rig.wait_for(
            'a write', lambda: diarist.written(self.console(), boot) >= goal
        )

    def written(self, boot):
        """Ask the console of the source."""
        console = (self.set_aside / 'console.log').read_text(errors='replace')
        return diarist.written(console, boot)

    def page(self, directory, boot):
        """Read a copy of the root, which no guest may have."""
        root = disk_lists.load(str(directory))['disk']
        door = self._host.drives.door
        with contents.idle(door, root.name, root.size).opened() as read:

            def part(offset, size):
                buffer = mmap.mmap(-1, size)
                read(memoryview(buffer), offset)
                return bytes(buffer)

            return diarist.page(part, boot)

    def pages(self, *boots):
        """Return what both copies have of these boots. It must be the same."""
        self._host.daemon.virsh('destroy', self.id)
        source, copy = (
            [self.page(directory, boot) for boot in boots]
            for directory in (self.set_aside, self.home)
        )
        assert source == copy
        for boot, (_, count) in zip(boots, copy, strict=True):
            assert count >= self.written(boot)
        return [word for word, _ in copy]


class Target:
    """Watches the writes that the destination gets, and can hold them up."""

    def __init__(self, host, server):
        self.running = self.off = 0
        self.rate = None
        self.answers = threading.Event()
        self.answers.set()
        self.hangs = threading.Event()
        self.error = None
        self._note = home_of(host, server)

    def before_write(self, size):
        note = precopy_note.load(str(self._note))
        if note and not note.resume:
            self.running += size
        else:
            self.off += size
        if self.rate:
            time.sleep(size / self.rate)
        if not self.answers.is_set():
            self.hangs.set()
            self.answers.wait()
        if self.error:
            raise self.error


@contextlib.contextmanager
def watched(host, server):
    target, opened = Target(host, server), contents.opened

    @contextlib.contextmanager
    def watching(*args):
        with opened(*args) as endpoint:

            def write(data, offset):
                target.before_write(len(data))
                endpoint.write(data, offset)

            yield dataclasses.replace(endpoint, write=write)

    with mock.patch.object(contents, 'opened', watching):
        try:
            yield target
        finally:
            target.answers.set()


def before(owner, name, action):
    """Patch a method, so that ``action`` is called before it."""
    method = getattr(owner, name)

    def patched(*args, **kwargs):
        action()
        return method(*args, **kwargs)

    return mock.patch.object(owner, name, patched)


def begin_resize(host, server, flavor):
    host.api.post_server_action(server.id, {'resize': {'flavorRef': flavor}})


def is_as_it_was(host, server):
    assert server.settle() == 'ACTIVE'
    for options in ((), ('--inactive',)):
        xml = host.daemon.virsh('dumpxml', server.id, *options)
        assert not any(w in xml for w in ('<mirror', '<iotune', "'nbd'"))
        assert '<on_poweroff>destroy<' in xml
    home = home_of(host, server)
    assert not [*home.glob('*.sock'), *home.glob(precopy_note.FILE_NAME)]
    server.has_lost_nothing()
    host.wait_for_volumes(1)


@pytest.mark.main_path
def test_a_clean_shutdown_and_its_revert(host):
    server = Linux(host, flavor(host, 'pair'))
    larger = flavor(host, 'vault', encrypted=True, root=2, swap=16)

    with watched(host, server) as target:
        server.act('resize', {'flavorRef': larger})

    assert server.settle() == 'VERIFY_RESIZE'
    # The image and the guest's sectors, of a disk of 1 GiB.
    assert target.off < 4 * MIB < target.running < 64 * MIB
    assert server.pages(0) == ['ended']
    for disk in host.drives.vault:
        assert not loop_devices.find(host.drives.images[disk], [b'ended  '])
    server.act('revertResize')
    server.writes_in(1)


@pytest.mark.periodic
def test_a_guest_that_boots_again_is_shut_down_again(host):
    server = Linux(host, flavor(host, 'pair'))
    note, delays = shutdown.Shutdown._note, [1]

    def late(self, connection, domain, name, *more):
        if name == 'RESET' and delays and delays.pop():
            log = server.home / 'console.log'
            rig.wait_for('a boot', lambda: b'wrote 1 ' in log.read_bytes())
        note(self, connection, domain, name, *more)

    with mock.patch.object(shutdown.Shutdown, '_note', late):
        server.act('resize', {'flavorRef': flavor(host, 'vault')})

    assert server.settle() == 'VERIFY_RESIZE'
    assert server.pages(0, 1) == ['ended', 'ended']


@pytest.mark.periodic
def test_the_copy_ends_under_a_guest_that_writes_flat_out(host):
    flood = (
        'dd if=/dev/urandom of=/run/noise bs=1M count=4; while :; do '
        'for at in $(seq 100 115); do dd if=/run/noise of=/dev/vda bs=4M '
        'seek=$at oflag=direct 2>/dev/null; done; done &'
    )
    server = Linux(host, flavor(host, 'pair'), flood)

    with watched(host, server) as target:
        target.rate = 8 * MIB
        server.act('resize', {'flavorRef': flavor(host, 'vault')})

    assert server.settle() == 'VERIFY_RESIZE'
    assert server.pages(0) == ['ended']


@pytest.mark.periodic
@pytest.mark.parametrize(
    'kinds',
    [
        (('vault', True), ('files', False)),
        (('files', True), ('vault', True)),
        (('files', False), ('files', True)),
    ],
)
def test_directories_and_encryption(host, kinds):
    old, new = (flavor(host, *kind) for kind in kinds)
    server = writing.Server(host, old)

    with watched(host, server) as target:
        server.starts_with_everything('resize', {'flavorRef': new})

    assert 0 < target.running + target.off < 32 * MIB and target.running
    server.confirm()
    server.starts_with_everything()


@pytest.mark.periodic
def test_a_paused_guest_is_not_asked(host):
    server = writing.Server(host, flavor(host, 'pair'))
    pause = functools.partial(host.daemon.virsh, 'suspend', server.id)

    with (
        before(precopy.PreCopy, 'copy', pause),
        mock.patch.object(shutdown.Shutdown, '_press') as press,
    ):
        server.starts_with_everything(
            'resize', {'flavorRef': flavor(host, 'vault')}
        )

    press.assert_not_called()


@pytest.mark.periodic
def test_a_large_file_of_a_mixed_server_goes_ahead_too(host):
    specs = {'disk_group:ephemeral': 'pair'}
    old, new = (host.flavor(specs, 1, root=size) for size in (1, 2))
    server = writing.Server(host, old)
    root = home_of(host, server) / 'disk'

    with (
        mock.patch.object(nova_precopy, '_LARGE_FILE', 0),
        mock.patch.object(
            libvirt_utils, 'copy_image', wraps=libvirt_utils.copy_image
        ) as copy_image,
    ):
        kept = server.count()
        server.starts_with_everything('resize', {'flavorRef': new})

    assert str(root) not in [c.args[1] for c in copy_image.call_args_list]
    assert f'{2 << 30}' in host.daemon.virsh('domblkinfo', server.id, 'vda')
    server.revert(kept)


def test_a_target_that_fails_leaves_the_guest_running(host):
    server = writing.Server(host, flavor(host, 'pair'))
    domain = host.daemon.virsh('domid', server.id)

    with watched(host, server) as target:
        target.error = OSError(errno.EIO, 'Input/output error')
        server.act('resize', {'flavorRef': flavor(host, 'vault')})

    assert 'Cannot write disk: Input/output error' in server.next_fault()
    assert host.daemon.virsh('domid', server.id) == domain
    is_as_it_was(host, server)


@pytest.mark.periodic
@pytest.mark.parametrize(
    ('owner', 'step'),
    [
        (shutdown.Shutdown, 'ask'),
        (block_jobs.Copy, 'pivot'),
        (precopy.PreCopy, 'verify'),
    ],
)
def test_a_target_that_fails_at_the_end(host, owner, step):
    server = writing.Server(host, flavor(host, 'pair'))
    error = transfer.CopyFailed('The drive has died')

    with contextlib.ExitStack() as stack:

        def fail():
            for call in ('write', 'flush'):
                stack.enter_context(
                    mock.patch.object(transfer.Blank, call, side_effect=error)
                )

        with before(owner, step, fail):
            server.act('resize', {'flavorRef': flavor(host, 'vault')})

    assert 'The drive has died' in server.next_fault()
    is_as_it_was(host, server)


@pytest.mark.periodic
def test_a_hung_target_holds_neither_the_guest_nor_its_delete(host):
    server = writing.Server(host, flavor(host, 'pair'))

    with watched(host, server) as target:
        target.answers.clear()
        begin_resize(host, server, flavor(host, 'vault'))
        rig.wait_for('a write to hang', target.hangs.is_set)
        server.keeps_writing()
        host.delete_servers()


@pytest.mark.periodic
def test_a_target_that_stays_hung_fails_the_move(host):
    server = writing.Server(host, flavor(host, 'pair'))

    with (
        watched(host, server) as target,
        mock.patch.object(feed, 'RUNNING_SECONDS', 2),
    ):
        target.answers.clear()
        server.act('resize', {'flavorRef': flavor(host, 'vault')})
        assert 'does not take the disks in time' in server.next_fault()
        server.keeps_writing()

    is_as_it_was(host, server)


@pytest.mark.periodic
def test_the_stream_takes_over_if_qemu_cannot_reach_its_socket(host):
    server = writing.Server(host, flavor(host, 'pair'))
    modes = []

    def hide(uid, path):
        modes.append(stat.S_IMODE(os.stat(path).st_mode))
        os.unlink(path)
        pathlib.Path(path).touch()

    with (
        mock.patch.object(nova_precopy, '_give', hide),
        watched(host, server) as target,
    ):
        server.starts_with_everything(
            'resize', {'flavorRef': flavor(host, 'vault')}
        )

    assert modes == [0o600] and target.off and not target.running


@pytest.mark.periodic
def test_a_qemu_of_another_user_gets_the_socket(host):
    size, owners = 128 * MIB, []
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        drives = enter(loop_devices.Host(host.directory / 'other'))
        drives.make_group('g', 'RAW', 300)
        confined = {'qemu_settings': bare_guest.CONFINED}
        daemon = enter(bare_guest.daemon_for(drives, **confined))
        server = bare_guest.Server(drives, daemon, 'g', size // MIB)
        server.start()
        connection = enter(contextlib.closing(libvirt.open(daemon.uri)))
        driver = mock.Mock()
        domain = connection.lookupByUUIDString(server.id)
        driver._host.get_guest.return_value = libvirt_guest.Guest(domain)
        enter(host.setting(None, instances_path=server.console.parents[1]))
        copy = spec.VolumeSpec('copy', 'g', size)
        intake = transfer.Intake(drives.door, {'disk': copy})
        source = contents.idle(drives.door, server.volume, size)
        stream = transfer.Stream({'disk': source}, intake)
        instance = objects.Instance(uuid=server.id)

        def look():
            (path,) = server.console.parent.glob('*.sock')
            owners.append((path.stat().st_uid, path.stat().st_mode & 0o777))

        with before(block_jobs.Copy, 'start', look), Move('other') as move:
            move.reserve(intake)
            move.copy(nova_precopy.copier(driver, instance, stream, 0, 0))
            move.verify()

        loop_devices.run('cmp', server.device, drives.door.device_of('copy'))

    ((owner, mode),) = owners
    assert owner != os.geteuid() and mode == 0o600


@pytest.mark.periodic
def test_a_read_only_root_goes_ahead_too(host, tmp_path):
    loop_devices.run('genisoimage', '-o', tmp_path / 'iso', __file__)
    iso = (tmp_path / 'iso').read_bytes()
    old, new = (flavor(host, g, ephemeral=1) for g in ('pair', 'vault'))
    server = host.boot(host.upload(iso, 'iso'), old)

    with watched(host, server) as target:
        server.act('resize', {'flavorRef': new})

    assert server.settle() == 'VERIFY_RESIZE' and not target.off
    assert loop_devices.read(server.root, 0, len(iso)) == iso


@pytest.mark.periodic
def test_a_guest_that_cannot_be_caught_is_stopped_all_the_same(host):
    server = writing.Server(host, flavor(host, 'pair'))

    with mock.patch.object(precopy, '_MOST_PASSES', 0):
        server.starts_with_everything(
            'resize', {'flavorRef': flavor(host, 'vault')}
        )

    assert server.settle() == 'VERIFY_RESIZE'


@pytest.mark.periodic
def test_a_guest_that_cannot_be_caught_is_shut_down_cleanly(host):
    server = Linux(host, flavor(host, 'pair'))
    catch_up, caught = precopy.PreCopy._catch_up, []

    def catching(*args):
        caught.append(catch_up(*args))
        return caught[-1]

    with (
        mock.patch.object(precopy, '_MOST_PASSES', 0),
        mock.patch.object(precopy.PreCopy, '_catch_up', catching),
        watched(host, server) as target,
    ):
        target.rate = 2 * MIB
        server.act('resize', {'flavorRef': flavor(host, 'vault')})

    assert server.settle() == 'VERIFY_RESIZE', server.last_fault()
    assert caught == [False, False]
    assert server.pages(0) == ['ended']


@pytest.mark.periodic
@pytest.mark.parametrize('joins', [True, False], ids=['joins', 'leaves'])
def test_a_disk_changes_its_storage_under_the_guest(host, joins):
    grouped = flavor(host, 'vault')
    old, new = (host.plain, grouped) if joins else (grouped, host.plain)
    server = writing.Server(host, old)
    serial = server.disks()['vda'].findtext('serial')
    counts = []

    def write_on():
        server.keeps_writing()
        counts.append(server.count())

    # These writes come after the copy has passed their place.
    with before(precopy.PreCopy, '_stop', write_on):
        server.act('resize', {'flavorRef': new})

    assert server.settle() == 'VERIFY_RESIZE' and counts
    disk = server.disks()['vda']
    assert disk.get('type') == ('block' if joins else 'file')
    assert disk.findtext('serial') == serial
    assert disk.find('backingStore/source') is None
    kept = host.directory / 'instances' / f'{server.id}_resize/console.log'
    count = boot_sector.written(kept.read_text())
    assert count >= counts[0]
    server.has_booted_with(count)
    server.revert(count)


@pytest.mark.periodic
def test_a_guests_agent_comes_before_the_button(host):
    agent = diarist.agent('put 0 agent; poweroff -f')
    server = with_agent(host, agent)

    with mock.patch.object(shutdown, '_AGENT_SECONDS', 300):
        server.act('resize', {'flavorRef': flavor(host, 'vault')})

    assert server.settle() == 'VERIFY_RESIZE'
    assert server.pages(0) == ['agent']


def with_agent(host, agent):
    server = Linux(
        host, flavor(host, 'pair'), agent, hw_qemu_guest_agent='yes'
    )
    state = f"guest_agent.0' state='{'' if agent else 'dis'}connected'"
    rig.wait_for(
        'the agent', lambda: state in host.daemon.virsh('dumpxml', server.id)
    )
    return server


@pytest.mark.periodic
@pytest.mark.parametrize(
    'agent',
    [
        pytest.param('', id='absent'),
        pytest.param(diarist.agent(':', sync=':'), id='mute'),
        pytest.param(
            diarist.agent(r"""printf '{"return": "\377"}\n' >&3"""),
            id='garbled',
        ),
    ],
)
def test_a_useless_agent_does_not_hold_up_the_button(host, agent):
    server = with_agent(host, agent)
    command, calls = libvirt_qemu.qemuAgentCommand, []

    def lasting(*args):
        calls.append(args)
        try:
            return command(*args)
        finally:
            # Under eventlet, nothing would wake this native thread.
            rig.wait_for('the resize', resized.is_set)

    resized = threading.Event()
    with mock.patch.object(libvirt_qemu, 'qemuAgentCommand', lasting):
        try:
            server.act('resize', {'flavorRef': flavor(host, 'vault')})
        finally:
            resized.set()

    assert server.settle() == 'VERIFY_RESIZE'
    assert len(calls) == bool(agent)
    assert server.pages(0) == ['ended']


@pytest.mark.periodic
def test_a_guest_that_ignored_the_button_can_power_off_later(host):
    deaf = (
        'until dd if=/dev/vda bs=512 skip=300000 count=1 iflag=direct '
        '2>/dev/null | grep -q off; do sleep 0.2; done; poweroff -f'
    )
    server = Linux(host, flavor(host, 'pair'), deaf, os_shutdown_timeout='2')
    error = transfer.CopyFailed('The drive has died')

    with mock.patch.object(
        shutdown.Shutdown, 'has_booted_again', side_effect=error
    ):
        server.act('resize', {'flavorRef': flavor(host, 'vault')})

    assert 'The drive has died' in server.next_fault()
    server.writes_in(0)
    with open(server.root, 'r+b', buffering=0) as root:
        os.pwrite(root.fileno(), b'off', 300_000 * 512)
        os.fsync(root.fileno())

    def is_off():
        assert b'wrote 1 ' not in (server.home / 'console.log').read_bytes()
        return 'shut off' in host.daemon.virsh('domstate', server.id)

    rig.wait_for('the power-off', is_off)


@pytest.mark.periodic
def test_a_guest_that_is_shutting_down_at_a_failure_comes_up_again(host):
    slow = 'dd if="$button" bs=24 count=1; sleep 3; put 0 ended; poweroff -f'
    server = Linux(host, flavor(host, 'pair'), slow, os_shutdown_timeout='20')
    press = shutdown.Shutdown._press

    def failing(button):
        press(button)
        raise transfer.CopyFailed('The drive has died')

    with mock.patch.object(shutdown.Shutdown, '_press', failing):
        server.act('resize', {'flavorRef': flavor(host, 'vault')})

    assert 'The drive has died' in server.next_fault()
    server.writes_in(1)
    assert not any(
        '<on_poweroff>restart' in host.daemon.virsh('dumpxml', server.id, *how)
        for how in ((), ('--inactive',))
    )
