"""The recoverer inside a real service, on green threads."""

from unittest import mock

import eventlet
from nova.compute import manager

from nova_serials.moves.hosts import questions
from tests.rigs.nova import grouped_cloud

QUESTION = questions.Question('s', 'm', 'live', 'one', 'two')


def test_an_ssh_that_ends_before_it_has_read_the_question():
    with eventlet.Timeout(120):
        silences = {questions.ask(['false'], QUESTION) for _ in range(20)}

    assert silences == {questions.Silence('SSH ended with status 1')}


def test_one_that_never_ends():
    assert (
        'did not answer'
        in questions.ask(['sleep', '60'], QUESTION, 0.1).reason
    )


class StartTest(grouped_cloud.GroupedCloud):
    def test_recovery_waits_until_the_service_has_started(self):
        hook, seen = manager.ComputeManager.pre_start_hook, []

        def look(compute, *args):
            other = eventlet.spawn(lambda: compute.driver._recoverer.ready)
            seen.append(other.wait())
            hook(compute, *args)

        with mock.patch.object(manager.ComputeManager, 'pre_start_hook', look):
            self.add_host(fast=[100])

        self.assertEqual([False], seen)
        self.assertTrue(self.computes['host1'].driver._recoverer.ready)
