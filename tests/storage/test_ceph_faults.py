"""Pools that must not be used, and a Ceph that is sick."""

import contextlib
import shlex
import subprocess
import sys

import pytest

from nova_serials.groups import errors
from nova_serials.groups import spec
from nova_serials.groups.policies.rbd import client
from nova_serials.health import shared_checks
from nova_serials.host import retry
from tests.rigs.ceph import cluster

MIB = 1 << 20


def volume(name, group='ceph', copies=None):
    return spec.VolumeSpec(name, group, 4 * MIB, replicas=copies)


def reasons(host):
    return dict(host.rows('group', 'plan', columns='disk reason'))


def use_pools(host, ceph, *pools):
    host.use_ceph(ceph, cluster.group() | {'re': pools})


@pytest.mark.periodic
def test_the_plans_commands_fix_a_pool(ceph, host):
    with ceph.pool(3, min_size=1, domain='osd') as name:
        use_pools(host, ceph, name, 'copies2')
        with pytest.raises(errors.NoSpace, match='which is no majority'):
            host.door.create([volume('v')])
        for command in ' && '.join(reasons(host)[name].split('"')[1::2]).split(
            ' && '
        ):
            ceph.run(*shlex.split(command))
        assert reasons(host)[name] == 'is a pool with 3 copies'


def test_pools_that_cannot_be_used_are_named(ceph, host):
    use_pools(host, ceph, 'copies2', cluster.NOVAS_POOL, 'typo')
    host.configure(f'[libvirt]\nimages_rbd_pool = {cluster.NOVAS_POOL}\n')
    said = reasons(host)
    assert said['copies2'] == 'is a pool with 2 copies'
    assert "is Nova's own [libvirt] images_rbd_pool" in said['vms']
    assert 'does not exist' in said['typo']
    assert 'images_rbd_pool' in host.cli('group', 'validate')[2]
    # The default must not quietly get fewer copies.
    make = ('volume', 'create', 'v', '--group=ceph', '--size=1M')
    assert 'Pool vms of group ceph is' in host.cli(*make)[2]
    assert 'with 3 copies; ask for 2' in host.cli(*make, '--replicas=3')[2]
    assert host.cli(*make, '--replicas=2')[0] == 0
    assert ceph.objects(cluster.NOVAS_POOL) == []


@pytest.mark.parametrize(
    ('fault', 'daemons'),
    [
        ('frozen', [cluster.MONITOR]),
        pytest.param('killed', [cluster.MONITOR], marks=pytest.mark.periodic),
        pytest.param('killed', cluster.OSDS[:2], marks=pytest.mark.periodic),
        pytest.param('frozen', cluster.OSDS, marks=pytest.mark.periodic),
    ],
)
def test_a_sick_ceph_holds_up_no_local_group(
    ceph, ceph_host, monkeypatch, fault, daemons
):
    host = ceph_host
    host.make_group('fast', 'RAW', 16)
    host.door.create([volume('far')])
    with getattr(ceph, fault)(*daemons), monkeypatch.context() as patch:
        patch.setattr(client, 'HURRIED_SECONDS', 1)
        patch.setattr(client, 'REMEMBERED_SECONDS', 3600)
        code, _, said = host.cli('group', 'list')
        assert code == 0 and 'Group ceph is unavailable: ' in said
        assert 'does not answer within 1 seconds' in said
        # Only an operation that has failed makes the next one give up early.
        patch.setattr(client, 'PATIENT_SECONDS', 2)
        for seconds in (2, 1):
            with pytest.raises(errors.NoAnswer, match=f'within {seconds} s'):
                host.door.retire(['far'])

        # Nothing else may so much as connect.
        patch.delattr('rados.Rados')
        host.door.create([volume('near', 'fast')])
        host.door.activate(['near'])
        assert host.states() == [('near', 'ready')]
        host.door.delete('near')
        host.door.retire(['near'])
        assert not host.door.rescan().failures
    retry.call(lambda: host.door.activate(['far']), errors.NoAnswer)
    assert host.states() == [('far', 'ready')]


@pytest.mark.periodic
def test_one_lost_host_stops_only_two_copies(ceph, ceph_host, monkeypatch):
    ceph_host.door.create([volume('first')])
    with ceph.killed(cluster.OSDS[0]):
        ceph_host.door.create([volume('second')])
        with ceph_host.door.shared.pool('ceph') as pool:
            assert retry.until(lambda: pool.unclean('copies3'), 60)
        monkeypatch.setattr(client, 'PATIENT_SECONDS', 3)
        with pytest.raises(errors.NoAnswer, match='pool copies2'):
            for number in range(20):
                ceph_host.door.create([volume(f'v{number}', copies=2)])
        assert ceph_host.door.overview().group('ceph').state == 'ok'


@contextlib.contextmanager
def quota(ceph, pool):
    def put(value):
        ceph.command(
            'osd pool set-quota', pool=pool, field='max_objects', val=value
        )

    put('1')
    try:
        yield
    finally:
        put('0')


