"""The ``replica`` commands on an operator's own volume, on a real Ceph."""

import contextlib
import json
import random
from unittest import mock

import pytest
import yaml

from nova_serials.groups import errors
from nova_serials.groups.policies.rbd import client
from nova_serials.groups.policies.rbd import pool as rbd_pool
from nova_serials.host import retry
from tests.rigs.ceph import cluster
from tests.rigs.guests import stepping

MIB = 1 << 20
DATA = random.Random(1).randbytes(5 * MIB)
#: The data lies across the border of two objects.
START = 8 * MIB + 512


@contextlib.contextmanager
def opened(ceph, place):
    rados, rbd = map(client.module, ('rados', 'rbd'))
    pool, name = place.split('/')
    with (
        rados.Rados(conffile=str(ceph.admin_conf)) as connection,
        connection.open_ioctx(pool) as context,
        rbd.Image(context, name) as image,
    ):
        yield image


@pytest.fixture
def host(host, ceph):
    host.use_ceph(ceph, cluster.group(capacity='2G'))
    done(host, 'volume', 'create', 'v', '--group=ceph', '--size=256M')
    with opened(ceph, current(host)) as image:
        image.write(DATA, START)
        image.write(bytes(16 * MIB), 100 * MIB)
    return host


def done(host, *argv):
    code, out, said = host.cli(*argv)
    assert code == 0, said
    return out


def shown(host):
    return json.loads(done(host, 'replica', 'show', 'v', '-f', 'json'))


def current(host):
    return shown(host)['status']['device']


def listed(host, *argv):
    return json.loads(done(host, 'replica', *argv, '-f', 'json'))


def refused(host, *argv):
    """Return the one line of a refusal, which must be an event too."""
    before = current(host)
    code, _, said = host.cli('replica', *argv)
    event = listed(host, 'events', 'v')[-1]
    assert (code, event['reason']) == (1, 'FailUpdate'), said
    assert event['message'] in said and len(said.splitlines()) == 1
    assert current(host) == before
    return said


def command(host, *argv):
    return stepping.Command([*argv, f'--config-file={host.config_file}'])


def leaves_only_the_current(host, ceph):
    door = host.door
    assert not door.moves()
    # Ceph counts a killed client as a user for half a minute.
    assert retry.until(lambda: not door.shared.reclaim('ceph'), 120, 2)
    assert ceph.images() == [current(host)]
    assert ceph.read(current(host), START, len(DATA)) == DATA


def test_down_by_an_edit_and_up_again(host, other_ceph_host, ceph, tmp_path):
    first, document = current(host), shown(host)
    document['spec']['desiredReplicationFactor'] = 2
    (edit := tmp_path / 'v.yaml').write_text(yaml.safe_dump(document))

    said = done(host, 'replica', 'apply', edit)

    assert said.splitlines() == [
        'v: Healthy, with 2 of 2 replicas healthy',
        f'The data of the removed replica on {first} stays until '
        '"nova-serials replica delete v"',
    ]
    second = current(other_ceph_host)
    assert second.startswith('copies2/')
    assert ceph.used(second) <= 1.2 * len(DATA)
    assert [(r['state'], r['disk']) for r in listed(host, 'list')] == [
        *[('Healthy', second)] * 2,
        *[('Removed', first)] * 3,
    ]
    assert ceph.read(first, START, len(DATA)) == DATA
    assert 'stale' in refused(host, 'apply', edit)
    # With the old image, the group has room for 768M more.
    done(host, 'volume', 'create', 'w', '--group=ceph', '--size=1M')
    assert 'ceph' in refused(host, 'add', 'v')
    done(host, 'volume', 'delete', 'w')

    done(other_ceph_host, 'replica', 'add', 'v', '--wait')
    done(host, 'replica', 'delete', 'v')

    assert shown(host)['spec'] == {
        'consistencyFactor': 2,
        'desiredReplicationFactor': 3,
        'replicaDetails': {'knownReplicas': {}},
        'replicationFactor': 3,
    }
    reasons = [event['reason'] for event in listed(host, 'events')]
    assert reasons[-3:] == ['Copying', 'Updated', 'Deleted']
    leaves_only_the_current(host, ceph)


