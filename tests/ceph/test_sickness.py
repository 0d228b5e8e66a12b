"""When Ceph is sick, guests wait and lose nothing, and the host goes on."""

import contextlib
import json

import pytest

from tests.ceph import guests
from tests.cloud.matrix import subject
from tests.rigs.ceph import cluster

BUSY = {'DEFAULT': {'report_interval': 2, 'update_resources_interval': 5}}


@pytest.fixture
def host(stage):
    """It reports itself and its groups all the time."""
    host = stage.cloud.hosts['host1']
    host.restart('nova-compute', BUSY)
    yield host
    host.restart('nova-compute')


def heartbeats(cloud):
    (row,) = cloud.control.rows(
        'nova_cell1', "SELECT report_count FROM services WHERE host = 'host1'"
    )
    return row['report_count']


def beats(cloud):
    goal = heartbeats(cloud) + 3

    def has_beaten():
        assert heartbeats(cloud) >= goal, 'The heartbeat has stopped'

    subject.eventually(has_beaten)


def states(machine, *options):
    argv = ('nova-serials', 'group', 'list', '-fjson', *options)
    rows = json.loads(machine.run(*argv).stdout)
    return {
        row['name']: row['state']
        for row in rows
        # The fleet's row for all hosts comes before that of one that differs.
        if row.get('host') != 'host2'
    }


def the_fleet_sees(cloud, is_available):
    def has_seen():
        found = states(cloud.control, '--all-hosts')
        assert (found[guests.GROUP] != 'unavailable') == is_available

    subject.eventually(has_seen)


def the_host_goes_on(stage, host):
    beats(stage.cloud)
    found = states(host)
    assert found.pop(guests.GROUP) == 'unavailable'
    assert found and 'unavailable' not in found.values()
    the_fleet_sees(stage.cloud, is_available=False)

    (local,) = stage.boot(guests.LOCAL)
    listed = host.run('nova-serials', 'volume', 'list', '-fjson')
    assert local.id in listed.stdout and 'lost' not in listed.stdout
    assert 'unavailable' in listed.stderr
    assert not host.run('nova-serials', 'volume', 'orphans', '-fvalue').stdout

    scraped = host.run('nova-serials', 'metrics').stdout.splitlines()
    ours = [line for line in scraped if f'group="{guests.GROUP}"' in line]
    (state,) = (line for line in ours if 'state="unavailable"' in line)
    assert float(state.split()[-1]) == 1
    assert any('group="wide"' in line for line in scraped)

    examined = host.run('nova-serials', 'doctor', check=False)
    assert examined.returncode and 'unavailable' in examined.stdout
    local.delete()
    beats(stage.cloud)


@contextlib.contextmanager
def writing_nothing(guest):
    # The guest may still print a write that Ceph had acknowledged.
    most = len(guest.ledger.writes) + 1
    yield
    assert len(guest.ledger.writes) <= most
    assert not guest.ledger.failures


def test_a_write_needs_a_majority_of_its_copies(stage, host):
    ceph = stage.cloud.ceph
    three, two = stage.boot(guests.ROOT, guests.TWO_COPIES)
    first, second, _ = cluster.OSDS

    with ceph.killed(first):
        for _ in range(3):
            three.wait_for_writes('host1')
        assert states(host)[guests.GROUP] != 'unavailable'

        ceph.kill(second)
        with writing_nothing(three), writing_nothing(two):
            the_host_goes_on(stage, host)
            # It must start with Ceph sick too, and leave the guests alone.
            host.restart('nova-compute', BUSY)
            beats(stage.cloud)

        # This one has missed writes, which only the last one has.
        ceph.revive(first)
        three.check_writes('host1')

    the_fleet_sees(stage.cloud, is_available=True)
    stage.all(guests.Guest.check, [three, two], 'host1')
    assert three.ledger.boots == two.ledger.boots == 1


def test_guests_write_on_while_the_monitor_answers_nothing(stage, host):
    (guest,) = stage.boot(guests.ROOT)

    with stage.cloud.ceph.frozen(cluster.MONITOR):
        the_host_goes_on(stage, host)
        guest.check_writes('host1')

    the_fleet_sees(stage.cloud, is_available=True)
    guest.check('host1')
