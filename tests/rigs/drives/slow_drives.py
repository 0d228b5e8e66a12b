"""A file that takes writes slowly, to put under a loop device.

qemu-storage-daemon serves an image through FUSE, behind a throttle. Zeroing
and unmapping are throttled too. A request passes at once, and the next one
pays for it.
"""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess

from nova_serials.host import retry

#: The bytes a second of the slow drive in tests and benchmarks.
SLOW = 16 << 20


class SlowFile:
    """``path`` has the image's bytes. It is not slow until ``throttle``."""

    def __init__(self, image):
        assert shutil.which('qemu-storage-daemon'), (
            'Install qemu-system-common'
        )
        assert os.path.exists('/dev/fuse'), 'A slow drive needs FUSE'
        self.path = image.with_suffix('.slow')
        self.path.touch()
        ours, theirs = socket.socketpair()
        self._monitor = ours.makefile('rw')
        ours.close()
        with theirs:
            self._daemon = subprocess.Popen(
                [
                    *('setpriv', '--pdeathsig=KILL', 'qemu-storage-daemon'),
                    '--object=throttle-group,id=limits',
                    f'--blockdev=file,node-name=file,filename={image},'
                    'discard=unmap,locking=off,cache.no-flush=on',
                    '--blockdev=throttle,node-name=slow,file=file,'
                    'throttle-group=limits,discard=unmap',
                    '--export=fuse,id=export,node-name=slow,writable=on,'
                    f'mountpoint={self.path}',
                    f'--chardev=socket,id=qmp,fd={theirs.fileno()}',
                    '--monitor=chardev=qmp',
                ],
                pass_fds=[theirs.fileno()],
            )
        try:
            assert self._monitor.readline(), 'qemu-storage-daemon has failed'
            self._ask('qmp_capabilities')
        except BaseException:
            self.close()
            raise

    def throttle(self, rate=SLOW):
        """Take so many bytes a second. 0 is no limit."""
        self._ask(
            'qom-set',
            path='/objects/limits',
            property='limits',
            value={'bps-write': rate},
        )

    @contextlib.contextmanager
    def stopped(self):
        """Answer no request, not even a read, until the block ends."""
        self._daemon.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._daemon.send_signal(signal.SIGCONT)

    def close(self):
        self._monitor.close()
        self._daemon.terminate()
        if not retry.until(lambda: self._daemon.poll() is not None, 30):
            self._daemon.kill()
            self._daemon.wait()
        subprocess.run(['umount', '--lazy', self.path], capture_output=True)
        self.path.unlink()

    def _ask(self, command, **arguments):
        request = {'execute': command, 'arguments': arguments}
        print(json.dumps(request), file=self._monitor, flush=True)
        answer = json.loads(self._monitor.readline())
        assert 'return' in answer, answer
