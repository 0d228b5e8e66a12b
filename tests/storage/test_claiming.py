"""Which disks join a group, and above all which do not."""

import contextlib
import hashlib
import os

import pytest

from nova_serials.groups import errors
from nova_serials.groups import spec
from nova_serials.groups.membership import claiming
from nova_serials.groups.policies.raw import marks
from nova_serials.host import sysfs
from tests.rigs.drives import library
from tests.rigs.drives import loop_devices
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.drives.loop_devices import run


def steps(plan):
    return {step.disk: step for step in plan.steps}


def digest(disk):
    return hashlib.sha256(loop_devices.read(disk)).hexdigest()


def partition(disk, script):
    run('sfdisk', '-q', '--no-reread', '--no-tell-kernel', disk, stdin=script)


def test_a_plan_changes_nothing_and_apply_does_that_plan(host):
    a, b, c, d = (host.add_disk(16) for _ in range(4))
    host.write_groups(one=('RAW', [a, a, c]), two=('LVM', [b, c]))

    plan = host.groups.plan()

    assert [
        (s.action, s.group, s.reason)
        for s in map(steps(plan).get, (a, b, c, d))
    ] == [
        ('claim', 'one', 'matches, and is blank'),
        ('claim', 'two', 'matches, and is blank'),
        ('skip', None, 'matches more than one group: one, two'),
        ('skip', None, 'matches no group'),
    ]
    assert not any(any(loop_devices.read(x, 0, MIB)) for x in (a, b))
    assert host.groups.apply() == plan
    members = {
        g.name: [d.disk for d in g.drives] for g in host.door.overview().groups
    }
    assert members == {'one': [a], 'two': [b]}
    assert loop_devices.read(c) == loop_devices.read(d) == bytes(16 * MIB)


def two_signatures(disk):
    run('mkfs.ext4', '-q', disk)
    loop_devices.write(disk, b'\x01CD001\x01', 32768)


def backup_gpt_only(disk):
    partition(disk, 'label: gpt\n,\n')
    loop_devices.write(disk, bytes(MIB))


def md_member(disk):
    header = bytes.fromhex('fc4e2ba9 01000000').ljust(144, b'\0')
    loop_devices.write(disk, header + (8).to_bytes(8, 'little'), 4096)


SIGNATURES = {
    'ext4': lambda disk: run('mkfs.ext4', '-q', disk),
    'swap': lambda disk: run('mkswap', disk),
    'gpt': lambda disk: partition(disk, 'label: gpt\n'),
    'dos': lambda disk: partition(disk, 'label: dos\n'),
    'LVM2_member': lambda disk: run('pvcreate', '--devices', disk, disk),
    'linux_raid_member': md_member,
    'ext4, iso9660': two_signatures,
    'gpt ': backup_gpt_only,
}


@pytest.mark.parametrize('policy', ['RAW', 'LVM'])
def test_a_disk_with_any_signature_is_not_touched(host, policy):
    disks = {kind: host.add_disk(16) for kind in SIGNATURES}
    for kind, disk in disks.items():
        SIGNATURES[kind](disk)
    before = {disk: digest(disk) for disk in disks.values()}
    host.write_groups(fast=(policy, disks.values()))

    plan = steps(host.groups.apply())

    for kind, disk in disks.items():
        assert plan[disk].action == 'skip'
        assert 'signature that is not ours' in plan[disk].reason
        assert kind.strip() in plan[disk].reason
        assert digest(disk) == before[disk]


@contextlib.contextmanager
def mounted(host, disk):
    run('mkfs.ext4', '-q', disk)
    target = host.directory / 'mnt'
    target.mkdir()
    run('mount', disk, target)
    try:
        yield 'is mounted on'
    finally:
        run('umount', target)


