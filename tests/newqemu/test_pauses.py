"""A disk at its limit survives a pause, as at the end of each move.

With an iothread, QEMU 10 loses the interrupt of the request that the pause
lets through, within a few pauses, and the guest waits for it forever. The
likely cause is in its source: the iothread defers the signal until after it
has counted the request as done, and the pause closes the notifier in between.
"""

import contextlib

import pytest

from tests.groupguests import rig
from tests.rigs.guests import load


@pytest.mark.periodic
def test_the_writes_continue(host):
    directory = host.drives.directory.parent
    grouped = rig.Host(host.cloud, host.daemon, directory, None, host.drives)
    flavor = grouped.flavor({'disk_group:swap': 'fast'}, swap=16)
    limit = {'quota:disk_total_iops_sec': '100'}
    grouped.api.post_extra_spec(flavor, {'extra_specs': limit})

    with contextlib.closing(load.Guest(grouped, flavor)) as guest:
        guest.wait_for_boot()
        guest.ask('write', 4096, 1)
        server = guest.server.id
        pause = f'suspend {server}; resume {server}'
        for _ in range(30):
            host.daemon.virsh(pause)

        assert guest.ask('sync', 0, 1)
        assert 'iothread=' not in host.daemon.virsh('dumpxml', server)
