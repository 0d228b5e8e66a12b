"""The life of a volume on a real Ceph, from two hosts."""

from concurrent import futures
import dataclasses
import datetime
import os
import threading

import pytest

from nova_serials.groups import errors
from nova_serials.groups import spec
from nova_serials.groups.policies.rbd import catalog
from nova_serials.groups.policies.rbd import pool as rbd_pool
from nova_serials.groups.policies.rbd import removing
from nova_serials.groups.pools.shared import lifecycle
from nova_serials.groups.pools.shared import record as records
from nova_serials.groups.pools.shared import upkeep
from nova_serials.host import retry
from nova_serials.volumes import eraser
from tests.rigs.ceph import cluster
from tests.rigs.ceph import writer

MIB = 1 << 20
SERVER = '11111111-2222-3333-4444-555555555555'
ROOT, SWAP = (f'nova-{SERVER}-0000000a-{d}' for d in ('disk', 'disk.swap'))


class Killed(BaseException):
    pass


def create(host, name=ROOT, mib=8, copies=None):
    wanted = spec.VolumeSpec(name, 'ceph', mib * MIB, replicas=copies)
    return host.door.create([wanted])[0]


def stock(host):
    return host.door.overview().group('ceph').stock


def take_over(host):
    host.door.shared.take_over(host.door.shared.of_server(SERVER))


def left_in(ceph):
    return [o for o in ceph.objects() if not o.endswith(catalog.OBJECT)]


def test_an_operators_volume_from_create_to_delete(
    ceph, ceph_host, other_ceph_host
):
    host, other = ceph_host, other_ceph_host
    make = ('volume', 'create', 'v', '--group=ceph', '--size=8M')
    assert host.cli(*make)[0] == host.cli(*make)[0] == 0
    assert 'already exists, with 8 MiB' in host.cli(*make, '--replicas=2')[2]
    assert other.cli('volume', 'extend', 'v', '--size=12M')[0] == 0

    (image,) = ceph.images()
    shown = 'name device size replicas state'
    assert host.rows('volume', 'list', columns=shown) == [
        ('v', image, 12 * MIB, 3, 'ready')
    ]
    assert other.states() == []
    assert other.rows(
        'volume', 'list', '--whole-cloud', columns='name host'
    ) == [('v', 'host1')]
    assert host.rows('group', 'list', columns='state volumes free') == [
        ('ok', 1, (100 << 30) - 36 * MIB)
    ]
    assert host.rows('group', 'show', columns='disk layout volumes') == [
        ('copies3', '3 copies', ['v']),
        ('copies2', '2 copies', []),
        ('copies1', '1 copy', []),
    ]
    assert stock(other).unpaid == 36 * MIB
    for argv in (
        ('volume', 'move', 'v'),
        ('volume', 'recreate', 'v'),
        ('volume', 'delete', 'v', '--drive=x'),
        *(('group', v, 'copies3') for v in ('cordon', 'drain', 'release')),
    ):
        code, _, said = host.cli(*argv)
        assert code and 'shared group ceph, which has no drives' in said

    with writer.writing(ceph, image) as client:
        assert 'is open at' in other.cli('volume', 'delete', 'v')[2]
        client.close_image()
    assert other.cli('volume', 'delete', 'v')[0] == 0
    assert left_in(ceph) == [] and stock(host).used == 0
    assert host.cli(*make)[0] == 0


def test_a_server_gets_all_its_volumes_or_none(ceph, host):
    host.use_ceph(ceph, cluster.group(capacity='40M'))
    host.make_group('fast', 'RAW', 16)
    wanted = [
        spec.VolumeSpec('local', 'fast', MIB),
        spec.VolumeSpec(ROOT, 'ceph', 8 * MIB),
        spec.VolumeSpec(SWAP, 'ceph', 8 * MIB),
    ]
    with pytest.raises(errors.NoSpace, match='16 MiB free, and 24 MiB is'):
        host.door.create(wanted)
    assert host.cli('group', 'apply')[0] == 0
    assert host.states() == [] and left_in(ceph) == []

    wanted[2] = dataclasses.replace(wanted[2], replicas=2)
    host.door.create(wanted)
    # A rebuild reuses the room.
    host.door.create(wanted[1:], replacing=[ROOT, SWAP])
    assert (stock(host).free, stock(host).unpaid) == (0, 0)
    with pytest.raises(errors.NoSpace):
        host.door.extend(ROOT, 9 * MIB)


