"""A live migration sends no zeros, and gives a disk its new share."""

import json
import os
import pathlib
import subprocess
import sys

import pytest

from nova_serials.host.qemu import monitor
from tests.rigs.drives import loop_devices
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.guests import migrating

_CHECKOUT = str(pathlib.Path(__file__).parents[2])
_PREAMBLE = f'import sys; sys.path.append({_CHECKOUT!r}); '


def migrate(libvirt, least, most):
    """Check the part of the disk that is sent. The rig compares the copy."""
    with (
        migrating.hosts(1024) as hosts,
        hosts.server(1) as (server_id, root),
        hosts.target(1024) as target,
        hosts.destination(is_new=libvirt == 'new') as there,
    ):
        for mib in range(200, 1024, 100):
            loop_devices.write(root, os.urandom(MIB), mib * MIB + 512)
        sent = hosts.migrate(server_id, there, target) / (1024 * MIB)
    assert least < sent < most, sent


@pytest.mark.parametrize(
    ('libvirt', 'least', 'most'),
    [
        ('new', 0, 0.05),
        pytest.param('old', 1, 1.1, marks=pytest.mark.periodic),
    ],
)
def test_zeros_stay_behind_if_the_destination_agrees(libvirt, least, most):
    run_apart('migrate', libvirt, least, most)


def migrate_with_a_share():
    def limits(daemon):
        query = json.dumps({'execute': 'query-block'})
        answer = daemon.virsh('qemu-monitor-command', server_id, query)
        found = json.loads(answer)['return'][0]['inserted']
        return found['iops'], found['bps'], found['iops_size']

    def check():
        assert limits(there) == (300, 0, 8192)

    share = {'iops': 300, 'bandwidth': 0, 'request_size': 8192}
    offer = json.dumps({'version': 1, 'disks': {'disk': share}, 'rates': {}})
    with migrating.hosts(1024) as hosts:
        content = json.loads(hosts.drives.groups_file.read_text())
        keys = {'iops': 8192, 'bandwidth': '1G'}
        hosts.drives.write_selector([content['diskSelector'][0] | keys])
        with (
            hosts.server(1) as (server_id, _),
            hosts.target(1024) as target,
            hosts.destination() as there,
        ):
            assert min(limits(hosts.source)) > 6000
            hosts.migrate(server_id, there, target, check, filename=offer)


@pytest.mark.periodic
def test_the_destinations_qemu_starts_with_the_share_that_it_offered():
    run_apart('migrate_with_a_share')


def migrate_within_the_hosts_share(keys, rates):
    ask, speeds = monitor.ask, []

    def noting(domain, command, arguments):
        answer = ask(domain, command, arguments)
        if command == 'block-job-set-speed':
            speeds.append(arguments['speed'])
        return answer

    monitor.ask = noting
    with (
        migrating.hosts(1024) as hosts,
        hosts.server(1) as (server_id, _),
        hosts.target(1024) as target,
        hosts.destination() as there,
    ):
        (group,) = json.loads(hosts.drives.groups_file.read_text())[
            'diskSelector'
        ]
        hosts.drives.write_selector([group | keys])
        offer = json.dumps({'version': 1, 'disks': {}, 'rates': rates})
        hosts.migrate(server_id, there, target, filename=offer)
    assert 50 * MIB < speeds[0] < 200 * MIB, speeds


@pytest.mark.periodic
@pytest.mark.parametrize(
    ('keys', 'rates'),
    [({'bandwidth': '1G'}, {}), ({}, {'disk': 100 * MIB})],
    ids=['source', 'destination'],
)
def test_the_copy_keeps_to_each_hosts_share(keys, rates):
    run_apart('migrate_within_the_hosts_share', keys, rates)


def run_apart(function, *arguments):
    # This process may have the suite's own Nova.
    script = f'from {__name__} import {function}; {function}{arguments}'
    result = subprocess.run(
        [sys.executable, '-Wignore', '-I', '-c', _PREAMBLE + script],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
