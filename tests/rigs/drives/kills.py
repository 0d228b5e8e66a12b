"""Running disk group operations in child processes, and killing them."""

import itertools
import os
import signal
import traceback

from nova_serials.groups.ownership import drive_record
from nova_serials.host import process
from nova_serials.host.devices import blockio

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
    counter = itertools.count(1)

    def counted(real, changes=lambda *args: True):
        def wrapper(*args, **kwargs):
            result = real(*args, **kwargs)
            if changes(*args) and next(counter) == steps:
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        return wrapper

    def child():
        process.run = counted(
            process.run, lambda argv, *_: not _READERS & set(argv[:2])
        )
        blockio.write = counted(blockio.write)
        drive_record.save = counted(drive_record.save)
        blockio.zero_step = counted(blockio.zero_step)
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
