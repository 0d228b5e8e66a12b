"""Makes pytest on the host run a directory's tests inside the kernel rig."""

import json
import math
import pathlib
import sys
import tempfile

import pytest

from tests.rigs.kernel import kernel

_WORKER = pathlib.Path(__file__).with_name('kernel_worker.py')
_FORWARDED_OPTIONS = {'capture': '--capture', 'tbstyle': '--tb'}


def worker(config):
    """Return the ``kernel_worker.Worker``, or None on the host."""
    return getattr(config, 'kernel_rig_worker', None)


class ScratchPool:
    """The host's side of ``kernel_devices.ScratchDisk``."""

    def __init__(self, machine, directory):
        self._machine = machine
        self._directory = pathlib.Path(directory)

    def create(self, serial, size):
        kernel.Disk.blank(self._directory / serial, size)

    def plug(self, serial):
        self._machine.attach(self._disk(serial))

    def unplug(self, serial):
        self._machine.detach(self._disk(serial))

    def throttle(self, serial, rate):
        self._machine.throttle(self._disk(serial), rate)

    def delete(self, serial):
        (self._directory / serial).unlink()

    def _disk(self, serial):
        return kernel.Disk(self._directory / serial, serial=serial)


class Forwarder:
    """Runs tests in one guest, which is replaced only if it dies or hangs."""

    def __init__(self, directory):
        self._directory = directory
        self._machine = self._scratch = self._process = None
        self._cannot_start = None

    def takes(self, item):
        return (
            item is not None
            and self._directory in item.path.parents
            and not item.get_closest_marker('host')
        )

    def run(self, item, nextitem):
        where = {'nodeid': item.nodeid, 'location': item.location}
        item.ihook.pytest_runtest_logstart(**where)
        try:
            if self._process is None:
                self._start(item.session)
            self._forward(item, nextitem)
        # pytest-timeout interrupts a hung test with pytest.fail().
        except (kernel.RigError, pytest.fail.Exception) as error:
            self._report_failure(item, error)
            self.close()
        item.ihook.pytest_runtest_logfinish(**where)
        # The host's fixtures live until an item that does not share them
        # is set up, and this one never was.
        item.session._setupstate.teardown_exact(nextitem)

    def close(self):
        if self._machine:
            self._machine.cut_power()
            self._scratch.cleanup()
        self._machine = self._scratch = self._process = None

    def _start(self, session):
        if self._cannot_start:
            raise self._cannot_start
        self._scratch = tempfile.TemporaryDirectory(prefix='kernel-scratch-')
        self._machine = kernel.Machine()
        try:
            self._machine.boot()
        except kernel.RigError as error:
            self._cannot_start = error
            raise
        live = session.config.getoption('capture') == 'no'
        self._process = self._machine.start(
            self._worker_command(session),
            cwd=session.config.rootpath,
            env={'PYTEST_DISABLE_PLUGIN_AUTOLOAD': '1'},
            echo=sys.stderr if live else None,
        )

    def _worker_command(self, session):
        config = session.config
        paths = [item.path for item in session.items if self.takes(item)]
        return [
            *(sys.executable, '-I', _WORKER, '-qq', '-p', 'pytest_timeout'),
            # The host keeps the time, and outlives a guest that hangs.
            '--timeout=0',
            f'--rootdir={config.rootpath}',
            f'--verbosity={config.getoption("verbose")}',
            *(
                f'{flag}={config.getoption(name)}'
                for name, flag in _FORWARDED_OPTIONS.items()
            ),
            *dict.fromkeys(paths),
        ]

    def _forward(self, item, nextitem):
        following = nextitem.nodeid if self.takes(nextitem) else None
        self._process.write(json.dumps([item.nodeid, following]) + '\n')
        for line in self._process.lines(timeout=math.inf):
            kind, value = json.loads(line)
            if kind == 'done':
                return
            if kind == 'ask':
                self._process.write(json.dumps(self._serve(*value)) + '\n')
            else:
                report = item.config.hook.pytest_report_from_serializable(
                    config=item.config, data=value
                )
                if isinstance(report.longrepr, list):
                    report.longrepr = tuple(report.longrepr)
                item.ihook.pytest_runtest_logreport(report=report)
        raise kernel.RigError('pytest ended inside the guest.')

    def _serve(self, action, *args):
        pool = ScratchPool(self._machine, self._scratch.name)
        try:
            getattr(pool, action)(*args)
        except (kernel.RigError, OSError) as error:
            return str(error)
        return None

    def _report_failure(self, item, error):
        sections = []
        if self._process:
            sections.append(("The guest's pytest", self._process.stderr))
            sections.append(("The guest's console", self._machine.console()))
        report = pytest.TestReport(
            nodeid=item.nodeid,
            location=item.location,
            keywords=dict.fromkeys(item.keywords, 1),
            outcome='failed',
            longrepr=str(error),
            when='call',
            sections=sections,
        )
        item.ihook.pytest_runtest_logreport(report=report)
