"""The table of locks: its bytes stay, and a wrong order raises."""

from concurrent import futures
import contextlib
import itertools

import greenlet
import pytest

from nova_serials.host.locking import host_lock
from nova_serials.host.locking import locks

ORDER = [
    locks.SERVER,
    locks.MOVE,
    locks.PAUSE,
    locks.MIRROR,
    locks.VOLUME,
    locks.HOST,
    locks.MIRROR_RECORD,
]


@pytest.fixture
def take(tmp_path):
    def taken(lock, name='x', **how):
        if lock is locks.HOST:
            return host_lock.taken(str(tmp_path))
        return locks.held(str(tmp_path), lock.of(name), **how)

    return taken


def test_the_names_and_bytes_are_those_of_the_last_release():
    table = (v for v in vars(locks).values() if isinstance(v, locks.Lock))
    assert {lock.of('x', 0).name for lock in table} == {
        *('use server x', 'pause server x', 'cancel server x', 'move x'),
        *('replica set x', 'replica record x', 'check x', 'check drive x'),
        *('volume x', 'reserved x', 'wanted x', 'cancelled x', 'urgent x'),
        *('drives', 'silent x', 'metrics-x 0', 'remove x'),
        *('working x', 'steered x', 'bench'),
        *('back up server x', 'end backup x'),
        *('secret', 'rotate secret', 'smart x'),
    }
    # The start of the SHA-256 of "abc".
    assert list(locks.Lock('abc').byte) == [0xBA7816BF8F01CF]


def test_only_the_right_order_is_allowed(take):
    for first, second in itertools.combinations(ORDER, 2):
        with take(second), pytest.raises(locks.WrongOrder), take(first):
            pass
        with take(first), take(second):
            pass


def test_a_try_a_flag_and_an_equal_rank_need_no_order(take, tmp_path):
    with (
        take(locks.VOLUME, 'b'),
        take(locks.VOLUME, 'a'),
        take(locks.HOST),
        take(locks.WANTED, shared=True),
        take(locks.MIRROR, timeout=0),
    ):
        assert locks.is_held(str(tmp_path), locks.MIRROR.of('x'))


def test_a_shared_hold_and_a_try_set_the_order(take):
    for how in ({'shared': True}, {'timeout': 0}):
        with (
            take(locks.MOVE, **how),
            pytest.raises(locks.WrongOrder, match='before "move x"'),
            take(locks.SERVER, shared=True),
        ):
            pass


def test_each_thread_has_an_order_of_its_own(take):
    def take_the_first():
        with take(locks.SERVER):
            return True

    with take(locks.HOST), futures.ThreadPoolExecutor(1) as native:
        assert native.submit(take_the_first).result()
        assert greenlet.greenlet(take_the_first).switch()


def test_an_uncounted_lock_is_held_and_sets_no_order(take, tmp_path):
    with contextlib.ExitStack() as stack:
        with locks.uncounted():
            stack.enter_context(take(locks.VOLUME))
        with take(locks.MOVE):
            assert locks.is_held(str(tmp_path), locks.VOLUME.of('x'))
