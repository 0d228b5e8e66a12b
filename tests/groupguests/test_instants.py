"""A running guest's disks as they were at one instant, on either QEMU."""

import contextlib
import itertools
import os
import pathlib
from unittest import mock

import libvirt
import pytest

from nova_serials import exceptions
from nova_serials.backups import sources
from nova_serials.backups import taking
from nova_serials.host.qemu import agent
from nova_serials.host.qemu import monitor
from nova_serials.host.qemu import nbd
from nova_serials.host.qemu.scratch import Scratch
from nova_serials.servers import backup_traces
from nova_serials.servers import disk_lists
from nova_serials.servers.access import qemu_sockets
from tests.groupguests import rig
from tests.groupguests import writing
from tests.groupguests.backing_up import MIB
from tests.groupguests.backing_up import domain_of
from tests.groupguests.backing_up import flavor
from tests.groupguests.backing_up import home_of
from tests.groupguests.backing_up import is_clean
from tests.groupguests.backing_up import scratch_servers
from tests.groupguests.backing_up import writes_of
from tests.groupguests.test_ceph_encryption import keyed_host  # noqa: F401
from tests.groupguests.test_room import either_qemu
from tests.groupguests.test_room import qemu  # noqa: F401
from tests.rigs.drives import loop_devices
from tests.rigs.guests import bare_guest
from tests.rigs.guests import tiny_guest

pytestmark = pytest.mark.periodic

# It writes each number to the root, and then to the ephemeral disk.
TWO_DISKS = r"""#!/bin/sh
name=$(grep -l guest_agent /sys/class/virtio-ports/*/name)
exec 3<>"/dev/$(basename "${name%/name}")"
while :; do
    read -r line <&3 || sleep 0.1
    id=${line##*:}
    case $line in
    *guest-sync*) echo "{\"return\": ${id%?}" >&3 ;;
    *fsfreeze-status*) echo '{"return": "thawed"}' >&3 ;;
    *fsfreeze-freeze*) echo FREEZE; @FREEZE@ ;;
    *fsfreeze-thaw*) echo THAW; echo '{"return": 2}' >&3 ;;
    esac
done &
number=1
while :; do
    for disk in vda vdb; do
        printf '%-512s' $number | dd of=/dev/$disk bs=512 seek=400000 \
            iflag=fullblock conv=notrunc,fsync 2>/dev/null || echo FAILED
    done
    echo "wrote $number."
    number=$((number + 1))
done
"""


@pytest.fixture(autouse=True)
def _place(host, tmp_path):
    with host.with_backups(tmp_path):
        yield


def opened(host, server, most=1 << 30):
    driver, home = host.compute.driver, str(home_of(host, server))
    room = sources.Room(str(host.scratch), driver._snapshots._scratch, most)
    return sources.running(
        *(driver._grouped.volumes, taking.chosen(disk_lists.load(home))),
        *(home, domain_of(host, server), room),
    )


def start_of(disk, mib=100):
    data = memoryview(bytearray(mib * MIB))
    for offset in range(0, len(data), MIB):
        disk.read(data[offset : offset + MIB], offset)
    return bytes(data)


def has_one_instant(server, opening):
    before = server.count()
    with opening as instant:
        after = server.count() + 1
        server.keeps_writing()
        assert before <= writes_of(start_of(instant.disks['disk'])) <= after


def overwrite(host, server, pattern, mib, offset='512M'):
    """Write as the guest would."""
    device = '/machine/peripheral/virtio-disk0/virtio-backend'
    line = f'qemu-io -d {device} "write -q -P {pattern} {offset} {mib}M"'
    ask = ('human-monitor-command', {'command-line': line})
    assert not monitor.ask(domain_of(host, server), *ask)


@either_qemu
@pytest.mark.parametrize(
    'kind',
    [
        {'group': 'fast'},
        {'group': 'files'},
        {'group': 'vault', 'encrypted': True},
    ],
    ids=['plain', 'directory', 'encrypted'],
)
def test_each_kind_of_disk(host, qemu, kind):  # noqa: F811
    server = writing.Server(host, flavor(host, **kind))
    overwrite(host, server, ord('s'), 1)

    has_one_instant(server, opened(host, server))
    server.act('pause')
    with opened(host, server) as instant:
        overwrite(host, server, 1, 1)
        (scratch,) = scratch_servers()
        (file,) = (
            path
            for path in pathlib.Path(f'/proc/{scratch.pid}/fd').iterdir()
            if str(host.scratch) in os.readlink(path)
        )
        assert (b's' * 64 in file.read_bytes()) != ('encrypted' in kind)
        assert not os.listdir(host.scratch)
        data = memoryview(bytearray(MIB))
        instant.disks['disk'].read(data, 512 * MIB)
        assert data == b's' * MIB

    assert is_clean(host, server)
    server.act('unpause')
    server.starts_with_everything()


