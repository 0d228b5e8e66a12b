"""Disk groups with device-mapper, udev and the kernel's own GPT parser."""

import itertools
import json
import os
import pathlib
import shutil

import pytest

from nova_serials.groups import errors
from nova_serials.groups import spec
from nova_serials.host import sysfs
from nova_serials.host.devices import blockio
from tests.rigs.drives import kills
from tests.rigs.drives import library
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.drives.loop_devices import read
from tests.rigs.drives.loop_devices import run
from tests.rigs.drives.loop_devices import write
from tests.rigs.kernel import kernel_devices
from tests.rigs.kernel import mirrors

RULES = pathlib.Path(__file__).parents[2] / 'etc/udev/63-nova-serials.rules'


@pytest.fixture
def claim(tmp_path):
    """``door = claim(pool=('LVM', disks))``, on disks that held data."""

    def apply(dirty=True, **groups):
        selector = [
            {'name': name, 'policy': policy, 're': list(map(str, disks))}
            for name, (policy, disks) in groups.items()
        ]
        for _, disks in groups.values() if dirty else ():
            for disk in disks:
                write(disk, b'x' * (disk.size - MIB), MIB)
        path = tmp_path / 'groups.json'
        path.write_text(json.dumps({'diskSelector': selector}))
        made = library.open_volumes(
            groups_file=str(path), lock_path=str(tmp_path / 'lock')
        )
        assert not made.groups.apply().failures
        return made

    yield apply
    # LVM will not reuse a name while links of it are left.
    shutil.rmtree('/dev/pool', ignore_errors=True)


@pytest.fixture
def rules():
    installed = shutil.copy(RULES, '/etc/udev/rules.d')
    yield
    os.unlink(installed)


def reboot():
    kernel_devices.wait_for(kernel_devices.dismantle, 'the volumes to stop')


def test_the_life_of_lvm_volumes(scratch_disks, claim, monkeypatch):
    a, b = scratch_disks(10 * MIB, 12 * MIB)
    door = claim(pool=('LVM', [a, b]))
    zeroed = []
    zero = blockio.zero_step
    monkeypatch.setattr(
        blockio,
        'zero_step',
        lambda *args: (zeroed.append(args[2]), zero(*args)),
    )

    name = 'wide_tmeta' + '-' * 118
    door.ensure(spec.VolumeSpec(name, 'pool', 13 * MIB))
    wide = library.volume(door, name)
    assert wide.disks == (b.path, a.path)
    assert read(wide.device) == bytes(13 * MIB)
    write(wide.device, b's' * 13 * MIB)
    with open(wide.device), pytest.raises(errors.Busy, match='process'):
        door.delete(wide.name)
    door.delete(wide.name)

    zeroed.clear()
    volume = library.place(
        door,
        spec.VolumeSpec('v', 'pool', MIB),
        avoid=wide.drives[:1],
        single_drive=True,
    )
    assert (volume.device, volume.disks) == ('/dev/pool/nsv.v', (a.path,))
    assert zeroed == []
    write(volume.device, b'v' * MIB)
    with pytest.raises(errors.NoSpace):
        door.extend('v', 9 * MIB)
    with open(volume.device, 'rb') as held:
        door.extend('v', 7 * MIB)
        assert held.read() == b'v' * MIB + bytes(6 * MIB)
    assert sum(zeroed) == 4 * MIB

    reboot()
    assert library.volume(door, 'v').device is None
    door.groups.apply()
    assert read(volume.device, 0, 2) == b'vv'


def test_an_adopted_group_gives_exact_sizes_and_no_old_bytes(
    scratch_disks, claim
):
    (disk,) = scratch_disks(9 * MIB)
    run('vgcreate', 'pool', disk)
    door = claim(dirty=False, pool=('LVM', [disk]))
    door.groups.erase_free_space()
    run('lvcreate', '-L8m', '-n', 'theirs', 'pool')
    write('/dev/pool/theirs', b's' * 8 * MIB)
    run('lvremove', '-y', 'pool/theirs')
    assert read(
        door.ensure(spec.VolumeSpec('v', 'pool', 3 * MIB)).device
    ) == bytes(3 * MIB)


def test_a_dead_drive_is_replaced(scratch_disks, claim):
    a, b = scratch_disks(12 * MIB, 11 * MIB)
    door = claim(dirty=False, pool=('LVM', [a, b]))
    door.ensure(spec.VolumeSpec('lost', 'pool', 4 * MIB))
    (dead,) = library.volume(door, 'lost').drives
    write(door.ensure(spec.VolumeSpec('kept', 'pool', MIB)).device, b'kept')
    a.unplug()
    reboot()

    assert not door.groups.apply().failures
    states = {v.name: (v.state, bool(v.device)) for v in library.volumes(door)}
    assert states == {'lost': ('lost', False), 'kept': ('ready', True)}
    with pytest.raises(errors.NoSpace, match='is missing'):
        door.ensure(spec.VolumeSpec('new', 'pool', MIB))
    door.delete('lost')
    door.groups.release(dead)
    (new,) = scratch_disks(12 * MIB)
    door = claim(dirty=False, pool=('LVM', [b, new]))
    assert door.overview().group('pool').state == 'ok'
    assert door.ensure(spec.VolumeSpec('new', 'pool', 4 * MIB)).disks == (
        new.path,
    )
    assert read(library.volume(door, 'kept').device, 0, 4) == b'kept'


