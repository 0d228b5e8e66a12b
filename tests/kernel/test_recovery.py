"""Starting, recreating and getting drives back, on real md and LVM."""

import json
import pathlib
import re
import shutil
import time

import pytest

from nova_serials.groups import errors as groups_errors
from nova_serials.groups import spec
from nova_serials.health import host_checks
from nova_serials.host.devices import mdadm
from nova_serials.replicas.rules import errors
from nova_serials.replicas.rules import model
from tests.rigs import failure_page
from tests.rigs.drives import dead_drives
from tests.rigs.drives import library
from tests.rigs.drives import loop_devices
from tests.rigs.guests import writer
from tests.rigs.kernel import kernel
from tests.rigs.kernel import kernel_devices
from tests.rigs.kernel import mirrors

MiB = mirrors.MiB


def first_bytes(device):
    return writer.read(device)[:3]


def test_a_clean_stop_proves_one_start(scratch_disks, tmp_path):
    first, second = scratch_disks(8 * MiB, 8 * MiB)
    host = mirrors.Host(tmp_path)
    found = host.create(2)
    with open(found.device, 'rb'):
        assert host.cli('replica', 'stop')[0] == 1
    host.sets.stop('v')
    host.sets.activate('v')

    # The first looks clean, but the second has continued alone.
    first.unplug()
    loop_devices.write(found.device, b'new')
    host.reboot()
    second.unplug()
    first.plug()
    with pytest.raises(errors.NotCurrent):
        host.sets.activate('v')

    eager = library.open_volumes(
        **host.options, replicas={'on_missing_replica': 'start'}
    )
    found = eager.mirrors.activate('v')
    assert first_bytes(found.device) == bytes(3)
    assert 'Forced' in [event.reason for event in found.events]


def test_the_watcher_notes_a_stop_by_mdadm(scratch_disks, tmp_path):
    dead, kept = scratch_disks(8 * MiB, 8 * MiB)
    host = mirrors.Host(tmp_path)
    found = host.create(2)
    left_out = mirrors.replica_on(found, dead)
    loop_devices.write(found.device, b'old')
    note = host.state_path / 'replicas/v.stopped'
    host.sets.stop('v')
    with mirrors.watching(host):
        kernel_devices.wait_for(lambda: not note.exists(), 'a start', 120)
        host.sets.activate('v')
        # A tick of the watcher, in which it sees the array.
        time.sleep(3)
        host.reboot()
        kernel_devices.wait_for(note.exists, 'the note')
    dead.unplug()

    found = host.sets.activate('v')
    assert first_bytes(found.device) == b'old'
    assert found.states[left_out.id] == model.FAILED

    # The one that was left out looks just as clean.
    loop_devices.write(found.device, b'new')
    host.sets.stop('v')
    kept.unplug()
    dead.plug()
    with pytest.raises(errors.NotCurrent):
        host.sets.activate('v')


def test_a_lost_mirror_is_recreated(scratch_disks, tmp_path):
    old = scratch_disks(8 * MiB, 8 * MiB)
    host = mirrors.Host(tmp_path)
    loop_devices.write(host.create(2).device, b'old')
    old[0].unplug()
    assert host.cli('volume', 'recreate', 'v')[0] == 1
    old[1].unplug()
    assert host.states() == [('v', 'lost')]
    scratch_disks(8 * MiB, 8 * MiB)
    host.groups.apply()

    made = host.door.recreate('v')
    assert (made.replicas, first_bytes(made.device)) == (2, bytes(3))

    host.reboot()
    for disk in old:
        disk.plug()
    assert first_bytes(host.sets.activate('v').device) == bytes(3)
    assert sorted(state for _, state in host.states()) == [
        'ready',
        'stale',
        'stale',
    ]
    host.door.delete('v')
    host.groups.apply()
    assert host.states() == []


