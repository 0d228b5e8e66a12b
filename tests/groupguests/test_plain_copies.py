"""A root on its way to Glance and back leaves no copy on the host."""

import os
import stat
from unittest import mock

import pytest

from tests.groupguests import rig
from tests.rigs.drives import loop_devices
from tests.rigs.drives.loop_devices import MIB

SECRET = b'a secret of the tenant '
ENCRYPTED = {'disk_group:root': 'vault', 'disk_group:encrypted': 'true'}


def copies(host):
    """Return the files that a kill would leave with the tenant's data."""
    return [
        path
        for top in (host.scratch, host.directory / 'instances')
        for path in top.rglob('*')
        if stat.S_ISREG(path.lstat().st_mode)
        and loop_devices.find(path, [SECRET])
    ]


def shelve_and_unshelve(host, server):
    with host.setting(None, shutdown_timeout=0):
        server.act('shelve')
    rig.wait_for('the offload', lambda: server.settle() == 'SHELVED_OFFLOADED')
    server.act('unshelve')
    assert server.settle() == 'ACTIVE', server.last_fault()


@pytest.mark.main_path
def test_no_file_has_the_data_of_an_encrypted_root(host, tmp_path):
    flavor = host.flavor(ENCRYPTED)
    server = host.boot(host.upload(SECRET * 4096), flavor)
    # It is here only because the first image is public.
    for cached in copies(host):
        cached.unlink()
    seen = []

    def upload(context, image_id, metadata, data=None, **kwargs):
        if data:
            mode = stat.S_IMODE(os.fstat(data.fileno()).st_mode)
            seen.append((copies(host), mode))
        return host.uploaded(context, image_id, metadata, data, **kwargs)

    with mock.patch.object(host.glance, 'update', upload):
        live = server.snapshot()
        shelve_and_unshelve(host, server)
    assert seen == [([], 0o600)] * 2
    assert copies(host) == []

    # Nova's client of the real Glance leaves the empty ones out.
    image = host.glance.images[live]
    image['properties'] = {k: v for k, v in image['properties'].items() if v}
    clone = host.boot(live, host.grouped)
    assert copies(host) == []
    for each in (server, clone):
        host.download(each.snapshot(), tmp_path / 'disk')
        assert loop_devices.read(tmp_path / 'disk', 0, MIB).startswith(SECRET)


@pytest.mark.parametrize(
    ('header', 'image_format'),
    [
        ('qcow2', None),
        pytest.param('qcow2', 'raw', marks=pytest.mark.periodic),
        pytest.param('luks', None, marks=pytest.mark.periodic),
        pytest.param('luks', 'raw', marks=pytest.mark.periodic),
        # Nova's inspector does not know this one, and QEMU does.
        pytest.param('parallels', 'raw', marks=pytest.mark.periodic),
    ],
)
def test_a_root_that_begins_like_an_image_comes_back(
    host, tmp_path, header, image_format
):
    options = {
        'qcow2': ('-u', '-Fraw', '-b', tmp_path / 'another'),
        'luks': (
            *('--object', 'secret,id=key,data=any'),
            '-okey-secret=key,iter-time=10',
        ),
    }.get(header, ())
    inner = tmp_path / 'inner'
    loop_devices.run('qemu-img', 'create', '-f', header, *options, inner, '1M')
    data = inner.read_bytes().ljust(4 * MIB, b'\0')
    server = host.boot(host.upload(bytes(MIB)))
    loop_devices.write(server.root, data)

    with host.setting('libvirt', snapshot_image_format=image_format):
        shelve_and_unshelve(host, server)

    assert loop_devices.read(server.root, 0, len(data)) == data


@pytest.mark.periodic
def test_a_download_stops_above_the_floor(host):
    server = host.boot(host.upload(SECRET * MIB))
    with host.setting(None, shutdown_timeout=0):
        server.act('shelve')
    rig.wait_for('the offload', lambda: server.settle() == 'SHELVED_OFFLOADED')
    other = host.scratch / 'other'
    other.write_bytes(bytes((rig.SCRATCH_MIB - rig.FLOOR_MIB - 8) * MIB))
    try:
        server.act('unshelve')
    finally:
        other.unlink()
    assert 'too little free space' in server.next_fault()

    server.act('unshelve')
    assert loop_devices.read(server.root, 0, len(SECRET)) == SECRET
