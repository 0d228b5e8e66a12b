"""A third party's policy is found by its entry point, and really works."""

import json
import os
import pathlib
import subprocess
import sys

import pytest

from tests.rigs.drives import ledger_policy
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.drives.loop_devices import read
from tests.rigs.drives.loop_devices import write


@pytest.fixture
def command(host, tmp_path):
    """Run ``nova-serials`` with the policy's package installed."""
    ledger_policy.install(tmp_path / 'site')
    paths = [str(tmp_path / 'site'), os.environ.get('PYTHONPATH')]
    environment = os.environ | {
        'PYTHONPATH': os.pathsep.join(filter(None, paths)),
        'XDG_CACHE_HOME': str(tmp_path / 'cache'),
    }

    def run(line, exit_code=0):
        result = subprocess.run(
            [
                pathlib.Path(sys.executable).with_name('nova-serials'),
                *line.split(),
                f'--config-file={host.config_file}',
            ],
            env=environment,
            capture_output=True,
            text=True,
        )
        assert result.returncode == exit_code, result.stderr
        return json.loads(result.stdout) if result.stdout else result.stderr

    return run


def test_from_a_used_disk_to_volumes_and_back(host, command):
    disk, other = host.add_disk(17, fill=b'\xaa'), host.add_disk(16)
    host.write_groups(theirs=('ledger', [disk]), ours=('RAW', [other]))

    steps = command('group apply -f json')
    assert {s['disk']: (s['action'], s['group']) for s in steps} == {
        disk: ('claim', 'theirs'),
        other: ('claim', 'ours'),
    }

    made = command('volume create v --group=theirs --size=4M -f json')
    assert (made['disk'], made['state']) == (disk, 'ready')
    assert read(made['device']) == bytes(4 * MIB)
    secret = b'secret..' * (MIB // 2)
    write(made['device'], secret)

    command('volume extend v --size=6M -f json')
    assert read(made['device']) == secret + bytes(2 * MIB)

    host.reboot()
    assert not os.path.exists(made['device'])
    command('group apply -f json')
    assert read(made['device'], size=len(secret)) == secret
    groups = {group['name']: group for group in command('group list -f json')}
    assert (groups['theirs']['policy'], groups['theirs']['free']) == (
        'LEDGER',
        10 * MIB,
    )

    with open(made['device'], 'rb'):
        refusal = command('volume delete v', exit_code=1)
    assert refusal == 'nova-serials: v is open; close it\n'
    command('volume delete v')
    assert command('volume list -f json') == []
    assert b'secret' not in read(disk)

    command(f'group release {disk}')
    plan = {s['disk']: s['action'] for s in command('group plan -f json')}
    assert plan == {disk: 'claim', other: 'keep'}


def test_it_gets_moves_and_cordons(host, command):
    disks = {host.add_disk(16), host.add_disk(16)}
    host.write_groups(theirs=('ledger', sorted(disks)))
    command('group apply -f json')
    made = command('volume create v --group=theirs --size=4M -f json')
    write(made['device'], b'secret..' * 1000)

    command(f'group drain {made["disk"]} -f json')

    (moved,) = (
        v for v in command('volume list -f json') if v['state'] == 'ready'
    )
    assert {moved['disk']} == disks - {made['disk']}
    assert read(moved['device'], size=8000) == b'secret..' * 1000
    command('group apply -f json')
    assert b'secret' not in read(made['disk'])
    shown = command('group show -f json')
    assert [row['disk'] for row in shown if row['cordoned']] == [made['disk']]


def test_a_label_that_a_tenant_wrote_is_not_trusted(host, command):
    own, other = host.add_disk(16), host.add_disk(16)
    host.write_groups(theirs=('ledger', [own]))
    command('group apply -f json')
    label = read(own, size=4096)
    (drive,) = command('group show -f json')
    write(other, label.replace(drive['id'].encode(), b'x' * len(drive['id'])))

    assert [row['disk'] for row in command('group show -f json')] == [own]
    plan = {s['disk']: s['reason'] for s in command('group plan -f json')}
    assert 'is not a known drive of this host' in plan[other]

    command(f'group adopt {other}')
    assert len(command('group show -f json')) == 2


def test_a_policy_that_lacks_a_method_is_named(host, command, tmp_path):
    module = tmp_path / 'site/ledger_policy.py'
    module.write_text(module.read_text().replace('def adopt', 'def unused'))
    host.write_groups(ours=('RAW', [host.add_disk(16)]))

    (line,) = command('group list', exit_code=1).splitlines()

    assert 'lacks adopt; upgrade its package' in line
