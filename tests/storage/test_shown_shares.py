"""What the listings, the metrics and ``doctor`` say of shares."""

import os
import uuid

import pytest

from nova_serials.groups import spec
from nova_serials.health import share_checks
from tests.rigs.drives import scrapes
from tests.rigs.drives import small_disk
from tests.rigs.drives.loop_devices import MIB

SERVER = str(uuid.UUID(int=1))
ROOT = f'nova-{SERVER}-0123abcd-disk'


def set_keys(host, places, policy='RAW', **keys):
    host.write_selector([{'name': 'g', 'policy': policy, 're': places} | keys])


def create(host, name, mib):
    return host.door.ensure(spec.VolumeSpec(name, 'g', mib * MIB))


def test_the_listing_and_the_metrics_agree(host):
    disks = host.make_group('g', 'RAW', 42)
    root, _ = create(host, ROOT, 20), create(host, 'retired', 10)
    host.door.delete('retired', wait=False)

    def shown():
        scraped = scrapes.once(host, '--timeout=120')
        names = 'volume_share_iops', 'volume_share_bytes_per_second'
        share = tuple(scraped(name, volume=ROOT) for name in names)
        rows = host.rows('volume', 'list', columns='name iops bandwidth')
        assert set(rows) == {(ROOT, *share), ('retired', None, None)}
        assert scraped(
            'volume_info',
            server=SERVER,
            server_disk='disk',
            device=os.path.basename(root.device),
        )
        assert scraped('volume_info', volume='retired') is None
        return share

    assert shown() == (None, None)
    set_keys(host, disks, iops=1000)
    assert shown() == (450, None)
    set_keys(host, disks, iops=1000, bandwidth='100M')
    assert shown() == (450, 45 * MIB)
    assert '| 45 MiB/s ' in host.cli('volume', 'list', '--long')[1]


@pytest.mark.periodic
def test_a_file_has_the_device_of_its_file_system(host):
    disk = host.add_disk(2000)
    with small_disk.on_a_loop_device(host.directory / 'files', disk) as files:
        set_keys(host, [str(files)], 'HOST')
        assert not host.groups.apply().failures
        create(host, ROOT, 1)

        scraped = scrapes.once(host, '--timeout=120')

    assert scraped('volume_info', device=os.path.basename(disk)) == 1


def test_new_and_drained_volumes_are_spread(host):
    disks = host.make_group('g', 'RAW', 42, 32, 30)
    set_keys(host, disks, placement='spread')

    def where():
        return dict(host.rows('volume', 'list', columns='name disk'))

    for name in 'abcd':
        create(host, name, 9)
    assert list(map(where().get, 'abcd')) == [disks[n] for n in (0, 0, 1, 2)]

    assert host.cli('group', 'drain', disks[0])[0] == 0
    assert not host.groups.apply().failures
    assert {where()['a'], where()['b']} == set(disks[1:])


def test_doctor_warns_of_a_governor_and_of_a_crowded_drive(
    host, tmp_path, monkeypatch
):
    monkeypatch.setattr(share_checks, 'CPUFREQ', str(tmp_path / 'cpufreq'))
    disks = host.make_group('g', 'RAW', 42)
    create(host, 'v', 1)

    def findings(*governors):
        for number, governor in enumerate(governors):
            policy = tmp_path / f'cpufreq/policy{number}'
            policy.mkdir(parents=True, exist_ok=True)
            (policy / 'scaling_governor').write_text(f'{governor}\n')
        found = share_checks.examine(host.door.overview())
        return [(check, status) for check, status, _ in found]

    set_keys(host, disks, iops=1000)
    assert findings() == []
    assert findings('performance') == [('cpu governor', 'ok')]
    assert findings('performance', 'powersave') == [
        ('cpu governor', 'warning')
    ]
    assert 'powersave saves power' in host.cli('doctor', '--long')[1]
    set_keys(host, disks, iops=20)
    assert ('shares', 'warning') in findings()
    set_keys(host, disks)
    assert findings() == []