@pytest.mark.periodic
def test_a_full_pool_takes_nothing_and_lets_go(ceph, ceph_host):
    door = ceph_host.door
    door.create([volume('v')])
    with quota(ceph, 'copies3'):
        assert retry.until(lambda: door.overview().group('ceph').problem, 120)
        with pytest.raises(errors.NoSpace, match='has reached its quota'):
            door.create([volume('more')])
        door.delete('v')
        assert ceph.images() == []
    assert retry.until(lambda: not door.overview().group('ceph').problem, 120)


def test_a_wrong_login_is_explained(ceph, ceph_host):
    text = ceph_host.config_file.read_text()
    for old, new in (('= nova', '= nobody'), ('ceph.conf', 'none.conf')):
        ceph_host.config_file.write_text(text.replace(old, new))
        code, _, said = ceph_host.cli('group', 'list')
        assert code == 0 and 'unavailable: Cannot log in to Ceph as' in said


@pytest.mark.periodic
def test_only_a_ceph_group_needs_the_modules(host, raw):
    def listing(prelude):
        program = (
            f'import sys; {prelude}; from nova_serials.cmd import main; '
            'code = main.main(sys.argv[1:]); '
            'sys.exit(code or any(map(sys.modules.get, ("rados", "rbd"))))'
        )
        argv = ('group', 'list', f'--config-file={host.config_file}')
        return subprocess.run(
            [sys.executable, '-c', program, *argv],
            capture_output=True,
            text=True,
            cwd=host.directory,
            check=True,
        )

    raw(16)
    listing('pass')
    host.write_selector([cluster.group()])
    said = listing('sys.modules["rados"] = None').stderr
    assert 'install the packages python3-rados and python3-rbd' in said


def test_a_pool_without_caps_is_not_offered_and_hides_no_volume(ceph, host):
    use_pools(host, ceph, 'copies2')
    host.door.create([volume('v')])
    with ceph.pool(3, name='closed') as name:
        use_pools(host, ceph, name, 'copies2')
        assert host.door.activate(['v'])[0].shared
        with pytest.raises(errors.NoSpace, match='refuses client'):
            host.door.create([volume('more')])
        offered = host.door.overview().group('ceph').offered
        assert [place.name for place in offered] == ['copies2']
        fix = '"ceph auth caps", adding "profile rbd pool=closed"'
        assert fix in reasons(host)[name]
        found = host.door.overview().group('ceph')
        assert [
            status
            for _, status, detail in shared_checks._group(found)
            if fix in detail
        ] == ['failed']
        host.door.create([volume('fewer', copies=2)])


@pytest.mark.periodic
def test_caps_to_read_are_not_enough_even_in_a_new_group(ceph, ceph_host):
    def give(osd):
        caps = ['mon', 'profile rbd', 'osd', osd]
        ceph.command('auth caps', entity='client.nova', caps=caps)

    (user,) = ceph.command('auth get', entity='client.nova')
    give('profile rbd pool=copies3, profile rbd-read-only pool=copies2')
    try:
        said = reasons(ceph_host)
    finally:
        give(user['caps']['osd'])
    for pool in ('copies2', 'copies1'):
        assert f'adding "profile rbd pool={pool}"' in said[pool]
    assert reasons(ceph_host)['copies2'] == 'is a pool with 2 copies'
    assert ceph.objects() == []


@pytest.mark.periodic
def test_a_pool_is_stalled_only_below_its_majority(ceph, ceph_host):
    shared = ceph_host.door.shared
    three, two = (
        [ceph_host.door.create([volume(f'v{n}', copies=n)])[0].entry]
        for n in (3, 2)
    )
    assert shared.stalled(three + two) is None
    with ceph.killed(cluster.OSDS[0]):
        assert retry.until(lambda: shared.stalled(two), 60)
        assert 'pool copies2 has' in shared.stalled(three + two)
        assert retry.until(lambda: shared.stalled(three) is None, 60)
        ceph.kill(cluster.OSDS[1])
        assert retry.until(lambda: shared.stalled(three), 60)
    assert shared.stalled(three + two) is None


@pytest.mark.periodic
def test_a_pool_that_stops_in_the_middle_of_a_copy(
    ceph, ceph_host, monkeypatch
):
    names = ('source', 'target')
    made = ceph_host.door.create(
        [spec.VolumeSpec(name, 'ceph', 200 * MIB) for name in names]
    )
    place = made[0].device
    ceph.run(
        'rbd',
        'bench',
        '--io-type=write',
        '--io-size=1M',
        '--io-total=70M',
        place,
    )
    monkeypatch.setattr(client, 'PATIENT_SECONDS', 5)
    with (
        pytest.raises(errors.NoAnswer),
        ceph_host.door.shared.pool('ceph') as pool,
    ):
        pool.copy(
            *(each.entry.image for each in made),
            lambda done: ceph.kill(*cluster.OSDS[:2]),
        )
