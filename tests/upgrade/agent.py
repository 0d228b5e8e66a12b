"""Runs ``nova-serials`` commands and touches their volumes, on request.

One process serves a whole test, since Python takes half a minute to start in
the kernel rig. Requests and replies are lines of JSON.
"""

import base64
import contextlib
import hashlib
import io
import json
import logging
import os
import pathlib
import signal
import subprocess
import sys

import nova_serials
from nova_serials.cmd import main

_BLOCK = 4096


def package():
    return list(nova_serials.__path__)


def command(*argv):
    out, err = io.StringIO(), io.StringIO()
    logging.getLogger().handlers.clear()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = main.main(argv)
    return code, out.getvalue(), err.getvalue()


def _killed(prepare, argv):
    pid = os.fork()
    if not pid:
        try:
            prepare()
            command(*argv)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL


def kill_while_erasing(*argv):
    """Run a command, and kill it once its first step is zeroed and noted."""
    # Private names of the release that writes the samples, here and below.
    from nova_serials.groups import erasing
    from nova_serials.host import blockio

    zero_step, steps = blockio.zero_step, []

    def zero_or_die(*arguments):
        if steps:
            os.kill(os.getpid(), signal.SIGKILL)
        steps.append(zero_step(*arguments))

    def prepare():
        erasing.turn_length = lambda worked: 0
        blockio.zero_step = zero_or_die

    _killed(prepare, argv)


def kill_while_moving(name, step, *argv):
    """Run a command, and kill it just before the journal leaves a step."""
    from nova_serials.groups import drive_record

    save, steps = drive_record.save, []

    def save_or_die(path, record):
        if step in steps:
            os.kill(os.getpid(), signal.SIGKILL)
        save(path, record)
        steps.extend(
            'renamed' if m.target and not m.switched else m.state
            for m in record.moves
            if m.name == name
        )

    _killed(lambda: setattr(drive_record, 'save', save_or_die), argv)


def shell(script):
    return subprocess.check_output(
        ['sh', '-ec', script], stdin=subprocess.DEVNULL, text=True
    )


def fill(device, text, offset, size):
    """Write blocks that all differ, so that a shifted one is noticed."""
    with open(device, 'r+b') as file:
        file.seek(offset)
        for number in range(size // _BLOCK):
            file.write(f'{text} {number}'.encode().ljust(_BLOCK, b'.'))
        file.flush()
        os.fsync(file.fileno())


def digest(device, offset, size):
    with open(device, 'rb') as file:
        file.seek(offset)
        return hashlib.sha256(file.read(size)).hexdigest()


def get_files(directory):
    top = pathlib.Path(directory)
    return {
        str(path.relative_to(top)): base64.b64encode(
            path.read_bytes()
        ).decode()
        for path in sorted(top.rglob('*'))
        if path.is_file()
    }


def put_files(directory, files):
    for name, content in files.items():
        path = pathlib.Path(directory, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(base64.b64decode(content))
        path.chmod(0o600)


def put_text(path, text):
    os.makedirs(os.path.dirname(path), exist_ok=True)
    pathlib.Path(path).write_text(text)


if __name__ == '__main__':
    for line in sys.stdin:
        function, *arguments = json.loads(line)
        print(json.dumps(globals()[function](*arguments)), flush=True)