@pytest.mark.periodic
def test_a_kill_after_each_step_of_a_create_and_a_delete(scratch_disks, claim):
    (disk,) = scratch_disks(10 * MIB)
    door = claim(pool=('LVM', [disk]))

    def create_and_delete():
        device = door.ensure(spec.VolumeSpec('v', 'pool', 8 * MIB)).device
        assert read(device) == bytes(8 * MIB)
        write(device, b's' * 8 * MIB)
        door.delete('v')

    for step in itertools.count(1):
        if not kills.killed_after(step, create_and_delete):
            break
        assert not door.groups.apply().failures
        group = door.overview().group('pool')
        for part in group.clean:
            assert read(disk, MIB + part.start, part.size) == bytes(part.size)
        for volume in group.volumes:
            assert (volume.state, volume.size) == ('ready', 8 * MIB)
            assert read(volume.device) == bytes(8 * MIB)
            run('lvremove', '-y', 'pool/nsv.v')
        if group.clean:
            run('vgchange', '--addtag', f'touched{step}', 'pool')
        write(disk, b'x' * 8 * MIB, MIB)
    assert step > 8


@pytest.mark.periodic
def test_eight_processes_never_overlap_or_leak(scratch_disks, claim):
    door = claim(pool=('LVM', scratch_disks(38 * MIB)))
    door.groups.erase_free_space()

    def work(number):
        size = number * MIB
        device = door.ensure(
            spec.VolumeSpec(f'v{number}', 'pool', size)
        ).device
        assert read(device) == bytes(size)
        write(device, bytes([number]) * size)
        assert read(device) == bytes([number]) * size
        door.delete(f'v{number}')

    pids = [kills.spawn(lambda n=n: work(n)) for n in range(1, 9)]
    assert [kills.wait(pid) for pid in pids] == [0] * 8
    assert door.overview().group('pool').capacity.free == 36 * MIB
    assert sysfs.mapped_devices() == {}


def test_with_udev_a_guests_signatures_start_nothing(
    rules, udev, scratch_disks, claim
):
    a, b = scratch_disks(16 * MIB, 16 * MIB)
    run('udevadm', 'settle')
    door = claim(
        dirty=False,
        fast=('RAW', [f'virtio-{a.serial}']),
        pool=('LVM', [f'/dev/disk/by-id/virtio-{b.serial}']),
    )
    partition = door.ensure(spec.VolumeSpec('p', 'fast', 4 * MIB)).device
    logical = door.ensure(spec.VolumeSpec('l', 'pool', 4 * MIB)).device
    run('mkswap', '--label', 'guest', logical)
    run('vgcreate', '-s1m', 'guest', partition, '--devices', partition)
    run('udevadm', 'trigger', '--settle', '--subsystem-match=block')

    for device in (partition, logical):
        found = run('udevadm', 'info', '--query=property', device).split()
        assert not {'ID_FS_TYPE=swap', 'ID_FS_TYPE=LVM2_member'} & set(found)
    assert not os.path.lexists('/dev/disk/by-label/guest')
    assert logical == library.volume(door, 'l').device == '/dev/pool/nsv.l'
    assert [group.state for group in door.overview().groups] == ['ok', 'ok']
    with open(partition, 'rb') as held:
        door.extend('p', 6 * MIB)
        assert len(held.read()) == 6 * MIB
    door.delete('p')
    door.delete('l')
    assert sysfs.partitions(a.name) == sysfs.mapped_devices() == {}
    assert read(
        door.ensure(spec.VolumeSpec('q', 'fast', 6 * MIB)).device
    ) == bytes(6 * MIB)


def test_with_udev_a_mirrors_signatures_start_nothing(
    rules, udev, scratch_disks, tmp_path
):
    scratch_disks(8 * MIB)
    host = mirrors.Host(tmp_path)
    found = host.create(1)
    run('mkswap', '--label', 'guest', found.device)
    run('udevadm', 'trigger', '--settle', found.device)

    said = run('udevadm', 'info', found.device)
    assert 'ID_FS_LABEL=guest' in said and 'ID_FS_TYPE=swap' not in said
    assert not os.path.lexists('/dev/disk/by-label/guest')
    assert os.path.exists(found.device.replace('md_', 'md/'))

    theirs = '11111111-2222-4333-8444-555555555555'
    table = f'label: gpt\nstart=64, size=64, uuid={theirs}, name=guest\n'
    run('sfdisk', '--wipe=always', found.device, stdin=table)
    run('udevadm', 'trigger', '--settle', '--subsystem-match=block')
    (partition,) = sysfs.partitions(os.path.basename(found.device)).values()
    assert theirs not in run('udevadm', 'info', partition.path)
    assert not os.path.lexists(f'/dev/disk/by-partuuid/{theirs}')
    host.door.delete('v')
    assert library.volumes(host.door) == []


def test_held_swap_and_multipath_disks_are_not_claimed(scratch_disks, claim):
    held, swap, path = scratch_disks(*[8 * MIB] * 3)
    run('mkswap', swap)
    run('swapon', swap)
    try:
        for disk, uuid in ((held, 'other-1'), (path, 'mpath-1')):
            table = f'0 8 linear {disk} 0'
            run('dmsetup', 'create', uuid, '--uuid', uuid, '--table', table)
        door = claim(dirty=False, fast=('RAW', ['vd*', 'dm-.']))
        reasons = {step.disk: step.reason for step in door.groups.plan().steps}
    finally:
        run('swapoff', swap)
    assert reasons[held.path].endswith('is held by dm-0')
    assert reasons[swap.path].endswith('is used as swap')
    assert reasons[path.path].endswith('is a multipath member')
    assert reasons['/dev/dm-0'].endswith(f'is built on {held.name}')
    assert door.overview().group('fast').drives == ()
