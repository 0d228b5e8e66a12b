"""Boot a server on a private Nova, reboot it, and look at its disks twice.

Nova runs in a child process. Under eventlet, Ctrl-C lands in any green
thread, which may swallow it; the parent can always kill the child and clean
up.
"""

import multiprocessing
import os
import pathlib
import signal
import tempfile
import traceback

import nova_serials
from tests.rigs.guests import libvirtd
from tests.rigs.guests import sightings
from tests.rigs.guests import tiny_guest
from tests.rigs.kernel import kernel_package

DISKS = (
    sightings.LocalDisk('root', 1024, 'system'),
    sightings.LocalDisk('ephemeral', 2048, 'database'),
    sightings.LocalDisk('ephemeral', 3072, 'logs'),
    sightings.LocalDisk('swap', 64, 'paging'),
)


def run(progress, settings=None, extra_specs=None):
    """Return the Sightings of the first boot, and those after a reboot."""
    progress('Preparing the guest image (the first run downloads a kernel)')
    tiny_guest.image()
    with tempfile.TemporaryDirectory(prefix='serials-') as scratch:
        directory = pathlib.Path(scratch)
        progress('Starting a private libvirtd')
        with libvirtd.Libvirtd(directory) as daemon:
            nova = (daemon.uri, settings, extra_specs)
            outcome = _run_child(directory, nova, progress)
            progress('Stopping the guest, Nova and libvirtd')
        if isinstance(outcome, Exception):
            raise kernel_package.RigError(
                f'{outcome}; the logs are in {_keep_logs(directory)}'
            )
        return outcome


def _run_child(directory, nova, progress):
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context('fork').Process(
        target=_child, args=(directory, nova, sender.send)
    )
    child.start()
    try:
        os.setpgid(child.pid, child.pid)
        sender.close()
        while isinstance(message := receiver.recv(), str):
            progress(message)
        return message
    except EOFError:
        return kernel_package.RigError('Nova died')
    finally:
        os.killpg(child.pid, signal.SIGKILL)
        child.join()


def _child(directory, nova, send):
    # It will be killed, so its temporary files must be among ours.
    tempfile.tempdir = str(directory)
    with open(directory / 'output.log', 'w') as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        _boot_and_reboot(directory, *nova, send)
    except Exception as error:
        traceback.print_exc()
        send(kernel_package.RigError(str(error) or repr(error)))


def _boot_and_reboot(directory, uri, settings, extra_specs, send):
    send(f'Starting Nova with the driver in {nova_serials.__path__[0]}')
    from tests.rigs.guests import real_guests

    with real_guests.running(directory, uri, settings) as cloud:
        send('Creating a server through the compute API')
        server = cloud.create_server(DISKS, extra_specs=extra_specs)
        send('Waiting for the guest to report its disks')
        first_boot = cloud.observe(server)
        send('Hard-rebooting the server')
        cloud.hard_reboot(server)
        send('Waiting for the guest to report again')
        send((first_boot, cloud.observe(server)))


def _keep_logs(directory):
    with tempfile.NamedTemporaryFile(
        'w', prefix='nova-serials-demo-', suffix='.log', delete=False
    ) as kept:
        for log in sorted(directory.glob('*.log')):
            kept.write(f'==> {log.name}\n{log.read_text(errors="replace")}\n')
    return kept.name
