"""What the source of a move says when its receiver goes without a word."""

import subprocess
import sys

import pytest

from nova_serials.moves import transfer
from nova_serials.moves.hosts import transfer_stream


@pytest.mark.parametrize(
    ('program', 'reason'),
    [('true', 'its nova-compute hung up'), ('false', 'ended with status 1')],
)
def test_an_unresponsive_receiver(program, reason):
    sender = transfer_stream.Sender([program], 'host2', {})

    with pytest.raises(transfer.CopyFailed, match=reason), sender:
        pass


_GREEN = """
import eventlet
eventlet.monkey_patch()
from nova_serials.moves.hosts import transfer_stream
argv = ['sh', '-c', 'read _; echo ok']
with transfer_stream.Sender(argv, 'host2', {}) as sender:
    sender.write('disk', 0, memoryview(bytes(4 << 20)))
"""


def test_a_receiver_that_goes_in_the_middle_of_a_green_threads_write():
    done = subprocess.run(
        [sys.executable, '-c', _GREEN], capture_output=True, timeout=120
    )

    assert b'its nova-compute hung up' in done.stderr


def test_a_tool_that_ends_before_a_green_thread_has_given_it_all():
    program = (
        'import eventlet; eventlet.monkey_patch();'
        'from nova_serials.host import process;'
        'process.run(["false"], stdin="x" * (1 << 20))'
    )

    done = subprocess.run(
        [sys.executable, '-c', program], capture_output=True, timeout=120
    )

    assert b'false failed with status 1' in done.stderr
