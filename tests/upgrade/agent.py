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

_BLKZEROOUT = 0x127F
_BLOCK = 4096


def package():
    return list(nova_serials.__path__)


def command(*argv):
    out, err = io.StringIO(), io.StringIO()
    logging.getLogger().handlers.clear()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = main.main(argv)
    return code, out.getvalue(), err.getvalue()


def kill_while_erasing(*argv):
    """Run a command, and kill it before it zeroes its second stretch."""
    stretches = []

    def watch(event, arguments):
        if event == 'fcntl.ioctl' and arguments[1] == _BLKZEROOUT:
            stretches.append(arguments)
            if len(stretches) == 2:
                os.kill(os.getpid(), signal.SIGKILL)

    pid = os.fork()
    if not pid:
        try:
            sys.addaudithook(watch)
            command(*argv)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL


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


def put_text(path, text):
    os.makedirs(os.path.dirname(path), exist_ok=True)
    pathlib.Path(path).write_text(text)


if __name__ == '__main__':
    for line in sys.stdin:
        function, *arguments = json.loads(line)
        print(json.dumps(globals()[function](*arguments)), flush=True)
