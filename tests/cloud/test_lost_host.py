"""Both hosts lose power, and only the source comes back.

Its copies wait. The operator gives up the destination for half of the servers.
Then the destination returns after all, and the other half recover alone.
"""

import dataclasses
import json
import time

import pytest

from tests.cloud.matrix import cases
from tests.cloud.matrix import faults
from tests.cloud.matrix import kinds
from tests.cloud.matrix import rounds
from tests.cloud.matrix import subject

pytestmark = [pytest.mark.periodic, pytest.mark.timeout(2400)]

#: At these states the source cannot know that its copy is current.
DOUBTFUL = [
    case
    for case in cases.CASES
    if case.name in ('cold_switched', 'live_copying', 'live_verified')
]
AWAITED = [dataclasses.replace(c, name=f'{c.name}_awaited') for c in DOUBTFUL]
GIVEN_UP = [
    dataclasses.replace(c, name=f'{c.name}_given_up', ends=(cases.SOURCE,))
    for c in DOUBTFUL
]


def recover(server, *options):
    argv = ('nova-serials', 'disk', 'recover', server.id, '-f', 'json')
    return server.cloud.hosts[cases.SOURCE].run(*argv, *options, check=False)


def is_untouched(server):
    libvirtd = server.cloud.hosts[cases.SOURCE].libvirtd
    assert server.id not in libvirtd.virsh('list', '--uuid'), 'It has started'
    states = [volume['state'] for volume in server.volumes_on(cases.SOURCE)]
    assert states == ['ready'] * len(server.kind.groups), 'It was erased'


def shows_its_plan_and_waits(server):
    shown = recover(server, '--dry-run')
    assert shown.returncode == 0, shown.stderr
    plan = json.loads(shown.stdout)
    assert plan['needs_consent'], plan
    assert plan['steps'], plan
    assert plan['loss'], plan
    if server.case in GIVEN_UP:
        refused = recover(server)
        assert refused.returncode == 1
        assert '--yes' in refused.stderr
    is_untouched(server)


def runs_on_the_operators_word(server):
    # The plan has said that this is lost.
    server.forget_writes_on(cases.DESTINATION)
    done = recover(server, '--yes')
    assert done.returncode == 0, done.stderr
    server.recovers()


def play(stage, wanted):
    source, destination = (stage.cloud.hosts[name] for name in cases.BOTH)
    stage.hold_all(
        (case, kinds.choose(case, turn)) for turn, case in enumerate(wanted)
    )
    source.power_off()
    destination.power_off()
    stage.release()
    source.power_on()
    time.sleep(faults.OUTAGE)
    stage.each(shows_its_plan_and_waits)
    given_up = [server for server in stage.sound if server.case in GIVEN_UP]
    stage.each(runs_on_the_operators_word, given_up)
    stage.each(is_untouched, [s for s in stage.sound if s not in given_up])
    destination.power_on()
    stage.each(subject.Subject.recovers)
    stage.finish()


@pytest.fixture(scope='module')
def outcome(request, shared_state, catalog):
    wanted = [each['case'] for each in rounds.selected(request, test_return)]
    return rounds.run(shared_state, catalog, play, wanted)


@pytest.mark.parametrize('case', AWAITED + GIVEN_UP, ids=lambda c: c.name)
def test_return(outcome, case):
    outcome.report(case)
