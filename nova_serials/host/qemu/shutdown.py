"""Shutting a guest down while its QEMU, and so its block jobs, live on.

libvirt ends QEMU when a guest powers off, unless it was asked for a reboot.
Then it presses the same button, and resets the machine after the power-off.
The guest is paused at that reset, while it is still in its firmware.
"""

from collections.abc import Callable
from collections.abc import Sequence
import contextlib
import importlib
import json
import math
import time
from typing import Any
from typing import NamedTuple
from xml.etree import ElementTree

from nova_serials.host import retry
from nova_serials.host import threads

#: No machine gets from its reset to a mounted file system in this time.
FIRMWARE_SECONDS = 0.3
_POLL_SECONDS = 0.02
_EVENT_SECONDS = 10
_CYCLE = ('SHUTDOWN', 'RESET', 'RESUME', 'STOP')
_AGENT = (
    'devices/channel/target[@name="org.qemu.guest_agent.0"]'
    '[@state="connected"]'
)


class Event(NamedTuple):
    name: str
    #: By QEMU's clock, in seconds.
    at: float


def since_power_off(events: Sequence[Event]) -> list[Event]:
    """Return the last power-off, and as much of ``_CYCLE`` as has followed."""
    cycle: list[Event] = []
    for event in events:
        if event.name == _CYCLE[0]:
            cycle = [event]
        elif (event.name,) == _CYCLE[len(cycle) : len(cycle) + 1]:
            cycle.append(event)
    return cycle


def second_boot(events: Sequence[Event]) -> float:
    """Return how long a paused guest has run since it powered off."""
    match since_power_off(events):
        case []:
            return 0.0
        case [_, _, resumed, stopped]:
            return stopped.at - resumed.at
    return math.inf


class Shutdown(contextlib.AbstractContextManager['Shutdown']):
    """In its ``with`` block, a guest that powers off is paused.

    :param domain: a handle of Nova's, whose process runs libvirt's events.
    """

    def __init__(self, libvirt: Any, domain: Any) -> None:
        self._libvirt, self._domain = libvirt, domain
        self._qemu = importlib.import_module('libvirt_qemu')
        self._events: list[Event] = []
        self._armed = self._pausing = False

    def __enter__(self) -> 'Shutdown':
        self._connection = self._domain.connect()
        self._armed = True
        # With no pattern, libvirt's client serves only one domain at a time.
        pattern = f'^({"|".join(_CYCLE)})$'
        self._callback = threads.offload(
            self._qemu.qemuMonitorEventRegister,
            *(self._connection, self._domain, pattern, self._note, None),
            self._qemu.VIR_CONNECT_DOMAIN_QEMU_MONITOR_EVENT_REGISTER_REGEX,
        )
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._armed = False
        retry.until(lambda: not self._pausing, None, _POLL_SECONDS)
        with contextlib.suppress(self._libvirt.libvirtError):
            threads.offload(
                self._qemu.qemuMonitorEventDeregister,
                *(self._connection, self._callback),
            )

    def ask(
        self, timeout: float, interval: float, check: Callable[[], object]
    ) -> bool:
        """Press the button now and then. Tell whether the guest went off."""
        deadline, due = time.monotonic() + timeout, 0.0
        while not self._events[1:]:
            now = time.monotonic()
            if now >= deadline:
                return False
            if now >= due:
                # A guest that is still starting may miss it.
                self._press()
                due = now + max(interval, 1)
            check()
            time.sleep(_POLL_SECONDS)
        self._domain.suspend()
        return True

    def has_booted_again(self) -> bool:
        """Tell whether a paused guest may have got past its firmware."""
        retry.until(
            lambda: second_boot(self._events) < math.inf,
            *(_EVENT_SECONDS, _POLL_SECONDS),
        )
        return second_boot(self._events) > FIRMWARE_SECONDS

    def resume(self) -> None:
        """Let a second boot continue, so that it can be shut down too."""
        self._events = []
        self._domain.resume()

    def _press(self) -> None:
        libvirt = self._libvirt
        # As in Nova: a machine may have no button, and an agent may fail.
        with contextlib.suppress(libvirt.libvirtError):
            self._domain.reboot(libvirt.VIR_DOMAIN_REBOOT_ACPI_POWER_BTN)
            xml = ElementTree.fromstring(self._domain.XMLDesc(0))
            # Through libvirt's own calls, the agent's power-off ends QEMU.
            if xml.find(_AGENT) is not None:
                command = json.dumps({'execute': 'guest-shutdown'})
                threads.offload(
                    self._qemu.qemuAgentCommand, self._domain, command, 1, 0
                )

    def _note(
        self,
        connection: Any,
        domain: Any,
        name: str,
        seconds: int,
        micros: int,
        *_: object,
    ) -> None:
        # This runs in a native thread, which must take no green lock.
        event = Event(name, seconds + micros / 1e6)
        self._events = cycle = since_power_off([*self._events, event])
        if cycle[1:] == [event]:
            self._pausing = True
            # libvirt serves it as soon as it has resumed the guest.
            with contextlib.suppress(self._libvirt.libvirtError):
                if self._armed:
                    domain.suspend()
            self._pausing = False
