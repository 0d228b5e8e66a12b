"""The group and volume commands, and the way through privsep."""

import json
import pathlib
import sys

from tests.rigs.loop_devices import MIB
from tests.rigs.loop_devices import run


def test_from_blank_disks_to_a_volume_and_back(host):
    def output(*argv):
        code, out, err = host.cli(*argv, '-f', 'json')
        assert (code, err) == (0, '')
        return json.loads(out)

    a, b = host.add_disk(42), host.add_disk(64)
    host.write_groups(fast=('RAW', [a, b]))
    assert output('group', 'plan') == output('group', 'apply')
    made = output('volume', 'create', 'v', '--group=fast', '--size=10M')
    assert made == {
        'name': 'v',
        'group': 'fast',
        'device': f'{a}p1',
        'disk': a,
        'size': 10 * MIB,
        'exclusive': False,
        'state': 'ready',
        'replicas': None,
    }
    assert output('volume', 'list') == [made]
    assert output('volume', 'extend', 'v', '--size=20MiB')['size'] == 20 * MIB
    assert output('group', 'list') == [
        {
            'name': 'fast',
            'policy': 'RAW',
            'state': 'ok',
            'disks': 2,
            'empty_disks': 1,
            'volumes': 1,
            'total': 102 * MIB,
            'free': 82 * MIB,
            'largest': 62 * MIB,
        }
    ]
    bars = {row['disk']: row['layout'] for row in output('group', 'show')}
    assert bars == {a: f'[{"a" * 20}{"." * 20}]', b: f'[{"." * 40}]'}
    assert host.cli('volume', 'delete', 'v') == (0, '', '')
    assert 'next rescan will claim it' in host.cli('group', 'release', a)[2]


def test_a_mistake_gets_one_line(host, raw):
    raw(16)
    for argv, cause in (
        ('volume create v --group=slow --size=1M', 'no disk group slow'),
        ('volume create v --group=fast --size=1G', 'has only 14 MiB free'),
        ('volume create v --group=fast --size=0', 'Invalid volume size'),
        ('volume create ../v --group=fast --size=1M', 'Invalid volume name'),
        ('volume extend v --size=1M', 'There is no volume v'),
        ('volume delete v', 'There is no volume v'),
        ('group release nothing', 'is in no disk group'),
    ):
        code, out, err = host.cli(*argv.split())
        assert (code, out, err.count('\n')) == (1, '', 1)
        assert cause in err


SERVICE = """
import os, sys
from oslo_config import cfg
from nova_serials import conf
from nova_serials.groups import api, errors, privileged
from nova_serials.host import privsep

conf.register_opts(cfg.CONF)
cfg.CONF(['--config-file', sys.argv[1]])
groups = api.DiskGroups.from_config(cfg.CONF)
groups.file
privsep.CONTEXT.set_client_mode(True)
privsep.CONTEXT.start()
os.setgid(65534)
os.setuid(65534)

volume = groups.create('v', 'fast', 1 << 20)
assert groups.volumes() == [volume]
assert not os.access(volume.device, os.R_OK)
try:
    groups.create('w', 'fast', 1 << 30)
except errors.NoSpace as error:
    print(error)
"""


def test_a_service_that_is_not_root_goes_through_privsep(host, raw):
    raw(16)
    helper = pathlib.Path(sys.executable).with_name('privsep-helper')
    with host.config_file.open('a') as file:
        file.write(f'[nova_serials_privsep]\nhelper_command = {helper}\n')
    out = run(sys.executable, '-c', SERVICE, host.config_file)
    assert 'has only 13 MiB free' in out
    assert host.groups.get('v').size == MIB
