"""The host's lock: its order, the last release, and holders that hang."""

import contextlib
import fcntl
import os
import signal
import struct
import threading
import time

import greenlet
import pytest

from nova_serials.host import process
from nova_serials.host import retry
from nova_serials.host.locking import host_lock
from nova_serials.host.locking import locks
from tests.rigs.drives import kills


@pytest.fixture
def path(tmp_path):
    return str(tmp_path)


@contextlib.contextmanager
def released_lock(path, shared=False):
    """Try as a6e29ae does, and yield whether that has worked."""
    start, length = (2 << 60) + time.monotonic_ns(), 120 * 10**9
    kind = fcntl.F_RDLCK if shared else fcntl.F_WRLCK
    with open(f'{path}/locks', 'a+b') as file:
        try:
            request = struct.pack(
                'hhqqi4x', kind, os.SEEK_SET, start, length, 0
            )
            fcntl.fcntl(file, fcntl.F_OFD_SETLK, request)
        except BlockingIOError:
            yield False
        else:
            yield True


def wait_for_waiters(path, count):
    def waiters():
        with locks.opened(path) as file:
            queue = range(host_lock._QUEUE, host_lock._LEASES)
            return len(list(host_lock.Lease(file, True)._rivals(queue)))

    assert retry.until(lambda: waiters() == count, 60)


def queue_up(path, served, name, shared=False):
    def take():
        with host_lock.taken(path, shared):
            served.append(name)

    thread = threading.Thread(target=take)
    thread.start()
    return thread


def test_the_first_to_come_is_served_first(path, monkeypatch):
    monkeypatch.setattr(host_lock, '_PATIENCE_SECONDS', 60)
    served, threads = [], []
    with host_lock.taken(path):
        for number in range(12):
            threads.append(queue_up(path, served, number, number % 2 == 1))
            wait_for_waiters(path, number + 1)
        assert served == []
    # The last holder does not get ahead of them.
    with host_lock.taken(path):
        assert served == list(range(12))
    for thread in threads:
        thread.join()


def test_readers_share_it_and_do_not_pass_a_writer(path):
    served = []
    with (
        host_lock.taken(path, shared=True),
        host_lock.taken(path, shared=True),
    ):
        writer = queue_up(path, served, 'writer')
        wait_for_waiters(path, 1)
        reader = queue_up(path, served, 'reader', shared=True)
        wait_for_waiters(path, 2)
    writer.join()
    reader.join()
    assert served == ['writer', 'reader']


def test_it_and_the_last_release_keep_each_other_out(path):
    for ours, theirs in ((False, False), (False, True), (True, False)):
        with host_lock.taken(path, ours), released_lock(path, theirs) as got:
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
    monkeypatch.setattr(host_lock, 'LEASE_SECONDS', 1)
    with host_lock.taken(path) as hanging:
        hanging.change('ill')
        with host_lock.taken(path) as lease:
            assert lease.is_hung('ill') and not lease.is_hung('well')
            lease.change('well')
            with released_lock(path) as got:
                assert not got
        # What it has read may be out of date by now.
        with pytest.raises(locks.Timeout, match='hung drive'):
            hanging.change('well')
    with host_lock.taken(path) as lease:
        assert not lease.is_hung('ill')


def test_a_waiter_that_is_stopped_is_passed(path):
    def wait_in_line():
        leases = range(host_lock._LEASES, host_lock._CHANGES.start)
        with locks.opened(path) as file:
            assert retry.until(lambda: file.rival(leases), 60)
        with host_lock.taken(path):
            pass

    pid = kills.spawn(wait_in_line)
    try:
        with host_lock.taken(path):
            wait_for_waiters(path, 1)
            os.kill(pid, signal.SIGSTOP)
            os.waitpid(pid, os.WUNTRACED)
        with host_lock.taken(path):
            wait_for_waiters(path, 1)
    finally:
        os.kill(pid, signal.SIGCONT)
        assert kills.wait(pid) == 0


def test_a_green_thread_leaves_no_closed_lock_to_the_others(tmp_path):
    """This process imported the locks with no monkey patching."""

    def hold(name):
        with locks.held(str(tmp_path), locks.VOLUME.of(name)):
            greenlet.getcurrent().parent.switch()

    first, second = greenlet.greenlet(hold), greenlet.greenlet(hold)
    first.switch('first')
    second.switch('second')
    first.switch()
    second.switch()

    assert process.run(['readlink', '/proc/self/fd/0']) == '/dev/null\n'
