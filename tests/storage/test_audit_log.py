"""Each erase and each destroyed key leaves one line."""

import dataclasses
import datetime
import json
from unittest import mock

import pytest

from nova_serials.groups import naming
from nova_serials.groups import spec
from nova_serials.groups.pools import audit
from nova_serials.host import hardware
from tests.rigs.drives import encrypted
from tests.rigs.drives import kills
from tests.rigs.drives.encrypted import audit_log
from tests.rigs.drives.loop_devices import MIB


def plain(mib, group='fast'):
    disk = encrypted.new_spec(mib, group)
    return dataclasses.replace(disk, name=disk.name.replace('-luks', ''))


def test_a_line_has_the_server_the_drive_the_method_and_the_time(host, raw):
    began = datetime.datetime.now(datetime.timezone.utc).replace(microsecond=0)
    disk, secret = plain(8), encrypted.new_spec(1)
    # A loop device has no serial.
    with mock.patch.object(hardware, '_serial', return_value='S "1"\n'):
        (drive,) = raw(32)
        host.door.create([disk, secret])
        host.door.retire([disk.name, secret.name])
        assert audit_log(host, 'volume') == [(secret.name,)]
        assert host.cli('group', 'apply', '--erase')[0] == 0

    path = host.directory / 'state' / 'audit.log'
    key, erase = map(json.loads, path.read_text().splitlines())
    assert began <= datetime.datetime.fromisoformat(erase.pop('time'))
    drive_id = host.door.drive(drive).id
    assert erase == {
        'version': 1,
        'event': 'erased',
        'method': 'zeros',
        'volume': disk.name,
        'role': 'disk',
        'server': naming.owner_of(disk.name).instance,
        'group': 'fast',
        'drives': [{'id': drive_id, 'disk': drive, 'serial': 'S "1"\n'}],
        'bytes': disk.size,
    }
    assert key['drives'] == erase['drives']
    assert key['event'] == 'key-destroyed'
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_move_erases_an_old_copy_and_not_the_disk(host, raw):
    raw(16, 16)
    (old,) = host.door.ensure(spec.VolumeSpec('v', 'fast', MIB)).disks

    assert host.cli('volume', 'move', 'v')[0] == 0
    assert host.groups.apply().failures == ()
    ((new,),) = host.rows('volume', 'list', columns='disk')
    assert host.cli('volume', 'delete', 'v')[0] == 0

    assert audit_log(host, 'volume role disks') == [
        ('v', 'old-copy', [old]),
        ('v', 'disk', [new]),
    ]


def test_a_create_that_erases_names_the_volume_that_was_there(host, raw):
    raw(8 + 2)
    first, second = plain(8), plain(3)
    host.door.create([first])
    host.door.retire([first.name])

    host.door.create([second])
    assert host.groups.apply().failures == ()

    assert audit_log(host, 'volume method bytes') == [
        (first.name, 'zeros', 3 * MIB),
        (first.name, 'zeros', 5 * MIB),
    ]


def test_a_key_is_logged_once_though_it_is_overwritten_again(host, raw):
    raw(32)
    disk = encrypted.new_spec(1)
    host.door.create([disk])

    kills.dies_after(audit, 'note', lambda: host.door.retire([disk.name]))
    host.door.retire([disk.name])
    assert host.groups.apply().failures == ()

    assert audit_log(host, 'event') == [('key-destroyed',), ('erased',)]


def test_a_file_in_a_directory(host, tmp_path):
    (files := tmp_path / 'files').mkdir()
    host.write_groups(fast=('HOST', [str(files)]))
    assert host.groups.apply().failures == ()
    disk, secret = plain(1), encrypted.new_spec(1)
    host.door.create([disk, secret])

    host.door.delete(disk.name)
    host.door.delete(secret.name)

    assert audit_log(host, 'volume method disks') == [
        (disk.name, 'file-removed', [str(files)]),
        (secret.name, 'header-overwritten', [str(files)]),
        (secret.name, 'file-removed', [str(files)]),
    ]


def test_a_log_that_cannot_be_written_stops_no_erase(host, raw):
    raw(16)
    path = host.directory / 'state' / 'audit.log'
    path.mkdir()
    for name in 'ab':
        host.door.ensure(spec.VolumeSpec(name, 'fast', MIB))

    code, _, said = host.cli('volume', 'delete', 'a')
    assert code == 0 and '"volume": "a"' in said

    # As a full file system leaves it.
    path.rmdir()
    path.write_text('{"version": 1, "ti')
    host.door.delete('b')
    assert json.loads(path.read_text().splitlines()[1])['volume'] == 'b'


@pytest.mark.periodic
def test_an_image_on_ceph(ceph_host, ceph):
    encrypted.give_group_secret(ceph_host)
    disk = encrypted.new_spec(1, 'ceph')
    ceph_host.door.create([disk])
    (image,) = ceph.images()

    ceph_host.door.delete(disk.name)

    assert audit_log(ceph_host, 'volume role method image') == [
        (disk.name, 'disk', 'header-overwritten', image),
        (disk.name, 'disk', 'image-removed', image),
    ]
