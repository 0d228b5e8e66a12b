"""A host with mirrored volumes, inside the kernel rig."""

import contextlib
import itertools
import multiprocessing
import os
import pathlib
import shutil
import sys
import time

from nova_serials.cmd import main
from nova_serials.groups import spec
from nova_serials.replicas.rules import model
from tests.rigs.drives import library
from tests.rigs.drives import loop_devices
from tests.rigs.kernel import kernel
from tests.rigs.kernel import kernel_devices

MiB = 1 << 20
GROUP = 'mirrors'
CHECKOUT = pathlib.Path(__file__).parents[3]


class Host(loop_devices.Host):
    """Its one group has every virtio disk of the guest."""

    def __init__(self, directory, policy='RAW', on_quorum_loss='continue'):
        assert kernel.inside(), 'This would claim the disks of a real machine'
        self.state_path = pathlib.Path(directory, 'state')
        self.on_quorum_loss = on_quorum_loss
        super().__init__(directory)
        # LVM will not reuse a name while an earlier test's links are left.
        shutil.rmtree(f'/dev/{GROUP}', ignore_errors=True)
        self.write_groups(**{GROUP: (policy, ['vd[a-z]+'])})
        self.configure(f'[replicas]\non_quorum_loss = {on_quorum_loss}\n')

    @property
    def door(self):
        replicas = {'on_quorum_loss': self.on_quorum_loss}
        return library.open_volumes(**self.options, replicas=replicas)

    @property
    def sets(self):
        return self.door.mirrors

    @property
    def options(self):
        # The arrays too, which must never be taken for drives.
        return {**super().options, 'devices': ['vd[a-z]+', 'md_.*']}

    def create(self, replicas, size=4 * MiB, name='v'):
        assert self.groups.apply().failures == ()
        self.door.ensure(spec.VolumeSpec(name, GROUP, size, False, replicas))
        return library.mirror(self.door, name)

    def rebuilt(self, name='v'):
        def finished():
            time.sleep(0.1)
            found = self.sets.advance(name)
            return not found.newcomers and found

        return kernel_devices.wait_for(finished, 'the rebuild')

    def reboot(self):
        kernel_devices.wait_for(kernel_devices.dismantle, 'arrays to stop')


def replica_on(found, disk):
    (replica,) = (
        replica
        for replica in found.status.replicas
        if replica.disk == str(disk) and replica.state != model.REMOVED
    )
    return replica


def md_file(found, attribute):
    return pathlib.Path('/sys/block', found.array, 'md', attribute)


@contextlib.contextmanager
def slow_rebuild(found):
    """Let a rebuild crawl, at 2 KiB a second, until the block ends."""
    limits = [md_file(found, f'sync_speed_{end}') for end in ('min', 'max')]
    # Two equal limits would pass for those that a share has left behind.
    for limit, kib in zip(limits, '12', strict=True):
        limit.write_text(kib)
    try:
        yield
    finally:
        for limit in limits:
            limit.write_text('system')


@contextlib.contextmanager
def watching(host):
    """Run ``replica watch``, and yield its output.

    It is forked, since a new interpreter takes half a minute here.
    """
    reading, writing = os.pipe()

    def watch():
        sys.stdout = os.fdopen(writing, 'w')
        main.main(['replica', 'watch', f'--config-file={host.config_file}'])

    process = multiprocessing.get_context('fork').Process(target=watch)
    process.start()
    os.close(writing)
    with os.fdopen(reading) as output:
        try:
            yield output
        finally:
            process.terminate()
            process.join()
    assert process.exitcode == 0


def next_event(watcher, reason):
    """Return the next line of ``replica watch`` with this reason."""
    for line in watcher:
        if f' {reason}: ' in line:
            return line
    raise AssertionError(f'The watcher ended without {reason}')


def module(name, *args):
    """Return a command that runs a test module on the installed package."""
    script = (
        f'import runpy, sys; sys.path.append({str(CHECKOUT)!r}); '
        f'runpy.run_module({name!r}, run_name="__main__")'
    )
    return ['python', '-c', script, *map(str, args)]


def until_power_cut(machine, guest, cue):
    """Cut the power at a cue, and return how many writes were acknowledged."""
    lines = guest.lines()
    assert cue in lines, guest.stderr
    assert len(list(itertools.islice(lines, 20))) == 20, guest.stderr
    machine.cut_power()
    guest.wait()
    return max(int(line) for line in guest.stdout.split() if line.isdigit())
