"""A Linux guest sees its disks on Ceph grow."""

import json

import pytest

from nova_serials.flavors import encryption
from tests.groupguests.test_ceph_encryption import keyed_host  # noqa: F401
from tests.groupguests.test_growing import qemu  # noqa: F401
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


@pytest.mark.parametrize('qemu', ['qemu-10'], indirect=True)
def test_qemu_leaves_the_size_of_a_grown_image_alone(keyed_host, ceph, qemu):  # noqa: F811
    host = keyed_host
    server = Server(host, flavor(host, 'ceph', 'encrypted', swap=16))
    (image,) = ceph.images()
    server.extend('disk.swap', 64)
    server.sees('vdb', 64)

    # More than the old image could hold.
    write = 'qemu-io -d /machine/peripheral/virtio-disk1/virtio-backend'
    host.daemon.virsh(
        'qemu-monitor-command', server.id, '--hmp', f'{write} "write 1M 40M"'
    )

    assert ceph.used(image) > 40 << 20
    info = json.loads(ceph.run('rbd', 'info', '--format=json', image))
    assert info['size'] == encryption.stored_size(64 << 20)
