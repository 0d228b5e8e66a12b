"""Encrypted volumes: their keys, the host's secret, and their room."""

import itertools
import json
import math
import os
import random
from unittest import mock

import pytest

from nova_serials.flavors import encryption
from nova_serials.groups import model
from nova_serials.groups import spec
from nova_serials.health import key_checks
from nova_serials.host.devices import blockio
from nova_serials.host.qemu import luks
from nova_serials.host.qemu import qemu_images
from nova_serials.host.qemu.access import Access
from nova_serials.host.qemu.access import Kind
from nova_serials.servers import disk_lists
from nova_serials.servers.access import contents
from nova_serials.servers.access import gaps
from nova_serials.volumes import api
from nova_serials.volumes import keys
from nova_serials.volumes import overview
from nova_serials.volumes import wire
from tests.rigs.drives import encrypted
from tests.rigs.drives import kills
from tests.rigs.drives import library
from tests.rigs.drives import loop_devices
from tests.rigs.drives.encrypted import HEADER
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.drives.loop_devices import holds

MARKER = b'the data of a tenant'.ljust(512)


@pytest.fixture
def no_zeroing():
    def refused():
        error = AssertionError('It has zeroed room')
        return mock.patch(
            'nova_serials.groups.pools.extent.zeroing.Erase', side_effect=error
        )

    return refused


def made(host, mib=8):
    disk = encrypted.new_spec(mib)
    host.door.create([disk])
    encrypted.write(host.door, disk, MARKER, MIB)
    return disk


def test_from_a_dirty_drive_to_a_delete(host, raw, no_zeroing):
    (drive,) = raw(8 + 17 + 2, fill=b'x')
    door = host.door

    with no_zeroing():
        first = made(host)
        expected = (bytes(MIB) + MARKER).ljust(first.size, b'\0')
        assert encrypted.read(door, first) == expected
        assert not holds(drive, MARKER) and holds(drive, HEADER)
        listed = host.rows('volume', 'list', columns='size encrypted')
        assert listed == [(first.size, True)]

        # As in a rebuild, which keeps its room.
        second = encrypted.new_spec(8)
        door.create([second], replacing=[first.name])
        assert encrypted.read(door, second) == bytes(second.size)
        door.retire([second.name])

    assert host.states() == [] and not holds(drive, HEADER)
    plain = host.door.ensure(spec.VolumeSpec('plain', 'fast', 25 * MIB))
    assert loop_devices.read(plain.device) == bytes(plain.size)


def test_it_does_not_cover_up_a_retired_plain_volume(host, raw):
    (drive,) = raw(8 + 17 + 2)
    plain = host.door.ensure(spec.VolumeSpec('plain', 'fast', 25 * MIB))
    loop_devices.write(plain.device, MARKER, 24 * MIB)
    host.door.retire(['plain'])

    host.door.create([encrypted.new_spec(8)])

    assert not holds(drive, MARKER)


def test_a_disk_that_is_filled_in_any_order_fits_after_a_crash(host, raw):
    raw(64 + 17 + 2)
    door, disk = host.door, made(host, 64)
    offsets = list(range(0, disk.size, 1 << 16))
    random.Random(1).shuffle(offsets)
    # As a kill of QEMU leaves them: clusters that are counted, and not used.
    device = door.device_of(disk.name)
    loop_devices.write(device, b'\0\1' * 512, (2 << 16) + 2 * 64)

    def fill():
        with contents.opened(door, disk.name, disk.size, os.O_RDWR) as opened:
            for offset in offsets:
                opened.write(memoryview(MARKER), offset)

    with pytest.raises(OSError, match='No space'):
        fill()
    contents.with_qemu(door, disk.name, qemu_images.free_leaks)
    fill()

    assert encrypted.read(door, disk, disk.size - (1 << 16), 512) == MARKER


@pytest.mark.parametrize('size', [MIB, 100 << 30, encryption.MAX_SIZE])
def test_qemu_agrees_with_the_overhead(size):
    measured = loop_devices.run(
        *('qemu-img', 'measure', '--output=json', '-Oqcow2', f'--size={size}')
    )
    head = luks.new_image(size, 'passphrase')

    needed = json.loads(measured)['fully-allocated'] + len(head)
    assert needed < encryption.stored_size(size)
    # A replica has a header of its own before it.
    assert HEADER in head and len(head) + MIB <= encryption.KEY_AREA


