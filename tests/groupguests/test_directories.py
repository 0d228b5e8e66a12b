"""A real guest whose disks are files in a group's directory."""

import os
import shutil

import pytest

from tests.groupguests import writing
from tests.rigs.drives import encrypted
from tests.rigs.drives import loop_devices


def flavor(host, group, encrypt=False):
    specs = {f'disk_group:{role}': group for role in ('root', 'swap')}
    return host.flavor(specs | {'disk_group:encrypted': str(encrypt)}, swap=16)


@pytest.mark.main_path
def test_onto_drives_and_back_encrypted(host, tmp_path):
    server = writing.Server(host, flavor(host, 'files'))
    serials = [disk.findtext('serial') for disk in server.disks().values()]

    def check(kind, image_format):
        disks = server.disks().values()
        assert [disk.findtext('serial') for disk in disks] == serials
        assert {
            (d.get('type'), d.find('driver').get('type')) for d in disks
        } == {(kind, image_format)}
        files = sorted(host.files.glob('*.raw'))
        assert len(files) == (2 if kind == 'file' else 0)
        for status in map(os.stat, files):
            assert status.st_blocks * 512 >= status.st_size
        return files

    def resize(*wanted):
        server.starts_with_everything('resize', {'flavorRef': flavor(*wanted)})
        server.confirm()
        host.wait_for_volumes(2)

    root, swap = sorted(check('file', 'raw'), key=os.path.getsize)[::-1]
    assert (root.stat().st_size, swap.stat().st_size) == (1 << 30, 16 << 20)
    assert loop_devices.find(swap, [b'SWAPSPACE2'])
    host.download(server.snapshot(), tmp_path / 'disk')
    head = loop_devices.read(tmp_path / 'disk', 0, len(writing.IMAGE))
    assert head == writing.IMAGE
    # As a reboot of the host leaves it.
    server.act('os-stop')
    shutil.rmtree(host.directory / 'links')
    server.act('rescue', {})
    assert server.settle() == 'RESCUE'
    server.starts_with_everything('unrescue')

    resize(host, 'vault')
    check('block', 'raw')
    resize(host, 'files', True)
    for file in check('file', 'qcow2'):
        texts = (b'the image ', b'SWAPSPACE2', encrypted.HEADER)
        assert loop_devices.find(file, texts) == {encrypted.HEADER}

    host.delete_servers()
    assert list(host.files.glob('*.raw')) == []
