"""Shutting a guest down while its QEMU, and so its block jobs, live on.

libvirt ends QEMU when a guest powers off, unless the domain's ``on_poweroff``
is ``restart``. Then it resets the machine. The guest is paused at that reset,
while it is still in its firmware.

The button and the agent are reached directly. libvirt's own calls would ask
the agent for a reboot, or set a flag that turns the next power-off into one,
and that nothing clears.
"""

from collections.abc import Callable
from collections.abc import Sequence
import contextlib
import importlib
import math
import threading
import time
from typing import Any
from typing import NamedTuple
from xml.etree import ElementTree

from nova_serials.host import retry
from nova_serials.host import threads
from nova_serials.host.qemu import agent
from nova_serials.host.qemu import monitor

#: No machine gets from its reset to a mounted file system in this time.
FIRMWARE_SECONDS = 0.3
_POLL_SECONDS = 0.02
_EVENT_SECONDS = 10
_AGENT_SECONDS = agent.SECONDS
_FROZEN_SECONDS = 1
_CYCLE = ('SHUTDOWN', 'RESET', 'RESUME', 'STOP')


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


def restarts(domain: Any) -> bool:
    """Tell whether a ``Shutdown`` still keeps this guest from going off."""
    xml = ElementTree.fromstring(domain.XMLDesc(0))
    return xml.findtext('on_poweroff') == 'restart'


def set_restart(libvirt: Any, domain: Any, restart: bool) -> None:
    domain.setLifecycleAction(
        libvirt.VIR_DOMAIN_LIFECYCLE_POWEROFF,
        libvirt.VIR_DOMAIN_LIFECYCLE_ACTION_RESTART
        if restart
        else libvirt.VIR_DOMAIN_LIFECYCLE_ACTION_DESTROY,
        libvirt.VIR_DOMAIN_AFFECT_LIVE,
    )


class Shutdown(contextlib.AbstractContextManager['Shutdown']):
    """In its ``with`` block, a guest that powers off is paused.

    Afterwards it boots again, until ``set_restart`` ends that.

    :param domain: a handle of Nova's, whose process runs libvirt's events.
    """

    def __init__(self, libvirt: Any, domain: Any) -> None:
        self._libvirt, self._domain = libvirt, domain
        self._qemu = importlib.import_module('libvirt_qemu')
        self._events: list[Event] = []
        self._armed = self._pausing = self._calling = False

    def __enter__(self) -> 'Shutdown':
        set_restart(self._libvirt, self._domain, True)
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
        self, timeout: int, interval: int, check: Callable[[], object]
    ) -> bool:
        """Ask the guest now and then. Tell whether it went off.

        As in Nova, an agent comes first, since the button may mean sleep.

        :param check: asks QEMU something, and raises to cancel.
        """

        def wait(seconds: float, done: Callable[[], bool] = bool) -> None:
            end = time.monotonic() + seconds
            while not (self._events[1:] or done()):
                if (began := time.monotonic()) >= end:
                    return
                check()
                # A guest that a slow target has frozen gets that time back.
                if (took := time.monotonic() - began) > _FROZEN_SECONDS:
                    end += took
                time.sleep(_POLL_SECONDS)

        interval = max(interval, 1)
        for past in range(0, timeout, interval):
            # Again and again, since a guest that is starting may miss both.
            if not self._events:
                self._call_agent()
            if not past:
                wait(_AGENT_SECONDS, lambda: not self._calling)
            if not self._events:
                self._press()
            wait(min(interval, timeout - past))
            if self._events[1:]:
                break
        if not self._events[1:]:
            return False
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
        monitor.ask(self._domain, 'system_powerdown', {})

    def _call_agent(self) -> None:
        """Nobody waits for the call, since the tenant controls the agent."""

        def call() -> None:
            # An agent that obeys does not answer, and any answer is a refusal.
            agent.ask(self._domain, 'guest-shutdown', _AGENT_SECONDS)
            self._calling = False

        if agent.is_connected(self._domain) and not self._calling:
            self._calling = True
            threading.Thread(target=call, daemon=True).start()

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
