"""A deleted volume's bytes are known as to be erased, whatever is killed."""

import itertools

import pytest

from nova_serials.groups import errors
from nova_serials.groups import extents
from nova_serials.groups import spec
from nova_serials.groups.pools import allocation
from nova_serials.groups.pools import space
from nova_serials.groups.reading import survey
from tests.rigs.drives import encrypted
from tests.rigs.drives import kills
from tests.rigs.drives import library
from tests.rigs.drives import loop_devices
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.drives.loop_devices import holds
from tests.rigs.drives.loop_devices import read
from tests.rigs.drives.loop_devices import write
from tests.storage.test_erasing import erase_all

SECRET = b'a secret'


def kills_of(host, action):
    """Kill an action after each of its writes, and yield in between.

    The host's record is lost each time, so only the drives can know.
    """
    start = {disk: read(disk) for disk in host.images}
    for step in itertools.count(1):
        host.reboot()
        for disk, data in start.items():
            write(disk, data)
        killed = kills.killed_after(step, action)
        host.reinstall()
        yield step
        assert not host.groups.apply(sweep=False).failures
        if not killed:
            return


def reserve(host, wanted):
    """A create as far as its first zero, for which LVM needs no device."""
    drives = survey.Survey(host.groups.settings())
    with allocation.reserving(drives, [wanted.name]):
        allocation.reserve(drives, [spec.Order(wanted.stored)])


def to_erase(host):
    """Return the bytes under placeholders, once nova-compute has rescanned."""
    assert not host.groups.apply(sweep=False).failures
    retired = space.retired(host.door.overview().group('fast'))
    return extents.merge(part for volume in retired for part in volume.parts)


def deleted_with_secrets(host, mib):
    old = host.door.ensure(spec.VolumeSpec('old', 'fast', mib * MIB))
    write(old.device, SECRET.ljust(MIB, b'\0') * mib)
    host.door.retire(['old'])
    return old


@pytest.mark.parametrize('policy', ['RAW', 'LVM'])
def test_a_killed_create_leaves_every_byte_marked(host, policy):
    host.make_group('fast', policy, 24)
    host.add_volume(
        'old', 'fast', host.door.overview().group('fast').capacity.free >> 20
    )
    parts = library.volume(host.door, 'old').parts
    host.door.retire(['old'])
    wanted = encrypted.new_spec(1)

    for step in kills_of(host, lambda: reserve(host, wanted)):
        assert host.rows('group', 'show', columns='to_erase') == [
            (extents.total(parts),)
        ]
        assert to_erase(host) == parts, step
    assert step > 5


@pytest.mark.parametrize(
    'then',
    [
        'an encrypted create',
        pytest.param('the eraser', marks=pytest.mark.periodic),
    ],
)
def test_no_plain_text_outlives_a_killed_create(host, raw, then):
    (disk,) = raw(24)
    deleted_with_secrets(host, 22)
    door = host.door
    wanted = spec.VolumeSpec('new', 'fast', 2 * MIB)

    for step in kills_of(host, lambda: reserve(host, wanted)):
        if then == 'an encrypted create':
            # Making its key would take seconds, and erases nothing.
            hidden = spec.Order(encrypted.new_spec(1).stored)
            allocation.create(survey.Survey(host.groups.settings()), [hidden])
        erase_all(door)
        assert not holds(disk, SECRET), step
    assert step > 5


def test_a_placeholder_is_not_taken_for_a_volume_with_no_key(host, raw):
    (disk,) = raw(24)
    deleted_with_secrets(host, 22)
    killed = encrypted.new_spec(1)
    reserve(host, killed)

    host.door.create(
        [spec.VolumeSpec('new', 'fast', MIB)], replacing=[killed.name]
    )

    host.groups.apply()
    assert not holds(disk, SECRET)


def test_a_full_partition_table_forgets_nothing(host, raw):
    (disk,) = raw(132)
    loop_devices.populate(disk, 126)
    host.door.ensure(spec.VolumeSpec('v', 'fast', MIB))
    deleted_with_secrets(host, 3)

    with pytest.raises(errors.NoSpace):
        host.door.extend('v', 2 * MIB)

    assert host.rows('group', 'show', columns='to_erase') == [(3 * MIB,)]
    host.groups.apply()
    assert not host.groups.apply().failures
    assert not holds(disk, SECRET)


def test_what_a_lost_volume_leaves_on_another_drive_is_marked(host):
    gone, staying = host.make_group('fast', 'LVM', 16, 16)
    host.add_volume('wide', 'fast', 20)
    wide = library.volume(host.door, 'wide')
    left = [p for p in wide.parts if p.drive == host.door.drive(staying).id]
    host.unplug(gone)

    host.door.delete('wide')
    (missing,) = (
        d for d in host.door.overview().group('fast').drives if not d.disk
    )
    host.groups.release(missing.id)

    assert to_erase(host) == tuple(left)
