"""The plugin's SSH path, and that its tests fail when they should."""

import json
import pathlib

import pytest

from tests.rigs.cloud import node
from tests.rigs.cloud import settings
from tests.rigs.cloud import ssh

ROOT = '0b5fb1a6-51f5-4a39-9a0d-6f0e6cbf1f01'
EPHEMERAL = '7c1d9e42-8a6b-4c0f-b3d7-2e5a9f4c8b02'
SWAP = 'e3a8f7d0-2b94-4e61-8c5f-9d1b7a6e3c03'
TAGS = {'root': ROOT, 'ephemeral': EPHEMERAL, 'swap': SWAP}

_STAND_INS = {
    'sudo': '"$@" | tee /run/output',
    'findfs': 'echo /run/drive',
    'mount': 'cp -r "$2"/. "$3"',
    'umount': 'rm -r "$1"/openstack',
}
_TEMPEST_CONF = {
    'DEFAULT': {'log_file': '/run/tempest.log'},
    'validation': {'run_validation': True, 'ssh_shell_prologue': 'set -eu;'},
}
_USB = '/run/devices/usb1/1-1'


@pytest.fixture
def guest(tmp_path):
    """A node that sees none of the machine's disks, only made-up ones."""
    machine = node.Node(tmp_path, 'host1')
    try:
        machine.boot(detached=False)
        for hidden in ('/sys/block', '/dev/disk'):
            if pathlib.Path(hidden).exists():
                machine.run('mount', '-t', 'tmpfs', 'tmpfs', hidden)
        for name, script in _STAND_INS.items():
            machine.write(f'/run/bin/{name}', f'#!/bin/sh\n{script}\n', 0o755)
        machine.write(
            '/etc/tempest/tempest.conf', settings.render(_TEMPEST_CONF)
        )
        ssh.create_key(tmp_path / 'key')
        ssh.start(machine, tmp_path / 'key', f'/run/bin:{node.PATH}')
        yield machine
    finally:
        machine.power_off()


def complaints(guest, ephemeral=EPHEMERAL, tags=TAGS):
    """Run the tests on a virtio root, a SCSI ephemeral disk and USB swap."""
    devices = [{'serial': s, 'tags': [tag]} for tag, s in tags.items()]
    metadata = {'admin_pass': 'hunter2', 'devices': devices, 'more': []}
    swap = f'{_USB}/1-1:1.0/host1/block/sdb'
    for path, text in {
        '/sys/block/vda/size': str(2**30 // 512),
        '/sys/block/vda/serial': ROOT[:20],
        '/sys/block/sda/size': str(2**31 // 512),
        '/sys/block/sda/device/vpd_pg80': f'\0\0\0${ephemeral}',
        f'{swap}/size': str(2**24 // 512),
        f'{_USB}/serial': f'{SWAP}\n',
        '/run/drive/openstack/latest/meta_data.json': json.dumps(metadata),
    }.items():
        guest.write(path, text)
    guest.path('/sys/block/sdb').symlink_to(swap)
    script = pathlib.Path(__file__).with_name('tempest_without_nova.py')
    return json.loads(guest.run('python', '-I', script).stdout)


def test_both_tests_pass_over_ssh(guest):
    assert complaints(guest) == {'serials': None, 'metadata': None}

    output = guest.path('/run/output').read_text()
    assert SWAP in output
    assert 'hunter2' not in output


@pytest.mark.parametrize('serial', ['', 'QM00001'])
def test_a_missing_or_made_up_serial_fails_both(guest, serial):
    found = complaints(guest, ephemeral=serial)

    assert 'the ephemeral disk' in found['serials']
    assert EPHEMERAL in found['metadata']


def test_a_serial_on_two_disks_fails(guest):
    assert complaints(guest, ephemeral=SWAP)['serials'].startswith('3 != 2')


def test_tags_on_the_wrong_disks_fail(guest):
    found = complaints(guest, tags={**TAGS, 'root': SWAP, 'swap': ROOT})

    assert found['serials'] is None
    assert SWAP in found['metadata']
