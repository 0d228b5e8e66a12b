"""A drive dies under a real Nova guest, and the manual is followed."""

import pytest

from tests.rigs.drives import dead_drives
from tests.rigs.guests import tiny_guest
from tests.rigs.kernel import kernel
from tests.rigs.kernel import mirrors

MIB = 1100


@pytest.mark.host
@pytest.mark.periodic
@pytest.mark.timeout(2400)
def test_from_a_dead_drive_to_full_redundancy(tmp_path):
    # Built here, since that takes minutes under emulation.
    tiny_guest.image()
    second, new = (
        kernel.Disk.blank(tmp_path / name, MIB << 20, serial=name)
        for name in ('second', 'new')
    )
    with dead_drives.MortalFile(tmp_path / 'first', MIB) as mortal:
        first = kernel.Disk(mortal.path, serial='first')
        with kernel.Machine([first, second], 4096, newer=True) as machine:
            test = machine.start(
                mirrors.module('tests.kernel.nova_guest'),
                env={'PYTHONWARNINGS': 'ignore'},
            )
            for line in test.lines(timeout=2400):
                if line == 'kill':
                    mortal.fail()
                    test.write('\n')
                elif line == 'swap':
                    machine.detach(first)
                    machine.attach(new)
                    test.write('\n')
    assert test.returncode == 0 and 'intact' in test.stdout, test.stderr[
        -4000:
    ]
