"""The alert rules in promtool, on what the collector makes of overviews."""

import dataclasses
from importlib import resources
import json
import types

import pytest
import yaml

from nova_serials.backups import watching
from nova_serials.groups import extents
from nova_serials.groups import model
from nova_serials.groups.pools import journal
from nova_serials.groups.pools.shared import record as records
from nova_serials.health import exporter
from nova_serials.health import metrics
from nova_serials.health import move_checks
from nova_serials.health import readings
from nova_serials.host import hardware
from nova_serials.host.devices import smart
from nova_serials.host.qemu import access
from nova_serials.moves.hosts import journal as moves
from nova_serials.replicas.rules import model as sets
from nova_serials.volumes import overview
from tests.rigs.drives import scrapes
from tests.rigs.drives.loop_devices import run

RULES = (
    resources.files('nova_serials.etc') / 'prometheus/nova-serials.rules.yml'
)
DAY = 86400
#: promtool's clock begins at 0, and each case lasts so many minutes.
MINUTES = 420
#: A drive can say anything of itself.
SERIAL = 'Z"1\\\n} 1'

KNOWN = (('A', '1'), ('B', '2'))
EQUAL = sets.Check(-DAY, (('A', 'B'),), done=100, finished=-DAY)
MOVE = journal.Move('v', 'id', 'v.m1')
IMAGE = records.Image('three', 'image', 3)
VOLUME = model.Volume('v', 'g', 1, None, (), (extents.Extent('d', 0, 1),))


def group(free=50, volume=model.READY, broken=None, **drive):
    details = {
        'disk': '/dev/sdb',
        'free': (extents.Extent('d', 100 - free, free),),
        'hardware': hardware.Hardware('/dev/sdb', serial=SERIAL),
    }
    drives = (model.Drive('d', size=100, **details | drive),)
    parts = (extents.Extent('d', 0, 100 - free),)
    volumes = (dataclasses.replace(VOLUME, state=volume, parts=parts),)
    return model.Group('g', 'RAW', False, drives, volumes, broken=broken)


def mirror(*states, progress=None, paused=False, **changes):
    replicas = tuple(
        sets.Replica(name, state, progress=progress)
        for name, state in zip(
            'ABC', states or [sets.HEALTHY] * 2, strict=False
        )
    )
    return sets.ReplicaSet(
        *('m', 'uid', 'g', 100, False, 2, sets.Spec(2, 2, 2, KNOWN)),
        sets.Status(sets.HEALTHY, KNOWN, replicas, paused),
        **{'device': '/dev/md0', 'check': EQUAL} | changes,
    )


def facts(g=None, m=None, orphans=(), moving=(), **more):
    found = overview.Overview((g or group(),), (m or mirror(),), **more)
    return metrics.Facts(found, orphans, moving, 30 * DAY)


def shared(used=50, problem=None, broken=None, old=()):
    ceph = model.Group(
        *('ceph', 'RBD', True),
        shared=True,
        broken=broken,
        places=(model.Place('three', 3), model.Place('two', 2, '', problem)),
        stock=model.Stock(100, used),
    )
    entry = records.Entry('s', 'ceph', 1, IMAGE, 3, 'h1', old=old)
    volume = overview.VolumeInfo.of_shared(entry, access.Cluster())
    return facts(ceph, shared=() if broken else (volume,))


def rebuilding(percent):
    states = (sets.HEALTHY, sets.HEALTHY, sets.REBUILDING)
    return facts(m=mirror(*states, progress=percent))


def erasing(left):
    return facts(backlogs=(overview.Backlog('d', left),))


def checked(**changes):
    return facts(m=mirror(check=dataclasses.replace(EQUAL, **changes)))


def backed_up(newest, interval=DAY):
    server = watching.Server('uuid', 'name', interval, newest, since=0)
    return dataclasses.replace(facts(), backups=[server])


