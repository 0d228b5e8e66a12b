"""A mirror's backup and its restore, with real md and restic."""

import uuid

import pytest

from nova_serials.backups import repository
from nova_serials.backups import restoring
from nova_serials.backups import sources
from nova_serials.backups import taking
from nova_serials.groups import spec
from nova_serials.host.qemu.scratch import Scratch
from tests.rigs import restic
from tests.rigs.drives import library
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.drives.loop_devices import holds
from tests.rigs.drives.loop_devices import read
from tests.rigs.drives.loop_devices import write
from tests.rigs.kernel import mirrors

DATA = b'the data of a tenant'


@pytest.mark.periodic
def test_a_stopped_mirror_comes_back_on_every_drive(scratch_disks, tmp_path):
    scratch_disks(*[24 * MIB] * 2)
    host = mirrors.Host(tmp_path)
    for name in 'old', 'new':
        host.create(2, name=name)
    write(host.door.device_of('old'), DATA, MIB)
    host.reboot()
    place, server = restic.directory(tmp_path), str(uuid.uuid4())

    def disk_list(name):
        return {
            'disk': spec.VolumeSpec(name, mirrors.GROUP, 4 * MIB, False, 2)
        }

    backup = taking.take(
        *(place, host.door, sources.Room(str(tmp_path), Scratch(0), 0)),
        taking.Server(
            *(server, 'host1', str(tmp_path), disk_list('old')),
            *({}, None, lambda: None),
        ),
        *(lambda: None, max),
    )
    write(host.door.device_of('old'), bytes(len(DATA)), MIB)
    restoring.fill(
        *(repository.Repository(place, server), host.door),
        *(restoring.plan(backup, ['disk'], {}), disk_list('new')),
    )

    host.reboot()
    assert read(host.door.device_of('new'), MIB, len(DATA)) == DATA
    drives = library.mirror(host.door, 'new').disks
    assert [holds(drive, DATA) for drive in drives] == [True, True]
