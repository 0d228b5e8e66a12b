"""What a service that is not root can reach through privsep."""

import json
import os
import pathlib
import sys
import uuid

from nova_serials.groups import spec
from nova_serials.host import retry
from tests.rigs.drives import library
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.drives.loop_devices import run
from tests.rigs.drives.write_faults import fail_a_write
from tests.rigs.drives.write_faults import failing

HELPER = pathlib.Path(sys.executable).with_name('privsep-helper')
INSTANCE = str(uuid.uuid4())
DISK = f'nova-{INSTANCE}-0123abcd-disk'

SERVICE = """
import json, os, sys
from oslo_config import cfg
from nova_serials import conf, exceptions
from nova_serials.groups import spec
from nova_serials.host import privsep
from nova_serials.servers import links
from nova_serials.servers.access import device_access
from nova_serials.volumes import api, channel

conf.register_opts(cfg.CONF)
cfg.CONF(['--config-file', sys.argv[1]])
# What the caller's own configuration says must count for nothing.
cfg.CONF.set_override('groups_file', sys.argv[2], 'disk_groups')
cfg.CONF.set_override('links_path', sys.argv[2] + '.links', 'grouped_disks')
volumes = api.Volumes(cfg.CONF)
privsep.CONTEXT.start()
os.setgid(65534)
os.setuid(65534)

def outcome(line):
    try:
        return repr(eval(line))
    except exceptions.Error as error:
        return f'{type(error).__name__}: {error}'

print(json.dumps([outcome(line) for line in json.loads(sys.argv[3])]))
"""


def configure(host):
    with host.config_file.open('a') as file:
        file.write(
            f'[nova_serials_privsep]\nhelper_command = {HELPER}\n'
            f'[DEFAULT]\nstate_path = {host.directory}\n'
            '[grouped_disks]\nlinks_path = $state_path/links\n'
        )


def test_the_helper_learns_of_a_guests_failed_write(host, raw):
    (bad,) = raw(16)
    device = host.door.ensure(spec.VolumeSpec('v', 'fast', MIB)).device
    configure(host)
    lines = ['volumes.overview()', 'volumes.test_logged_drives()']

    def is_noticed():
        fail_a_write(device)
        arguments = (host.config_file, host.groups_file, json.dumps(lines))
        run(sys.executable, '-c', SERVICE, *arguments)
        return host.door.overview().group('fast').drives[0].problem

    with failing(host, bad):
        # The kernel logs only ten errors in five seconds.
        assert retry.until(is_noticed, 30, longest_pause=2)


def test_it_reaches_our_volumes_and_nothing_else(host, raw):
    (ours,) = raw(16)
    blank = host.add_disk(16)
    greedy = host.directory / 'greedy.json'
    group = {'name': 'more', 'policy': 'RAW', 're': [blank]}
    greedy.write_text(json.dumps({'diskSelector': [group]}))
    configure(host)
    api = 'nova_serials.volumes.api:Volumes'
    expected = {
        f'volumes.create([spec.VolumeSpec({DISK!r}, "fast", {MIB})])': ours,
        'volumes.overview().volumes': DISK,
        f'os.access("{ours}p1", os.R_OK)': 'False',
        f'links.replace(volumes, {INSTANCE!r}, [{DISK!r}])': ours,
        f'device_access._set_owner(volumes, {DISK!r}, 65534)': '0',
        'volumes.create([spec.VolumeSpec("w", "fast", 1 << 30)])': 'NoSpace',
        'volumes.rescan().steps[1]': 'matches no group',
        f'device_access._set_owner(volumes, {blank!r}, 65534)': 'Invalid',
        f'device_access._set_owner(volumes, {blank[5:]!r}, 1)': 'NotFound',
        f'volumes.activate([{blank!r}])': 'Invalid',
        f'volumes.activate(["m.r-{"A" * 32}"])': 'is a replica',
        'volumes.retire(["../v"])': 'Invalid',
        'volumes.resume_writes(["../v"])': 'Invalid',
        'links.replace(volumes, "..", [])': 'Invalid',
        f'links.replace(volumes, "{uuid.uuid4()}", [{DISK!r}])': 'Invalid',
        'volumes.retire("v")': 'wrong form',
        f'channel.serve("{api}.create", [[["../v", "fast", {MIB}, False, '
        'None]], []])': 'Invalid volume name',
        f'channel.serve("{api}.in_use", [1])': 'wrong form',
        f'channel.serve("{api}.in_use", [])': 'wrong form',
        f'channel.serve("{api}.device_of", ["v"])': 'not a privileged',
        'channel.serve("os:getuid", [])': 'not a privileged',
        f'volumes.retire([{DISK!r}])': 'None',
        'volumes.erase_for(volumes.overview().backlogs[0].drive, 3)': 'FREED',
    }

    lines = json.dumps(list(expected))
    said = run(sys.executable, '-c', SERVICE, host.config_file, greedy, lines)

    for line, outcome in zip(expected, json.loads(said), strict=True):
        assert expected[line] in outcome, line
    assert os.readlink(host.directory / 'links' / INSTANCE / 'disk') == (
        f'{ours}p1'
    )
    assert not os.path.exists(f'{greedy}.links')
    assert os.stat(blank).st_uid == 0
    assert library.volumes(host.door) == []


def test_a_shared_volume_crosses_the_gate(ceph, ceph_host):
    configure(ceph_host)
    entries = f'volumes.shared.of_server({INSTANCE!r}, ["ceph"])'
    expected = {
        f'volumes.create([spec.VolumeSpec({DISK!r}, "ceph", {MIB})])': 'Entry',
        f'volumes.shared.mark(current=[{DISK!r}])': 'None',
        f'volumes.shared.take_over({entries})': 'None',
        f'volumes.activate([{DISK!r}])': "monitors=(('127.0.0.1', ",
        'volumes.overview()': "state='current'",
        f'volumes.retire([{DISK!r}])': 'None',
        'volumes.shared.everything("ceph")': 'Retired(',
        'volumes.shared.reclaim("ceph")': '0',
        f'volumes.activate([{DISK!r}])[0]': 'VolumeNotFound',
    }
    files = (ceph_host.config_file, ceph_host.groups_file)
    said = run(sys.executable, '-c', SERVICE, *files, json.dumps([*expected]))
    for wanted, got in zip(expected.values(), json.loads(said), strict=True):
        assert wanted in got
    assert ceph.images() == []
