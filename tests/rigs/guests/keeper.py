"""Run daemons, and leave neither them nor their descendants behind.

Usage: keeper.py [--detach] COMMAND...; each command is one shell-quoted
argument. Everything is killed on SIGTERM, when a command ends, or (without
--detach) when standard input closes, which happens however the parent dies.
"""

import contextlib
import ctypes
import os
import select
import shlex
import signal
import subprocess
import sys

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def _kill_descendants():
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        os.wait()


def _reap():
    """Yield the ids of the children that have ended."""
    with contextlib.suppress(ChildProcessError):
        while pid := os.waitpid(-1, os.WNOHANG)[0]:
            yield pid


def main(arguments):
    lifeline = [] if '--detach' in arguments else [sys.stdin]
    commands = [shlex.split(a) for a in arguments if a != '--detach']
    # QEMU leaves its parent and its session; as a subreaper, we inherit it.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup)
    for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    try:
        daemons = [
            subprocess.Popen(command, stdin=subprocess.DEVNULL)
            for command in commands
        ]
        while select.select([signals, *lifeline], [], [])[0] == [signals]:
            if os.read(signals, 1)[0] != signal.SIGCHLD:
                break
            if set(_reap()) & {daemon.pid for daemon in daemons}:
                break
    finally:
        _kill_descendants()


if __name__ == '__main__':
    main(sys.argv[1:])
