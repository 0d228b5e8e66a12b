"""A live migration sends a disk's data, and not its zeros."""

import os
import pathlib
import subprocess
import sys

import pytest

from tests.rigs.drives import loop_devices
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.guests import migrating

_CHECKOUT = str(pathlib.Path(__file__).parents[2])
_PREAMBLE = f'import sys; sys.path.append({_CHECKOUT!r}); '


def migrate(libvirt, least, most):
    """Check the part of the disk that is sent. The rig compares the copy."""
    with (
        migrating.hosts(1024) as hosts,
        hosts.server(1) as (server_id, root),
        hosts.target(1024) as target,
        hosts.destination(is_new=libvirt == 'new') as there,
    ):
        for mib in range(200, 1024, 100):
            loop_devices.write(root, os.urandom(MIB), mib * MIB + 512)
        sent = hosts.migrate(server_id, there, target) / (1024 * MIB)
    assert least < sent < most, sent


@pytest.mark.parametrize(
    ('libvirt', 'least', 'most'),
    [
        ('new', 0, 0.05),
        pytest.param('old', 1, 1.1, marks=pytest.mark.periodic),
    ],
)
def test_zeros_stay_behind_if_the_destination_agrees(libvirt, least, most):
    # This process may have the suite's own Nova.
    script = f'from {__name__} import migrate; migrate{libvirt, least, most}'
    result = subprocess.run(
        [sys.executable, '-Wignore', '-I', '-c', _PREAMBLE + script],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
