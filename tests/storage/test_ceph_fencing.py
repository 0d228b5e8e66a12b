"""A host stops in the middle of a write, and goes on after an evacuation."""

import os

import pytest

from nova_serials import exceptions
from nova_serials.groups import errors
from nova_serials.groups import naming
from nova_serials.groups.policies.rbd import pool as rbd_pool
from nova_serials.groups.pools.shared import lifecycle
from nova_serials.host.qemu import qemu_images
from nova_serials.moves.hosts import sharing
from nova_serials.servers.access import contents
from nova_serials.servers.access import gaps
from tests.rigs.drives import encrypted
from tests.rigs.drives.loop_devices import MIB

periodic = pytest.mark.periodic


class Disk:
    """An encrypted disk, which has grown while no guest had it."""

    def __init__(self, ceph, old, new):
        for host in (old, new):
            encrypted.give_group_secret(host)
        self.ceph, self.old, self.new = ceph, old.door, new.door
        self.spec = encrypted.new_spec(8, 'ceph')
        self.name = self.spec.name
        self.old.create([self.spec])
        self.old.shared.mark(current=[self.name])
        self.old.extend(self.name, 16 * MIB)
        self.left = None

    @property
    def entry(self):
        server = naming.owner_of(self.name).instance
        return self.new.shared.of_server(server)[0]

    def stored(self):
        place = self.entry.image.place
        return (
            self.ceph.read(place, 0, 4 * MIB),
            self.ceph.run('rbd', 'info', '--format=json', place),
        )

    def evacuate(self):
        """Ceph has long forgotten the watches of a frozen host."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(rbd_pool, '_watchers', lambda opened: set())
            self.new.shared.take_over([self.entry])
        self.left = self.stored()

    def survives(self, owner, step, action):
        """Let the evacuation come just before a step of the old host."""
        real = getattr(owner, step)

        def late(*args):
            setattr(owner, step, real)
            self.evacuate()
            return real(*args)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, step, late)
            with pytest.raises((exceptions.Error, OSError)):
                action()
        assert self.stored() == self.left
        assert self.entry.writers == ()


@pytest.fixture
def disk(ceph, ceph_host, other_ceph_host):
    yield Disk(ceph, ceph_host, other_ceph_host)
    # Their objects would outlast the emptying of the pool.
    ceph.run('rbd', 'snap', 'purge', *ceph.images())


@pytest.mark.parametrize(
    ('owner', 'step'),
    [
        (qemu_images, 'grow'),
        pytest.param(qemu_images, 'free_leaks', marks=periodic),
        pytest.param(lifecycle, 'note_tool', marks=periodic),
        pytest.param(contents, 'change', marks=periodic),
    ],
)
def test_a_repair(disk, owner, step):
    disk.survives(owner, step, lambda: gaps.close(disk.old, disk.name))


@periodic
def test_a_fill(disk, tmp_path):
    (tmp_path / 'image').write_bytes(b'stale' * 512)
    disk.survives(
        qemu_images,
        'fill',
        lambda: contents.fill(disk.old, disk.name, f'{tmp_path}/image', 'raw'),
    )


@periodic
def test_a_copy(disk):
    with (
        pytest.raises(OSError, match='Ceph has refused'),
        contents.opened(disk.old, disk.name, MIB, os.O_RDWR) as opened,
    ):
        disk.evacuate()
        opened.write(memoryview(b'stale' * 512), 0)
        with opened.opened():
            pass
    assert disk.stored() == disk.left


@periodic
@pytest.mark.parametrize('held', [True, False])
@pytest.mark.parametrize(
    'step', ['grow', 'write', 'keep_snapshot', 'roll_back']
)
def test_a_call_to_librbd(disk, step, held):
    old, names = disk.old, [disk.name]
    old.shared.snapshot(names, 'move')
    encrypted.write(old, disk.spec, b'newer' * 512)
    (access,) = old.activate(names)
    if not held:
        old.shared.let_go(names)
    action = {
        'grow': lambda: old.extend(disk.name, 32 * MIB),
        'write': lambda: old.prepare_copy(disk.name, access, access.size),
        'keep_snapshot': lambda: old.shared.drop_snapshot(names),
        'roll_back': lambda: old.shared.roll_back(names, 'move'),
    }[step]

    disk.survives(rbd_pool.RbdPool, step, action)

    if step in ('grow', 'write'):
        with pytest.raises(errors.HeldElsewhere):
            action()


@periodic
def test_a_host_that_was_left_drops_only_an_ended_moves_snapshot(disk):
    names, server = [disk.name], naming.owner_of(disk.name).instance
    disk.evacuate()
    sharing.begin(disk.new, server, 'open', ['ceph'])
    for tag, left in (('open', 'open'), ('ended', '')):
        disk.new.shared.snapshot(names, tag)
        disk.old.shared.drop_snapshot(names)
        listed = disk.ceph.run('rbd', 'snap', 'ls', disk.entry.image.place)
        assert (disk.entry.snapshot, tag in listed) == (left, bool(left))


@periodic
def test_a_writer_that_has_ended_is_not_fenced(disk):
    before = disk.ceph.fenced()
    gaps.close(disk.old, disk.name)
    disk.evacuate()
    assert disk.ceph.fenced() == before
