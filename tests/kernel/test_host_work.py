"""Rebuilds and checks within the host's share, and ``group bench`` on LVM."""

from unittest import mock

import pytest

from nova_serials.groups import spec
from nova_serials.host import throttle
from nova_serials.host.devices import mdadm
from nova_serials.host.devices import measuring
from tests.rigs.drives import loop_devices
from tests.rigs.kernel import kernel_devices
from tests.rigs.kernel import mirrors

MiB = mirrors.MiB


def set_keys(host, **keys):
    group = {'name': mirrors.GROUP, 'policy': 'RAW', 're': ['vd[a-z]+']}
    host.write_selector([group | keys])


@pytest.mark.periodic
def test_a_rebuild_follows_the_groups_file(scratch_disks, tmp_path):
    scratch_disks(*[40 * MiB] * 3)
    host = mirrors.Host(tmp_path)
    host.groups.apply()
    host.groups.erase_free_space()
    found = host.create(2, size=32 * MiB)
    set_keys(host, bandwidth='1M')

    def kib():
        said = mirrors.md_file(found, 'sync_speed_max').read_text()
        return None if 'system' in said else int(said.split()[0])

    host.sets.add('v')
    first = kib()
    assert 51 <= first < 300
    with mirrors.watching(host):
        set_keys(host, bandwidth='2M')
        kernel_devices.wait_for(lambda: kib() > 1.9 * first, 'the limit')
        set_keys(host)
        kernel_devices.wait_for(lambda: kib() is None, 'no limit')
        assert host.rebuilt().healthy == 3


@pytest.mark.periodic
def test_a_rebuild_has_no_limit_of_an_earlier_one(scratch_disks, tmp_path):
    scratch_disks(*[8 * MiB] * 4)
    host = mirrors.Host(tmp_path)
    found = host.create(1, size=2 * MiB)
    most = mirrors.md_file(found, 'sync_speed_max')

    def limit_with(**keys):
        set_keys(host, **keys)
        host.sets.add('v')
        host.rebuilt()
        return most.read_text().strip()

    assert 'local' in limit_with(bandwidth='20M')
    assert 'system' in limit_with()
    most.write_text('54321')
    assert limit_with() == '54321 (local)'


@pytest.mark.periodic
def test_a_mirror_moves_and_is_checked_within_it(scratch_disks, tmp_path):
    scratch_disks(*[8 * MiB] * 3)
    host = mirrors.Host(tmp_path)
    found = host.create(2, size=2 * MiB)
    set_keys(host, bandwidth='20M')
    move = ('volume', 'move', 'v', '--from', found.disks[0], '--rate=100M')

    with mock.patch.object(
        mdadm, 'limit_rebuild', side_effect=mdadm.limit_rebuild
    ) as limit:
        assert host.cli(*move)[0] == 0
    rates = [call.args[1] for call in limit.call_args_list]
    assert MiB < max(filter(None, rates)) < 20 * MiB and rates[-1] is None

    with mock.patch.object(
        throttle.Throttle,
        'take',
        autospec=True,
        side_effect=throttle.Throttle.take,
    ) as take:
        assert host.cli('replica', 'check', 'v')[0] == 0
    # Each has 2 ms of the drive's bandwidth.
    assert take.call_count == -(-2 * MiB // 45056)


@pytest.mark.periodic
def test_a_bench_leaves_lvm_no_false_zeros(scratch_disks, tmp_path):
    scratch_disks(40 * MiB)
    host = mirrors.Host(tmp_path, 'LVM')
    host.groups.apply()
    host.groups.erase_free_space()

    with mock.patch.object(measuring, '_MOST_REQUESTS', 32):
        code, _, said = host.cli(
            'group', 'bench', mirrors.GROUP, '--seconds=1'
        )

    assert code == 0, said
    assert not host.states()
    size = host.door.overview().group(mirrors.GROUP).largest
    (volume,) = host.door.create([spec.VolumeSpec('v', mirrors.GROUP, size)])
    assert not loop_devices.read(volume.device).strip(b'\0')
