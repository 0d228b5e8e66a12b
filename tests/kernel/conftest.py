"""The tests in this directory run inside a QEMU guest, unless marked ``host``.

The guest has a full kernel, the host's files and no network. See
``tests/rigs/kernel/kernel.py``.
"""

import contextlib
import pathlib

import pytest

from tests.rigs.kernel import kernel
from tests.rigs.kernel import kernel_devices
from tests.rigs.kernel import kernel_pytest

_forwarder = kernel_pytest.Forwarder(pathlib.Path(__file__).parent)


def pytest_configure(config):
    config.addinivalue_line(
        'markers', 'host: runs on the host, and boots guests of its own'
    )
    config.add_cleanup(_forwarder.close)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    if kernel_pytest.worker(item.config) or not _forwarder.takes(item):
        return None
    _forwarder.run(item, nextitem)
    return True


@pytest.fixture
def scratch_disks(pytestconfig):
    """In the guest: ``a, b = scratch_disks(64 * MiB, 128 * MiB)``."""
    worker = kernel_pytest.worker(pytestconfig)
    if worker is None:
        pytest.fail('A test marked host has no scratch disks; use boot.')
    with kernel_devices.scratch_disks(worker.ask_host) as make:
        yield make


@pytest.fixture
def udev():
    """In the guest: the real udev runs for the length of the test."""
    with kernel_devices.udev():
        yield


@pytest.fixture
def boot():
    """On the host: ``machine = boot(disks)``, switched off afterwards."""
    with contextlib.ExitStack() as machines:
        yield lambda *args, **options: machines.enter_context(
            kernel.Machine(*args, **options)
        )
