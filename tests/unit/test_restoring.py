"""Which disks come back from a backup."""

import time

import pytest

from nova_serials.backups import manifest
from nova_serials.backups import record
from nova_serials.backups import restoring
from nova_serials.backups import settings
from nova_serials.groups import spec

DISKS = ('disk', 'disk.eph0')


def backup(instant=86400.5):
    disks = tuple(manifest.Disk(name, None, 2 << 20, 'a') for name in DISKS)
    return manifest.Backup('id', 'server', 1, instant, True, 'host', disks)


def test_the_tenant_is_told_of_each_disk():
    plan = restoring.plan(backup(), ['disk', 'disk.eph1'], {})

    assert list(plan.actions()) == [
        'restore from backup of 1970-01-02T00:00:00Z: disk',
        'no backup to restore: disk.eph1',
    ]


def test_a_rebuild_outdates_a_backup_from_a_host_with_a_fast_clock():
    ahead = time.time() + 3600
    metadata = {record.KEY: record.Record('id', ahead, ahead).encode()}

    def restored(instant):
        erased = restoring.erased(metadata)
        return set(restoring.plan(backup(instant), DISKS, erased).disks)

    restoring.note_erased(metadata, ['root'])
    assert restored(ahead) == {'disk.eph0'}
    assert restored(ahead + 1) == set(DISKS)
    restoring.note_erased(metadata, restoring.ROLES)
    assert restored(ahead) == set()
    restoring.note_current(metadata, ['disk'])
    assert restored(ahead) == {'disk'}


def test_a_note_that_cannot_be_read_restores_nothing():
    with pytest.raises(settings.BackupError, match='upgrade'):
        restoring.erased({restoring.ERASED_KEY: '{"version": 2}'})


def test_a_volume_is_at_least_as_large_as_its_backup():
    disk_list = {
        'disk': spec.VolumeSpec('a', 'fast', 1 << 20),
        'disk.eph0': spec.VolumeSpec('b', 'fast', 3 << 20),
    }

    fitted = restoring.plan(backup(), DISKS, {}).fitted(disk_list)

    assert [disk.size >> 20 for disk in fitted.values()] == [2, 3]
