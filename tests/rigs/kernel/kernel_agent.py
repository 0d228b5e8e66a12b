"""Runs commands inside the kernel rig's guest, for ``kernel.Machine``.

The two sides exchange lines of JSON over a virtio serial port. When the host
goes away the agent exits, which stops the guest.
"""

import contextlib
import json
import os
import subprocess
import sys
import threading

_NOT_FOUND = 127


class Agent:
    def __init__(self, port):
        descriptor = os.open(port, os.O_RDWR)
        self._requests = os.fdopen(descriptor, 'rb')
        self._replies = os.fdopen(descriptor, 'wb', closefd=False)
        self._lock = threading.Lock()
        self._processes = {}

    def serve(self):
        # A write waits for the host to connect; a read would see the end.
        self._send(None, 'ready', True)
        for line in self._requests:
            number, action, value = json.loads(line)
            # The process may be gone by the time that a request reaches it.
            with contextlib.suppress(KeyError, OSError):
                getattr(self, action)(number, value)

    def start(self, number, options):
        try:
            process = subprocess.Popen(
                **options,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
                encoding='utf-8',
                errors='surrogateescape',
            )
        except OSError as error:
            self._send(number, 'stderr', f'{error}\n')
            self._send(number, 'exit', _NOT_FOUND)
            return
        self._processes[number] = process
        _thread(self._follow, number, process)

    def write(self, number, text):
        stdin = self._processes[number].stdin
        if text is None:
            stdin.close()
        else:
            stdin.write(text)
            stdin.flush()

    def signal(self, number, signal):
        os.killpg(self._processes[number].pid, signal)

    def _follow(self, number, process):
        stderr = _thread(self._copy, number, 'stderr', process.stderr)
        self._copy(number, 'stdout', process.stdout)
        stderr.join()
        self._send(number, 'exit', process.wait())
        del self._processes[number]

    def _copy(self, number, name, stream):
        for line in stream:
            self._send(number, name, line)

    def _send(self, *message):
        with self._lock:
            self._replies.write(json.dumps(message).encode() + b'\n')
            self._replies.flush()


def _thread(target, *args):
    thread = threading.Thread(target=target, args=args, daemon=True)
    thread.start()
    return thread


if __name__ == '__main__':
    Agent(sys.argv[1]).serve()
