"""Filling, formatting, reading and copying a disk on Ceph."""

import dataclasses
import os
import pathlib
import random
import sys
import tempfile

import pytest

from nova_serials import exceptions
from nova_serials.groups import naming
from nova_serials.host.qemu import nbd
from nova_serials.host.qemu import qemu_images
from nova_serials.host.qemu import scratch
from nova_serials.moves import transfer
from nova_serials.servers.access import contents
from tests.rigs.ceph import cluster
from tests.rigs.drives import encrypted
from tests.rigs.drives import loop_devices
from tests.rigs.drives.loop_devices import MIB

DATA = random.Random(0).randbytes(9 * MIB)
SIZE = 128 * MIB
CONTENT = (bytes(41 * MIB) + DATA).ljust(SIZE, b'\0')


def made(host, luks, group='ceph', size=SIZE):
    encrypted.give_group_secret(host)
    disk = encrypted.new_spec(size // MIB, group)
    if not luks:
        owner = naming.owner_of(disk.name)._replace(
            generation=naming.new_generation()
        )
        disk = dataclasses.replace(disk, name=owner.volume)
    host.door.create([disk])
    return disk


def copy(door, source, target):
    with transfer.Blank(door, {'disk': target}) as blank:
        idle = contents.idle(door, source.name, source.size)
        stream = transfer.Stream({'disk': idle}, blank)
        stream.copy(bool)
        stream.verify(bool)


@pytest.mark.parametrize(
    'luks', [False, pytest.param(True, marks=pytest.mark.periodic)]
)
def test_it_stays_thin_from_a_file_to_a_drive_and_back(
    ceph_host, ceph, raw, tmp_path, luks
):
    raw(SIZE // MIB + 20)
    door, file = ceph_host.door, tmp_path / 'image'
    file.write_bytes(CONTENT)
    first, last = made(ceph_host, luks), made(ceph_host, luks)
    local = made(ceph_host, luks, 'fast')

    contents.fill(door, first.name, str(file), 'raw')
    copy(door, first, local)
    copy(door, local, last)

    assert encrypted.read(door, last) == CONTENT
    assert [ceph.used(i) <= 16 * MIB for i in ceph.images()] == [True] * 2


@pytest.mark.parametrize(
    'luks', [False, pytest.param(True, marks=pytest.mark.periodic)]
)
def test_a_copy_reads_no_holes(ceph_host, monkeypatch, luks):
    door, size = ceph_host.door, 16 << 30
    source, target = (made(ceph_host, luks, size=size) for _ in range(2))
    # The second lies across two chunks.
    offsets = (8 * MIB + 512, (9 << 30) - 512, size - 1024)
    for offset in offsets:
        encrypted.write(door, source, DATA[:1024], offset)
    send, asked = nbd.Client._send, []

    def counted(client, kind, offset, count):
        asked.append(count)
        send(client, kind, offset, count)

    monkeypatch.setattr(nbd.Client, '_send', counted)
    copy(door, source, target)

    assert sum(asked) < 256 * MIB
    for offset in offsets:
        assert encrypted.read(door, target, offset, 1024) == DATA[:1024]


def test_a_tenants_header_is_only_data(ceph_host, tmp_path):
    door, disk = ceph_host.door, made(ceph_host, False, size=8 * MIB)
    inner, outer = tmp_path / 'inner', tmp_path / 'outer'
    loop_devices.run('qemu-img', 'create', '-f', 'qcow2', inner, '1G')
    contents.fill(door, disk.name, str(inner), 'raw')

    def extract(image):
        argv = ['qemu-img', 'convert', '-f', image.format, image.name, outer]
        scratch.Scratch(0).run(argv, str(outer), source=image)

    contents.with_qemu(door, disk.name, extract)

    expected = inner.read_bytes().ljust(disk.size, b'\0')
    assert outer.read_bytes() == encrypted.read(door, disk) == expected


def test_reads_may_come_in_any_order_between_writes(ceph_host):
    disk, chance = made(ceph_host, False, size=9 * MIB), random.Random(1)
    expected = bytearray(disk.size)
    with contents.opened(
        ceph_host.door, disk.name, disk.size, os.O_RDWR
    ) as opened:
        for data in (DATA, bytes(MIB), DATA[:512], DATA[MIB : 2 * MIB]):
            offset = chance.randrange(0, disk.size - len(data) + 1, 512)
            opened.write(memoryview(data), offset)
            expected[offset : offset + len(data)] = data
            with opened.opened() as read:
                for mib in (0, 1, 2, 7, 8, 3, 3, 4):
                    buffer = bytearray(chance.choice([MIB, MIB, 4096]))
                    read(memoryview(buffer), mib * MIB)
                    assert buffer == expected[mib * MIB :][: len(buffer)]


NOT_ROOT = """
import os, subprocess, sys, tempfile
from oslo_config import cfg
from nova_serials import conf
from nova_serials.host import privsep
from nova_serials.servers.access import contents, gaps
from nova_serials.volumes import api, channel

conf.register_opts(cfg.CONF)
cfg.CONF(['--config-file', sys.argv[1]])
volumes, name = api.Volumes(cfg.CONF), sys.argv[2]
volumes.groups.file
privsep.CONTEXT.start()
os.setgid(65534)
os.setuid(65534)

mkswap = lambda path: subprocess.run(['/sbin/mkswap', path], check=True)
contents.format_with(volumes, name, tempfile.gettempdir(), mkswap)
gaps.close(volumes, name)
with contents.idle(volumes, name, 4096).opened() as read:
    read(memoryview(head := bytearray(4096)), 0)
print(head[-10:].decode())
"""


@pytest.mark.periodic
def test_a_service_that_is_not_root_formats_and_reads(ceph_host, ceph):
    disk = made(ceph_host, True)
    helper = pathlib.Path(sys.executable).with_name('privsep-helper')
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)
        for path, text in ceph.client_files(directory).items():
            pathlib.Path(path).write_text(text)
        with ceph_host.config_file.open('a') as file:
            file.write(
                f'[nova_serials_privsep]\nhelper_command = {helper}\n'
                f'[libvirt]\nimages_rbd_ceph_conf = {directory}/ceph.conf\n'
            )
        said = loop_devices.run(
            sys.executable, '-c', NOT_ROOT, ceph_host.config_file, disk.name
        )
    assert said.split()[-1] == 'SWAPSPACE2'


@pytest.mark.periodic
@pytest.mark.parametrize('luks', [False, True])
def test_a_tool_gives_up_on_a_cluster_that_does_not_answer(
    ceph_host, ceph, tmp_path, monkeypatch, luks
):
    door, disk = ceph_host.door, made(ceph_host, luks)
    (tmp_path / 'image').write_bytes(DATA)
    monkeypatch.setattr(qemu_images, 'CEPH_SECONDS', 3)

    def fill(image):
        with ceph.frozen(*cluster.OSDS):
            qemu_images.fill(image, str(tmp_path / 'image'), 'raw')

    with pytest.raises(exceptions.Error, match='time'):
        contents.change(door, disk.name, fill)


@pytest.mark.periodic
@pytest.mark.parametrize('luks', [False, True])
def test_a_copy_fails_when_its_writes_are_not_stored(
    ceph_host, ceph, monkeypatch, luks
):
    door, disk = ceph_host.door, made(ceph_host, luks)
    monkeypatch.setattr(qemu_images, 'CEPH_SECONDS', 3)
    try:
        with (
            pytest.raises(transfer.CopyFailed),
            transfer.Blank(door, {'disk': disk}) as blank,
        ):
            blank.write('disk', 0, memoryview(DATA)[:MIB])
            blank.flush('disk')
            ceph.freeze(cluster.OSDS[0])
            blank.write('disk', 0, memoryview(DATA)[:MIB])
            blank.flush('disk')
    finally:
        ceph.heal()
