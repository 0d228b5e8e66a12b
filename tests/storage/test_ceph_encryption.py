"""Encrypted volumes on Ceph: the group's secret, their keys and their room."""

import dataclasses
import os
import subprocess

import pytest

from nova_serials.flavors import encryption
from nova_serials.groups.pools.shared import lifecycle
from nova_serials.health import key_checks
from nova_serials.host.qemu import qemu_images
from nova_serials.servers.access import contents
from nova_serials.servers.access import gaps
from nova_serials.volumes import keys
from tests.rigs.drives import encrypted
from tests.rigs.drives.loop_devices import MIB

MARKER = b'the data of a tenant'.ljust(512)


def made(host, mib=8):
    disk = encrypted.new_spec(mib, 'ceph')
    host.door.create([disk])
    encrypted.write(host.door, disk, MARKER, MIB)
    return disk


def doctor(host):
    found = key_checks.of_groups(host.groups.settings())
    return ' '.join(f'{result}: {text}' for _, result, text in found)


def test_only_the_groups_secret_makes_and_opens_its_disks(
    ceph_host, other_ceph_host, ceph
):
    first, second = ceph_host, other_ceph_host
    assert doctor(first) == ''
    encrypted.give_group_secret(first)
    path = encrypted.give_group_secret(second, digit='8')
    # Either could still become the group's.
    assert second.door.obstacle_to_group_secret('ceph') is None
    assert 'not in use yet' in doctor(first) != doctor(second)

    disk = made(first)

    (image,) = ceph.images()
    stored = ceph.read(image, 0, encryption.KEY_AREA)
    assert encrypted.HEADER in stored and MARKER not in stored
    for cause in ('is wrong', 'is not on this host'):
        door = second.door
        with pytest.raises(keys.NoKey, match=cause):
            door.create([encrypted.new_spec(8, 'ceph')])
        with pytest.raises(keys.NoKey, match=cause):
            contents.passphrase(door, disk.name)
        assert cause in door.obstacle_to_group_secret('ceph')
        assert doctor(second).startswith('failed') and cause in doctor(second)
        path.unlink(missing_ok=True)
    assert ceph.images() == [image]

    encrypted.give_group_secret(second)
    assert encrypted.read(second.door, disk, MIB, 512) == MARKER
    assert doctor(first).startswith('ok') and doctor(second).startswith('ok')
    # The hosts' own secrets have no part in it.
    assert first.door.obstacle_to_encryption() is None
    assert not (first.directory / 'state' / 'secret').exists()

    first.door.retire([disk.name])
    assert encrypted.HEADER not in ceph.read(image, 0, encryption.KEY_AREA)


@pytest.mark.periodic
def test_a_start_writes_only_to_a_disk_that_needs_it(ceph_host, ceph):
    encrypted.give_group_secret(ceph_host)
    door, disk = ceph_host.door, made(ceph_host)
    (image,) = ceph.images()
    # Forget the one cluster of data, as a QEMU that is killed can.
    head = ceph.read(image, 0, encryption.KEY_AREA)
    first = int.from_bytes(head[40:48], 'big')
    second = int.from_bytes(head[first + 1 : first + 8], 'big')
    cluster = qemu_images.CLUSTER
    leaky = head[:second] + bytes(cluster) + head[second + cluster :]
    with door.shared.pool('ceph') as pool:
        pool.write(lifecycle.get(pool, disk.name).image, leaky + b'end')

    gaps.close(door, disk.name)
    assert ceph.read(image, 0, encryption.KEY_AREA) == leaky

    door.extend(disk.name, 16 * MIB)
    gaps.close(door, disk.name)
    usage = contents.with_qemu(door, disk.name, qemu_images.usage)
    assert usage.size == 16 * MIB


@pytest.mark.periodic
def test_a_full_disk_stays_inside_its_room(ceph_host, ceph):
    encrypted.give_group_secret(ceph_host)
    door, disk = ceph_host.door, made(ceph_host, 64)
    (image,) = ceph.images()
    for data in (os.urandom(MIB), bytes(MIB), os.urandom(MIB)):
        for offset in range(0, disk.size, 16 * MIB):
            encrypted.write(door, disk, data * 16, offset)

    assert encrypted.read(door, disk) == data * 64
    room = encryption.stored_size(disk.size)
    assert f'"size":{room},' in ceph.run('rbd', 'info', '--format=json', image)


@pytest.mark.periodic
def test_it_grows_under_a_qemu_that_knows_only_the_old_image(ceph_host):
    """That QEMU sets the image's size to the end of each further write."""
    encrypted.give_group_secret(ceph_host)
    door, disk = ceph_host.door, made(ceph_host)
    grown = dataclasses.replace(disk, size=64 * MIB)

    def guest(image):
        argv = ['qemu-io', *image.arguments, image.name]
        with subprocess.Popen(
            argv,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=image.descriptors,
            bufsize=0,
        ) as qemu:
            # Its prompt says that it has opened the image.
            assert qemu.stdout.read(1)
            door.extend(disk.name, grown.size)
            commands = 'truncate 64M\nwrite -P 7 2M 30M\nwrite -P 7 32M 32M\n'
            said, _ = qemu.communicate(commands.encode())
            assert said.count(b'wrote') == 2

    contents.with_qemu(door, disk.name, guest)

    gaps.close(door, disk.name)
    head = (bytes(MIB) + MARKER).ljust(2 * MIB, b'\0')
    assert encrypted.read(door, grown) == head.ljust(grown.size, b'\7')