@contextlib.contextmanager
def opened(host, disk, flags=0):
    descriptor = os.open(disk, os.O_RDWR | flags)
    try:
        yield f'is open in process {os.getpid()}'
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def opened_exclusively_out_of_sight(host, disk):
    with opened(host, disk, os.O_EXCL), pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            'nova_serials.host.devices.usage._opened', lambda link: None
        )
        yield 'is open exclusively'


@contextlib.contextmanager
def read_only(host, disk):
    run('blockdev', '--setro', disk)
    try:
        yield 'is read-only'
    finally:
        run('blockdev', '--setrw', disk)


@contextlib.contextmanager
def looped(host, disk):
    upper = run('losetup', '--find', '--show', disk).strip()
    try:
        yield f'is held by {os.path.basename(upper)}'
    finally:
        run('losetup', '--detach', upper)


@pytest.mark.parametrize(
    'use',
    [mounted, opened, opened_exclusively_out_of_sight, read_only, looped],
)
def test_a_disk_in_use_is_not_claimed(host, use):
    disk = host.add_disk(16)
    host.write_groups(fast=('RAW', [disk]))
    with use(host, disk) as reason:
        (step,) = host.groups.apply().steps
    assert step.action == 'skip'
    assert reason in step.reason
    assert host.door.overview().group('fast').drives == ()


@pytest.mark.parametrize('formats', [False, True])
def test_a_disk_that_is_open_for_a_moment(host, monkeypatch, formats):
    disk = host.add_disk(16)
    host.write_groups(fast=('RAW', [disk]))
    users_of, seen = claiming.usage.users_of, []

    def first_beside_a_tool(paths):
        if seen:
            return users_of(paths)
        with opened(host, disk):
            seen.append(users_of(paths))
        if formats:
            run('mkswap', disk)
        return seen[0]

    monkeypatch.setattr(claiming.usage, 'users_of', first_beside_a_tool)
    (step,) = host.groups.apply().steps
    assert 'open in process' in seen[0][disk]
    assert step.action == ('skip' if formats else 'claim')


def test_a_disk_formatted_after_the_plan_is_not_claimed(host, monkeypatch):
    disk = host.add_disk(16)
    host.write_groups(fast=('RAW', [disk]))
    claim = claiming._claim
    monkeypatch.setattr(
        claiming, '_claim', lambda *a: (run('mkswap', disk), claim(*a))
    )
    plan = host.groups.apply()
    assert 'changed since the plan' in plan.failures[0]
    assert run('blkid', '-p', '-ovalue', '-sTYPE', disk) == 'swap\n'


def test_with_no_file_nothing_is_touched(host):
    disk = host.add_disk(16)
    door = library.open_volumes(**{**host.options, 'groups_file': None})
    assert door.groups.apply().steps == door.overview().groups == ()
    assert loop_devices.read(disk) == bytes(16 * MIB)


def test_by_id_names_match(host, monkeypatch):
    disk = host.add_disk(16)
    links = host.directory / 'by-id'
    links.mkdir()
    (links / 'nvme-ACME_S123').symlink_to(disk)
    monkeypatch.setattr(sysfs, 'LINK_DIRECTORIES', (str(links),))
    host.write_groups(fast=('RAW', ['nvme-ACME*']))
    assert host.groups.plan().steps[0].action == 'claim'


def test_a_group_exists_only_where_its_label_is(host):
    disk = host.add_disk(16)
    host.groups_file.write_text(
        'diskSelector:\n'
        f'- {{name: a, re: [{disk}], policy: RAW, nodeLabel: tier=gold}}\n'
        f'- {{name: b, re: [{disk}], policy: RAW, nodeLabel: other}}\n'
    )
    assert host.groups.plan().steps[0].action == 'skip'
    gold = library.open_volumes(**host.options, node_labels=['tier = gold'])
    assert gold.groups.plan().steps[0].group == 'a'


def test_a_rescan_adds_disks_and_sees_a_changed_file(host):
    a, b = host.add_disk(), host.add_disk()
    host.write_groups(fast=('RAW', [a]))
    door = host.door
    door.groups.apply()
    host.write_groups(fast=('RAW', [a, b]))
    door.groups.apply()
    assert door.overview().group('fast').capacity.total == 124 * MIB


