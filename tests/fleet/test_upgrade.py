"""A host is upgraded as docs/upgrading.rst says, under a running server."""

import pytest

from tests.fleet import guest as guests
from tests.fleet import hosts


@pytest.fixture
def host(fleet, sites):
    host = fleet.hosts[hosts.RELEASED]
    yield host
    hosts.install(host, sites[hosts.RELEASED])
    host.restart('nova-compute')


def test_a_running_server_outlasts_the_upgrade(fleet, image, host):
    with guests.booted(fleet, image, host.name, grouped=True) as guest:
        started = host.libvirtd.virsh('domid', guest.id)

        hosts.install(host, hosts.CURRENT_SITE)
        host.restart('nova-compute')

        assert hosts.sites_used(host, 'nova-compute') == {hosts.CURRENT_SITE}
        assert host.libvirtd.virsh('domid', guest.id) == started
        guest.act('reboot', {'type': 'HARD'})
        guest.check(host.name)