@pytest.mark.parametrize('encrypted', [False, True])
def test_a_disk_on_ceph(keyed_host, encrypted):  # noqa: F811
    host = keyed_host
    server = writing.Server(host, flavor(host, 'ceph', encrypted=encrypted))

    has_one_instant(server, opened(host, server))

    assert is_clean(host, server)
    server.act('os-stop')
    listed = disk_lists.load(str(home_of(host, server)))
    volumes = host.compute.driver._grouped.volumes
    with sources.idle(volumes, listed, True) as instant:
        assert writes_of(start_of(instant.disks['disk'])) >= server.count()


@pytest.mark.parametrize('bus', ['scsi', 'sata', 'ide', 'usb'])
def test_each_bus(host, bus):
    image = host.upload(
        writing.IMAGE, hw_disk_bus=bus, hw_scsi_model='virtio-scsi'
    )
    with mock.patch.object(host, 'upload', return_value=image):
        server = writing.Server(host, flavor(host, 'fast'))

    has_one_instant(server, opened(host, server))

    assert is_clean(host, server)
    server.keeps_writing()


@either_qemu
def test_a_disk_with_an_iothread(host, qemu):  # noqa: F811
    server = writing.Server(host, flavor(host, 'fast'))
    domain = domain_of(host, server)
    xml = domain.XMLDesc(2).replace(
        "type='raw' cache", "iothread='1' type='raw' cache", 1
    )
    if '<iothreads>' not in xml:
        xml = xml.replace('<os>', '<iothreads>1</iothreads><os>')
    domain.connect().defineXML(xml)
    domain.destroy()
    domain.create()
    server.keeps_writing()
    assert "iothread='1'" in domain.XMLDesc(0)
    if 'QEMU 10.' not in host.daemon.virsh('version'):
        with pytest.raises(exceptions.Error, match='iothread'):
            has_one_instant(server, opened(host, server))
        return

    for _ in range(3):
        has_one_instant(server, opened(host, server))
    with opened(host, server):
        domain.reset()
        server.keeps_writing()

    assert is_clean(host, server)
    server.has_lost_nothing()


@either_qemu
def test_the_guest_outlives_its_scratch_room(host, qemu):  # noqa: F811
    server = writing.Server(host, flavor(host, 'fast'))
    for offset in range(400, 800, 100):
        overwrite(host, server, 1, 100, f'{offset}M')

    def fails(instant, reason):
        server.keeps_writing()
        with pytest.raises(exceptions.Error, match=reason):
            instant.check()
            start_of(instant.disks['disk'])

    with opened(host, server, most=4 * MIB) as instant:
        overwrite(host, server, 2, 8)
        fails(instant, 'scratch_gb')
    # Nobody watches here, as if nova-compute were stuck.
    with opened(host, server) as instant:
        for offset in range(400, 800, 100):
            overwrite(host, server, 3, 100, f'{offset}M')
        free = os.statvfs(host.scratch)
        assert free.f_bavail * free.f_frsize > (rig.FLOOR_MIB - 8) * MIB
        fails(instant, 'too little free space')
    with opened(host, server) as instant:
        scratch_servers()[0].suspend()
        goal = server.count() + 130
        rig.wait_for('another cluster', lambda: server.count() > goal)
        fails(instant, 'too slow')

    assert is_clean(host, server)
    server.has_lost_nothing()


@either_qemu
def test_a_kill_at_any_step_leaves_the_guest_running(host, qemu):  # noqa: F811
    server = writing.Server(host, flavor(host, 'pair'))
    ask, backups = monitor.ask, host.compute.driver._backups

    def killed_after(steps):
        count = itertools.count()

        def dying(*args):
            if next(count) >= steps:
                raise monitor.Refused('killed')
            return ask(*args)

        with (
            mock.patch.object(monitor, 'ask', dying),
            contextlib.suppress(monitor.Refused),
            opened(host, server),
        ):
            pass
        return next(count) > steps

    for steps in itertools.takewhile(killed_after, itertools.count()):
        server.keeps_writing()
        backups.undo()
        assert backups.jobs.wait(300)
        assert is_clean(host, server), steps
    assert steps > 15

    # The nodes are all there, and nova-compute does not come back.
    assert killed_after(10)
    goal = server.count() + 130
    rig.wait_for('another cluster', lambda: server.count() > goal)
    with server.move() as command:
        code, said = command.finish()
    assert code == 0, said
    assert is_clean(host, server)
    server.has_lost_nothing()
    has_one_instant(server, opened(host, server))


