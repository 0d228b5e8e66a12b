"""The order of a move's steps, and what a failure gives back."""

import contextlib
import logging
import threading
from unittest import mock

import pytest

from nova_serials.moves.move import Cancelled
from nova_serials.moves.move import Move
from nova_serials.moves.move import Qemu
from nova_serials.moves.move import State
from nova_serials.moves.move import WrongOrder


def within(step, work):
    with step:
        work()


#: Each step, by the one state that allows it.
STEPS = {
    State.PLANNED: lambda move, work: move.reserve(work),
    State.RESERVED: lambda move, work: move.copy(work),
    State.COPYING: lambda move, work: move.verify(),
    State.VERIFIED: lambda move, work: within(move.switch(), work),
    State.SWITCHED: lambda move, work: within(move.release(), work),
}


def test_each_change_of_state_is_logged(caplog):
    with caplog.at_level(logging.INFO), Move('x') as move:
        for step in STEPS.values():
            step(move, mock.MagicMock())
    states = ['reserved', 'copying', 'verified', 'switched', 'released']
    assert caplog.messages == [f'The move of server x is {s}.' for s in states]


@pytest.mark.parametrize('allowed', STEPS)
def test_a_step_out_of_order_does_nothing(allowed):
    for state in set(State) - {allowed}:
        move, work = Move('x', state), mock.MagicMock()
        with pytest.raises(WrongOrder, match=f'is {state.value} cannot'):
            STEPS[allowed](move, work)
        assert (move.state, work.mock_calls) == (state, [])


@pytest.mark.parametrize('step', ['copy', 'verify'])
def test_the_volumes_learn_of_a_failure(step):
    volumes, copier = mock.MagicMock(), mock.Mock()
    getattr(copier, step).side_effect = OSError
    with pytest.raises(OSError), Move('x') as move:
        move.reserve(volumes)
        move.copy(copier)
        move.verify()
    assert move.state is State.ABANDONED
    assert OSError in volumes.__exit__.call_args.args


def test_a_copy_that_is_left_unverified_is_abandoned():
    with Move('x', State.RESERVED) as move:
        move.copy(Qemu())
    assert move.state is State.ABANDONED


def test_a_move_that_has_switched_is_never_abandoned():
    with pytest.raises(OSError), Move('x', State.SWITCHED) as move:
        within(move.release(), mock.Mock(side_effect=OSError))
    assert move.state is State.SWITCHED


def test_cancel_stops_the_copier_and_waits_for_the_volumes():
    move, waiting = Move('x'), []
    deleter = threading.Thread(target=move.cancel, daemon=True)
    volumes = contextlib.ExitStack()
    volumes.callback(lambda: waiting.append(deleter.is_alive()))

    def copy(check):
        deleter.start()
        for _ in range(1000):
            deleter.join(0.01)
            check()

    with pytest.raises(Cancelled), move:
        move.reserve(volumes)
        move.copy(mock.Mock(copy=copy))
    deleter.join(10)
    assert (waiting, deleter.is_alive()) == ([True], False)
