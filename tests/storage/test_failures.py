"""Drives that die, go missing and come back."""

import itertools
import json
import os
import shutil
import uuid

import pytest

from nova_serials.groups import errors
from nova_serials.groups import spec
from nova_serials.host import hardware
from nova_serials.host.locking import liveness
from nova_serials.servers.access import device_access
from tests.rigs.drives import kills
from tests.rigs.drives import library
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.drives.loop_devices import holds
from tests.rigs.drives.loop_devices import read
from tests.rigs.drives.loop_devices import run
from tests.rigs.drives.loop_devices import write

SERVER = str(uuid.UUID(int=7))
ROOT, EPHEMERAL = (
    f'nova-{SERVER}-0123abcd-{d}' for d in ('disk', 'disk.eph0')
)


def on(host, disk, name, mib=4, **options):
    """Make a volume on this drive, with its name in it."""
    others = [
        d.id
        for d in host.door.overview().group('fast').drives
        if d.disk != disk
    ]
    wanted = spec.VolumeSpec(name, 'fast', mib * MIB, **options)
    made = library.place(host.door, wanted, others)
    write(made.device, f'old {name}'.encode())
    return made


def doctor(host):
    (host.directory / 'instances').mkdir(exist_ok=True)
    config = host.directory / 'nova.conf'
    config.write_text(f'[DEFAULT]\nstate_path = {host.directory}\n')
    _, out, _ = host.cli('doctor', '-f', 'json', f'--config-file={config}')
    return [tuple(row.values()) for row in json.loads(out)]


def test_a_dead_drive_is_named_though_its_cache_lives(host):
    dying, sound = host.add_mortal_disk(), host.add_disk(32)
    host.write_groups(fast=('RAW', [dying, sound]))
    host.groups.apply()
    volume = on(host, dying, EPHEMERAL)
    with open(volume.device, 'rb'):
        read(dying, 0, MIB)
        host.kill(dying)
        assert read(dying, 0, MIB), 'The cache should still answer'

        group = host.door.overview().group('fast')
        assert f'drive {dying} cannot be read' in group.problem
        assert group.capacity.total == group.capacity.free == 30 * MIB
        assert host.door.ensure(spec.VolumeSpec('new', 'fast', MIB)).disks == (
            sound,
        )
        states = host.rows('group', 'show', columns='disk state')
        assert states == [(sound, 'ok'), (dying, 'failed')]
        listed = host.rows(
            'volume', 'list', columns='state server server_disk'
        )
        assert listed == [('ready', None, None), ('lost', SERVER, 'disk.eph0')]
        # There is no libvirt here to ask for the server's name.
        assert host.rows('group', 'show', columns='servers') == [
            ([f'a={SERVER}'] if disk == dying else [],) for disk, _ in states
        ]
        assert "servers' names" in host.cli('volume', 'list')[2]
        ((*_, detail),) = (r for r in doctor(host) if r[0] == 'lost volume')
        assert SERVER in detail and f'volume recreate {EPHEMERAL}' in detail

    assert host.cli('group', 'release', dying)[0] == 0
    assert host.door.overview().group('fast').state == 'ok'
    assert host.states() == [('new', 'ready'), (EPHEMERAL, 'lost')]


def test_a_hung_drive_is_named(host, raw, monkeypatch):
    monkeypatch.setattr(liveness, 'ANSWER_SECONDS', 3)
    (disk,) = raw(16, slow=True)
    on(host, disk, 'v')
    with host.hung(disk):
        problem = host.door.overview().group('fast').problem
        assert problem == f'drive {disk} does not answer'
        assert host.states() == [('v', 'lost')]
    assert liveness.retry.until(lambda: host.states() == [('v', 'ready')], 30)


@pytest.mark.parametrize('policy', ['RAW', 'LVM'])
def test_a_group_that_is_all_gone_is_remembered(host, policy, monkeypatch):
    disk = host.add_disk()
    label = hardware.Hardware(disk, 'ST16000', 'ZL2', 'naa.5', 'pci-0-phy3')
    monkeypatch.setattr(hardware, 'of', lambda disk: label)
    host.write_groups(fast=(policy, [disk]))
    host.groups.apply()
    host.add_volume(EPHEMERAL, 'fast', 4)
    host.unplug(disk)

    columns = 'disk state model serial wwn by_path'
    assert host.rows('group', 'show', columns=columns) == [
        (None, 'missing', 'ST16000', 'ZL2', 'naa.5', 'pci-0-phy3')
    ]
    assert host.rows('volume', 'list', columns='state server size') == [
        ('lost', SERVER, 4 * MIB)
    ]
    assert host.door.overview().group('fast').capacity.total == 0
    assert not host.groups.apply().failures
    assert host.cli('volume', 'recreate', EPHEMERAL)[0] == 1

    host.replug(disk)
    assert host.states() == [(EPHEMERAL, 'ready')]


def test_a_recreated_volume_is_never_the_old_one(host, raw):
    old, new = raw(16, 32)
    on(host, old, 'v', exclusive=True)
    # Like nova-compute, it remembers where the volume was.
    service = host.service()
    service.activate(['v'])
    code, _, said = host.cli('volume', 'recreate', 'v')
    assert code == 1 and 'not lost' in said
    host.unplug(old)

    assert host.cli('volume', 'recreate', 'v')[0] == 0
    made = library.volume(host.door, 'v')
    assert (made.disks, made.size, made.exclusive) == ((new,), 4 * MIB, True)
    assert read(made.device) == bytes(4 * MIB)

    old = host.replug(old)
    assert service.device_of('v') == made.device
    assert not host.groups.apply().failures
    assert sorted(host.states()) == [('v', 'ready'), ('v', 'stale')]
    assert holds(old, b'old v')
    assert any(f'delete v --drive {old}' in row[2] for row in doctor(host))

    host.unplug(new)
    with pytest.raises(errors.Lost):
        host.door.activate(['v'])
    new = host.replug(new)
    assert host.cli('volume', 'delete', 'v', '--drive', new)[0] == 1
    (copy,) = (v for v in library.volumes(host.door) if v.state == 'stale')
    assert read(copy.device, 0, 5) == b'old v'
    assert host.cli('volume', 'delete', 'v', '--drive', old)[0] == 0
    assert host.states() == [('v', 'ready')]
    assert not holds(old, b'old v')


