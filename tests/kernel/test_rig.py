"""The rig keeps the promises that the other tests rely on."""

import os
import pathlib
import subprocess

import pytest

from tests.rigs.kernel import kernel
from tests.rigs.kernel import kernel_devices

MiB = 1 << 20


def shell(script):
    subprocess.run(['sh', '-ec', script], check=True)


def test_the_guest_has_no_network():
    assert kernel.inside()
    assert os.listdir('/sys/class/net') == ['lo']


def test_a_scratch_disk_is_blank_and_survives_being_pulled(scratch_disks):
    (disk,) = scratch_disks(2 * MiB)
    assert pathlib.Path(disk).read_bytes() == bytes(2 * MiB)
    shell(f'echo kept | dd of={disk} conv=fsync')
    path = disk.path

    disk.unplug()
    assert not os.path.exists(path)
    disk.plug()

    assert pathlib.Path(disk).read_bytes().startswith(b'kept')


def test_a_stack_of_lvm_and_md_is_dismantled(scratch_disks):
    a, b = scratch_disks(64 * MiB, 64 * MiB)
    shell(
        f'vgcreate rig {a}; lvcreate -L 32M -n one rig\n'
        f'mdadm --create /dev/md0 --run -l1 -n2 --size 16M /dev/rig/one {b}'
    )
    assert 'active raid1' in pathlib.Path('/proc/mdstat').read_text()

    kernel_devices.wait_for(kernel_devices.dismantle, 'dismantling')

    assert 'active raid1' not in pathlib.Path('/proc/mdstat').read_text()
    assert os.listdir('/dev/mapper') == ['control']


def test_udev_names_disks(udev, scratch_disks):
    (disk,) = scratch_disks(MiB)
    link = pathlib.Path(f'/dev/disk/by-id/virtio-{disk.serial}')

    kernel_devices.wait_for(link.exists, link)

    assert link.samefile(disk)


@pytest.mark.host
def test_only_synced_writes_outlive_a_power_cut(boot, tmp_path):
    disk = kernel.Disk.blank(tmp_path / 'disk', MiB)
    machine = boot([disk])
    writer = machine.start(
        f'echo x > {tmp_path}/file\n'
        'exec 3<> /dev/vda; echo synced >&3; sync /dev/vda; echo cached >&3\n'
        'echo written; sleep 600'
    )
    assert next(writer.lines()) == 'written'

    machine.cut_power()
    machine.boot()

    assert writer.wait() is None
    assert machine.run('tr -d "\\0" < /dev/vda').stdout == 'synced\n'
    assert not (tmp_path / 'file').exists()