def test_without_cryptsetup_qemu_makes_the_same_image():
    with mock.patch.object(qemu_images, 'new_encrypted', None):
        quick, other = (luks.new_image(MIB, 'passphrase') for _ in range(2))
    with mock.patch.object(luks, 'TOOL', 'not-installed'):
        qemus = luks.new_image(MIB, 'passphrase')

    # Up to the digest of the key: the tables, the cipher and the hash.
    same = qemus.index(HEADER) + 112
    assert quick[:same] == qemus[:same] and len(quick) == len(qemus)
    assert quick[same : same + 20] != other[same : same + 20]
    # With SHA-256 in hardware, QEMU fails to time the key's derivation.
    assert qemus[same - 40 :].startswith(b'sha512\0')


@pytest.mark.parametrize('size', [MIB, 2 << 40, encryption.MAX_SIZE])
def test_qemu_finds_no_fault_in_a_new_image(size, tmp_path):
    path, head = tmp_path / 'image', luks.new_image(size, 'passphrase')
    path.write_bytes(head)
    access = keys.inside(Access('v', size, Kind.FILE, str(path)), 'v')

    with qemu_images.opened(access, lambda name: 'passphrase') as image:
        image.run(['qemu-img', 'check', *image.arguments, image.name])
        assert qemu_images.usage(image)[:2] == (size, len(head))
    assert not qemu_images.unlocks(access, lambda name: 'another')


def test_a_missing_or_wrong_secret_changes_nothing(host, raw):
    (drive,) = raw(64)
    disk = made(host)
    path = host.directory / 'state' / 'secret'
    right, before = path.read_text(), loop_devices.read(drive)

    def doctor():
        found = host.door.overview()
        ((_, *result),) = key_checks.examine(str(path.parent), found)
        return result

    assert path.stat().st_mode & 0o777 == 0o400 and doctor()[0] == 'ok'
    for text, cause in (
        (None, 'is missing'),
        (f'nova-serials-secret-1:{"0" * 64}', 'is wrong'),
        (right[:-5], 'is damaged'),
        (right.replace('-1:', '-2:'), 'upgrade'),
    ):
        path.unlink() if text is None else path.write_text(text)
        host.reboot()
        door = host.door
        with pytest.raises(keys.NoKey, match=cause):
            door.create([encrypted.new_spec(8)])
        with pytest.raises(keys.NoKey, match=cause):
            contents.passphrase(door, disk.name)
        assert cause in door.obstacle_to_encryption()
        assert doctor()[0] == 'failed' and cause in doctor()[1]
        assert (path.read_text() if path.exists() else None) == text
    assert loop_devices.read(drive) == before

    # As an editor on Windows saves it.
    path.write_text(f'{right.strip()} \r\n\r\n', 'utf-8-sig')
    assert encrypted.read(host.door, disk, MIB, 512) == MARKER
    assert 'chmod 400' in doctor()[1]
    path.chmod(0o400)
    os.chown(path, 65534, -1)
    assert 'chown root' in doctor()[1]


def test_neither_a_create_nor_a_start_repeats_a_proof(host, raw):
    raw(3 * 18 + 2)
    door, disks = host.door, [encrypted.new_spec(1) for _ in range(2)]
    with mock.patch.object(keys, 'examine', wraps=keys.examine) as examine:
        door.create(disks)
    assert examine.call_count == 1

    name, real = disks[0].name, qemu_images.unlocks
    with mock.patch.object(qemu_images, 'unlocks', wraps=real) as unlocks:
        with mock.patch.object(api, '_PROOF_SECONDS', math.inf):
            passphrase = contents.passphrase(door, name)
            gaps.close(door, name)
        assert unlocks.call_count == 1
        # A proof is no use once the secret has changed.
        secret = host.directory / 'state' / 'secret'
        secret.write_text(f'nova-serials-secret-1:{"0" * 64}')
        with pytest.raises(keys.NoKey, match='is wrong'):
            contents.passphrase(door, name)

    (access,) = door.activate([name])
    assert (access.size, access.format, access.secret) == (MIB, 'qcow2', name)
    assert passphrase not in str(wire.encode(access))


