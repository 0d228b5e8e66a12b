"""The tiny guest, with a program that churns its second disk: ``churn.c``."""

import functools
import os
import pathlib
import shutil
import tempfile

from tests.rigs.guests import tiny_guest
from tests.rigs.kernel import kernel_package

_SEED = int(os.environ.get('NOVA_SERIALS_SEED', '1').split()[0])
#: The server's user data.
SCRIPT = f"""#!/bin/sh
# SCSI disks get their names in any order.
for disk in /dev/[sv]d[ab]; do
    mount -r -t vfat $disk /mnt 2>/dev/null || second=$disk
done
/mnt/churn $second {_SEED} || echo CHURN FAILED
"""


@functools.cache
def image(program='churn'):
    """Return the tiny guest's image, with a program from this folder on it."""
    source = pathlib.Path(__file__).with_name(f'{program}.c')
    with tempfile.TemporaryDirectory() as directory:
        run = functools.partial(kernel_package.run, cwd=directory)
        disk = shutil.copyfile(tiny_guest.image(), f'{directory}/disk')
        run('gcc', '-O2', '-static', '-o', program, source)
        run('mcopy', '-i', disk, program, '::')
        return pathlib.Path(disk).read_bytes()


def rounds(console):
    """Return how many have ended with the right data."""
    assert 'CHURN FAILED' not in console, console[-500:]
    return console.count('CHURN ROUND')