@pytest.mark.periodic
def test_each_refusal_is_an_event(host, ceph):
    assert 'no pool with 4 copies' in refused(host, 'add', 'v')
    for argv in (
        ('remove', 'v', 'ABC'),
        ('remove', 'v', '--failed'),
        ('add', 'v', '--drive=/dev/sdb'),
        ('delete', 'v', 'ABC'),
    ):
        assert 'have no ids' in refused(host, *argv)
    assert 'no old image' in refused(host, 'delete', 'v')
    assert 'No change' in refused(host, 'add', 'v', '--cancel')
    with opened(ceph, current(host)):
        assert 'stop using it' in refused(host, 'remove', 'v')
    leaves_only_the_current(host, ceph)


@pytest.mark.periodic
def test_both_pools_must_be_clean_twice(host, ceph):
    def is_degraded():
        states = [row['state'] for row in listed(host, 'list')]
        return states[:3] == ['Healthy', 'Healthy', 'Degraded']

    with command(host, 'replica', 'remove', 'v') as removal:
        removal.run_to('filled')
        with ceph.killed(cluster.OSDS[0]):
            assert retry.until(is_degraded, 60)
            code, said = removal.finish()
            assert code == 1 and 'must be clean' in said
            assert 'must be clean' in refused(host, 'remove', 'v')
    assert current(host).startswith('copies3/')
    leaves_only_the_current(host, ceph)


def test_nothing_else_changes_it_meanwhile(host, other_ceph_host, ceph):
    first = current(host)
    with command(host, 'replica', 'remove', 'v') as removal:
        removal.run_to('filled')
        for each in (host, other_ceph_host):
            assert 'under way on host1' in refused(each, 'remove', 'v')
        rbd = client.module('rbd')
        with opened(ceph, first) as image, pytest.raises(rbd.ReadOnlyImage):
            image.write(b'lost', START)

        done(other_ceph_host, 'replica', 'add', 'v', '--cancel')

        code, said = removal.finish()
    assert code == 1 and 'cancelled from another host' in said
    assert current(host) == first and not host.door.moves()
    leaves_only_the_current(other_ceph_host, ceph)


@pytest.mark.periodic
def test_an_image_that_is_made_after_its_cancel_goes(
    host, other_ceph_host, ceph
):
    with command(host, 'replica', 'remove', 'v') as removal:
        removal.run_to('intent')
        done(other_ceph_host, 'replica', 'add', 'v', '--cancel')
        assert other_ceph_host.door.shared.reclaim('ceph') == 0
        assert removal.finish()[0] == 1
    assert 'make' in removal.steps
    # Or nova-compute would not look for it.
    assert host.door.overview().group('ceph').stock.to_remove
    leaves_only_the_current(host, ceph)


@pytest.mark.periodic
@pytest.mark.parametrize('lands', ['at once', 'after the undoing'])
def test_a_swap_times_out_and_lands(host, ceph, lands):
    real, late = rbd_pool.RbdPool.swap, []

    def swap(pool, old, new):
        if late or not new.entries[0].old:
            return real(pool, old, new)
        late.append((old, new))
        if lands == 'at once':
            assert real(pool, old, new)
            raise errors.Unavailable('No answer')
        raise KeyboardInterrupt

    with mock.patch.object(rbd_pool.RbdPool, 'swap', swap):
        code = host.cli('replica', 'remove', 'v')[0]
    with host.door.shared.pool('ceph') as pool:
        assert not pool.swap(*late[0])

    switched = lands == 'at once'
    assert (code == 0) == switched
    assert shown(host)['spec']['replicationFactor'] == 3 - switched
    if switched:
        done(host, 'replica', 'delete', 'v')
    leaves_only_the_current(host, ceph)


@pytest.mark.periodic
def test_the_current_image_is_known_without_the_manager(host, ceph):
    first = current(host)
    with ceph.killed(cluster.MANAGER):
        assert current(host) == first


@pytest.mark.periodic
@pytest.mark.parametrize(
    'step', ['planned', 'intent', 'make', 'filled', 'swap']
)
def test_a_kill_leaves_one_image(host, ceph, step):
    with command(host, 'replica', 'remove', 'v') as removal:
        removal.run_to(step)

    done(host, 'group', 'apply')

    spec = shown(host)['spec']
    assert spec['desiredReplicationFactor'] == (2 if step == 'swap' else 3)
    assert spec['replicationFactor'] == spec['desiredReplicationFactor']
    if step == 'swap':
        done(host, 'replica', 'delete', 'v')
    leaves_only_the_current(host, ceph)
