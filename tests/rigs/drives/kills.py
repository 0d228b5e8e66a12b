"""Running disk group operations in child processes, and killing them."""

import itertools
import os
import signal
import traceback

from nova_serials.groups.ownership import drive_record
from nova_serials.host import process
from nova_serials.host.devices import blockio
from nova_serials.host.qemu import monitor
from nova_serials.servers.access import libvirt_secrets

_READERS = {'fullreport', 'lvs', 'wipefs', 'udevadm'}


def spawn(function):
    """Run a function in a child, and return the child's pid."""
    pid = os.fork()
    if pid:
        return pid
    status = 1
    try:
        function()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def wait(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def killed_after(steps, function):
    """Kill a child after so many changes; False if it finished before."""

    def count(counted):
        process.run = counted(
            process.run, lambda argv, *_: not _READERS & set(argv[:2])
        )
        drive_record.save = counted(drive_record.save)
        blockio.zero_step = counted(blockio.zero_step)

    return _killed_after(steps, function, count)


def rotation_killed_after(steps, function):
    """Do the same, for changes of secrets: in files, on drives, in QEMU."""

    def count(counted):
        for name in ('link', 'unlink', 'replace'):
            real = getattr(os, name)
            setattr(os, name, counted(real, lambda p, *_: 'secret' in str(p)))
        libvirt_secrets.undefine = counted(libvirt_secrets.undefine)
        monitor.ask = counted(
            monitor.ask, lambda _, command, __: command.startswith('object-')
        )

    return _killed_after(steps, function, count)


def _killed_after(steps, function, count):
    counter = itertools.count(1)

    def counted(real, changes=lambda *args: True):
        def wrapper(*args, **kwargs):
            result = real(*args, **kwargs)
            if changes(*args) and next(counter) == steps:
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        return wrapper

    def child():
        blockio.write = counted(blockio.write)
        count(counted)
        function()

    status = wait(spawn(child))
    assert status in (0, -signal.SIGKILL)
    return status != 0


def dies_after(owner, name, function):
    """Run a function in a child, which ends at once after a certain call."""

    def child():
        real = getattr(owner, name)
        setattr(owner, name, lambda *args: (real(*args), os._exit(9)))
        function()

    assert wait(spawn(child)) == 9
