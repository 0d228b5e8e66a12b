"""A released host gets no encrypted server, and is in the fleet's list."""

import json

from keystoneauth1 import exceptions
from oslo_utils import uuidutils
import pytest

from nova_serials.flavors import encryption
from nova_serials.flavors import flavor_specs
from tests.cloud import groups
from tests.fleet import hosts
from tests.rigs import tiny_guest
from tests.rigs.cloud import node
from tests.rigs.cloud import server

SPECS = {'disk_group:root': 'roomy', 'disk_group:encrypted': 'true'}


def test_the_released_host_refuses_even_with_the_trait(fleet, image):
    client = fleet.client
    flavor = client.create_flavor(
        uuidutils.generate_uuid(),
        tiny_guest.MEMORY_MB,
        specs=flavor_specs.parse(SPECS, 1, 0, 0).specs(),
    )
    query = f'/resource_providers?name={hosts.RELEASED}'
    (provider,) = client.placement.get(query).json()['resource_providers']
    traits = f'/resource_providers/{provider["uuid"]}/traits'

    def set_trait(present):
        body = client.placement.get(traits).json()
        others = set(body['traits']) - {encryption.TRAIT}
        body['traits'] = [*others, *[encryption.TRAIT] * present]
        client.placement.put(traits, json=body)

    def refusal():
        forced = server.Server(client, 'e', image, flavor, host=hosts.RELEASED)
        forced.wait('ERROR')
        fault = forced.show()['fault']['message']
        forced.delete()
        return fault

    assert 'No valid host' in refusal()
    set_trait(True)
    try:
        assert 'disk_group:encrypted' in refusal()
        guest = server.Server(client, 'e', image, flavor, host=hosts.CURRENT)
        try:
            guest.wait()
            for action, body in (
                ('os-migrateLive', {'host': None, 'block_migration': 'auto'}),
                ('migrate', None),
            ):
                with pytest.raises((exceptions.HttpError, node.CloudError)):
                    guest.act(action, body)
                guest.wait()
                assert guest.host == hosts.CURRENT
            groups.wait_for_volumes(
                fleet, {hosts.RELEASED: [], hosts.CURRENT: ['roomy']}
            )
        finally:
            guest.delete()
    finally:
        set_trait(False)


def test_both_hosts_are_listed(fleet):
    listing = ('group', 'list', '--all-hosts', '-f', 'json')
    rows = json.loads(fleet.control.run('nova-serials', *listing).stdout)

    assert {(row['host'], row['name'], row['state']) for row in rows} == {
        (host, name, state)
        for host, state in ((hosts.RELEASED, None), (hosts.CURRENT, 'ok'))
        for name in ('fast', 'roomy')
    }
