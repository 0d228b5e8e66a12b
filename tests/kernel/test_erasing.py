"""Erasing LVM volumes on slow drives, and idle volumes' nodes under udev."""

import os
import subprocess

import pytest

from nova_serials.groups import extents
from nova_serials.groups import spec
from tests.rigs.drives import library
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.drives.loop_devices import read
from tests.rigs.drives.loop_devices import run
from tests.rigs.drives.loop_devices import write
from tests.rigs.kernel import kernel_devices
from tests.rigs.kernel import mirrors


def test_an_lvm_erase_is_recorded_and_gives_way_to_a_create(
    scratch_disks, tmp_path
):
    # LVM's metadata takes the first 4 MiB, and the last one stays unused.
    (disk,) = scratch_disks(4101 * MIB)
    door = mirrors.Host(tmp_path, 'LVM').door
    door.groups.apply()
    door.ensure(spec.VolumeSpec('old', mirrors.GROUP, 4096 * MIB))
    old = library.volume(door, 'old')
    for offset in (0, 4095 * MIB):
        write(old.device, b'secret', offset)
    disk.throttle(16 * MIB)
    door.retire(['old'])

    door.erase_for(old.drives[0], 0.5)
    (done,) = library.volumes(door)[0].erased
    door.ensure(spec.VolumeSpec('new', mirrors.GROUP, done.size + 2 * MIB))
    new = library.volume(door, 'new')

    assert read(new.device) == bytes(new.size)
    (rest,) = (v for v in library.volumes(door) if v.state == 'erasing')
    assert rest.parts == extents.subtract(old.parts, new.parts)
    disk.throttle(0)
    door.delete('old')
    assert read(disk, 4099 * MIB, 6) == bytes(6)


def test_a_volume_on_two_drives_is_erased_if_progress_is_not_kept(
    scratch_disks, tmp_path, monkeypatch
):
    scratch_disks(8 * MIB, 8 * MIB)
    door = mirrors.Host(tmp_path, 'LVM').door
    door.groups.apply()
    monkeypatch.setattr(
        'nova_serials.groups.policies.lvm.lvmtags._MAX_CLEAN_RANGES', 0
    )
    door.ensure(spec.VolumeSpec('wide', mirrors.GROUP, 10 * MIB))
    wide = library.volume(door, 'wide')
    door.retire(['wide'])

    door.erase_for(wide.drives[0], 3)

    assert len(wide.drives) == 2 and library.volumes(door) == []


@pytest.fixture
def idle(udev, scratch_disks, tmp_path):
    """A drive's only volume, which nothing has open."""
    (disk,) = scratch_disks(16 * MIB)
    door = mirrors.Host(tmp_path).door
    door.groups.apply()
    return (
        disk,
        door,
        door.ensure(spec.VolumeSpec('idle', mirrors.GROUP, MIB)).device,
    )


def is_remade_by(device, action):
    """A node that udev recreates loses its second name."""
    run('udevadm', 'settle')
    os.link(device, f'{device}.witness')
    try:
        action()
        run('udevadm', 'settle')
        return os.stat(f'{device}.witness').st_nlink == 1
    finally:
        os.unlink(f'{device}.witness')


def close_for_writing(disk):
    os.close(os.open(disk, os.O_RDWR))


def test_our_own_changes_leave_an_idle_node_in_place(idle):
    disk, door, device = idle

    def change():
        door.ensure(spec.VolumeSpec('other', mirrors.GROUP, MIB))
        door.extend('other', 2 * MIB)
        door.delete('other')

    assert not is_remade_by(device, change)
    assert is_remade_by(device, lambda: close_for_writing(disk))


def test_a_writer_keeps_its_node_whoever_closes_the_drive(idle, tmp_path):
    disk, door, device = idle
    image = tmp_path / 'image'
    image.write_bytes(b'the image'.ljust(512, b'\0'))

    def convert():
        foreign = subprocess.Popen(
            ['sh', '-c', 'while sleep 0.05; do : >>"$0"; done', disk]
        )
        try:
            for _ in range(2):
                run('qemu-img', 'convert', '-fraw', '-Oraw', image, device)
        finally:
            foreign.kill()
            foreign.wait()

    # As if udev were just reading the table.
    kernel_devices.wait_for(
        lambda: not subprocess.call(['partx', '--delete', disk]), 'udev'
    )
    with door.held_open(['idle']):
        assert not is_remade_by(device, convert)
    assert read(disk, MIB, 9) == b'the image'
