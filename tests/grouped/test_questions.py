"""Asking the other host, from a green thread."""

import eventlet

from nova_serials.moves.hosts import questions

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