GARBLED = r"""printf '{"return": "\377"}\n' >&3"""


@pytest.mark.parametrize(
    ('freeze', 'frozen'),
    [
        pytest.param("""echo '{"return": 2}' >&3""", True, id='obedient'),
        pytest.param('sleep 12', False, id='slow'),
        pytest.param(GARBLED, False, id='garbled'),
    ],
)
def test_two_disks_and_an_agent(host, freeze, frozen):
    image = host.upload(
        tiny_guest.image().read_bytes(),
        img_config_drive='mandatory',
        hw_qemu_guest_agent='yes',
    )
    script = TWO_DISKS.replace('@FREEZE@', freeze)
    server = host.boot(image, flavor(host, 'vault', ephemeral=1), script)
    domain, home = domain_of(host, server), home_of(host, server)
    rig.wait_for('a write', lambda: 'wrote 2.' in server.console())
    rig.wait_for('the agent', lambda: agent.is_connected(domain))

    def written():
        return server.console().count('wrote')

    for _ in range(5 if frozen else 1):
        with (
            mock.patch.object(
                backup_traces, 'FREEZE_SECONDS', 60 if frozen else 1
            ),
            opened(host, server) as instant,
        ):
            goal = written() + 2
            rig.wait_for('more', lambda goal=goal: written() > goal)
            numbers = []
            for name in 'disk', 'disk.eph0':
                sector = memoryview(bytearray(512))
                instant.disks[name].read(sector, 400_000 * 512)
                numbers.append(int(bytes(sector)))
        assert instant.frozen is frozen
        assert numbers[0] - numbers[1] in (0, 1)
        assert numbers[0] < goal

    if freeze == GARBLED:
        # libvirt gives such an agent up, so the thaw is still owed to it.
        assert backup_traces.is_frozen(home)
        return
    rig.wait_for('the thaw', lambda: not backup_traces.is_frozen(home))
    said = server.console()
    assert said.rindex('THAW') > said.rindex('FREEZE')
    assert 'FAILED' not in said

    # As after a kill.
    (home / backup_traces.FROZEN).touch()
    host.report()
    rig.wait_for('the thaw', lambda: not backup_traces.is_frozen(home))
    assert server.console().count('THAW') > said.count('THAW')


def test_a_qemu_of_another_user_serves_only_our_group(host):
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        drives = enter(loop_devices.Host(host.directory / 'unprivileged'))
        drives.make_group('g', 'RAW', 200)
        settings = bare_guest.CONFINED
        daemon = enter(bare_guest.daemon_for(drives, qemu_settings=settings))
        server = bare_guest.Server(drives, daemon, 'g', 128, b'data')
        server.start()
        connection = enter(contextlib.closing(libvirt.open(daemon.uri)))
        home = server.console.parent
        room = sources.Room(str(host.scratch), Scratch(0), 1 << 30)

        with sources.running(
            *(drives.door, disk_lists.load(str(home)), str(home)),
            *(connection.lookupByUUIDString(server.id), room),
        ) as instant:
            sockets = (home / backup_traces.SOCKETS).iterdir()
            (served,) = (s.stat() for s in sockets if s.stat().st_uid)
            assert start_of(instant.disks['disk'], 1)[4096:4100] == b'data'

        assert served.st_gid == os.getegid()
        assert served.st_mode & 0o022 == 0o020
        assert server.compare()[1]


def test_a_confined_qemu_makes_its_socket_in_its_own_directory(host):
    server = writing.Server(host, flavor(host, 'fast'))
    connect = qemu_sockets.connect_as_root

    def outside(volumes, directory):
        """This libvirtd has mounts of its own."""
        return connect(volumes, f'{host.directory}{directory}')

    with (
        mock.patch.object(nbd, 'is_confined', return_value=True),
        mock.patch.object(qemu_sockets, 'connect_as_root', outside),
    ):
        has_one_instant(server, opened(host, server))

    assert is_clean(host, server)
