"""Where benchmarks run: on loop devices, in the kernel rig, or in Nova."""

import contextlib
import json
import pathlib
import sys
import tempfile
import unittest

from benchmarks import harness
from tests.rigs.drives import loop_devices
from tests.rigs.kernel import kernel

NOVA_SERIALS = pathlib.Path(sys.executable).with_name('nova-serials')


def scratch():
    """/tmp may be in memory, and then has no direct I/O."""
    return tempfile.TemporaryDirectory(dir='/var/tmp')


@contextlib.contextmanager
def loop_host():
    with scratch() as directory, loop_devices.Host(directory) as host:
        yield host


def use_direct_io(*drives):
    """Or a read from a drive would be one from its file's page cache."""
    for drive in drives:
        loop_devices.run('losetup', '--direct-io=on', drive)


def rerun_in_kernel_rig(bench, *arguments, disks_mib=()):
    """Run this benchmark in a guest that has md and device-mapper."""
    options = bench.options
    argv = [*harness.COMMAND, options.name, '--json', *arguments]
    argv += ['--quick'] * options.quick
    argv += [f'--rounds={options.rounds}'] * bool(options.rounds)
    print('Booting the kernel rig, which is emulated', file=sys.stderr)
    with scratch() as directory:
        disks = [
            kernel.Disk.blank(f'{directory}/{number}', mib << 20)
            for number, mib in enumerate(disks_mib)
        ]
        with kernel.Machine(disks) as machine:
            printed = machine.run(argv, timeout=3600).stdout
    for name, value in json.loads(printed).items():
        bench.report(name, value)


def in_nova(cloud_class, function, *args):
    """Call ``function(cloud, *args)`` in one of the rigs' test cases."""

    class Case(cloud_class):
        def runTest(self):
            function(self, *args)

    result = unittest.TestResult()
    Case('runTest').run(result)
    for _, traceback in result.errors + result.failures:
        sys.exit(traceback)
