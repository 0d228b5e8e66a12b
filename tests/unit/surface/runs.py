"""The exit codes and the JSON of real runs of the commands.

The cell is Nova's schema in SQLite, the host is libvirt's test driver, and the
one drive is a file. So this needs no server, and no root.
"""

import contextlib
import csv
import json
import os
import shutil
import sqlite3
from unittest import mock

from tests.rigs.databases import databases
from tests.rigs.nova import compute_nodes
from tests.unit.surface import command_line
from tests.unit.surface import mirror

_SERVER = '11111111-1111-4111-8111-111111111111'
_SERIAL = '22222222-2222-4222-8222-222222222222'
_STRANGER = '33333333-3333-4333-8333-333333333333'

# These run in order, and each word in braces is a key of _prepare's result.
_NOVA_SERIALS = """
no such command
doctor -f json
doctor --config-file {other_driver} -f json
doctor --no-such-flag
db status -f json
db status --connection {no_database}
db expand
db contract
db migrate --dry-run -f json
db migrate --max-count 0
db migrate --connection {no_database}
db migrate --max-count 1 -f json
db migrate -f json
db contract --sql
db contract --undo
disk list {server} -f json
disk list {stranger}
disk find {serial} -f json
disk find {stranger}
disk audit --libvirt-uri {host_without_serial} -f json
disk repair {server} --libvirt-uri {host} --dry-run -f json
disk repair {stranger} --no-domain
disk adopt {server} -f json
disk adopt {stranger}
disk audit --libvirt-uri {host} -f json
disk audit --libvirt-uri {host_with_other_serial} -f json
disk audit --libvirt-uri {no_host}
disk audit --no-such-flag
flavor specs --disk 1 --ephemeral 1 --swap 1 {every_wish} -f json
flavor specs --disk 1
flavor specs
flavor check -f json
host install --root {root} -f json
host uninstall --root {root} -f json
guest user-data --mount scratch:/scratch
guest user-data --mount scratch
metrics
group validate -f json
group validate --groups-file {no_file}
group convert -f json
group plan -f json
group apply -f json
group release nothing
volume create data --group fast --size 1M -f json
volume create data --group fast --size 2M
volume extend data --size 2M -f json
volume extend nothing --size 2M
volume delete nothing
volume move data -f json
volume recreate data -f json
group adopt nothing
group cordon nothing
group uncordon nothing
group drain nothing
group drain image --dry-run -f json
group list --all-hosts -f json
volume list -f json
volume orphans -f json
volume orphans --erase data
group list -f json
group show -f json
group show nothing
replica list -f json
replica events -f json
replica show mirror -f json
replica show nothing
replica add nothing
replica apply {no_file}
replica delete nothing nothing
replica remove nothing --failed
replica start nothing
replica stop nothing
replica check nothing
"""
_GUEST = """
list -f json
resolve root
resolve nothing
link --directory {links}
no-such-command
"""

_WITHOUT_SETTINGS = ('flavor specs', 'guest', 'host', 'no such')

_CONFIG = """\
[DEFAULT]
compute_driver = serials.LibvirtDriver
instances_path = {0}
[api_database]
connection = sqlite:///{0}/api
[database]
connection = sqlite:///{0}/cell
[libvirt]
connection_uri = test:///default
[disk_groups]
devices = none
lock_path = {0}/locks
[replicas]
state_path = {0}/state
"""
_GROUPS = """\
diskSelector:
  - name: fast
    policy: IMAGE
    re: [none]
    nodeLabel: kubernetes.io/hostname
    rotational: false
"""
_ROWS = f"""
INSERT INTO instances
    (uuid, deleted, host, node, vm_state, launched_at, root_device_name)
VALUES
    ('{_SERVER}', 0, 'host', 'node', 'active', '2020-01-01', '/dev/vda');
INSERT INTO instance_extra (instance_uuid, deleted, flavor)
VALUES ('{_SERVER}', 0, '{{"cur": {{"nova_object.data": {{"swap": 0}}}}}}');
INSERT INTO block_device_mapping (
    instance_uuid, deleted, uuid, source_type, destination_type, boot_index,
    device_name, disk_bus, tag
) VALUES (
    '{_SERVER}', 0, '{_SERIAL}', 'image', 'local', 0, '/dev/vda', 'virtio',
    'root'
);
INSERT INTO block_device_mapping (instance_uuid, deleted) VALUES (NULL, 0);
"""
_API_ROWS = f"""
INSERT INTO cell_mappings (uuid, name, transport_url, database_connection)
VALUES ('{_STRANGER}', 'cell', 'fake:/', 'sqlite:///{{0}}/cell');
INSERT INTO flavors (id, flavorid, name, memory_mb, vcpus, swap, root_gb)
VALUES (1, '1', 'wrong', 512, 1, 0, 1);
INSERT INTO flavor_extra_specs (flavor_id, key, value)
VALUES (1, 'disk_group:root', 'fast');
"""
_STATS = compute_nodes.stats('fast', 50)
_HOST = f"""\
<node><domain type="test">
  <name>server</name><uuid>{_SERVER}</uuid><memory>1024</memory>
  <os><type>hvm</type></os>
  <devices><disk type="file">
    <source file="/instances/{_SERVER}/disk"/>
    <target dev="vda" bus="virtio"/>{{}}
  </disk></devices>
</domain></node>
"""


