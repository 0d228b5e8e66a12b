"""Sampling new disks in a nova-compute that is root, and has green threads."""

import subprocess
import sys

# One after another, a dozen hard disks could outlast a turn at the lock.
SCRIPT = """
import eventlet
eventlet.monkey_patch()
import contextlib
import types
from nova_serials.host.devices import blockio, samples

both = eventlet.patcher.original('threading').Barrier(2, timeout=20)

def opened(path):
    both.wait()
    return contextlib.nullcontext()

blockio.opened = opened
blockio.read = lambda descriptor, offset, size: b'data'
disks = [types.SimpleNamespace(path=path, size=1 << 30) for path in 'ab']
assert samples.not_blank(disks) == {'a', 'b'}
"""


def test_a_slow_disk_stops_no_other_thread():
    subprocess.run([sys.executable, '-c', SCRIPT], check=True)
