"""``replica check``, by hand and by the watcher."""

import dataclasses
import json
import time
import uuid

import pytest

from nova_serials.replicas.operations import checking
from nova_serials.replicas.record import checks
from nova_serials.replicas.record import inventory
from nova_serials.replicas.rules import model
from tests.rigs.drives import library
from tests.rigs.drives import loop_devices
from tests.rigs.drives import scrapes
from tests.rigs.guests import writer
from tests.rigs.kernel import mirrors

MiB = mirrors.MiB


def corrupt(host, replica):
    device = library.volume(host.door, replica.volume).device
    loop_devices.write(device, b'rot', model.HEADER_SIZE + 8192)


def status(host, name='v'):
    return json.loads(host.cli('replica', 'show', name, '-f', 'json')[1])[
        'status'
    ]


def test_a_corrupt_replica_is_named_and_left_alone(scratch_disks, tmp_path):
    scratch_disks(8 * MiB, 8 * MiB, 8 * MiB)
    host = mirrors.Host(tmp_path)
    found = host.create(3)
    with writer.Writer(found.device, pause=0):
        assert host.cli('replica', 'check', 'v')[0] == 0
    wrong = found.status.replicas[1]
    corrupt(host, wrong)

    code, out, _ = host.cli('replica', 'check', 'v')

    assert code == 3 and f'agree against {wrong.id}' in out
    shown = status(host)
    assert (shown['phase'], shown['replicasDiffer']) == ('Degraded', True)
    last = shown['lastCheck']
    assert (last['suspects'], last['firstDifference']) == ([wrong.id], 8192)
    assert library.mirror(host.door, 'v').events[-1].reason == 'ReplicasDiffer'
    assert host.states() == [('v', 'degraded')]
    scraped = scrapes.once(host, '--timeout=300')
    assert scraped('mirror_running', volume='v') == 1
    assert scraped('mirror_healthy_replicas') == 3
    assert scraped('mirror_check_failed') == 1
    assert scraped('mirror_check_progress_ratio') == 1
    checked = scraped('mirror_check_timestamp_seconds')
    assert checked == library.mirror(host.door, 'v').check.finished
    assert scraped('mirror_check_due_timestamp_seconds') > checked
    assert scraped('volumes', state='degraded') == 1
    assert loop_devices.holds(wrong.disk, b'rot')
    code, _, said = host.cli('replica', 'add', 'v')
    assert code == 1 and 'differ' in said

    host.sets.remove('v', wrong.id)
    assert status(host)['phase'] == 'Healthy'
    assert host.sets.check('v', False).result == 'Equal'
    assert host.cli('replica', 'delete', 'v', wrong.id)[0] == 0
    with mirrors.slow_rebuild(found):
        assert host.cli('replica', 'add', 'v')[0] == 0
        scraped = scrapes.once(host, '--timeout=300')
    assert scraped('mirror_rebuild_progress_ratio') < 1
    assert scraped('mirror_replicas') == 2
    assert scraped('mirror_check_failed') == 0


@pytest.mark.periodic
def test_the_watcher_checks_one_volume_on_a_drive_at_a_time(
    scratch_disks, tmp_path, monkeypatch
):
    scratch_disks(20 * MiB, 20 * MiB)
    host = mirrors.Host(tmp_path)
    swap = f'nova-{uuid.UUID(int=1)}-0123abcd-disk.swap'
    sets = [host.create(2, name=name) for name in ('v', swap, 'recent')]
    for found in sets:
        corrupt(host, found.status.replicas[0])
        long_ago = 1 if found.name != 'recent' else time.time()
        check = model.Check(
            long_ago, (tuple(found.states),), finished=long_ago
        )
        checks.save(str(host.state_path), found, check)
    monkeypatch.setattr('nova_serials.replicas.watcher._SWEEP_SECONDS', 1)

    with mirrors.watching(host) as watcher:
        lines = (line for line in watcher if 'replicas differ' in line)
        said = sorted(next(lines).split()[1:4] for _ in range(2))

    assert said == [
        [swap, 'Normal', 'Checked:'],
        ['v', 'Warning', 'ReplicasDiffer:'],
    ]
    results = {
        found.name: found.check for found in host.door.overview().mirrors
    }
    assert results.pop('recent').result == 'Equal'
    first, second = sorted(results.values(), key=lambda check: check.started)
    assert first.finished <= second.started
    assert host.cli('replica', 'check', swap)[0] == 0

    # After a restart it continues where it was, which is past the difference.
    half = dataclasses.replace(check, done=MiB, finished=None)
    checks.save(str(host.state_path), found, half)
    stored = inventory.Inventory(host.sets.settings()).get('recent')
    assert checking.run(stored, False, resume=True).result == 'Equal'