def test_a_spoilt_file_stops_claims_and_not_volumes(host, raw):
    raw(64)
    door = host.door
    door.ensure(spec.VolumeSpec('v', 'fast', MIB))
    host.groups_file.write_text('diskSelector: [')
    with pytest.raises(errors.InvalidGroupsFile):
        door.groups.apply()
    assert door.activate(['v'])[0].size == MIB


ENDLESS = '.?' * 100 + '!'


def test_a_slow_pattern_stops_claims_and_not_volumes(host, raw):
    (member,) = raw(16)
    blank = host.add_disk()
    host.write_groups(fast=('RAW', [member, blank]), slow=('RAW', [ENDLESS]))

    code, _, err = host.cli('group', 'apply')

    assert (code, err.count('\n')) == (1, 1)
    assert f'The slowest is "{ENDLESS}"' in err
    assert [d.disk for d in host.door.overview().group('fast').drives] == [
        member
    ]
    assert host.door.ensure(spec.VolumeSpec('v', 'fast', MIB)).disks == (
        member,
    )


def test_a_slow_pattern_in_devices_makes_no_drive_look_missing(host, raw):
    (disk,) = raw(16)
    # The look-ahead keeps it off every disk but ours.
    slow = f'(?={disk}$){ENDLESS}'
    door = library.open_volumes(**host.options | {'devices': [slow, disk]})
    with pytest.raises(errors.SlowPattern):
        door.overview()


def test_a_drive_stays_when_it_stops_matching_and_is_renamed(host, raw):
    a, b = raw(64, 128)
    loop_devices.write(
        host.door.ensure(spec.VolumeSpec('v', 'fast', MIB)).device, b'kept'
    )
    host.unplug(a)
    # Another disk takes the name, and a suite beside this one may too.
    while (renamed := host.replug(a)) == a:
        host.unplug(a)
        host.add_disk()
    host.write_groups(fast=('RAW', [b]), other=('LVM', [renamed]))

    step = steps(host.groups.apply())[renamed]

    assert (step.action, step.group) == ('keep', 'fast')
    assert 'no longer matches' in step.reason
    assert (
        loop_devices.read(library.volume(host.door, 'v').device, 0, 4)
        == b'kept'
    )


def test_a_rescan_reactivates_volumes(host, raw):
    raw(64)
    loop_devices.write(
        host.door.ensure(spec.VolumeSpec('v', 'fast', MIB)).device, b'kept'
    )
    host.reboot()
    assert library.volume(host.door, 'v').device is None
    host.groups.apply()
    assert (
        loop_devices.read(library.volume(host.door, 'v').device, 0, 4)
        == b'kept'
    )


@pytest.mark.parametrize('policy', ['RAW', 'LVM'])
def test_a_missing_drive_degrades_its_group_and_no_other(host, policy):
    a, b, c = (host.add_disk() for _ in range(3))
    host.write_groups(one=(policy, [a, b]), two=(policy, [c]))
    host.groups.apply()
    host.unplug(a)

    one, two = host.door.overview().groups
    assert (one.state, two.state) == ('degraded', 'ok')
    assert one.capacity.total == two.capacity.total
    host.groups.apply()
    assert host.door.overview().group('one').state == 'degraded'

    a = host.replug(a)
    assert host.door.overview().group('one').state == 'ok'

    host.unplug(a)
    (gone,) = (drive for drive in one.drives if drive.disk is None)
    host.groups.release(gone.id)
    assert host.door.overview().group('one').state == 'ok'


@pytest.mark.parametrize('policy', ['RAW', 'LVM'])
def test_release_leaves_a_blank_disk(host, policy):
    a, b = host.add_disk(), host.add_disk()
    host.write_groups(fast=(policy, [a, b]))
    host.groups.apply()
    host.groups.release(a)
    assert host.door.overview().group('fast').state == 'ok'
    host.groups.release(os.path.basename(b))
    assert host.door.overview().group('fast').state == 'empty'
    assert run('wipefs', a, b) == ''


