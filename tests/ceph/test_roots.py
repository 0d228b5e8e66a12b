"""A root through reverts, and through a shelve. They run in order."""

import itertools

import pytest

from tests.ceph import test_groups
from tests.ceph.test_groups import guest  # noqa: F401
from tests.rigs.cloud import ceph

_PATTERNS = itertools.count(1)


@pytest.fixture
def stays_current(guest):  # noqa: F811
    """Leave a snapshot as a failed resize does, and write on after it."""
    run, root = guest.cloud.control.run, f'{ceph.POOL}/{guest.id}_disk'
    sector = f'-P {next(_PATTERNS)} 900M 512'
    guest.act('os-stop', status='SHUTOFF')
    run('rbd', 'snap', 'create', f'{root}@nova-resize')
    run('qemu-io', '-fraw', '-c', f'write {sector}', f'rbd:{root}')
    guest.act('os-start')
    guest.check('host1')
    yield guest
    guest.check('host1')
    run('qemu-io', '-fraw', '-r', '-c', f'read {sector}', f'rbd:{root}')
    assert 'nova-resize' not in run('rbd', 'snap', 'ls', root).stdout
    guest.wait_for_volumes(host1=['fast'], host2=[])


@pytest.mark.parametrize('root_group', ['fast', None])
def test_a_revert_ignores_an_earlier_snapshot(stays_current, root_group):
    resize = {'flavorRef': stays_current.flavor(root_group, 1)}
    stays_current.act('resize', resize, status='VERIFY_RESIZE')
    stays_current.check('host2')
    stays_current.act('revertResize')


def test_a_restart_ignores_an_earlier_snapshot(stays_current):
    test_groups.restart_during_a_cold_copy(stays_current)


def test_an_unshelve_downloads_nothing(guest):  # noqa: F811
    resize = {'flavorRef': guest.flavor('fast', 1)}
    guest.act('resize', resize, status='VERIFY_RESIZE')
    guest.check('host2')
    guest.act('confirmResize')
    host = guest.cloud.hosts['host1']
    never = {'workarounds': {'never_download_image_if_on_rbd': True}}
    host.restart('nova-compute', never)
    cache = host.path('/var/lib/nova/instances/_base')
    cached = set(cache.iterdir())
    try:
        with ceph.in_glance(guest.cloud.control):
            guest.act('shelve', status='SHELVED_OFFLOADED')
            guest.act('unshelve', {'host': 'host1'})
    finally:
        host.restart('nova-compute')

    assert guest.look()['root'] == guest.markers['root']
    assert set(cache.iterdir()) == cached
    assert test_groups.images(guest) == test_groups.BESIDE - {'disk'}
