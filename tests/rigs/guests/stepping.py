"""A command that stops after each step of a move, until a test resumes it.

A step is a change of the journal, of a link, of Ceph, or of the guest.
"""

import contextlib
import os
import pathlib
import signal
import subprocess
import sys

from nova_serials.cmd import base
from nova_serials.cmd import main
from nova_serials.groups.ownership import drive_record
from nova_serials.groups.policies.rbd import pool as rbd_pool
from nova_serials.host.qemu import block_jobs
from nova_serials.moves.drives import guest_domain
from nova_serials.servers import links

_CHECKOUT = pathlib.Path(__file__).parents[3]


class Command:
    """Use it in a ``with`` block, at whose end it is killed."""

    def __init__(self, argv, prefix=()):
        self.steps = []
        script = (
            f'import sys; sys.path.append({str(_CHECKOUT)!r}); '
            'from tests.rigs.guests import stepping; '
            'stepping.run(sys.argv[1:])'
        )
        self.process = subprocess.Popen(
            [*prefix, sys.executable, '-I', '-c', script, *argv],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            # A prefix such as nsenter forks.
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.kill()
        self.process.__exit__(*exc_info)

    def run_to(self, step):
        """Continue until this step is next taken."""
        while True:
            if self.steps:
                self.process.stdin.write('\n')
                self.process.stdin.flush()
            line = self.process.stdout.readline()
            assert line, f'No {step} after {self.steps}: {self.finish()}'
            self.steps.append(line.strip())
            if self.steps[-1] == step:
                return

    def release(self):
        """Let it continue, and stop no more."""
        self.process.stdin.close()

    def finish(self):
        """Return the exit status and standard error."""
        self.release()
        self.steps += self.process.stdout.read().splitlines()
        said = self.process.stderr.read()
        return self.process.wait(), said

    def kill(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def _journal(record):
    """Name a journal by what a kill would leave of it."""
    if not record.moves:
        return 'ended'
    move = record.moves[-1]
    renamed = move.target and move.state == 'verified'
    return 'renaming' if renamed else move.state


def _record(pool, old, new):
    """Name a write of Ceph's record by what it does to a change of copies."""
    if any(entry.change for entry in new.entries):
        return 'intent'
    images = [{entry.image for entry in each.entries} for each in (old, new)]
    return 'record' if images[0] == images[1] else 'swap'


def run(argv):
    def stop_after(owner, name, describe=None):
        real = getattr(owner, name)

        def wrapper(*args, **kwargs):
            result = real(*args, **kwargs)
            with contextlib.suppress(BrokenPipeError):
                step = describe(*args) if describe else name
                os.write(1, f'{step}\n'.encode())
                os.read(0, 1)
            return result

        setattr(owner, name, wrapper)

    stop_after(drive_record, 'save', lambda path, record: _journal(record))
    stop_after(links, 'point')
    stop_after(rbd_pool.RbdPool, 'swap', _record)
    stop_after(rbd_pool.RbdPool, 'make')
    stop_after(rbd_pool.RbdPool, 'sparsify', lambda *_: 'filled')
    stop_after(block_jobs.BlockJob, 'start', lambda *_: 'start_copy')
    stop_after(block_jobs.BlockJob, 'pivot')
    stop_after(block_jobs.Copy, '_hold', lambda *_: 'hold')
    stop_after(block_jobs.Copy, 'pause')
    stop_after(guest_domain.Domain, 'resume')
    # The report goes like the table, which leaves only the complaints.
    base.tell = lambda *_: None
    with open(os.devnull, 'w') as sys.stdout:
        sys.exit(main.main(argv))