def watched(verdict=smart.PASSED, wear=0.89, move='running', **changes):
    kind, role = moves.Kind.LIVE, moves.Role.SOURCE
    entry = moves.Entry('uuid', 'migration', kind, role, 'h2', '')
    sound = {
        'health': {'d': smart.Health(verdict, wear, 1)},
        'secrets': {'': True, 'ceph': True},
        'host_moves': [move_checks.Move(entry, move)],
    }
    return dataclasses.replace(facts(), **sound | changes)


#: Each is a host at the first and at the second minute, which then continues
#: in the same way. None of them needs an operator.
QUIET = {
    'sound': [facts()],
    'full of retired volumes': [facts(group(1, model.ERASING))],
    'shared': [shared()],
    'first backup to come': [backed_up(None)],
    'backup under way': [backed_up(-DAY)],
    'no more backups wanted': [backed_up(-9 * DAY, None)],
    'erasing': [erasing(1000), erasing(999)],
    'rebuilding': [rebuilding(0), rebuilding(0.1)],
    'stopped': [facts(m=mirror(sets.OFFLINE, sets.OFFLINE, device=None))],
    'new mirror': [facts(m=mirror(check=None))],
    'swap differs': [checked(swap=True, differing=1, camps=(('A',), ('B',)))],
    'migrating': [watched()],
    'resize to confirm': [watched(wear=None, move='waiting')],
    'moving': [facts(moving=['v'], moves=(MOVE,))],
}
#: By alert: a host that raises it and no other, and after how many minutes.
AILING = {
    'MetricsStale': (facts(), 16),
    'MetricsIncomplete': (facts(orphans=None), 15),
    'GroupAlmostFull': (facts(group(free=4)), 60),
    'DriveFailed': (facts(group(disk=None, problem=model.MISSING)), 5),
    'DriveSmartFailed': (watched(smart.FAILED), 5),
    'DriveWorn': (watched(wear=0.9), 60),
    'SecretUnusable': (watched(secrets={'': False, 'ceph': True}), 5),
    'RotationUnfinished': (watched(rotating=True), 60),
    'HostMoveInterrupted': (watched(move='interrupted'), 15),
    'VolumesLost': (facts(group(volume=model.LOST)), 5),
    'OrphanedVolumes': (facts(orphans=[VOLUME]), 360),
    'EraseStalled': (erasing(1000), 60),
    'MirrorDegraded': (facts(m=mirror(sets.HEALTHY, sets.FAILED)), 5),
    'MirrorWritesPaused': (facts(m=mirror(paused=True)), 0),
    'MirrorRebuildStalled': (rebuilding(40), 360),
    'MirrorCheckFailed': (checked(unreadable=('A',)), 0),
    'MirrorCheckOverdue': (checked(finished=-38 * DAY), 60),
    'MoveInterrupted': (facts(moves=(MOVE,)), 15),
    'BackupOverdue': (backed_up(-3 * DAY), 15),
    'GroupBroken': (facts(group(broken='it is')), 5),
    'SharedGroupUnavailable': (shared(broken='no answer'), 5),
    'PoolNotOffered': (shared(problem='has no quorum'), 15),
    'SharedGroupAlmostFull': (shared(used=91), 60),
    'OldCopiesKept': (shared(old=(IMAGE,)), 360),
}


def scrape(found, began=0):
    samples = (('reading_duration_seconds', {}, 1), *metrics.samples(found))
    reading = readings.Reading(began, samples)
    reader = types.SimpleNamespace(read=lambda seconds: reading)
    return scrapes.Scrape(exporter.Collector(reader, 1).text().decode())


def selector(name, labels):
    pairs = (f'{key}={json.dumps(value)}' for key, value in labels.items())
    return f'{name}{{{",".join(pairs)}}}'


def series(hosts, minute=60):
    first, second = scrape(hosts[0]), scrape(hosts[-1], began=minute)
    return [
        {
            'series': selector(a.name, {**a.labels, 'instance': 'h1'}),
            'values': f'{a.value:f}{b.value - a.value:+f}x{MINUTES}',
        }
        for a, b in zip(first.samples, second.samples, strict=True)
    ]


