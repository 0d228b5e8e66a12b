"""Servers move both ways between a released host and a current one.

The test takes each of four servers there and back: built on either host,
with Nova's own disks or with grouped ones.
"""

import pytest

from tests.fleet import guest as guests
from tests.fleet import hosts

SERVERS = {
    'released-grouped': (hosts.RELEASED, True),
    'current-grouped': (hosts.CURRENT, True),
    'released-default': (hosts.RELEASED, False),
    'current-default': (hosts.CURRENT, False),
}


@pytest.fixture(params=SERVERS)
def guest(request, fleet, image):
    home, grouped = SERVERS[request.param]
    with guests.booted(fleet, image, home, grouped) as guest:
        yield guest


def migrate(guest, to):
    source = guest.cloud.hosts[hosts.other(to)].log('nova-compute')
    earlier = len(source.read_text())
    guest.act('migrate', status='VERIFY_RESIZE')
    guest.check(to)
    if guest.grouped and to == hosts.RELEASED:
        # The stream was chosen before the guest was touched.
        logged = source.read_text()[earlier:]
        assert 'has an older nova-serials' in logged
        assert 'block jobs' not in logged
    guest.wait_for_volumes(guest.home, guest.away)


def migrate_live(guest, to):
    guest.act('os-migrateLive', {'host': None, 'block_migration': 'auto'})
    # A guest reports when it boots, and this starts the domain as it stands.
    guest.act('reboot', {'type': 'SOFT'})
    guest.check(to)
    guest.wait_for_volumes(to)


def migrate_and_confirm(guest, to):
    migrate(guest, to)
    guest.act('confirmResize')
    guest.wait_for_volumes(to)


@pytest.mark.timeout(1800)
def test_each_move_in_each_direction(guest, sites):
    migrate(guest, guest.away)
    guest.act('revertResize')
    guest.check(guest.home)
    guest.wait_for_volumes(guest.home)

    migrate_live(guest, guest.away)
    migrate_and_confirm(guest, guest.home)
    migrate_and_confirm(guest, guest.away)
    migrate_live(guest, guest.home)

    guest.act('reboot', {'type': 'HARD'})
    guest.check(guest.home)
    assert_each_host_ran_its_own_code(guest, sites)


def assert_each_host_ran_its_own_code(guest, sites):
    commands = ['nova-compute']
    if guest.grouped:
        commands.append('nova-serials volume receive')
    for name, host in guest.cloud.hosts.items():
        for command in commands:
            assert hosts.sites_used(host, command) == {sites[name]}, command
