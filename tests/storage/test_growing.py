"""``volume extend`` on an encrypted disk of a server, with no nova-compute."""

import dataclasses
import functools
import itertools

import pytest

from nova_serials.groups import naming
from nova_serials.moves.hosts import journal
from nova_serials.servers import disk_lists
from nova_serials.servers.access import contents
from nova_serials.servers.access import gaps
from tests.rigs.drives import encrypted
from tests.rigs.drives import kills
from tests.rigs.drives.loop_devices import MIB

MARKER = b'the data of a tenant'.ljust(512)


@pytest.fixture
def disk(host, raw):
    raw(64, fill=b'x')
    disk = encrypted.new_spec(4)
    host.door.create([disk])
    encrypted.write(host.door, disk, MARKER)
    return disk


def holds_its_data(door, disk, mib):
    expected = MARKER.ljust(mib * MIB, b'\0')
    # As a cold move reads it, before the image has followed the volume.
    with contents.idle(door, disk.name, mib * MIB).opened() as read:
        read(memoryview(found := bytearray(b'?' * mib * MIB)), 0)
    gaps.close(door, disk.name)
    grown = dataclasses.replace(disk, size=mib * MIB)
    return found == encrypted.read(door, grown) == expected


def test_only_a_present_disk_grows_and_only_to_a_size_that_fits(host, disk):
    def extend(size):
        return host.cli('volume', 'extend', disk.name, f'--size={size}')

    instances = host.directory / 'instances'
    host.configure(f'[DEFAULT]\ninstances_path = {instances}\n')
    assert 'is not a present disk' in extend('8M')[2]
    home = instances / naming.owner_of(disk.name).instance
    disk_lists.save(str(home), {'disk.eph0': disk})

    moves = journal.Journal(str(instances), 'host1')
    live = (journal.Kind.LIVE, journal.Role.SOURCE, 'host2', 'host2')
    moves.open(journal.Entry(home.name, 'migration', *live))
    assert 'has a move that has not ended' in extend('8M')[2]
    moves.remove('migration')

    assert 'has 4 MiB and cannot shrink' in extend('3M')[2]
    assert '128 TiB at most' in extend('129T')[2]
    # The image and its tables need more than the guest sees.
    assert 'pass --move' in extend('60M')[2]
    code, _, said = extend('8M')

    assert code == 0 and 'nova-compute does not run' in said
    assert host.rows('volume', 'list', columns='size') == [(8 * MIB,)]
    assert holds_its_data(host.door, disk, 8)


@pytest.mark.periodic
def test_a_kill_at_any_step_is_finished_by_another_run(host, disk):
    for step in itertools.count(1):
        mib = 4 + step
        extend = functools.partial(host.door.extend, disk.name, mib * MIB)
        killed = kills.killed_after(step, extend)
        assert extend().size == mib * MIB
        assert holds_its_data(host.door, disk, mib)
        if not killed:
            break
    assert step > 2
