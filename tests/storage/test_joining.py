"""Which disks join a group when nobody watches, and which stay out."""

import dataclasses

import pytest

from nova_serials.groups.membership import claiming
from nova_serials.host import hardware
from nova_serials.host import sysfs
from nova_serials.host.devices import blockio
from tests.rigs.drives import loop_devices
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.drives.loop_devices import run

policies = pytest.mark.parametrize('policy', ['RAW', 'LVM'])


def members(host):
    return {drive.disk for drive in host.door.overview().group('fast').drives}


def planned(host):
    rows = host.rows('group', 'plan', columns='disk action reason')
    return {disk: (action, reason) for disk, action, reason in rows}


def rescan(host):
    assert not host.door.rescan().failures


@policies
def test_a_disk_with_data_waits_for_the_operator(host, policy, caplog):
    blank = host.add_disk(1024)
    used = []
    for offset, size in ((77, 1), (701 * MIB, MIB), (1024 * MIB - 1, 1)):
        used.append(host.add_disk(1024))
        loop_devices.write(used[-1], b'x' * size, offset)
    host.write_groups(fast=(policy, [blank, *used]))
    host.configure(f'[DEFAULT]\ninstances_path = {host.directory}\n')
    written = [sysfs.written(disk[5:]) for disk in used]

    rescan(host)

    assert members(host) == {blank}
    assert [sysfs.written(disk[5:]) for disk in used] == written
    logged, plan, doctor = (
        caplog.text,
        planned(host),
        host.cli('doctor', '-f', 'value')[1],
    )
    for disk in used:
        assert plan[disk][0] == 'claim' and 'holds data' in plan[disk][1]
        assert f'{disk} waits' in logged and f'{disk} waits' in doctor
    assert host.cli('group', 'apply')[0] == 0
    assert members(host) == {blank, *used}


def test_a_waiting_disk_costs_a_rescan_one_sample(host, monkeypatch):
    disk = host.add_disk(1024)
    loop_devices.write(disk, b'x', 1023 * MIB)
    host.write_groups(fast=('RAW', [disk]))
    rescan(host)
    reads, real = [], blockio.read
    monkeypatch.setattr(
        blockio, 'read', lambda *args: reads.append(args) or real(*args)
    )
    rescan(host)
    assert not members(host) and len(reads) < 20


def test_data_that_comes_after_the_plan_is_seen(host, monkeypatch):
    disk = host.add_disk()
    host.write_groups(fast=('RAW', [disk]))
    real = claiming._claim

    def late(*args):
        loop_devices.write(disk, b'data')
        real(*args)

    monkeypatch.setattr(claiming, '_claim', late)
    assert host.door.rescan().failures
    assert loop_devices.read(disk, 0, 4) == b'data'


def test_a_volume_group_is_not_adopted_unattended(host):
    theirs, blank = host.add_disk(), host.add_disk()
    run('vgcreate', '--devices', theirs, 'fast', theirs)
    host.write_groups(fast=('LVM', [theirs, blank]))
    before = loop_devices.read(host.images[theirs])

    rescan(host)

    assert loop_devices.read(host.images[theirs]) == before
    assert not host.door.overview().group('fast').open_drives
    assert 'holds data' in planned(host)[theirs][1]
    host.groups.apply()
    assert len(host.door.overview().group('fast').open_drives) == 2


def pretend(monkeypatch, attribute, value):
    real = sysfs.read
    monkeypatch.setattr(
        sysfs, 'read', lambda *at: value if at[-1] == attribute else real(*at)
    )


def test_a_zoned_drive_is_not_claimed(host, monkeypatch):
    disk = host.add_disk()
    host.write_groups(fast=('RAW', [disk]))
    pretend(monkeypatch, 'queue/zoned', 'host-managed')
    (step,) = host.groups.apply().steps
    assert step.action == 'skip' and 'zoned' in step.reason


@policies
def test_sectors_over_4_kib_are_named(host, policy, monkeypatch):
    """Only new kernels can give a loop device such sectors."""
    host.write_groups(fast=(policy, [host.add_disk()]))
    pretend(monkeypatch, 'queue/logical_block_size', '16384')
    (step,) = host.groups.apply().steps
    assert step.action == 'skip' and 'sectors of 16384 bytes' in step.reason


def replug(host, disk):
    """Let a new disk take the kernel name, as it may after a reboot."""
    host.unplug(disk)
    return host.add_disk(32), host.replug(disk)


@policies
@pytest.mark.parametrize('serials', [False, True])
def test_a_cordoned_drive_stays_out(host, policy, serials, monkeypatch):
    if serials:
        real = hardware.of
        monkeypatch.setattr(
            hardware,
            'of',
            lambda disk: dataclasses.replace(
                real(disk), serial=host.images[disk.path].name
            ),
        )
    good, bad = host.make_group('fast', policy, 32, 32)
    host.write_groups(fast=(policy, ['loop.*']))
    host.groups.cordon(bad)
    assert host.cli('group', 'release', bad)[0] == 0

    new, bad = replug(host, bad)
    rescan(host)
    assert host.cli('group', 'apply')[0] == 0

    assert members(host) == {good, new}
    assert f'group adopt {bad}' in planned(host)[bad][1]
    assert host.cli('group', 'adopt', bad)[0] == 0
    assert len(host.door.overview().group('fast').open_drives) == 3
    record = (host.directory / 'state/drives.json').read_text()
    assert record.startswith('{"version": 1,')


@policies
def test_so_does_one_that_was_pulled_before_its_release(host, policy):
    good, bad = host.make_group('fast', policy, 32, 32)
    host.write_groups(fast=(policy, ['loop.*']))
    host.groups.cordon(bad)
    drive = host.door.drive(bad).id
    host.unplug(bad)
    host.groups.release(drive)

    bad = host.replug(bad)
    host.groups.apply()

    assert members(host) == {good}
    assert host.cli('group', 'adopt', bad)[0] == 0
    assert members(host) == {good, bad}
