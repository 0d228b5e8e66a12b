"""What goes wrong. Each fault is a context manager, and ends with its block.

The holds are released in the block, so the rest of the cloud meets the fault.
"""

from collections.abc import Callable
import contextlib
import dataclasses
import time

from tests.cloud.matrix import cases

#: Seconds for which the other host has to do without its peer.
OUTAGE = 15


@contextlib.contextmanager
def _kill_compute(host, servers):
    host.stop('nova-compute')
    yield
    host.restart('nova-compute')


@contextlib.contextmanager
def _kill_libvirtd(host, servers):
    with host.libvirtd.absent():
        yield
        time.sleep(OUTAGE / 5)


@contextlib.contextmanager
def _kill_qemu(host, servers):
    for server in servers:
        with server.recording():
            host.libvirtd.crash_guest(server.id)
    yield


@contextlib.contextmanager
def _cut_network(host, servers):
    with servers[0].cloud.hosts_apart():
        yield
        # libvirt gives up on its peer after 30 seconds.
        time.sleep(OUTAGE + 20)


@contextlib.contextmanager
def _cut_power(host, servers):
    host.power_off()
    yield
    time.sleep(OUTAGE)
    host.power_on()


@dataclasses.dataclass(frozen=True)
class Fault:
    name: str
    host: str
    inject: Callable

    def meets(self, case):
        if self.inject is _kill_qemu:
            return self.host in case.qemu
        is_local = case.target == cases.SOURCE
        return not is_local or self.name.endswith('source')


FAULTS = (
    *(
        Fault(f'{party}_{side}', host, inject)
        for party, inject in (
            ('compute', _kill_compute),
            ('libvirtd', _kill_libvirtd),
            ('qemu', _kill_qemu),
            ('power', _cut_power),
        )
        for side, host in zip(
            ('source', 'destination'), cases.BOTH, strict=True
        )
    ),
    Fault('network', cases.DESTINATION, _cut_network),
)
