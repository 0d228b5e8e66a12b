"""A root through a shelve, and through reverts."""

import itertools

import pytest

from tests.ceph import test_groups
from tests.ceph.test_groups import guest  # noqa: F401
from tests.cloud import grouped_guest
from tests.rigs.cloud import ceph

_PATTERNS = itertools.count(1)


def test_an_unshelve_downloads_nothing(cloud, drives):
    shelved = grouped_guest.Guest(cloud)
    host = cloud.hosts['host2']
    cache = host.path('/var/lib/nova/instances/_base')
    try:
        shelved.first_boot()
        never = {'never_download_image_if_on_rbd': True}
        host.restart('nova-compute', {'workarounds': never})
        cached = set(cache.glob('*'))

        with ceph.in_glance(cloud.control):
            shelved.act('shelve', status='SHELVED_OFFLOADED')
            shelved.act('unshelve', {'host': 'host2'})

        assert shelved.look()['root'] == shelved.markers['root']
        new = set(cache.glob('*')) - cached
        assert {path.name for path in new} <= {'swap_8'}
        assert test_groups.images(shelved) == test_groups.BESIDE - {'disk'}
    finally:
        host.restart('nova-compute')
        shelved.delete()
    shelved.wait_for_volumes(host1=[], host2=[])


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
