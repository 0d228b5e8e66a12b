"""Volume groups whose names and settings are not those that we would give."""

from tests.rigs.drives import library
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.drives.loop_devices import run


def make_vg(name, disks, *options):
    run('vgcreate', '--devices', ','.join(disks), *options, name, *disks)


def set_system_id(host, name):
    source = 'lvmlocal' if name else 'none'
    (host.directory / 'lvm/lvm.conf').write_text(
        f'global {{ activation = 0 system_id_source = "{source}" }}\n'
        f'local {{ system_id = "{name}" }}\n'
    )


def test_the_allocation_policy_does_not_cost_room(host):
    disks = [host.add_disk(32), host.add_disk(32)]
    make_vg('bulk', disks, '--alloc=contiguous')
    host.write_groups(bulk=('LVM', disks))
    host.groups.apply()
    largest = host.door.overview().group('bulk').capacity.largest

    host.add_volume('wide', 'bulk', largest // MIB)

    assert sorted(library.volume(host.door, 'wide').disks) == sorted(disks)


def test_a_name_with_capitals_is_adopted(host):
    disk = host.add_disk(32)
    make_vg('FastVG', [disk])
    host.write_groups(FastVG=('LVM', [disk]))
    assert [step.action for step in host.groups.apply().steps] == ['adopt']
    host.add_volume('v', 'FastVG', 4)
    assert host.states() == [('v', 'ready')]


def test_a_neighbour_that_differs_in_case_is_left_alone(host):
    host.make_group('data', 'LVM', 32)
    make_vg('Data', [host.add_disk(32)])
    assert host.cli('group', 'list')[2] == ''


def test_a_group_outlives_a_change_of_the_system_id(host):
    set_system_id(host, 'cn7')
    (first,) = host.make_group('bulk', 'LVM', 32)
    for number, name in enumerate(('cn7.example.net', '')):
        set_system_id(host, name)
        host.add_volume(f'v{number}', 'bulk', 4)
    second = host.add_disk(32)
    host.write_groups(bulk=('LVM', [first, second]))
    host.groups.apply()
    host.groups.release(second)
    assert host.door.overview().group('bulk').state == 'ok'


def test_another_hosts_system_id_needs_an_adoption(host):
    set_system_id(host, 'cn7')
    (disk,) = host.make_group('bulk', 'LVM', 32)
    host.reinstall()
    set_system_id(host, 'cn8')

    (step,) = host.groups.apply().steps

    assert step.action == 'skip' and 'system ID cn7' in step.reason
    host.groups.adopt(disk)
    assert host.door.overview().group('bulk').state == 'ok'
