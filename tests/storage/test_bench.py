"""``group bench`` on loop devices and in a directory."""

import io
import json
import os
import signal
import subprocess
import sys

import pytest

from nova_serials.groups import spec
from nova_serials.groups.pools import space
from nova_serials.host import retry
from nova_serials.host.devices import measuring
from tests.rigs.drives import loop_devices

MIB = 1 << 20
TEXT = b'a tenant wrote this ' * 1000


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def brief(monkeypatch):
    measure = measuring.measure
    monkeypatch.setattr(
        measuring,
        'measure',
        lambda opened, size, _, show: measure(opened, size, 0.02, show),
    )


def create(host, name, mib, group='fast'):
    host.door.create([spec.VolumeSpec(name, group, mib * MIB)])
    return host.door.device_of(name)


def room(host):
    return space.later(host.door.overview().group('fast')).capacity.free


def is_all_zeros(host):
    """Tell what a tenant who takes all the free room would see."""
    largest = space.later(host.door.overview().group('fast')).largest
    return not loop_devices.read(create(host, 'rest', largest // MIB)).strip(
        b'\0'
    )


def test_it_prints_keys_that_the_file_takes_and_leaves_no_trace(
    host, raw, brief
):
    (disk,) = raw(64)
    host.groups.erase_free_space()
    device = create(host, 'tenant', 8)
    loop_devices.write(device, TEXT)

    code, out, err = host.cli('group', 'bench', 'fast', '--yes', '-f', 'json')

    assert code == 0, err
    (row,) = json.loads(out)
    assert (row['disk'], row['reason']) == (disk, None)
    assert row['sync_write_p99_ms'] > 0
    assert row['iops'] <= max(20, row['write_iops'] / 2)
    assert f'"iops: {row["iops"]}"' in err
    keys = {'iops': row['iops'], 'bandwidth': row['bandwidth']}
    group = {'name': 'fast', 'policy': 'RAW', 're': [disk]}
    host.write_selector([group | keys])
    assert host.cli('group', 'validate')[0] == 0
    host.write_selector([group])
    assert host.states() == [('tenant', 'ready')]
    assert loop_devices.read(device, size=len(TEXT)) == TEXT
    assert is_all_zeros(host)


def test_it_asks_before_it_slows_guests(host, raw, brief, monkeypatch):
    (disk,) = raw(64)
    create(host, 'tenant', 8)

    monkeypatch.setattr(sys, 'stdin', io.StringIO('yes\n'))
    code, out, err = host.cli('group', 'bench', 'fast')
    assert (code, out) == (1, '')
    assert disk in err and '--yes' in err

    monkeypatch.setattr(sys, 'stdin', Terminal('no\n'))
    code, out, err = host.cli('group', 'bench', 'fast')
    assert (code, out) == (1, '') and 'Nothing was done' in err

    monkeypatch.setattr(sys, 'stdin', Terminal('yes\n'))
    code, out, _ = host.cli('group', 'bench', 'fast')
    assert code == 0 and disk in out


@pytest.mark.periodic
def test_a_full_drive_is_left_out_and_a_full_group_refused(host, raw, brief):
    small, large = raw(24, 64)

    code, out, err = host.cli('group', 'bench', 'fast', '-f', 'json')

    rows = {row['disk']: row for row in json.loads(out)}
    assert code == 1 and 'left out' in err
    assert 'is full' in rows[small]['reason'] and rows[large]['read_iops']
    create(host, 'tenant', 50)
    code, out, err = host.cli('group', 'bench', 'fast', '--yes')
    assert (code, out, err.count('\n')) == (1, '', 1) and 'is full' in err


@pytest.mark.periodic
def test_a_deleted_volume_is_not_used(host, raw):
    (disk,) = raw(64)
    loop_devices.write(create(host, 'tenant', 50), TEXT)
    host.door.retire(['tenant'])

    code, _, err = host.cli('group', 'bench', 'fast')

    assert code == 1 and 'wait for an erase' in err
    assert loop_devices.holds(disk, TEXT)


@pytest.mark.periodic
def test_ceph_is_refused_without_asking_it(host):
    host.write_selector(
        [{'name': 'ceph', 'policy': 'RBD', 're': ['three'], 'capacity': '1T'}]
    )

    code, out, err = host.cli('group', 'bench', 'ceph')

    assert (code, out, err.count('\n')) == (1, '', 1) and 'rbd bench' in err


@pytest.fixture
def directory(host):
    disk, path = host.add_disk(512), host.directory / 'mounted'
    path.mkdir()
    loop_devices.run('mkfs.ext4', '-q', disk)
    loop_devices.run('mount', disk, path)
    try:
        host.write_groups(fast=('HOST', [str(path)]))
        assert not host.groups.apply().failures
        yield path
    finally:
        loop_devices.run('umount', path)


@pytest.mark.periodic
def test_a_directory(host, directory, brief):
    before = sorted(directory.iterdir())

    rows = host.rows('group', 'bench', 'fast', columns='disk reason')

    assert rows == [(str(directory), None)]
    assert sorted(directory.iterdir()) == before and not host.states()


@pytest.mark.parametrize(
    'kind', ['drive', pytest.param('directory', marks=pytest.mark.periodic)]
)
def test_its_room_is_taken_until_a_kill_and_then_erased(host, request, kind):
    if kind == 'drive':
        host.make_group('fast', 'RAW', 96)
        host.groups.erase_free_space()
    else:
        request.getfixturevalue('directory')
    before = room(host)
    argv = [
        *(os.path.join(os.path.dirname(sys.executable), 'nova-serials'),),
        *('group', 'bench', 'fast', '--seconds=60'),
        f'--config-file={host.config_file}',
    ]

    def is_written():
        volumes = host.door.overview().volumes
        return any(
            any(loop_devices.read(v.device, size=512))
            for v in volumes
            if v.device
        )

    with subprocess.Popen(argv, start_new_session=True) as bench:
        try:
            assert retry.until(is_written, 120)
            assert room(host) < before * 0.6
            assert 'is running' in host.cli('group', 'bench', 'fast')[2]
        finally:
            os.killpg(bench.pid, signal.SIGKILL)

    assert retry.until(lambda: room(host) > before * 0.95, 60)
    assert not host.groups.apply().failures
    assert not host.states()
    assert kind == 'directory' or is_all_zeros(host)