def test_a_lost_volume_keeps_the_secret_and_is_recreated(host, raw):
    raw(32, 32)
    disk = made(host)
    host.unplug(*library.volume(host.door, disk.name).disks)
    path = host.directory / 'state' / 'secret'
    path.rename(host.directory / 'backup')
    with pytest.raises(keys.NoKey):
        host.door.create([encrypted.new_spec(1)])
    path.write_text(f'nova-serials-secret-1:{"0" * 64}')
    with pytest.raises(keys.NoKey, match='is wrong'):
        host.door.create([encrypted.new_spec(1)])
    (host.directory / 'backup').rename(path)

    assert host.cli('volume', 'recreate', disk.name)[0] == 0

    door = host.door
    # A kill came before it had its key.
    loop_devices.write(door.device_of(disk.name), bytes(MIB))
    assert door.starts_blank(disk.name)
    assert encrypted.read(door, disk) == bytes(disk.size)


def test_a_kill_at_every_step_of_a_create_and_a_delete(host, raw, monkeypatch):
    (drive,) = raw(8 + 17 + 2, fill=b'x')
    disk = made(host)
    monkeypatch.setattr(blockio, 'write_zeros', _as_a_step)

    def recovers():
        host.reboot()
        host.door.retire([disk.name])
        assert not holds(drive, HEADER)
        assert host.groups.apply().failures == ()
        assert host.states() == [] and not holds(drive, HEADER)
        plain = host.door.ensure(spec.VolumeSpec('plain', 'fast', 25 * MIB))
        assert loop_devices.read(plain.device) == bytes(plain.size)
        host.door.delete('plain')

    for steps in itertools.count(1):
        door = host.door
        if not kills.killed_after(steps, lambda: door.retire([disk.name])):  # noqa: B023
            break
        if (disk.name, 'ready') in host.states():
            assert encrypted.read(door, disk, MIB, 512) == MARKER
        recovers()
        door.create([disk])
        encrypted.write(door, disk, MARKER, MIB)
    assert steps > 4

    for steps in itertools.count(1):
        door = host.door
        if not kills.killed_after(steps, lambda: door.create([disk])):  # noqa: B023
            break
        recovers()
    assert steps > 4
    assert encrypted.read(door, disk) == bytes(disk.size)


def _as_a_step(descriptor, offset, size):
    blockio.write(descriptor, offset, bytes(size))


def test_no_secret_is_begun_while_a_group_cannot_be_read(tmp_path):
    broken = model.Group('bulk', 'LVM', True, broken='lvm has failed')
    unsure, state = overview.Overview((broken,)), str(tmp_path)
    with pytest.raises(keys.NoKey, match='no secret yet, and bulk'):
        keys.examine(state, unsure)
    keys.make(state).note_in_use()
    assert keys.examine(state, unsure)

    (tmp_path / 'secret').write_text(f'nova-serials-secret-1:{"0" * 64}')

    with pytest.raises(keys.NoKey, match='another secret than before'):
        keys.examine(state, unsure)
    assert keys.examine(state, overview.Overview())


def test_the_list_of_disks_is_newer_only_when_encrypted():
    disk = encrypted.new_spec(8)
    plain = spec.VolumeSpec(disk.name.replace('-luks', ''), 'fast', MIB)

    for each, version in ((plain, 1), (disk, 3)):
        document = disk_lists.to_document([each])
        assert document['version'] == version
        assert disk_lists.from_document(document) == {'disk.eph0': each}


def test_a_plain_volume_named_like_an_encrypted_one_is_erased(host, raw):
    (drive,) = raw(16 + 2)
    name = f'{encrypted.new_spec(8, disk="disk").name}.backup'
    plain = host.door.ensure(spec.VolumeSpec(name, 'fast', 16 * MIB))
    loop_devices.write(plain.device, MARKER, 12 * MIB)

    host.door.delete(name)

    assert not holds(drive, MARKER)
