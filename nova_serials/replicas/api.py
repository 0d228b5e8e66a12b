"""What the ``replica`` commands do to mirrored volumes. Needs root."""

from collections.abc import Callable
import functools
from typing import Any
from typing import TypeVar

from oslo_config import cfg

from nova_serials.groups import api as groups_api
from nova_serials.host import process
from nova_serials.replicas.operations import lifecycle
from nova_serials.replicas.operations import scaling
from nova_serials.replicas.record import inventory
from nova_serials.replicas.record import records
from nova_serials.replicas.rules import errors
from nova_serials.replicas.rules import model

_T = TypeVar('_T')


class ReplicaSets:
    """Where a call takes a ``replica``, that is its id or its disk's path."""

    def __init__(
        self, conf: cfg.ConfigOpts, groups: groups_api.DiskGroups
    ) -> None:
        self._groups = groups
        self._settings = functools.partial(
            records.SetSettings,
            state_path=groups.state_path,
            pause=conf.replicas.on_quorum_loss == 'pause',
            start_degraded=conf.replicas.on_missing_replica == 'start',
            check_interval_days=conf.replicas.check_interval_days,
        )

    def settings(self) -> records.SetSettings:
        return self._settings(self._groups.settings())

    def _on(self, operation: Callable[..., _T], name: str, *args: Any) -> _T:
        with process.as_host_error():
            return operation(inventory.Inventory(self.settings()), name, *args)

    def advance(self, name: str) -> model.ReplicaSet:
        """Finish what is under way, if it can be. A stopped set stays so."""
        return self._on(lifecycle.advance, name)

    def activate(self, name: str, force: bool = False) -> model.ReplicaSet:
        """Return a running set.

        ``force`` starts it from replicas that may be stale, and lets writes
        continue without a quorum.
        """
        return self._on(lifecycle.activate, name, force)

    def stop(self, name: str) -> None:
        """Stop a set that is not in use, so that it can start degraded."""
        self._on(lifecycle.stop, name)

    def check(
        self, name: str, is_swap: bool, on_step: Callable[[int], object] = int
    ) -> model.Check:
        """Compare the replicas. ``on_step`` gets the bytes done so far."""
        return self._on(lifecycle.check, name, is_swap, on_step)

    def zero_lost(self, name: str) -> list[range]:
        return self._on(lifecycle.zero_lost, name)

    def apply(self, name: str, edit: model.Edit) -> model.ReplicaSet:
        """Save an edited spec and act on it. A rebuild is not waited for."""
        return self._on(scaling.apply, name, edit)

    def add(self, name: str, drive: str | None = None) -> model.ReplicaSet:
        return self._on(scaling.add, name, drive)

    def cancel_add(self, name: str) -> model.ReplicaSet:
        return self._on(scaling.cancel, name)

    def remove(self, name: str, replica: str | None) -> model.ReplicaSet:
        return self._on(scaling.remove, name, _required(name, replica))

    def remove_failed(self, name: str) -> model.ReplicaSet:
        return self._on(scaling.remove_failed, name)

    def delete_replica(self, name: str, replica: str | None) -> None:
        """Erase a replica that has been removed."""
        self._on(scaling.delete_replica, name, _required(name, replica))


def _required(name: str, replica: str | None) -> str:
    if replica is None:
        raise errors.InvalidEdit(
            f'{name} is not a volume on Ceph, so name one of its replicas; '
            f'"nova-serials replica list {name}" has their ids'
        )
    return replica
