"""Tenants' images on their way to a grouped root, and back."""

import pathlib
import struct

import pytest

from tests.groupguests import rig
from tests.rigs.drives import loop_devices
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.guests import tiny_guest

_BOOT_CODE = pathlib.Path('/usr/lib/SYSLINUX/mbr.bin')


def hybrid_mbr_image(directory):
    """Return the tiny guest as qcow2, with a GPT and an MBR partition."""
    file_system = tiny_guest.image().read_bytes()
    sectors = len(file_system) // 512
    raw, qcow2 = directory / 'hybrid.raw', directory / 'hybrid.qcow2'
    raw.write_bytes(bytes(MIB) + file_system + bytes(MIB))
    script = f'label: gpt\nstart=2048, size={sectors}\n'
    loop_devices.run('sfdisk', '--quiet', raw, stdin=script)
    loop_devices.write(raw, _BOOT_CODE.read_bytes())
    active = struct.pack('<B3xB3xII', 0x80, 0x0E, 2048, sectors)
    loop_devices.write(raw, active, 446 + 16)
    loop_devices.run('qemu-img', 'convert', '-fraw', '-Oqcow2', raw, qcow2)
    return qcow2.read_bytes()


def test_a_descriptor_cached_as_a_kernel_brings_no_file_of_the_host(
    host, tmp_path
):
    secret = tmp_path / 'secret'
    secret.write_bytes(b'a file of the host'.ljust(512))
    descriptor = (
        '# Disk DescriptorFile\nversion=1\nCID=fffffffe\nparentCID=ffffffff\n'
        f'createType="monolithicFlat"\nRW 1 FLAT "{secret}" 0\n'
    )
    hostile = host.upload(descriptor.encode().ljust(4096, b'\n'), 'aki')
    # QEMU cannot boot it, but by then Nova has cached it unchecked.
    carrier = host.upload(bytes(MIB), kernel_id=hostile)
    host.boot(carrier, host.plain, status='ERROR')

    server = host.boot(hostile, status='ERROR')

    assert "failed Nova's safety check" in server.show()['fault']['message']


def test_qemu_img_is_always_told_the_format(host):
    image = host.upload(bytes(MIB))
    # The download is stock Nova's, and is left out by filling the cache.
    host.boot(image)
    host.delete_servers()

    with host.qemu_img_calls() as calls:
        server = host.boot(image)
        server.snapshot()
        server.act('shelve', None)

    cached = [c for c in calls if any('/_base/' in word for word in c)]
    of_root = [c for c in calls if any('host_device' in word for word in c)]
    assert {call[0] for call in cached} == {'info', 'convert'}
    assert len(of_root) >= 2
    assert [call for call in cached + of_root if '-f' not in call] == []


@pytest.mark.parametrize(
    'snapshot_format', [None, pytest.param('raw', marks=pytest.mark.periodic)]
)
def test_a_hybrid_mbr_boots_shelves_and_unshelves(
    host, tmp_path, snapshot_format
):
    server = host.boot(host.upload(hybrid_mbr_image(tmp_path), 'qcow2'))
    first = server.next_boot()

    with host.setting('libvirt', snapshot_image_format=snapshot_format):
        server.act('shelve')
    rig.wait_for('the offload', lambda: server.settle() == 'SHELVED_OFFLOADED')
    server.act('unshelve')

    assert server.settle() == 'ACTIVE'
    again = server.next_boot()
    assert first.marker_is_new and not again.marker_is_new
    assert (again.marker, again.serial) == (first.marker, first.serial)
