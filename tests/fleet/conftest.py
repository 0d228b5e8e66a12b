"""A cloud that is half upgraded. The controller has today's code."""

import contextlib

import pytest

from tests.cloud import groups
from tests.cloud.conftest import cloud  # noqa: F401
from tests.fleet import hosts
from tests.rigs.guests import tiny_guest
from tests.rigs.released import released


@pytest.fixture(scope='session')
def like_kolla():
    """sudo would drop PYTHONPATH, and give both hosts today's helper."""
    return False


@pytest.fixture(scope='session')
def sites(tmp_path_factory):
    """Where each host's code is."""
    site = tmp_path_factory.mktemp('release')
    released.install(site)
    return {hosts.RELEASED: site, hosts.CURRENT: hosts.CURRENT_SITE}


@pytest.fixture(scope='session')
def fleet(sites, cloud):  # noqa: F811
    with contextlib.ExitStack() as stack:
        for name, host in cloud.hosts.items():
            hosts.install(host, sites[name])
            stack.enter_context(groups.with_groups(host))
            # Before the restart with which the groups end.
            stack.callback(host.set_variables, {})
        stack.callback(cloud.control.restart, 'nova-scheduler')
        cloud.control.restart('nova-scheduler', groups.SCHEDULER)
        yield cloud


@pytest.fixture(scope='session')
def image(fleet):
    return fleet.client.create_image(
        'tiny-scsi', tiny_guest.image(), hw_scsi_model='virtio-scsi'
    )