def test_a_frozen_writer_is_fenced_for_good(ceph, ceph_host, other_ceph_host):
    old, new = ceph_host, other_ceph_host
    image, swap = create(old).device, create(old, SWAP).device
    old.door.shared.mark(current=[ROOT, SWAP])
    seen = old.door.shared.of_server(SERVER)
    with (
        writer.writing(ceph, image) as qemu,
        writer.writing(ceph, swap) as only_recorded,
    ):
        old.door.shared.note_clients([SWAP])
        only_recorded.close_image()
        with qemu.frozen():
            take_over(new)
            with writer.writing(ceph, image, 'newer') as successor:
                successor.close_image()
        assert not qemu.write('stale') and not only_recorded.write('stale')

    assert ceph.read(image, 0, 5) == b'newer'
    years = [int(until[:4]) for until in ceph.fenced().values()]
    assert min(years) >= datetime.date.today().year + 9
    assert old.states() == [] and len(new.states()) == 2
    # The thawed host goes on with whatever it was doing.
    for action in (
        lambda: old.door.shared.take_over(seen),
        lambda: old.door.shared.note_clients([ROOT]),
        lambda: old.door.shared.mark(retired=[ROOT]),
        lambda: old.door.extend(ROOT, 9 * MIB),
    ):
        with pytest.raises(errors.HeldElsewhere):
            action()
    old.door.retire([ROOT, SWAP])
    assert stock(new).to_remove == 0 and len(ceph.images()) == 2


@pytest.mark.periodic
def test_a_host_that_let_go_is_not_fenced_and_removes_nothing(
    ceph, ceph_host, other_ceph_host
):
    image, before = create(ceph_host).device, ceph.fenced()
    with writer.writing(ceph, image) as qemu:
        ceph_host.door.shared.note_clients([ROOT])
        qemu.close_image()
    ceph_host.door.shared.let_go([ROOT])
    ceph_host.door.retire([ROOT])
    take_over(other_ceph_host)
    assert ceph.fenced() == before
    assert other_ceph_host.states() == [(ROOT, 'ready')]


@pytest.mark.periodic
def test_an_overview_reads_no_record_of_another_host(
    ceph_host, other_ceph_host, monkeypatch
):
    for name in (ROOT, SWAP):
        create(other_ceph_host, name)
    other_ceph_host.door.retire([SWAP])
    monkeypatch.setattr(catalog.Catalog, '_record', None)

    found = stock(ceph_host)

    assert (found.used, found.to_remove) == (24 * MIB, 24 * MIB)


def test_two_removals_of_an_image_take_turns(ceph, ceph_host, monkeypatch):
    create(ceph_host)
    ceph_host.door.retire([ROOT])
    remove, meeting = rbd_pool.RbdPool.remove, threading.Barrier(2, timeout=2)

    def alone(*args):
        with pytest.raises(threading.BrokenBarrierError):
            meeting.wait()
        remove(*args)

    monkeypatch.setattr(rbd_pool.RbdPool, 'remove', alone)
    with futures.ThreadPoolExecutor() as threads:
        left = threads.map(ceph_host.door.shared.reclaim, ['ceph'] * 2)
        assert list(left) == [0, 0]
    assert ceph.images() == []


