"""Hold a server's move on a host. ``programs/holding.py`` has the points."""

import contextlib
import os
import pathlib
import shutil
import sys

from tests.rigs.cloud import kolla
from tests.rigs.cloud.programs import holding


def _directory(host):
    # This name holds while the host is off, too.
    return host.directory / holding.HOLDS.lstrip('/')


@contextlib.contextmanager
def installed(host):
    """Each nova-compute that starts in the block can be held."""
    source = pathlib.Path(holding.__file__).read_text()
    host.write(host.launcher, f'#!{sys.executable} -I\n{source}', 0o755)
    _directory(host).mkdir(exist_ok=True)
    os.chown(_directory(host), kolla.UID, kolla.UID)
    try:
        yield
    finally:
        host.path(host.launcher).unlink()
        shutil.rmtree(_directory(host))


class Hold:
    def __init__(self, host, server_id, point):
        self.point = point
        self._wish = _directory(host) / f'{server_id}.{point}'
        self._held = _directory(host) / f'{server_id}.held'
        self._wish.touch()

    @property
    def is_reached(self):
        return self._held.exists()

    def release(self):
        self._wish.unlink(missing_ok=True)
        self._held.unlink(missing_ok=True)
