"""A client of an image in a process of its own, as QEMU is."""

import contextlib
import os
import signal
import subprocess
import sys

from tests.rigs.ceph import settings

_PROGRAM = """
import sys, rados, rbd
conf, user, place = sys.argv[1:]
pool, name = place.split('/')
client = rados.Rados(conffile=conf, rados_id=user, conf={'rbd_cache': 'false'})
client.connect()
context, image = client.open_ioctx(pool), None
for line in sys.stdin:
    try:
        image = image or rbd.Image(context, name)
        if line == 'close\\n':
            image = image.close()
        else:
            image.write(line.strip().encode(), 0)
        print('done', flush=True)
    except rbd.Error:
        print('failed', flush=True)
"""


class Writer:
    def __init__(self, process):
        self._process = process

    def write(self, text):
        """Write at the image's start, and tell whether that worked."""
        print(text, file=self._process.stdin, flush=True)
        return self._process.stdout.readline() == 'done\n'

    def close_image(self):
        """It keeps its address, and opens the image again to write."""
        assert self.write('close')

    @contextlib.contextmanager
    def frozen(self):
        os.kill(self._process.pid, signal.SIGSTOP)
        yield
        os.kill(self._process.pid, signal.SIGCONT)


@contextlib.contextmanager
def writing(ceph, place, text='first'):
    """Yield a ``Writer`` that has the image open, and has written once."""
    argv = [sys.executable, '-c', _PROGRAM, ceph.conf, settings.USER, place]
    pipes = {'stdin': subprocess.PIPE, 'stdout': subprocess.PIPE}
    with subprocess.Popen(argv, text=True, **pipes) as process:
        try:
            writer = Writer(process)
            assert writer.write(text)
            yield writer
        finally:
            process.kill()