def test_the_eraser_waits_until_an_image_is_closed(ceph, ceph_host):
    door, image = ceph_host.door, create(ceph_host).device
    door.shared.snapshot([ROOT], 'move')
    background = eraser.Eraser(door, lambda: None)
    with writer.writing(ceph, image) as qemu:
        door.retire([ROOT])
        assert door.shared.reclaim('ceph') == 1 and qemu.write('still')
        background.notice(door.overview())
        qemu.close_image()
    assert retry.until(lambda: not stock(ceph_host).to_remove, 120)
    background.stop()
    assert left_in(ceph) == []


@pytest.mark.periodic
def test_a_rollback_restores_the_bytes_and_the_size(ceph, ceph_host):
    door, image = ceph_host.door, create(ceph_host).device
    with writer.writing(ceph, image) as qemu:
        door.shared.snapshot([ROOT], 'move')
        door.extend(ROOT, 16 * MIB)
        assert qemu.write('later')
        door.shared.snapshot([ROOT], 'move')
        with pytest.raises(errors.Busy):
            door.shared.roll_back([ROOT], 'move')
        qemu.close_image()
    door.shared.roll_back([ROOT], 'move')
    door.shared.drop_snapshot([ROOT])
    assert ceph.read(image, 0, 5) == b'first'
    assert door.activate([ROOT])[0].size == 8 * MIB
    assert not ceph.run('rbd', 'snap', 'ls', image).strip()


@pytest.mark.parametrize(
    'step',
    [
        'remove',
        *(
            pytest.param(step, marks=pytest.mark.periodic)
            for step in ('make', 'grow', 'users')
        ),
    ],
)
@pytest.mark.parametrize('after', [False, True])
def test_another_host_finishes_what_a_dead_one_left(
    ceph, ceph_host, other_ceph_host, monkeypatch, step, after
):
    real = getattr(rbd_pool.RbdPool, step)

    def die(*arguments):
        if after:
            real(*arguments)
        patch.setattr(rbd_pool.RbdPool, 'swap', die_at_once)
        raise Killed

    def die_at_once(*arguments):
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(rbd_pool.RbdPool, step, die)
        create(ceph_host, 'v')
        ceph_host.door.extend('v', 12 * MIB)
        ceph_host.door.delete('v')

    other = other_ceph_host.door
    if step == 'remove':
        other.shared.reclaim('ceph')
        assert stock(other_ceph_host).to_remove
        monkeypatch.setattr(upkeep, 'PATIENCE_SECONDS', 0)
        other.shared.reclaim('ceph')
    else:
        size = (8 if step == 'make' else 12) * MIB
        image = other.ensure(spec.VolumeSpec('v', 'ceph', size)).device
        assert ceph.read(image, size - 1, 1) == b'\0'
        other.delete('v')
    assert left_in(ceph) == [] and other.shared.everything('ceph') == []


def test_a_retire_destroys_the_key_at_once(ceph, ceph_host):
    name = f'nova-{SERVER}-0000000a-luks-disk'
    with ceph_host.door.shared.pool('ceph') as pool:
        entry = lifecycle.planned(
            pool, spec.VolumeSpec(name, 'ceph', 32 * MIB)
        )
        lifecycle.add(pool, entry)
        lifecycle.make(pool, entry)
    with writer.writing(ceph, entry.image.place, 'key') as qemu:
        qemu.close_image()
    ceph_host.door.shared.mark(retired=[name])
    assert ceph.read(entry.image.place, 0, 3) == bytes(3)


def test_no_change_is_lost_between_rivals(ceph, host, other_ceph_host):
    host.use_ceph(ceph, cluster.group(capacity='6M'))
    other_ceph_host.use_ceph(ceph, cluster.group(capacity='6M'), name='host2')

    def attempt(number):
        name = f'nova-{SERVER}-0000000a-disk.eph{number}'
        try:
            return create((host, other_ceph_host)[number % 2], name, 1, 1).name
        except errors.NoSpace:
            return None

    with futures.ThreadPoolExecutor(8) as executor:
        made = set(executor.map(attempt, range(8))) - {None}
    assert {e.name for e in host.door.shared.of_server(SERVER)} == made
    assert len(made) == len(ceph.images()) == 6