def firing(minute, *names):
    return {
        'expr': 'count by (alertname) (ALERTS{alertstate="firing"})',
        'eval_time': f'{minute}m',
        'exp_samples': [
            {'labels': f'{{alertname="NovaSerials{name}"}}', 'value': 1}
            for name in names
        ],
    }


@pytest.fixture
def promtool_test(programs, tmp_path):
    def test(case):
        # Or a case could be quiet only because its series have ended.
        present = {
            'expr': 'sum(nova_serials_reading_fresh)',
            'eval_time': f'{MINUTES}m',
            'exp_samples': [{'labels': '{}', 'value': 1}],
        }
        case.setdefault('promql_expr_test', []).append(present)
        cases = [{'interval': '1m', **case}]
        document = {'rule_files': [str(RULES)], 'tests': cases}
        (tmp_path / 'test.yml').write_text(yaml.safe_dump(document))
        run(programs / 'promtool', 'test', 'rules', tmp_path / 'test.yml')

    return test


def test_every_metric_follows_the_conventions(programs):
    with_shares = dataclasses.replace(group(), speed=model.Speed(200, 1 << 27))
    everything = dataclasses.replace(
        rebuilding(1).overview,
        groups=(with_shares, *shared().overview.groups),
        shared=shared().overview.shared,
        moves=(MOVE,),
        backlogs=erasing(1).overview.backlogs,
    )
    backups = backed_up(1).backups
    scraped = scrape(watched(overview=everything, backups=backups))

    run(programs / 'promtool', 'check', 'metrics', stdin=scraped.text)
    run(programs / 'promtool', 'check', 'rules', '--lint-fatal', RULES)
    assert {sample.name for sample in scraped.samples} == {
        metrics.PREFIX + name for name in metrics.HELP
    }
    assert scraped('drive_info', serial=SERIAL) == 1


@pytest.mark.parametrize('name', QUIET)
def test_normal_work_raises_no_alert(promtool_test, name):
    promtool_test(
        {
            'input_series': series(QUIET[name]),
            'promql_expr_test': [firing(MINUTES)],
        }
    )


@pytest.mark.parametrize(
    'name',
    [
        rule['alert'].removeprefix('NovaSerials')
        for rule in yaml.safe_load(RULES.read_text())['groups'][0]['rules']
    ],
)
def test_a_fault_raises_its_alert_in_time(promtool_test, name):
    host, minutes = AILING[name]
    also = ['MetricsIncomplete'] * (name == 'GroupBroken')
    promtool_test(
        {
            'input_series': series([host], 60 * (name != 'MetricsStale')),
            'promql_expr_test': [
                *[firing(minutes - 1)] * bool(minutes),
                firing(minutes, name),
                firing(MINUTES, name, *also),
            ],
        }
    )


def test_a_shared_group_raises_one_alert_for_all_hosts(promtool_test):
    one = series([AILING['SharedGroupUnavailable'][0]])
    other = [
        each | {'series': each['series'].replace('"h1"', '"h2"')}
        for each in one
        if 'reading_fresh' not in each['series']
    ]
    promtool_test(
        {
            'input_series': one + other,
            'promql_expr_test': [firing(MINUTES, 'SharedGroupUnavailable')],
        }
    )


def test_an_alert_names_the_drive_to_pull(promtool_test):
    labels = {'instance': 'h1', 'group': 'g', 'drive': 'd', 'serial': SERIAL}
    alert = {
        'exp_labels': {**labels, 'state': 'missing', 'severity': 'critical'},
        'exp_annotations': {
            'summary': f'Drive {SERIAL} of h1 is in the state missing.',
            'description': 'Run "nova-serials group show g" there.',
            'manual': 'drive-failure.html',
        },
    }
    promtool_test(
        {
            'input_series': series([AILING['DriveFailed'][0]]),
            'alert_rule_test': [
                {
                    'alertname': 'NovaSerialsDriveFailed',
                    'eval_time': '5m',
                    'exp_alerts': [alert],
                }
            ],
        }
    )
