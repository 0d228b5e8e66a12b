"""The recoverer of moves between hosts, as nova-compute runs it."""

from collections.abc import Callable
from collections.abc import Sequence
import shlex
from typing import Any

import nova.conf
from oslo_concurrency import lockutils

from nova_serials.moves.hosts import offers
from nova_serials.moves.hosts import questions
from nova_serials.moves.hosts import recoverer
from nova_serials.moves.hosts import relay
from nova_serials.virt import compat
from nova_serials.virt.grouped.moving import remains

CONF = nova.conf.CONF

_SSH = (
    *('ssh', '-T', '-o', 'BatchMode=yes'),
    *('-o', 'ServerAliveInterval=15', '-o', 'ServerAliveCountMax=8'),
)


def receiver(address: str) -> list[str]:
    """Return the command that reaches the relay of another host."""
    command = shlex.split(CONF.grouped_disks.receive_command)
    return [*_SSH, '--', address, shlex.join(command)]


class NovaRecoverer(recoverer.Recoverer):
    def __init__(
        self, driver: Any, handlers: dict[str, relay.Handler]
    ) -> None:
        super().__init__(CONF.instances_path, CONF.host)
        handlers[questions.REQUEST] = self.answer
        left = remains.Remains(driver, driver._grouped)
        handlers[relay.RECOVER] = offers.Service(self, _name_of, left).serve

    def start(self, starting: Callable[[], bool] | None = None) -> None:
        super().start(starting or compat.service_starting())

    def server_lock(self, server: str) -> recoverer.Lock:
        # The one behind the manager's "synchronized(instance.uuid)".
        lock: recoverer.Lock = lockutils.internal_lock(server)
        return lock

    def receiver(self, address: str) -> Sequence[str]:
        return receiver(address)

    def request_under_way(self) -> Callable[[], bool]:
        return compat.request_under_way()


def _name_of(server: str) -> str | None:
    instance = remains.find(server)
    return str(instance.display_name) if instance else None
