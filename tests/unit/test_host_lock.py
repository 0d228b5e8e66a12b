"""The host's lock: its order, the first release, and holders that hang."""

import contextlib
import fcntl
import hashlib
import os
import signal
import struct
import threading

import greenlet
import pytest

from nova_serials.host import process
from nova_serials.host import retry
from nova_serials.host.locking import locks
from nova_serials.host.locking import turns
from tests.rigs.drives import kills


@pytest.fixture
def path(tmp_path):
    return str(tmp_path)


@contextlib.contextmanager
def released_lock(path, shared=False):
    """Try as the first release does, and yield whether that has worked."""
    byte = int.from_bytes(hashlib.sha256(b'drives').digest()[:7], 'big')
    kind = fcntl.F_RDLCK if shared else fcntl.F_WRLCK
    with open(f'{path}/locks', 'a+b') as file:
        try:
            request = struct.pack('hhqqi4x', kind, os.SEEK_SET, byte, 1, 0)
            fcntl.fcntl(file, fcntl.F_OFD_SETLK, request)
        except BlockingIOError:
            yield False
        else:
            yield True


def wait_for_waiters(path, count):
    def waiters():
        with locks.opened(path) as file:
            queue = range(turns._QUEUE, turns._TURNS)
            return len(list(turns.Turn(file, True)._rivals(queue)))

    assert retry.until(lambda: waiters() == count, 60)


def queue_up(path, served, name, shared=False):
    def take():
        with turns.taken(path, shared):
            served.append(name)

    thread = threading.Thread(target=take)
    thread.start()
    return thread


def test_the_first_to_come_is_served_first(path, monkeypatch):
    monkeypatch.setattr(turns, '_PATIENCE_SECONDS', 60)
    served, threads = [], []
    with turns.taken(path):
        for number in range(12):
            threads.append(queue_up(path, served, number, number % 2 == 1))
            wait_for_waiters(path, number + 1)
        assert served == []
    # The last holder does not get ahead of them.
    with turns.taken(path):
        assert served == list(range(12))
    for thread in threads:
        thread.join()


def test_readers_share_a_turn_and_do_not_pass_a_writer(path):
    served = []
    with turns.taken(path, shared=True), turns.taken(path, shared=True):
        writer = queue_up(path, served, 'writer')
        wait_for_waiters(path, 1)
        reader = queue_up(path, served, 'reader', shared=True)
        wait_for_waiters(path, 2)
    writer.join()
    reader.join()
    assert served == ['writer', 'reader']


def test_it_and_the_first_release_keep_each_other_out(path):
    for ours, theirs in ((False, False), (False, True), (True, False)):
        with turns.taken(path, ours), released_lock(path, theirs) as got:
            assert not got
        served = []
        with released_lock(path, theirs) as got:
            waiter = queue_up(path, served, 'ours', ours)
            wait_for_waiters(path, 1)
            waiter.join(0.1)
            assert got and served == []
        waiter.join()
        assert served == ['ours']


def test_a_holder_that_hangs_keeps_only_its_own_group(path, monkeypatch):
    monkeypatch.setattr(turns, 'TURN_SECONDS', 1)
    with turns.taken(path) as hanging:
        hanging.change('ill')
        with turns.taken(path) as turn:
            assert turn.is_hung('ill') and not turn.is_hung('well')
            turn.change('well')
            with released_lock(path) as got:
                assert not got
        # What it has read may be out of date by now.
        with pytest.raises(locks.Timeout, match='hung drive'):
            hanging.change('well')
    with turns.taken(path) as turn:
        assert not turn.is_hung('ill')


def test_a_waiter_that_is_stopped_is_passed(path):
    def wait_in_line():
        assert retry.until(lambda: locks.is_held(path, 'drives'), 60)
        with turns.taken(path):
            pass

    pid = kills.spawn(wait_in_line)
    try:
        with turns.taken(path):
            wait_for_waiters(path, 1)
            os.kill(pid, signal.SIGSTOP)
            os.waitpid(pid, os.WUNTRACED)
        with turns.taken(path):
            wait_for_waiters(path, 1)
    finally:
        os.kill(pid, signal.SIGCONT)
        assert kills.wait(pid) == 0


def test_a_green_thread_leaves_no_closed_lock_to_the_others(tmp_path):
    """This process imported the locks with no monkey patching."""

    def hold(name):
        with locks.named(str(tmp_path), name):
            greenlet.getcurrent().parent.switch()

    first, second = greenlet.greenlet(hold), greenlet.greenlet(hold)
    first.switch('first')
    second.switch('second')
    first.switch()
    second.switch()

    assert process.run(['readlink', '/proc/self/fd/0']) == '/dev/null\n'