def test_release_refuses_volumes_and_foreign_drives(host, raw):
    (disk,) = raw(64)
    foreign = host.add_disk(16)
    run('pvcreate', '--devices', foreign, foreign)
    host.door.ensure(spec.VolumeSpec('v', 'fast', MIB))
    with pytest.raises(errors.Busy, match='delete them first'):
        host.groups.release(disk)
    with pytest.raises(errors.NotFound, match='is in no disk group'):
        host.groups.release(foreign)
    assert 'LVM2_member' in run('wipefs', foreign)


def test_a_group_that_left_the_file_keeps_its_volumes(host, raw):
    (disk,) = raw(64)
    host.door.ensure(spec.VolumeSpec('v', 'fast', MIB))
    host.write_groups(new=('LVM', [disk]))
    assert 'not configured here' in host.groups.apply().steps[0].reason
    with pytest.raises(errors.NoSpace, match='takes no new volumes'):
        host.door.ensure(spec.VolumeSpec('w', 'fast', MIB))
    with pytest.raises(errors.VolumeNotFound):
        library.volume(
            library.open_volumes(**host.options, unlisted=False), 'v'
        )
    host.door.delete('v')


def test_a_changed_policy_converts_nothing(host, raw):
    (disk,) = raw(64)
    blank = host.add_disk()
    host.door.ensure(spec.VolumeSpec('v', 'fast', MIB))
    host.write_groups(fast=('LVM', [disk, blank]))
    assert steps(host.groups.apply())[blank].action == 'skip'
    assert library.volume(host.door, 'v').state == 'ready'


@pytest.mark.parametrize(
    'overwrite', [md_member, lambda disk: run('mkswap', '-f', disk)]
)
def test_a_drive_formatted_over_is_no_longer_ours(host, raw, overwrite):
    (disk,) = raw(16)
    overwrite(disk)
    before = digest(disk)
    (step,) = host.groups.apply().steps
    assert 'was in group fast' in step.reason
    with pytest.raises(errors.NoSpace):
        host.door.ensure(spec.VolumeSpec('v', 'fast', MIB))
    assert digest(disk) == before


def test_a_foreign_partition_freezes_the_drive(host, raw):
    (disk,) = raw(16)
    host.door.ensure(spec.VolumeSpec('v', 'fast', MIB))
    run('sfdisk', '-qa', '--no-reread', '--no-tell-kernel', disk, stdin=',\n')
    before = digest(disk)
    assert (
        'partition 2 that is not ours'
        in host.door.overview().group('fast').problem
    )
    host.groups.apply()
    with pytest.raises(errors.Unavailable):
        host.door.delete('v')
    assert digest(disk) == before


def test_neither_of_two_copies_of_a_drive_is_used(host, raw):
    (disk,) = raw(16)
    clone = host.add_disk(16)
    loop_devices.write(clone, loop_devices.read(disk))
    reason = steps(host.groups.apply())[disk].reason
    assert 'are copies of one drive' in reason
    assert host.door.overview().group('fast').capacity.free == 0


def test_a_newer_format_is_refused(host, raw):
    (disk,) = raw(16)
    loop_devices.write(disk, b'\x02', marks.LABEL.offset + 12)
    before = digest(disk)
    assert 'format 2; upgrade' in host.groups.apply().steps[0].reason
    assert digest(disk) == before


def test_a_label_on_a_cinder_volume_is_not_trusted(host, raw, monkeypatch):
    raw(16)
    monkeypatch.setattr(sysfs, '_transport', lambda base: 'network')
    assert [d.disk for d in host.door.overview().group('fast').drives] == [
        None
    ]
    assert 'Cinder volume' in host.groups.plan().steps[0].reason
