"""The recoverer of moves between hosts, as nova-compute runs it."""

from collections.abc import Callable
from collections.abc import Sequence
import shlex

from nova import context as nova_context
from nova import exception
from nova import objects
import nova.conf
from oslo_concurrency import lockutils

from nova_serials.moves.hosts import offers
from nova_serials.moves.hosts import questions
from nova_serials.moves.hosts import recoverer
from nova_serials.moves.hosts import relay
from nova_serials.virt import compat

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
    def __init__(self, handlers: dict[str, relay.Handler]) -> None:
        super().__init__(CONF.instances_path, CONF.host)
        handlers[questions.REQUEST] = self.answer
        handlers[relay.RECOVER] = offers.Service(self, _name_of).serve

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
    context = nova_context.get_admin_context(read_deleted='yes')
    try:
        instance = objects.Instance.get_by_uuid(context, server, [])
    except exception.InstanceNotFound:
        return None
    return str(instance.display_name)
