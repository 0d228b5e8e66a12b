"""What the demos share in which a server of the cloud loses its host."""

import contextlib
import os
import pathlib
import subprocess
import tempfile

from tests.rigs.cloud import deployment
from tests.rigs.cloud import node
from tests.rigs.guests import boot_sector


@contextlib.contextmanager
def new_cloud(**options):
    """Yield a running cloud, and a directory for scratch files."""
    with tempfile.TemporaryDirectory(dir='/var/tmp') as scratch:
        os.chmod(scratch, 0o711)
        cloud = deployment.Cloud(f'{scratch}/cloud')
        cloud.up(**options)
        try:
            yield cloud, pathlib.Path(scratch)
        finally:
            cloud.down()


class Terminal:
    """Runs commands, and keeps them as the ``steps`` of an outcome."""

    def __init__(self, cloud):
        self._cloud = cloud
        self.steps = []

    def nova_serials(self, host, line):
        argv = ['nova-serials', *line.split()]
        self._note(host, argv, self._cloud.hosts[host].run(*argv, check=False))

    def openstack(self, line):
        argv = ['openstack', *line.split()]
        done = subprocess.run(
            argv,
            env={'PATH': node.PATH, **self._cloud.environment},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        self._note('', argv, done)
        return done.stdout

    def _note(self, host, argv, done):
        self.steps.append(
            {
                'command': ' '.join(argv),
                'host': host,
                'status': done.returncode,
                'output': done.stdout + done.stderr,
            }
        )


def evacuate(server, progress):
    """Return how many sectors its guest has written. It is left stopped."""
    progress('Cutting the power of host1, and evacuating the server')
    server.cloud.lose('host1')
    server.act('evacuate', {}, status='SHUTOFF')
    return boot_sector.written(server.printed('host1'))


def start(server):
    """Return how many of its sectors the guest finds on the new host."""
    server.act('os-start')
    server.keeps_writing('host2')
    return boot_sector.found(server.printed('host2'))
