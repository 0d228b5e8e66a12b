"""``volume extend`` under a guest, on QEMU 10 and libvirt 11.3."""

import pytest

from tests.groupguests import rig
from tests.groupguests import watching


@pytest.mark.periodic
@pytest.mark.parametrize('kind', ['plain', 'encrypted'])
def test_the_guest_sees_the_new_size(host, kind):
    directory = host.drives.directory.parent
    grouped = rig.Host(host.cloud, host.daemon, directory, None, host.drives)
    flavor = watching.flavor(grouped, 'fast', kind, swap=16)
    server = watching.Server(grouped, flavor)

    server.extend('disk.swap', 32)
    server.sees('vdb', 32)

    server.act('suspend')
    server.extend('disk.swap', 48)
    server.act('resume')
    server.sees('vdb', 48)
