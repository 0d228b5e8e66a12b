"""What runs in the guest between the power cuts of a test."""

import json
import os
import pathlib
import shutil
import sys
import time

from nova_serials.cmd import main
from nova_serials.health import host_files
from nova_serials.host import sysfs
from nova_serials.host.devices import mdadm
from nova_serials.replicas.rules import model
from tests.rigs.drives import library
from tests.rigs.drives import loop_devices
from tests.rigs.guests import writer
from tests.rigs.kernel import kernel_devices
from tests.rigs.kernel import mirrors


def say(text):
    # One call, so that the lines of two processes do not mix.
    os.write(1, f'{text}\n'.encode())


def start_writing(device, first):
    def acknowledge(count):
        say(count)
        time.sleep(0.01)
        return True

    if not os.fork():
        writer.write_forever(device, acknowledge, first)


def scale(host):
    found = host.create(3, size=mirrors.MiB)
    start_writing(found.device, 0)
    host.sets.remove('v', found.status.replicas[0].id)
    with mirrors.slow_rebuild(found):
        host.sets.add('v')
        say('rebuilding')
        os.wait()


def go_on(host, count):
    found = host.sets.activate('v')
    assert writer.lost(writer.read(found.device), count) == []
    start_writing(found.device, count)
    assert host.rebuilt().healthy == 3
    say('whole')
    wait_for_a_failure(found, 2)


def wait_for_a_failure(found, left):
    def working():
        return sum(m.in_sync for m in mdadm.read(found.array).members)

    kernel_devices.wait_for(lambda: working() == left, 'a drive to fail', 200)
    say('degraded')
    os.wait()


def bad_blocks(host):
    """Follow the manual, for a sole replica and then for one of two."""

    def run(*argv):
        code, out, err = host.cli('replica', *argv)
        assert code == 0, err
        return out

    def spoil(disk):
        volume = mirrors.replica_on(
            library.mirror(host.door, 'v'), disk
        ).volume
        member = sysfs.kernel_name(library.volume(host.door, volume).device)
        listed = mirrors.md_file(found, f'dev-{member}/bad_blocks')
        listed.write_text(f'{(model.HEADER_SIZE + 8192) // 512} 8\n')
        # md stores the list with its next superblock.
        loop_devices.write(found.device, b'data')
        assert model.DEGRADED in library.mirror(host.door, 'v').states.values()

    def replace(old, new):
        run('remove', 'v', old)
        run('delete', 'v', old)
        assert (
            mirrors.replica_on(library.mirror(host.door, 'v'), new).state
            == 'Healthy'
        )

    found = host.create(1, size=mirrors.MiB)
    (sole,) = found.disks
    second, third = sorted({'/dev/vda', '/dev/vdb', '/dev/vdc'} - {sole})
    spoil(sole)
    run('add', 'v', '--drive', second, '--wait')
    assert library.mirror(host.door, 'v').healthy == 0
    assert run('zero', 'v') == 'Zeroed 4096 bytes from byte 8192\n'
    replace(sole, second)

    run('add', 'v', '--drive', third, '--wait')
    spoil(third)
    run('add', 'v', '--drive', sole, '--wait')
    replace(third, sole)
    assert writer.read(found.device)[:4] == b'data'

    start_writing(found.device, 0)
    assert '/dev/vda' in library.mirror(host.door, 'v').disks
    say('repaired')
    wait_for_a_failure(found, 1)


def start(host, count):
    host.sets.activate('v')
    verify(host, count)


def install(host):
    assert main.main(['host', 'install']) == 0
    # sysinit.target would walk through all of the host's /tmp.
    drop_in = pathlib.Path(f'{host_files.WATCH_UNIT}.d')
    drop_in.mkdir()
    (drop_in / 'rig.conf').write_text(
        '[Unit]\nDefaultDependencies=no\n'
        'Conflicts=shutdown.target\nBefore=shutdown.target\n'
    )
    # The first half of a shutdown, which leaves this test running.
    (drop_in.parent / 'rig-shutdown.target').write_text(
        '[Unit]\nDefaultDependencies=no\n'
        'Requires=shutdown.target\nAfter=shutdown.target\n'
    )
    os.makedirs('/etc/nova', exist_ok=True)
    shutil.copy(host.config_file, '/etc/nova/nova.conf')


def verify(host, count):
    def running():
        names = sysfs.entries(sysfs.BLOCK)
        ours = [name for name in names if name.startswith(model.ARRAY_PREFIX)]
        return next(filter(None, map(mdadm.read, ours)), None)

    array = kernel_devices.wait_for(running, 'the unit to start the set', 280)
    lost = writer.lost(writer.read(sysfs.node(array.name)), count)
    say(json.dumps({'lost': lost, 'members': len(array.members)}))


if __name__ == '__main__':
    action = globals()[sys.argv[1].replace('-', '_')]
    # In memory, so that the host's copy of the record is lost with each cut.
    action(mirrors.Host('/srv/mirrors'), *map(int, sys.argv[2:]))
