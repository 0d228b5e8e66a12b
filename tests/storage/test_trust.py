"""Whose labels are trusted."""

import pytest

from nova_serials.groups.policies.lvm import lvmtags
from nova_serials.groups.policies.raw import marks
from nova_serials.groups.policies.raw import rawdrive
from nova_serials.host import process
from nova_serials.host import sysfs
from tests.rigs.drives import loop_devices
from tests.rigs.drives.loop_devices import run

policies = pytest.mark.parametrize('policy', ['RAW', 'LVM'])


def make_group(host, policy, count=1):
    return host.make_group('fast', policy, *[32] * count)


def as_released(disk, policy):
    """Take away the mark that the first release did not write."""
    if policy == 'LVM':
        run(
            'vgchange', '--devices', disk, '--deltag', lvmtags.RECORDED, 'fast'
        )
        return
    drive = rawdrive.read(*sysfs.disks(lambda aliases: disk in aliases))
    with drive.opened() as descriptor:
        marks.write(descriptor, marks.LABEL, drive.id, group='fast')


def bring(host, policy, released=False):
    """Attach a drive of another host's group of the same name."""
    with loop_devices.Host(host.directory / 'elsewhere') as other:
        (disk,) = make_group(other, policy)
        other.add_volume('theirs', 'fast', 4)
        if policy == 'RAW':
            other.groups.erase_free_space()
        else:
            other.call_clean('fast')
        assert other.door.overview().group('fast').clean
        if released:
            as_released(disk, policy)
        here = host.add_disk(32)
        loop_devices.write(here, loop_devices.read(other.images[disk]))
    return here


def members(host):
    return {drive.disk for drive in host.door.overview().group('fast').drives}


@policies
@pytest.mark.parametrize('released', [False, True])
def test_an_untrusted_drive_is_shown_and_never_touched(
    host, policy, released, monkeypatch
):
    ours = make_group(host, policy)
    untrusted = bring(host, policy, released)
    before = loop_devices.read(host.images[untrusted])
    tools, real = [], process.run

    def spy(argv, stdin=None):
        tools.append(' '.join(argv))
        return real(argv, stdin)

    monkeypatch.setattr(process, 'run', spy)

    plan = host.groups.apply()
    host.add_volume('v', 'fast', 20)
    code, _, _ = host.cli(
        'volume', 'create', 'w', '--group=fast', '--size=20M'
    )

    assert code == 1 and members(host) == set(ours)
    assert host.states() == [('v', 'ready')]
    (step,) = (step for step in plan.steps if step.disk == untrusted)
    assert step.action == 'skip' and f'group adopt {untrusted}' in step.reason
    assert step.reason in host.cli('group', 'list')[2]
    assert host.cli('group', 'release', untrusted)[0] == 1
    assert not any(
        untrusted in line.replace(',', ' ').replace('=', ' ').split()
        for line in tools
    )
    assert loop_devices.read(host.images[untrusted]) == before


@policies
@pytest.mark.parametrize('released', [False, True])
def test_a_new_host_does_not_trust_it_either(host, policy, released):
    untrusted = bring(host, policy, released)
    host.write_groups(fast=(policy, ['none']))
    host.groups.apply()
    assert members(host) == set()

    assert host.cli('group', 'adopt', untrusted)[0] == 0

    assert members(host) == {untrusted}
    assert host.states() == [('theirs', 'ready')]
    assert host.door.overview().group('fast').clean == ()
    assert host.cli('group', 'adopt', untrusted)[0] == 0


def test_adopting_forgets_only_the_newcomers_clean_space(host):
    (ours,) = make_group(host, 'RAW')
    host.groups.erase_free_space()
    untrusted = bring(host, 'RAW')
    host.groups.adopt(untrusted)
    drives = host.door.overview().group('fast').drives
    assert [drive.disk for drive in drives if drive.clean] == [ours]


def test_what_cannot_be_adopted(host):
    make_group(host, 'LVM')
    for disk, why in (
        (host.add_disk(), 'no label'),
        ('/dev/null', 'no label'),
        (bring(host, 'LVM'), 'second or outdated'),
    ):
        code, _, said = host.cli('group', 'adopt', disk)
        assert code == 1 and why in said
    assert host.door.overview().group('fast').state == 'ok'


@policies
def test_the_record_or_a_member_confirms_a_label(host, policy):
    first, second = make_group(host, policy, 2)
    host.write_groups(fast=(policy, []))
    assert members(host) == {first, second}

    host.reinstall()
    assert members(host) == set()
    host.write_groups(fast=(policy, [second]))
    assert members(host) == {first, second}


@policies
def test_an_upgrade_records_the_members_that_match(host, policy):
    (disk,) = make_group(host, policy)
    as_released(disk, policy)
    host.reinstall()
    assert members(host) == {disk}
    host.groups.plan()
    assert not (host.directory / 'state').exists()

    host.groups.apply()
    host.write_groups(fast=(policy, ['none']))
    bring(host, policy, released=True)
    assert members(host) == {disk}


def test_only_known_local_transports_are_claimed(host, monkeypatch):
    untrusted = bring(host, 'RAW')
    blank = host.add_disk()
    host.write_groups(fast=('RAW', [untrusted, blank]))
    monkeypatch.setattr(sysfs, '_transport', lambda base: 'sp')

    reasons = {step.disk: step.reason for step in host.groups.apply().steps}
    assert members(host) == set()
    assert 'attached by "sp"' in reasons[blank]
    assert 'not a known drive' in reasons[untrusted]

    with host.config_file.open('a') as file:
        file.write('extra_local_transports = sp\n')
    assert host.cli('group', 'apply')[0] == 0
    assert members(host) == {untrusted, blank}


@policies
def test_a_group_with_no_drive_trusts_no_old_label(host, policy):
    host.write_groups(
        fast=(policy, ['none']), other=('RAW', [host.add_disk()])
    )
    host.groups.apply()
    bring(host, policy, released=True)
    assert members(host) == set()


def test_an_adopted_drive_does_not_confirm_one_that_comes_later(host):
    first, second = make_group(host, 'RAW', 2)
    host.reinstall()
    host.write_groups(fast=('RAW', ['none']))
    host.unplug(second)
    host.groups.adopt(first)
    host.replug(second)
    assert members(host) == {first}


def test_a_label_of_nonsense_harms_no_group(host):
    ours = make_group(host, 'RAW')
    untrusted = bring(host, 'RAW')
    drive = rawdrive.read(*sysfs.disks(lambda aliases: untrusted in aliases))
    for place, fields in (
        (marks.CLEAN, {'mib': [1]}),
        (marks.ROSTER, {'drives': [[]]}),
        (marks.LABEL, {'other': 1}),
    ):
        with drive.opened() as descriptor:
            marks.write(descriptor, place, drive.id, **fields)
        assert members(host) == set(ours)
