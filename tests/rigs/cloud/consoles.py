"""Keep all that guests print, though Nova moves and deletes their logs."""

import collections
import contextlib
import os
import threading


class Consoles:
    """Holds each console log of the hosts open, in a ``with`` block.

    virtlogd begins a log by deleting the old one, so an open file loses
    nothing. No guest prints before it has been up for several of these looks.
    """

    def __init__(self, hosts):
        self._hosts = hosts
        self._logs = collections.defaultdict(dict)
        self._forgotten = set()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exc_info):
        self._stop.set()
        self._thread.join()
        for logs in self._logs.values():
            for _, descriptor in logs.values():
                os.close(descriptor)

    def of(self, server_id):
        """Return the host's name and the bytes of each log, oldest first."""
        return [
            (host, os.pread(descriptor, os.fstat(descriptor).st_size, 0))
            for host, descriptor in list(self._logs[server_id].values())
            if descriptor not in self._forgotten
        ]

    def forget(self, server_id, host):
        """Leave out the logs that a server has had on a host so far."""
        logs = list(self._logs[server_id].values())
        self._forgotten.update(log[1] for log in logs if log[0] == host)

    def _watch(self):
        while not self._stop.wait(0.1):
            for host in self._hosts:
                for name in os.listdir(host.instances):
                    with contextlib.suppress(OSError):
                        self._open(host, name)

    def _open(self, host, name):
        path = f'{host.instances}/{name}/console.log'
        logs = self._logs[name.partition('_')[0]]
        if os.stat(path).st_ino not in logs:
            descriptor = os.open(path, os.O_RDONLY)
            inode = os.fstat(descriptor).st_ino
            if (
                logs.setdefault(inode, (host.name, descriptor))[1]
                != descriptor
            ):
                os.close(descriptor)
