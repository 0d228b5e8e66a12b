"""An encrypted server moves both ways, and both hosts report their health."""

import json

from oslo_utils import uuidutils

from nova_serials.flavors import flavor_specs
from tests.cloud import groups
from tests.fleet import hosts
from tests.rigs.cloud import server
from tests.rigs.guests import tiny_guest

SPECS = {'disk_group:root': 'roomy', 'disk_group:encrypted': 'true'}


def test_an_encrypted_server_moves_both_ways(fleet, image):
    client = fleet.client
    flavor = client.create_flavor(
        uuidutils.generate_uuid(),
        tiny_guest.MEMORY_MB,
        specs=flavor_specs.parse(SPECS, 1, 0, 0).specs(),
    )
    guest = server.Server(client, 'e', image, flavor, host=hosts.RELEASED)

    def marker():
        (disk,) = guest.next_report().disks
        return disk.marker

    def live():
        guest.act('os-migrateLive', {'host': None, 'block_migration': 'auto'})
        guest.act('reboot', {'type': 'HARD'})

    def cold():
        guest.act('migrate', status='VERIFY_RESIZE')
        guest.act('confirmResize')

    try:
        guest.wait()
        first = marker()
        assert first
        for move in (live, live, cold, cold):
            source = guest.host
            move()
            assert marker() == first
            groups.wait_for_volumes(
                fleet, {source: [], hosts.other(source): ['roomy']}
            )
    finally:
        guest.delete()
    groups.wait_for_volumes(fleet, {name: [] for name in fleet.hosts})


def test_both_hosts_are_listed(fleet):
    listing = ('group', 'list', '--all-hosts', '-f', 'json')
    rows = json.loads(fleet.control.run('nova-serials', *listing).stdout)

    assert {(row['host'], row['name'], row['state']) for row in rows} == {
        (host, name, 'ok')
        for host in (hosts.RELEASED, hosts.CURRENT)
        for name in ('fast', 'roomy', 'wide')
    }
