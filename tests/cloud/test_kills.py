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

#: The others are periodic.
IN_CI = {}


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


@pytest.fixture(scope='module')
def failures(request, cloud, shared_state, catalog):
    """A function that returns a fault's failures, by case."""
    selected = [
        item.callspec.params
        for item in request.session.items
        if item.originalname == test_recovery.__name__
        and item.module is request.module
    ]

    @functools.cache
    def play(fault):
        wanted = [
            (p['case'], p['kind']) for p in selected if p['fault'] is fault
        ]
        try:
            with rounds.staged(shared_state, catalog) as stage:
                return rounds.play(stage, fault, wanted)
        except Exception as error:
            return {case: (error, 'The round failed') for case, _ in wanted}

    is_local = any(p['case'].target == cases.SOURCE for p in selected)
    if is_local:
        same_host = {'DEFAULT': {'allow_resize_to_same_host': True}}
        cloud.control.restart('nova-api', same_host)
    yield play
    if is_local:
        cloud.control.restart('nova-api')


@pytest.mark.timeout(2400)
@pytest.mark.parametrize(('fault', 'case', 'kind'), list(matrix()))
def test_recovery(failures, fault, case, kind):
    if case in failures(fault):
        error, state = failures(fault)[case]
        raise AssertionError(f'{error}\n{state}') from error