def test_an_lvm_drive_returns_and_then_fails_for_good(scratch_disks, tmp_path):
    away, _ = scratch_disks(16 * MiB, 12 * MiB)
    host = mirrors.Host(tmp_path, 'LVM')
    host.groups.apply()
    volume = host.door.ensure(spec.VolumeSpec('v', mirrors.GROUP, 6 * MiB))
    host.door.ensure(spec.VolumeSpec('other', mirrors.GROUP, MiB))
    loop_devices.write(volume.device, b'old')

    # Under writes, and the group is changed meanwhile.
    with open(volume.device, 'r+b', buffering=0):
        away.unplug()
        with pytest.raises(OSError):
            loop_devices.write(volume.device, b'new')
        with pytest.raises(groups_errors.Busy, match='stop using it'):
            host.door.recreate('v')
    host.door.delete('other')
    away.plug()
    assert not host.groups.apply().failures
    assert first_bytes(volume.device) == b'old'
    assert host.door.overview().group(mirrors.GROUP).state == 'ok'

    away.unplug()
    (steps,) = failure_page.blocks(4)
    failure_page.follow(steps, host, VOLUME='v')
    away.plug()
    assert not host.groups.apply().failures
    assert first_bytes(host.door.device_of('v')) == bytes(3)
    assert host.door.overview().group(mirrors.GROUP).capacity.free == 18 * MiB


def test_a_check_of_mds_own_does_not_hold_a_repair_up(scratch_disks, tmp_path):
    scratch_disks(*[64 * MiB] * 3)
    host = mirrors.Host(tmp_path)
    found = host.create(2, size=60 * MiB)
    with mirrors.slow_rebuild(found):
        mirrors.md_file(found, 'sync_action').write_text('check')
        kernel_devices.wait_for(lambda: mdadm.read(found.array).syncing, 'it')
        host.sets.add('v')
        assert mdadm.read(found.array).slots == 3


def test_doctor_goes_by_what_udev_has_done(udev, scratch_disks, tmp_path):
    def verdicts():
        loop_devices.run('udevadm', 'control', '--reload')
        loop_devices.run('udevadm', 'trigger', '--settle', '-s', 'block')
        overview = host.door.overview()
        return host_checks.udev(overview), host_checks.lvm_filter(overview)

    scratch_disks(16 * MiB, 16 * MiB)
    host = mirrors.Host(tmp_path)
    mirror = host.create(2)
    plain = host.door.ensure(spec.VolumeSpec('plain', mirrors.GROUP, 4 * MiB))
    for volume in (mirror, plain):
        loop_devices.run('mkswap', volume.device)
    rule, lvm = verdicts()
    assert 'udev acts on' in rule[2] and lvm[1] == 'warning'

    installed = pathlib.Path('/etc/udev/rules.d/63-nova-serials.rules')
    settings = pathlib.Path('/etc/lvm/lvm.conf')
    try:
        shutil.copy(mirrors.CHECKOUT / 'etc/udev' / installed.name, installed)
        advised = re.search(r'"r\|.*?\|"', lvm[2])[0]
        settings.write_text(f'devices {{ global_filter = [{advised}] }}')
        rule, lvm = verdicts()
    finally:
        installed.unlink()
        settings.unlink()
    assert 'applies' in rule[2] and lvm[1] == 'ok'


@pytest.mark.host
@pytest.mark.periodic
def test_a_current_kernel_with_bad_blocks_a_dead_drive_and_a_cut(
    boot, tmp_path
):
    def guest(*args):
        return mirrors.module('tests.kernel.replica_guest', *args)

    others = [kernel.Disk.blank(tmp_path / name, 32 * MiB) for name in 'bc']
    with dead_drives.MortalFile(tmp_path / 'a', 32) as mortal:
        machine = boot([kernel.Disk(mortal.path), *others], newer=True)
        writing = machine.start(guest('bad-blocks'))
        assert 'repaired' in writing.lines(), writing.stderr
        mortal.fail()
        count = mirrors.until_power_cut(machine, writing, 'degraded')

        # The drive comes up, and dies again.
        mortal.recover()
        machine.boot()
        mortal.fail()
        outcome = json.loads(machine.run(guest('start', count)).stdout)
        machine.cut_power()
    assert outcome == {'lost': [], 'members': 1}