@pytest.mark.parametrize('recreated', [False, True])
def test_what_was_deleted_is_erased_when_it_comes_back(host, raw, recreated):
    gone, _ = raw(16, 32)
    on(host, gone, 'v')
    host.unplug(gone)
    if recreated:
        host.door.recreate('v')
    host.door.delete('v')
    assert host.states() == []

    gone = host.replug(gone)
    with pytest.raises(errors.NotFound):
        host.door.activate(['v'])
    assert not host.groups.apply().failures
    assert host.states() == [] and not holds(gone, b'old v')


def test_a_volume_stays_lost_if_its_successor_does_not_fit(host, raw):
    big, _ = raw(32, 16)
    on(host, big, 'v', 20)
    host.unplug(big)
    with pytest.raises(errors.NoSpace):
        host.door.recreate('v')
    host.replug(big)
    assert read(host.door.device_of('v'), 0, 5) == b'old v'


def test_a_lost_root_is_sent_to_a_rebuild(host, raw):
    gone, _ = raw(16, 32)
    on(host, gone, ROOT)
    host.unplug(gone)
    code, _, said = host.cli('volume', 'recreate', ROOT)
    assert code == 1 and f'server rebuild {SERVER}' in said

    host.door.create([spec.VolumeSpec('new', 'fast', MIB)], [ROOT])
    assert host.states() == [('new', 'ready')]


def test_a_killed_recreate_can_be_repeated(host, raw):
    gone, _ = raw(16, 32, fill=b'\1')
    on(host, gone, 'v')
    state = host.directory / 'state'
    host.unplug(gone)
    shutil.copytree(state, state.with_suffix('.before'))

    for steps in itertools.count(1):
        if not kills.killed_after(steps, lambda: host.door.recreate('v')):
            break
        host.groups.apply()
        if host.states() == [('v', 'lost')]:
            host.door.recreate('v')
        assert host.states() == [('v', 'ready')]
        assert read(host.door.device_of('v')) == bytes(4 * MIB)
        host.door.delete('v')
        shutil.copytree(
            state.with_suffix('.before'), state, dirs_exist_ok=True
        )
    assert steps > 3


def test_doctor_names_the_drives_of_a_renamed_group(host, raw):
    (disk,) = raw(16)
    host.write_groups(quick=('RAW', [disk]))
    ((_, status, detail),) = (r for r in doctor(host) if r[0] == 'group fast')
    assert status == 'warning' and disk in detail and 'renamed' in detail


def test_doctor_asks_the_hosts_lvm_about_its_filter(host, raw):
    def verdict(settings):
        path = f'{os.environ["LVM_SYSTEM_DIR"]}/lvm.conf'
        with open(path, 'w') as file:
            file.write(
                f'global {{ activation = 0 }}\ndevices {{ {settings} }}'
            )
        return [row[1] for row in doctor(host) if row[0] == 'lvm filter']

    (disk,) = raw(16)
    on(host, disk, 'v')
    assert verdict('') == ['warning']
    assert verdict(f'global_filter = ["r|^{disk}p|"]') == ['ok']
    assert verdict(f'filter = ["r|^{disk}p|"]') == ['ok']
    assert verdict(f'global_filter = ["a|loop|", "r|^{disk}p|"]') == [
        'warning'
    ]


@pytest.mark.parametrize(
    ('script', 'verdict'),
    [
        ('echo \'{"smart_status": {"passed": true}}\'', 'passed'),
        ('echo \'{"smart_status": {"passed": false}}\'; exit 8', 'failed'),
        ('exec sleep 600', 'unknown'),
        ('exec /usr/sbin/smartctl "$@"', 'unknown'),
    ],
)
def test_the_smart_verdict(host, raw, script, verdict, monkeypatch):
    assert os.path.exists('/usr/sbin/smartctl'), 'Install smartmontools'
    raw(16)
    tool = host.directory / 'smartctl'
    tool.write_text(f'#!/bin/sh\n{script}\n')
    tool.chmod(0o755)
    monkeypatch.setenv('PATH', f'{host.directory}:{os.environ["PATH"]}')
    monkeypatch.setattr('nova_serials.host.devices.smart._ANSWER_SECONDS', 3)
    assert host.rows('group', 'show', columns='smart') == [(verdict,)]


def test_a_file_system_is_made_for_the_guests_sectors(host, raw):
    (disk,) = raw(64, sector_size=4096)
    device = host.door.ensure(spec.VolumeSpec('v', 'fast', 40 * MIB)).device
    with device_access.as_guest_sees_it(host.door, 'v') as view:
        run('mkfs.vfat', view)
    assert (
        int.from_bytes(read(host.images[disk], MIB + 11, 2), 'little') == 512
    )
    assert device not in run('losetup', '--list')


def test_a_damaged_or_newer_record_is_not_overwritten(host, raw):
    raw(16)
    record = host.directory / 'state/drives.json'
    for text, advice in (
        ('{"ver', 'move it away'),
        ('{"version": 4}', 'upgrade'),
    ):
        record.write_text(text)
        code, _, said = host.cli('group', 'apply')
        assert code == 1 and advice in said and record.read_text() == text
