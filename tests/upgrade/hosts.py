"""A host that is known only by its commands: on loop devices, or a guest."""

import contextlib
import itertools
import json
import os
import pathlib
import re
import string
import subprocess
import sys

from tests.rigs.drives import loop_devices
from tests.rigs.kernel import kernel
from tests.upgrade import samples

_AGENT = [sys.executable, str(pathlib.Path(__file__).with_name('agent.py'))]


class Host:
    """``disks`` and ``images`` have each drive's device and file, by name."""

    def __init__(self, ask, directory, disks, images):
        self._ask = ask
        self._directory = directory
        self._numbers = itertools.count()
        self.disks = disks
        self.images = images
        self.state_path = self._config = None

    def call(self, *request):
        """Call a function of ``agent``."""
        return json.loads(self._ask(json.dumps(request) + '\n'))

    def configure(self, groups, state=None, without=()):
        """Start from these files of the host, and see all but some drives."""
        directory = f'{self._directory}/host{next(self._numbers)}'
        selector = [
            {
                'name': name,
                'policy': group['policy'],
                're': [self.disks[drive] for drive in group['drives']],
            }
            for name, group in groups.items()
        ]
        seen = [
            disk
            for name, disk in self.disks.items()
            if name not in without and disk.startswith('/dev/')
        ]
        self.state_path = f'{directory}/state'
        self._config = f'{directory}/nova.conf'
        self.call('put_files', self.state_path, state or {})
        self.call(
            'put_text',
            f'{directory}/groups.json',
            json.dumps({'diskSelector': selector}),
        )
        self.call(
            'put_text',
            self._config,
            f'[disk_groups]\ngroups_file = {directory}/groups.json\n'
            # An empty list would mean every disk of this machine.
            f'devices = {",".join(seen) or "none"}\n'
            f'lock_path = {directory}/locks\n'
            f'[replicas]\nstate_path = {self.state_path}\n',
        )

    def _argv(self, line):
        return [*line.split(), f'--config-file={self._config}']

    def run(self, line):
        code, out, err = self.call('command', *self._argv(line))
        assert code == 0, f'{line}: {err}'
        return out

    def json(self, line):
        return json.loads(self.run(f'{line} -f json'))

    def kill_while_erasing(self, line):
        self.call('kill_while_erasing', *self._argv(line))

    def kill_while_moving(self, name, step):
        argv = self._argv(f'volume move {name}')
        self.call('kill_while_moving', name, step, *argv)

    def listing(self, line):
        """Return a command's JSON, with drives' names for their devices."""
        names = {disk: name for name, disk in self.disks.items()}
        text = re.sub(
            r'/[\w/.-]*\w',
            lambda path: names.get(path[0], path[0]),
            self.run(f'{line} -f json'),
        )
        return json.loads(text, object_hook=_without_device)

    def volumes(self):
        """A stale copy has its volume's name, and is left out."""
        rows = self.json('volume list')
        return {row['name']: row for row in rows if row['state'] != 'stale'}


def _without_device(row):
    # Whether a partition has a device yet is up to the kernel and udev.
    return {key: value for key, value in row.items() if key != 'device'}


@contextlib.contextmanager
def beside(directory, disks, images):
    """Run the commands on this machine, on loop devices that exist."""
    with subprocess.Popen(
        _AGENT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as agent:

        def ask(line):
            agent.stdin.write(line)
            agent.stdin.flush()
            reply = agent.stdout.readline()
            assert reply, f'The agent ended at {line}'
            return reply

        yield Host(ask, directory, disks, images)


@contextlib.contextmanager
def on_loop_devices(directory, images):
    """A drive whose name ends in ``4k`` has sectors of that size."""
    with loop_devices.Host(directory / 'loop') as loops:
        disks = {}
        for name, image in images.items():
            disks[name] = loops.add_disk(
                image.stat().st_size // samples.MIB,
                sector_size=4096 if name.endswith('4k') else 512,
            )
            samples.copy(image, disks[name])
        files = {name: loops.images[disk] for name, disk in disks.items()}
        with beside(directory, disks, files) as host:
            yield host


@contextlib.contextmanager
def in_a_guest(images):
    """Boot the kernel rig, which has device-mapper and md."""
    with kernel.Machine(map(kernel.Disk, images.values())) as machine:
        # The guest is to run the same code as this process.
        path = {'PYTHONPATH': os.environ.get('PYTHONPATH', '')}
        agent = machine.start(_AGENT, env=path)

        def ask(line):
            agent.write(line)
            reply = next(agent.lines(), None)
            assert reply, f'The agent ended at {line}{agent.stderr}'
            return reply

        paths = (f'/dev/vd{letter}' for letter in string.ascii_lowercase)
        disks = dict(zip(images, paths, strict=False))
        yield Host(ask, '/var/tmp', disks, images)