@pytest.mark.periodic
@pytest.mark.parametrize('killed', [False, True])
def test_the_records_follow_a_pool_with_more_copies(
    ceph, ceph_host, other_ceph_host, monkeypatch, killed
):
    host, older = ceph_host, other_ceph_host
    host.use_ceph(ceph, cluster.group(copies=(2,)))
    older.use_ceph(ceph, cluster.group(copies=(2,)), name='host2')
    monkeypatch.setattr(catalog, '_PAGE', 1)
    create(host)
    host.use_ceph(ceph, cluster.group())
    assert host.states() == [(ROOT, 'ready')]

    if killed:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(catalog.Catalog, '_finish_move', lambda *_: 1 / 0)
            host.door.groups.apply()
    else:
        create(host, 'three')
    create(older, SWAP)

    with ceph.killed(cluster.OSDS[0]):
        assert len(host.door.shared.of_server(SERVER)) == 2
    keys = ceph.run('rados', '-p', 'copies3', 'listomapkeys', catalog.OBJECT)
    assert f'host/host2/{records.of_server(SERVER)}' in keys.split()


@pytest.mark.periodic
def test_a_newer_record_is_left_alone(ceph, ceph_host):
    create(ceph_host, 'v')
    key = ('setomapval', catalog.OBJECT, 'record/volume.v')
    ceph.run('rados', '-p', 'copies3', *key, '{"version": 2}')
    assert 'has format 2; upgrade' in ceph_host.cli('volume', 'delete', 'v')[2]
    assert len(ceph.images()) == 1


@pytest.mark.periodic
def test_a_damaged_copy_of_a_record_is_named(ceph, ceph_host):
    create(ceph_host)
    keys = ceph.run('rados', '-p', 'copies3', 'listomapkeys', catalog.OBJECT)
    (key,) = (key for key in keys.split() if key.startswith('host/'))
    ceph.run('rados', '-p', 'copies3', 'setomapval', catalog.OBJECT, key, '{')
    assert f'the key {key} of' in ceph_host.cli('group', 'list')[2]


@pytest.mark.periodic
def test_a_host_forgets_what_has_left_it(ceph_host, other_ceph_host):
    create(ceph_host)
    create(ceph_host, 'stays')
    take_over(other_ceph_host)
    notes = ceph_host.directory / 'state/shared'
    for path in notes.iterdir():
        os.utime(path, (0, 0))
    ceph_host.door.rescan()
    assert [path.name for path in notes.iterdir()] == ['stays']


@pytest.mark.periodic
def test_a_copy_leaves_out_the_zeros(ceph, ceph_host):
    source = create(ceph_host, mib=100).entry.image
    target, steps = records.Image.new(ROOT, 'copies2', 2), []
    with writer.writing(ceph, source.place) as qemu:
        qemu.close_image()
    with ceph_host.door.shared.pool('ceph') as pool:
        pool.make(target, 100 * MIB)
        pool.copy(source, target, steps.append)
        assert pool.unclean('copies2') is None
    assert ceph.read(target.place, 0, 6) == b'first\0'
    assert ceph.used(target.place) <= 64 << 10 and steps[-1] == 100 * MIB


@pytest.mark.periodic
@pytest.mark.parametrize('state', [0, 1, 2], ids=['in', 'moving', 'removing'])
def test_a_removal_that_broke_off_in_the_trash(ceph, ceph_host, state):
    import rados
    import rbd

    image = create(ceph_host).entry.image
    ceph_host.door.retire([ROOT])
    with (
        rados.Rados(conffile=str(ceph.admin_conf)) as admin,
        admin.open_ioctx(image.pool) as context,
    ):
        rbd.RBD().trash_move(context, image.name)
        (found,) = rbd.RBD().trash_list(context)
        removing.set_state(context, found['id'], state, 0)
    ceph_host.door.shared.reclaim('ceph')
    assert left_in(ceph) == ceph.images() == []