def _prepare(scratch):
    def write(name, text):
        (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        (scratch / name).write_text(text)
        return scratch / name

    def host(name, serial):
        element = f'<serial>{serial}</serial>' if serial else ''
        return f'test://{write(name, _HOST.format(element))}'

    databases.sync_schema(f'sqlite:///{scratch}/cell', 'cell')
    with contextlib.closing(sqlite3.connect(scratch / 'cell')) as cell:
        cell.executescript(_ROWS)
    databases.sync_schema(f'sqlite:///{scratch}/api', 'api')
    with contextlib.closing(sqlite3.connect(scratch / 'api')) as api:
        api.executescript(_API_ROWS.format(scratch))
    compute_nodes.add(f'sqlite:///{scratch}/cell', {'host': _STATS})
    (scratch / 'root').mkdir()
    shutil.copytree(mirror.STATE_PATH, scratch / 'state')
    os.truncate(write('drive', ''), 16 << 20)
    write('sys/block/vda/serial', _SERIAL[:20])
    device = {'type': 'disk', 'serial': _SERIAL, 'tags': ['root']}
    groups = f'[disk_groups]\ngroups_file = {write("groups", _GROUPS)}\n'
    return {
        'config': write('nova.conf', _CONFIG.format(scratch)),
        'groups': write('groups.conf', groups),
        'other_driver': write('other.conf', '[DEFAULT]\ncompute_driver = x\n'),
        'metadata': write('metadata', json.dumps({'devices': [device]})),
        'sysfs': scratch / 'sys',
        'root': scratch / 'root',
        'links': scratch / 'links',
        'server': _SERVER,
        'serial': _SERIAL,
        'stranger': _STRANGER,
        'host': host('host', _SERIAL),
        'host_without_serial': host('without', None),
        'host_with_other_serial': host('other', _STRANGER),
        'no_host': f'test://{scratch}/nothing',
        'no_database': f'sqlite:///{scratch}/nothing/cell',
        'no_file': scratch / 'nothing',
        'every_wish': '--root-group Fast-1.a --ephemeral-group b '
        '--swap-group b --exclusive --replicas 2',
    }


def _with_settings(line):
    """Keep each run from this machine's configuration and drives."""
    if '--connection' in line or line.startswith(_WITHOUT_SETTINGS):
        return line
    settings = '--config-file {config}'
    if line.startswith(('group', 'volume', 'replica', 'metrics')):
        settings += ' --config-file {groups}'
    command, flag, rest = line.partition(' --config-file')
    return f'{command} {settings}{flag}{rest}'


def describe(scratch):
    words = _prepare(scratch)
    lines = {
        f'nova-serials {line}': f'nova-serials {_with_settings(line)}'
        for line in _NOVA_SERIALS.strip().splitlines()
    }
    for line in _GUEST.strip().splitlines():
        name = f'nova-serials-guest {line}'
        lines[name] = name + ' --metadata {metadata} --sysfs {sysfs}'
    with (
        # The commands ask for root before they find that there is no device.
        mock.patch('os.geteuid', return_value=0),
        # A file cannot be lost, and there is no second one to move to.
        mock.patch('nova_serials.moves.drives.mover.Mover.move'),
        mock.patch(
            'nova_serials.servers.lost_disks.recreate',
            lambda volumes, name, _: volumes.describe(name),
        ),
        mock.patch.dict(os.environ, LEDGER_IMAGE=str(scratch / 'drive')),
    ):
        return {
            name: _outcome(line.format(**words).split())
            for name, line in lines.items()
        }


def _outcome(argv):
    code, out, err = command_line.run(*argv)
    if 'json' not in argv:
        return {'exit code': code}
    assert out, f'{argv} printed nothing: {err}'
    printed = json.loads(out)
    if printed == []:
        # With no rows, only the header of a CSV has the keys.
        argv[argv.index('json')] = 'csv'
        header = next(csv.reader(command_line.run(*argv)[1].splitlines()))
        printed = [dict.fromkeys(header)]
    return {'exit code': code, 'json': shape(printed)}


def shape(value):
    """Return JSON with the type of each value in its place."""
    if isinstance(value, dict):
        return {key: shape(item) for key, item in value.items()}
    if isinstance(value, list):
        return {'each': shape(value[0]) if value else None}
    return None if value is None else type(value).__name__
