"""A Linux guest sees its disks on Ceph grow."""

import pytest

from tests.groupguests.test_ceph_encryption import keyed_host  # noqa: F401
from tests.groupguests.watching import Server
from tests.groupguests.watching import flavor

pytestmark = pytest.mark.periodic


@pytest.mark.parametrize('kind', ['plain', 'encrypted'])
def test_an_extend_and_a_resize_reach_the_guest(keyed_host, kind):  # noqa: F811
    small, large = (
        flavor(keyed_host, 'ceph', kind, 'ephemeral', ephemeral=gib)
        for gib in (1, 2)
    )
    server = Server(keyed_host, small)

    server.extend('disk.eph0', 1100)
    server.sees('vdb', 1100)

    server.act('resize', {'flavorRef': large})
    server.boots_with(1024, 2048)
    server.sees('vdb', 2048)

    server.act('revertResize')
    server.boots_with(1024, 1100)
    server.sees('vdb', 1100)
