"""After each fault at each state of a move, the hosts recover by themselves.

The first test of a fault plays it for all of that fault's selected tests, and
each test then reports its own server. So ``-k`` chooses what is run.
"""

import functools

import pytest

from tests.cloud.matrix import cases
from tests.cloud.matrix import faults
from tests.cloud.matrix import kinds
from tests.cloud.matrix import rounds
from tests.cloud.matrix import subject

#: The others are periodic.
IN_CI = {
    'compute_source': ('cold_copying', 'cold_pivoted', 'live_verified'),
    'compute_destination': ('cold_verified', 'cold_switched', 'live_copying'),
}


def matrix():
    for row, fault in enumerate(faults.FAULTS):
        for column, case in enumerate(cases.CASES):
            if fault.meets(case):
                # So that each host's four faults meet the four kinds.
                kind = kinds.choose(case, column + row // 2 + row % 2)
                in_ci = case.name in IN_CI.get(fault.name, ())
                yield pytest.param(
                    *(fault, case, kind),
                    id=f'{fault.name}-{case.name}-{kind.name}',
                    marks=() if in_ci else pytest.mark.periodic,
                )


def play(stage, fault, wanted):
    stage.hold_all(wanted)
    if stage.sound:
        with fault.inject(stage.cloud.hosts[fault.host], stage.sound):
            stage.release()
        stage.note(fault.name)
    stage.each(subject.Subject.recovers)
    stage.finish()


@pytest.fixture(scope='module')
def outcome_of(request, cloud, shared_state, catalog):
    selected = rounds.selected(request, test_recovery)

    @functools.cache
    def outcome_of(fault):
        ours = [each for each in selected if each['fault'] is fault]
        wanted = [(each['case'], each['kind']) for each in ours]
        return rounds.run(shared_state, catalog, play, fault, wanted)

    is_local = any(each['case'].target == cases.SOURCE for each in selected)
    if is_local:
        same_host = {'DEFAULT': {'allow_resize_to_same_host': True}}
        cloud.control.restart('nova-api', same_host)
    yield outcome_of
    if is_local:
        cloud.control.restart('nova-api')


@pytest.mark.timeout(2400)
@pytest.mark.parametrize(('fault', 'case', 'kind'), list(matrix()))
def test_recovery(outcome_of, fault, case, kind):
    outcome_of(fault).report(case)
