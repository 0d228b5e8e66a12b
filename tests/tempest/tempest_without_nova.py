"""Run the plugin's tests over SSH, with this node for the server.

Guests in the cloud have no network, so the compute API is a stand-in here.
The tests' own code, Tempest's SSH client and sshd are real. This prints each
test's complaint, or null, as JSON.
"""

import json
import pathlib
from unittest import mock

from nova_serials.tempest_plugin import test_serials

CASE = test_serials.LocalDiskSerialsTest


def run(name):
    case = CASE(name)
    key = pathlib.Path('/etc/ssh/key').read_text()
    for method, result in {
        'create_flavor': {'id': 'flavor'},
        'create_test_server': {'id': 'server'},
        'get_server_ip': '127.0.0.1',
        'get_test_validation_resources': {'keypair': {'private_key': key}},
    }.items():
        stand_in = mock.create_autospec(
            getattr(case, method), return_value=result
        )
        setattr(case, method, stand_in)
    case.os_primary = case.servers_client = mock.Mock()
    case.flavors_client = mock.Mock()
    case.flavors_client.show_flavor.return_value = {
        'flavor': {'ram': 256, 'vcpus': 1, 'disk': 1}
    }
    case.flavor_ref, case.image_ref, case.ssh_user = 'flavor', 'image', 'root'
    with mock.patch('tempest.test.BaseTestCase.setUp'):
        case.setUp()
    try:
        getattr(case, name)()
    except AssertionError as error:
        return str(error)
    return None


if __name__ == '__main__':
    complaints = {
        'serials': run('test_local_disks_have_serials'),
        'metadata': run('test_metadata_of_tagged_disks_matches_the_guest'),
    }
    print(json.dumps(complaints))
